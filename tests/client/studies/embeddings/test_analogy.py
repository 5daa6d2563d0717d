"""The analogy study's numbers, against a NumPy implementation of its method, and its gates."""

import numpy as np
import pytest
from numpy.linalg import norm

import stereotax as sx
from stereotax.studies.embeddings.analogy import score
from stereotax_data.sentence_pairs import build_builtin_pairs

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def study(lab, encoder):
    return sx.studies.analogy(lab, encoder, transformations=["tense+voice"], **QUIET)


def test_the_numbers_match_a_numpy_implementation(study, lab, encoder):
    def embed(texts):
        spec = sx.SentenceExperiment(model=encoder, prompts=list(texts))
        return lab.run(spec, **QUIET).array().astype(float)

    def compute_cosines(a, b):
        return (a * b).sum(-1) / norm(a, axis=-1) / norm(b, axis=-1)

    table, offsets = study.tables["transformations"].set_index("transformation"), {}
    for name in ("tense", "voice"):
        train = [pair for pair in build_builtin_pairs([name]) if pair.split == "train"]
        differences = embed(pair.after for pair in train) - embed(pair.before for pair in train)
        offsets[name] = differences.mean(0)
        expected = [compute_cosines(differences, offsets[name]).mean(), norm(offsets[name])]
        assert list(table.loc[name, ["diff_align", "offset_norm"]]) == pytest.approx(expected, 1e-4)

    test = build_builtin_pairs(["tense+voice"])
    before, after = [pair.before for pair in test], [pair.after for pair in test]
    rows = study.rows["outputs"].query("transformation == 'tense+voice'")
    composed_offset = offsets["tense"] + offsets["voice"]
    for condition, sources, targets, sign in (
        ("offset", before, after, 1),
        ("symmetry", after, before, -1),
    ):
        predicted, condition_rows = (
            embed(sources) + sign * composed_offset,
            rows[rows["condition"] == condition],
        )
        assert list(condition_rows["target"]) == targets
        np.testing.assert_allclose(
            condition_rows["cosine"], compute_cosines(predicted, embed(targets)), atol=1e-5
        )
        for pair, vector, output in list(
            zip(test, predicted, condition_rows["output"], strict=True)
        )[:1]:
            candidates = [*before, *after, *pair.near_misses]
            assert output == candidates[compute_cosines(embed(candidates), vector).argmax()]


def test_the_report_states_its_readout_and_a_loaded_study_has_the_same_summary(study, tmp_path):
    study.save(tmp_path)
    assert "no decoder, so nothing was decoded" in (tmp_path / "report.html").read_text()
    assert study.summary["interpretable"] and "argument_order" in study.tables
    assert sx.studies.load(tmp_path).summary == study.summary


@pytest.mark.parametrize(
    ("condition", "column", "value", "count", "gate"),
    [
        ("ceiling", "applied", 0, 8, None),
        ("ceiling", "applied", 0, 9, "Ceiling"),
        ("baseline", "applied", 1, 12, None),
        ("baseline", "applied", 1, 13, "Baseline"),
        ("random", "applied", np.nan, 1, "Judgement"),
        ("offset", "repeat", "other", 1, "Determinism"),
    ],
)
def test_each_gate_fails_just_past_its_limit(study, condition, column, value, count, gate):
    outputs = study.rows["outputs"].copy()
    outputs.loc[outputs.index[outputs["condition"] == condition][:count], column] = value
    findings = score(study.rows | {"outputs": outputs}, study.settings)
    assert [reason.split()[0] for reason in findings.uninterpretable] == [gate] * bool(gate)


def test_success_must_exceed_the_threshold_to_pass(study):
    outputs = study.rows["outputs"].copy()
    is_offset = outputs["condition"] == "offset"
    outputs.loc[is_offset, "applied"] = 1.0 * (outputs["pair"] < 24)
    outputs.loc[
        is_offset & (outputs["pair"] == 24) & (outputs["transformation"] == "voice"), "applied"
    ] = 0.5
    table = score(study.rows | {"outputs": outputs}, study.settings).tables["transformations"]
    assert table[["success", "passes"]].to_numpy().tolist() == [[0.6, False], [0.6125, True]]


def test_a_custom_judge_scores_the_decoded_pairs_of_a_users_file(
    lab, autoencoder, corpus, tmp_path
):
    def judge(case):
        return {"applied": case.output == case.target, "preserved": "partial"}

    rows = zip(corpus[:3], corpus[1:4], ["train", "train", "test"], strict=True)
    file = tmp_path / "pairs.csv"
    file.write_text("Before;After;Split\n" + "\n".join(map(";".join, rows)))
    study = sx.studies.analogy(lab, autoencoder, file, judge=judge, **QUIET)
    study.save_rows(tmp_path / "saved")
    loaded = sx.studies.load(tmp_path / "saved")
    numbers = loaded.summary["numbers"]
    assert (numbers["ceiling"], numbers["baseline"], numbers["preserved"]) == (
        1,
        0,
        {"change": 0.5},
    )
    assert loaded.settings["readout"] == "decoding" and "also in training" in loaded.warnings[0]


def test_a_judge_that_fails_loses_no_outputs(lab, encoder):
    options = {"judge": "math:sqrt", "transformations": "tense", "quick": True}
    study = sx.studies.analogy(lab, encoder, **options, **QUIET)
    assert "20 of 20 judgements did not parse" in study.summary["uninterpretable"][0]
    assert study.rows["outputs"]["output"].notna().all()
