"""How studies and commands read a user's files."""

import json

import pandas as pd
import pytest

import stereotax as sx
from stereotax.cli.main import main
from stereotax.studies.catalogue import CATALOGUE

NO_MODEL = "./no-such-model"
FILE_OPTIONS = [
    (entry.name, option)
    for entry in CATALOGUE.values()
    for option in ("data", "corpus", "forms", "nouns", "pairs", "articles")
    if option in entry.get_options()
]


@pytest.mark.parametrize(("study", "option"), FILE_OPTIONS)
def test_a_file_and_its_columns_are_checked_before_the_model_loads(lab, tmp_path, study, option):
    (path := tmp_path / "rows.json").write_text('[{"question": "a"}]')
    columns = {"questoin" if option == "data" else f"{option}:questoin": None}
    with pytest.raises(sx.InvalidSpec, match=r'rows\.json: columns: .* did you mean "question"'):
        CATALOGUE[study].load_function()(lab, NO_MODEL, **{option: path}, columns=columns)


@pytest.mark.parametrize("study", [e.name for e in CATALOGUE.values() if "lens" in e.get_options()])
def test_a_missing_lens_file_is_refused_before_the_model_loads(lab, study):
    with pytest.raises(sx.InvalidSpec, match=r"lens: none\.pt: No such file"):
        CATALOGUE[study].load_function()(lab, NO_MODEL, lens="none.pt")


@pytest.mark.parametrize(
    "command", ["run {spec} --prompts", "lens fit --texts", "study trace --out {out} --data"]
)
def test_a_command_checks_its_columns_before_the_model_loads(tmp_path, capsys, command):
    (path := tmp_path / "rows.json").write_text('[{"question": "a"}]')
    (spec := tmp_path / "spec.json").write_text('{"measures": [{"kind": "loss"}]}')
    arguments = command.format(spec=spec, out=tmp_path / "out").split()
    options = ["--column", "questoin=text", "--local", "--model", NO_MODEL]
    assert main([*arguments, str(path), *options]) == 1
    assert 'did you mean "question"' in capsys.readouterr().err


def test_run_renames_and_drops_columns(model, tmp_path):
    (tmp_path / "rows.csv").write_text("Question,Best Answer,rank\nThe cat,sat,1\n")
    (tmp_path / "spec.json").write_text(
        json.dumps({"model": model, "measures": [{"kind": "answers"}]})
    )
    files = [tmp_path / "spec.json", "--prompts", tmp_path / "rows.csv", "--out", tmp_path / "out"]
    columns = ["--column=Question=text", "--column=Best Answer=answer", "--column=rank="]
    assert main(["run", *map(str, files), *columns, "--local"]) == 0
    (prompt,) = sx.load_result(tmp_path / "out").provenance["spec"]["prompts"]
    assert (prompt["text"], prompt["answers"]) == ("The cat", {"answer": "sat"})


def compute_margins(lab, model, rows, a, b):
    experiment = sx.Experiment(model=model, prompts=rows, measures=[sx.Answers()])
    return list(lab.run(experiment, progress=False).margin(a, b)["margin"])


@pytest.mark.parametrize("join", ["auto", "exact"])
def test_trace_scores_what_read_prompts_would(lab, model, join):
    rows = [
        {"q": f" The {noun} sat", "subject": noun, "answer": "s", "foil": "in", "join": join}
        for noun in ("cat", "dog")
    ]
    prompts = sx.read_prompts(rows, columns={"q": "text", "foil": "answer.foil"})
    study = sx.studies.trace(
        lab, model, data=rows, columns={"q": "text"}, paths=0, quick=True, progress=False
    )
    expected = compute_margins(lab, model, prompts, "answer", "foil")
    assert list(study.rows["clean"]["margin"]) == pytest.approx(expected, abs=1e-4)
    assert study.settings["data"]["stimuli"] == "given by the caller, with the columns q=text"


def test_a_grid_study_joins_answers_as_the_table_says(lab, model):
    answers = {"city": "s", "river": "in"}
    rows = [
        {"operand": operand, "operator": operator, "answer": answer, "join": "exact"}
        | {"text": f" The {operator} of {operand} is"}
        for operand in ("Rome", "Italy")
        for operator, answer in answers.items()
    ]
    prompts = [sx.Prompt(text=rows[0]["text"], answers=answers, join="exact")]
    patches = sx.studies.compose(lab, model, rows, quick=True, progress=False).rows["patches"]
    actual = patches.query("operand == 'Rome' and source == 'city'")["clean_margin"].iloc[0]
    assert [actual] == pytest.approx(
        compute_margins(lab, model, prompts, "river", "city"), abs=1e-4
    )


def test_the_lens_studies_join_answers_as_the_table_says(lab, model, lens):
    def tokenize(answer, join):
        prompt = sx.Prompt(text="It is", answers={"a": answer}, join=join)
        return lab.tokenize(model, prompt)["answers"].iloc[0]["a"][0]

    joins = ["auto", "exact"]
    expected = [tokenize("a", join) for join in joins]
    assert expected[0] != expected[1]
    rows = pd.DataFrame({"text": ["It is", "That is"], "join": joins})
    options = {"lens": lens, "progress": False}

    forms = rows.assign(right="a", wrong="the")
    study = sx.studies.readout(lab, model, forms=forms, parts=["forms"], **options)
    assert list(study.rows["forms"]["right_id"]) == expected

    questions = rows.assign(
        intermediate="cat", swap_intermediate="dog", answer="a", swap_answer="s"
    )
    study = sx.studies.concept_swap(lab, model, questions, parts=["two-hop"], **options)
    assert list(study.rows["questions"]["answer_id"]) == expected

    swaps = rows.assign(test="reasoning", concept="the", target="of", answer="a", target_answer="s")
    scored = sx.studies.workspace(lab, model, data=swaps, **options).rows["swaps"]
    scored = scored.query("arm == 'clean' and answer == 'source'")
    assert [token_ids[0] for token_ids in scored["token_ids"]] == expected
