"""The study framework: bands, the default lens, saving, rescoring, reports and the command."""

import json
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest

import stereotax as sx
from stereotax.cli import study as command
from stereotax.cli.main import main
from stereotax.studies import Bench, Findings, NotApplicable, bands, catalogue
from tests.client.test_docs import find_code_blocks
from tests.client.test_package import list_imported_modules


def run_toy_study(lab, model, *, doses: Sequence[float] = (1,), word: str = "a", **common):
    bench = Bench("swap", lab, model, **common)
    bench.record(doses=doses, word=word)
    bench.band()
    bench.keep(word, pd.DataFrame({"text": ["<script>$1</script>"], "right": [False]}))
    return bench.done(score, floor=False)


def score(rows, settings):
    (table,) = rows.values()
    findings = Findings()
    findings.check_clean(table["right"], "questions")
    findings.say(f"It wrote {table['text'][0]}.")
    findings.number(none=np.nan, infinite=-np.inf, dose=np.float32(settings["doses"][0]))
    findings.table("texts", table.assign(gap=np.nan), "<b>Texts</b>")
    return findings


@pytest.fixture
def register(monkeypatch):
    """Replaces a built-in study with a function, and with this file's `score`."""

    def register_study(name, function):
        module = ModuleType(catalogue.find_study(name).module)
        vars(module).update({name: function, "score": score})
        monkeypatch.setitem(sys.modules, module.__name__, module)

    monkeypatch.setattr(score, "__module__", catalogue.find_study("swap").module)
    register_study("swap", run_toy_study)
    return register_study


@pytest.fixture
def cli(lab, register, monkeypatch, capsys):
    """Runs `stereotax study`, and returns its exit status, its output and the labs it opened."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("stereotax.cli.main._configure_logging", lambda level: None)

    def run(*arguments):
        opened = []
        monkeypatch.setattr(command, "open_lab", lambda a: opened.append(a) or nullcontext(lab))
        status = main(["study", *map(str, arguments)])
        return status, "".join(capsys.readouterr()), opened

    return run


def test_bands_match_the_published_definitions(lab, model):
    info = lab.model(model).model_copy(update={"n_layers": 28})
    workspace = bands.select_band(info, "workspace", published=False)
    assert workspace == [*range(11, 25)]
    assert (bands.select_middle_layer(workspace), bands.select_half_band(workspace)) == (
        18,
        [*range(14, 21)],
    )
    assert bands.select_band(info, "workspace", published=True) == [*range(11, 19), *range(20, 25)]
    assert bands.select_band(info, "late", False, fitted_layers=range(27)) == [25, 26]
    with pytest.raises(sx.InvalidSpec, match="none of its layers"):
        bands.select_band(info, "early", False, fitted_layers=[20])


def test_single_tokens_are_those_that_a_readout_accepts(lab, model):
    single = Bench("s", lab, model).single_tokens(["Rome", "zebra", "7", "12", "Rome"])
    assert list(single) == ["Rome", "7"]
    readout = sx.LensReadout(layers=0, top_k=0, tokens=list(single))
    read = lab.run({"model": model, "prompts": ["The"], "measures": [readout]}, progress=False)
    assert set(read["lens"]["token_id"]) == set(single.values())


def test_the_default_lens_is_fitted_once_and_is_never_a_users_of_equal_size(lab, model):
    def default():
        return Bench("s", lab, model, quick=True, progress=False).lens().artifact

    user_lens = lab.fit_lens(
        model, ["one two " * 20, "red cat " * 20], max_tokens=32, progress=False
    )
    first, jobs = default(), len(lab.jobs(1000))
    assert first != user_lens.artifact
    assert (default(), len(lab.jobs(1000))) == (first, jobs)


def test_the_report_lists_the_layers_data_and_lens(lab, model, lens, tmp_path):
    bench = Bench("s", lab, model, progress=False)
    bench.data(None, "questions")
    bench.band("all", bench.lens(lens.artifact))
    bench.layers("chosen", [1, 2, 4, -1])
    study = bench.done(lambda rows, settings: Findings())
    study.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for output in ("0–6", "1–2, 4, 7", "model-written", "2 prompts", lens.artifact, "Agreement"):
        assert output in page
    assert "Rounding floor" in page and 0 <= study.settings["floor"]["logprob"] < 1e-4
    assert [job["revision"] for job in study.summary["jobs"]] == [bench.info.revision]


def test_raw_tables_round_trip_through_parquet(lab, model):
    bench = Bench("s", lab, model)
    kept = pd.DataFrame({"t": ["NA", " 007"], "d": [{"a": [1]}, {}], "l": [[1, 2], []]})
    bench.keep("rows", kept[:1].set_index("t"))
    bench.keep("rows", kept[1:])
    pd.testing.assert_frame_equal(bench.done(score, floor=False).rows["rows"], kept)
    with pytest.raises(sx.InvalidSpec, match="cannot be saved"):
        bench.keep("mixed", pd.DataFrame({"x": [1, "a"]}))


def test_a_failed_clean_task_is_reported_everywhere_and_html_is_escaped(lab, model, tmp_path):
    study = run_toy_study(lab, model)
    study.save(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_bytes(), parse_constant=pytest.fail)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert summary == study.summary and not summary["interpretable"]
    assert summary["numbers"] == {"none": None, "infinite": "-inf", "dose": 1}
    assert "only 0 of 1 questions" in page and "NOT INTERPRETABLE" in repr(study)
    assert not re.search("<script|<b>Texts|://", page) and "&lt;script&gt;$1" in page


def test_saving_again_replaces_only_the_earlier_study(lab, model, tmp_path):
    run_toy_study(lab, model, word="old").save(tmp_path)
    (tmp_path / "rows/mine.parquet").write_text("mine")
    run_toy_study(lab, model, word="new").save(tmp_path)
    assert {file.stem for file in (tmp_path / "rows").iterdir()} == {"new", "mine"}
    assert list(sx.studies.load(tmp_path, score).rows) == ["new"]
    (tmp_path / "study.json").unlink()
    with pytest.raises(sx.InvalidSpec, match="choose another directory"):
        run_toy_study(lab, model).save(tmp_path)


def test_a_copy_that_kept_its_name_is_not_scored_as_the_built_in_study(lab, model, tmp_path):
    run_toy_study(lab, model).save(tmp_path)
    with pytest.raises(sx.InvalidSpec, match="not a built-in study"):
        sx.studies.load(tmp_path)


def test_the_command_runs_a_study_and_scores_it_again(cli, model, tmp_path):
    options = ["--set", "doses=[0.5,2]", "--set", "word=150", "--quick"]
    status, output, (where,) = cli("swap", "--model", model, "--out", tmp_path, *options)
    assert status == 0 and where.local and "NOT INTERPRETABLE" in output and "quick run" in output
    before = (tmp_path / "summary.json").read_bytes()
    assert json.loads(before)["settings"].items() >= {"doses": [0.5, 2], "word": "150"}.items()
    (tmp_path / "summary.json").unlink()
    assert cli("--rescore", tmp_path)[::2] == (0, [])
    assert (tmp_path / "summary.json").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--lens", "x"], "takes no lens"),
        (["--set", "dose=1"], 'did you mean "doses"'),
        (["--set", "doses=high"], "does not fit doses"),
        (["--seed", "-1"], "seed"),
        (["--out", Path(__file__, "under")], "cannot write"),
    ],
)
def test_the_command_rejects_invalid_options_before_opening_a_lab(
    cli, tmp_path, arguments, message
):
    status, output, opened = cli("swap", "--model", "m", "--out", tmp_path, *arguments)
    assert (status, opened) == (1, []) and message in output


def test_a_programme_continues_after_a_failure(cli, register, model, tmp_path):
    def inapplicable(lab, model, **common):
        raise NotApplicable("it has no chat template")

    def unscorable(lab, model, **common):
        bench = Bench("nulls", lab, model)
        bench.keep("raw", pd.DataFrame({"x": [1]}))
        return bench.done(score, floor=False)

    register("dose", lambda lab, model, **common: 1 / 0)
    register("contrast", inapplicable)
    register("nulls", unscorable)
    only = 'only=["dose","contrast","nulls","swap"]'
    assert cli("all", "--model", model, "--out", tmp_path, "--set", only)[0] == 1
    summary = json.loads((tmp_path / "summary.json").read_bytes())
    outcome = [list(summary[key]) for key in ("studies", "failed", "skipped")]
    assert outcome == [["swap"], ["dose", "nulls"], ["contrast"]]
    assert (tmp_path / "nulls/rows/raw.parquet").exists()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert 'href="#swap"' in page and "ZeroDivisionError" in page and "no chat template" in page


def test_help_after_a_studys_name_describes_its_options(capsys):
    for arguments, is_described in (["bounded-edit", "--help"], True), (["-h"], False):
        with pytest.raises(SystemExit, match="0"):
            main(["study", *arguments])
        text = capsys.readouterr().out
        assert "--rescore" in text
        assert ("(0.01, 0.03, 0.05)" in text and "caps: The caps to search" in text) == is_described


def test_listing_imports_no_study():
    modules = list_imported_modules(
        "from stereotax.cli.main import main; main(['study', '--list'])"
    )
    assert "concept-swap" in modules and not modules & {"pandas", "stereotax.studies.bench"}


def test_the_manuals_own_study_runs(lab, model, tmp_path):
    names = {"__name__": "mine"}
    exec(find_code_blocks("docs/studies.md", "python")[-1], names)
    study = names["answer_rank"](lab, model, progress=False)
    study.save(tmp_path)
    assert list(study.tables["ranks"]["layer"]) == [3, 4, 5, 6]
    assert sx.studies.load(tmp_path, names["score"]).summary == study.summary
    assert "data:image/png;base64," in (tmp_path / "report.html").read_text(encoding="utf-8")
