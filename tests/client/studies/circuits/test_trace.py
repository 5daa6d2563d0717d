"""`trace` against plain hooks, and its scoring on synthetic rows."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import stereotax as sx
from stereotax.studies.circuits.trace import score
from stereotax.studies.effects import estimate_ratio
from stereotax_data.pairs import read_traced
from tests.reference.model import Hooks, PlainModel

PAIRS = [
    {"text": "The cat sat in Rome and ran to", "corrupted": "The cat sat in Paris and ran to"},
    {"text": "The red dog has two legs", "corrupted": "The blue cat has two legs"},
    {"text": "The capital of Italy is", "corrupted": "The capital of Zanzibar is"},
]
PAIRS = [pair | {"answer": "Rome", "foil": "Tokyo"} for pair in PAIRS]
HEAD_WIDTH = 12


@pytest.fixture(scope="module")
def plain(tiny_model):
    return PlainModel(tiny_model("llama"))


@pytest.fixture(scope="module")
def study(lab, tiny_model):
    options = {"sites": ["resid", "mlp_out"], "paths": [[0, 1], [2, 3]], "progress": False}
    return sx.studies.trace(lab, tiny_model("llama"), data=PAIRS, **options)


def get_effect(study, table, **keys):
    rows = study.tables[table]
    return rows[(rows[list(keys)] == pd.Series(keys)).all(axis=1)]["effect"].item()


def build_patch_hooks(*patches):
    """Return hooks that copy each (source pass, site, layer, index) into the current pass."""

    def copy(index, source, state):
        state[index] = source[index]

    hooks = Hooks()
    for source, site, layer, index in patches:
        hooks.changes[site, layer].append(partial(copy, index, source.states[site, layer]))
    return hooks


def get_head_slice(index):
    return np.s_[:, index * HEAD_WIDTH : (index + 1) * HEAD_WIDTH]


def compute_expected_effect(plain, build_hooks, pairs=PAIRS[:2]):
    """`build_hooks(clean pass, corrupted pass, corrupted ids)` returns the patch."""
    answer, foil = (plain.tokenizer.encode(word)[-1] for word in (" Rome", " Tokyo"))
    margins = []
    for pair in pairs:
        clean_ids, ids = (plain.tokenizer.encode(pair[key]) for key in ("text", "corrupted"))
        clean, corrupted = plain.run(clean_ids), plain.run(ids)
        passes = clean, corrupted, plain.run(ids, build_hooks(clean, corrupted, ids))
        margins.append([float(p.logits[-1, answer] - p.logits[-1, foil]) for p in passes])
    clean, corrupted, patched = np.mean(margins, axis=0)
    return pytest.approx((patched - corrupted) / (clean - corrupted), abs=1e-3)


def test_a_heads_effect_equals_plain_hooks(study, plain):
    expected = compute_expected_effect(
        plain, lambda clean, *_: build_patch_hooks((clean, "heads", 1, get_head_slice(2)))
    )
    assert get_effect(study, "heads", name="L1H2") == expected


def test_a_states_effect_equals_plain_hooks(study, plain):
    at_query = compute_expected_effect(
        plain, lambda clean, *_: build_patch_hooks((clean, "mlp_out", 1, -1))
    )
    assert get_effect(study, "places", site="mlp_out", place="query", layer=1) == at_query
    # Only the second pair changes two tokens, of which "red" is the first.
    at_red = compute_expected_effect(
        plain, lambda clean, *_: build_patch_hooks((clean, "resid", 0, 2)), PAIRS[1:2]
    )
    assert get_effect(study, "places", site="resid", place="first changed", layer=0) == at_red
    assert get_effect(study, "places", site="resid", place="query", layer=3) == pytest.approx(
        1, 1e-3
    )


@pytest.mark.parametrize(
    ("site", "index", "receiver"), [("q", 3, "L2H3"), ("k", 1, "L2H2–3"), ("v", 1, "L2H2–3")]
)
def test_a_path_equals_plain_hooks(study, plain, site, index, receiver):
    def build_sender_hooks(clean, corrupted, _ids):
        held = [(corrupted, "heads", layer, np.s_[:]) for layer in range(4)]
        return build_patch_hooks(*held, (clean, "heads", 0, get_head_slice(1)))

    def build_path_hooks(clean, corrupted, ids):
        return build_patch_hooks(
            (
                plain.run(ids, build_sender_hooks(clean, corrupted, ids)),
                site,
                2,
                get_head_slice(index),
            )
        )

    actual = get_effect(study, "paths", sender="L0H1", receiver=receiver, input=site)
    assert actual == compute_expected_effect(plain, build_path_hooks) and abs(actual) > 0.005
    assert get_effect(study, "paths", sender="L0H1", receiver="logits") == compute_expected_effect(
        plain, build_sender_hooks
    )


def test_a_pair_of_unequal_length_is_omitted_and_named(study, reloaded):
    assert study.summary["numbers"]["pairs"] == 2
    assert any("The capital of Italy is" in warning for warning in reloaded(study).warnings)


def test_noise_is_three_deviations_and_one_draw_in_every_job(lab, tiny_model, plain):
    facts = [{"text": "The red cat has", "subject": "red cat", "answer": "7", "foil": "8"}]
    options = {"data": facts, "sites": ["resid"], "paths": 2, "progress": False}
    study = sx.studies.trace(lab, tiny_model("llama"), **options)

    embedded = plain.run(plain.tokenizer.encode("The red cat has")).states["embed", 0][2:4]
    assert study.settings["embedding_deviation"] == pytest.approx(embedded.numpy().std())
    spec = lab.job(study.record.jobs[2]["job"]).wait(progress=False).provenance["spec"]
    noise = spec["conditions"][0]["edits"][0]
    assert noise["vector"]["std"] == pytest.approx(3 * embedded.numpy().std())
    baselines = [study.rows[name]["baseline_margin"] for name in ("positions", "heads", "paths")]
    assert np.ptp(np.concatenate(baselines)) < 1e-4
    assert abs(baselines[0].iloc[0] - study.rows["clean"]["margin"].item()) > 0.01
    # The space before either digit joins the prompt, so the margin is read at the query.
    assert study.rows["pairs"]["tokens"].iloc[0][-1] == " "
    assert get_effect(study, "places", place="query", layer=3) == pytest.approx(1, 1e-3)


def test_a_ratio_is_of_means_and_has_zero_width_if_all_prompts_agree():
    rows = pd.DataFrame({"prompt": [*"abc"] * 2, "arm": [*"xxxyyy"], "bottom": [1, 2, 9] * 2})
    rows["top"] = [0.5, 1, 4.5, 1, 2, 0]
    options = {"published": False, "seed": 0}
    agreed, mixed = estimate_ratio(rows, "top", "bottom", ["arm"], options).to_dict("records")
    assert (agreed["low"], agreed["estimate"], agreed["high"]) == pytest.approx((0.5, 0.5, 0.5))
    assert mixed["low"] < mixed["estimate"] == pytest.approx(3 / 12) and mixed["high"] > 0.5


def test_heads_restored_together_are_selected_on_the_other_prompts(lab, tiny_model, plain):
    options = {"sites": ["resid"], "paths": 3, "progress": False}
    study = sx.studies.trace(lab, tiny_model("llama"), data=PAIRS[:2], **options)
    by_head, together = study.rows["heads"], study.rows["together"]
    clean_margins = study.rows["clean"].set_index("prompt")["margin"]
    for pair, prompt in zip(PAIRS[:2], clean_margins.index, strict=True):
        others = by_head[by_head["prompt"] != prompt].set_index(["layer", "head"])["delta_margin"]
        helpful = [unit for unit in others.abs().nlargest(3).index if others[unit] > 0]

        def restore_heads(clean, *_, helpful=helpful):
            return build_patch_hooks(
                *((clean, "heads", layer, get_head_slice(index)) for layer, index in helpful)
            )

        rows = together[together["prompt"] == prompt]
        if not helpful:
            assert rows.empty
            continue
        (row,) = rows[rows["set"] == "targeted"].to_dict("records")
        restored = row["delta_margin"] / (clean_margins[prompt] - row["baseline_margin"])
        assert restored == compute_expected_effect(plain, restore_heads, [pair])
        assert rows[rows["set"] == "random"]["margin"].nunique() > 8


def test_a_joint_controls_interval_includes_the_variation_between_draws(study):
    rows = study.rows["heads"].query("layer == 0 and head == 0")
    drops = rows["prompt"].map(study.rows["clean"].set_index("prompt")["margin"])
    drops -= rows["baseline_margin"]
    effects = {"targeted": [1], "layer": [0.2] * 4, "random": [0, 0, 0.4, 0.4]}
    together = pd.concat(
        rows.assign(set=role, draw=draw, fold=0, delta_margin=effect * drops)
        for role, values in effects.items()
        for draw, effect in enumerate(values)
    )
    settings = study.settings | {"together": dict.fromkeys(effects, ())}
    table = score(study.rows | {"together": together}, settings).tables["together"].set_index("set")
    assert list(table.loc["layer", ["low", "effect", "high"]]) == pytest.approx([0.2] * 3)
    assert table.loc["random", "low"] < 0 and table.loc["random", "effect"] == pytest.approx(0.2)


def test_stored_rows_without_folds_are_reported_as_selected_on_the_same_prompts(study):
    sets = {"targeted": [[0, 0], [0, 1], [0, 2]], "random": [[1, 0]] * 3, "layer": [[0, 3]]}
    together = pd.concat(study.rows["heads"].assign(set=name) for name in sets)
    findings = score(study.rows | {"together": together}, study.settings | {"together": sets})
    assert any("selected on the same prompts" in text for text in findings.sentences)
    assert findings.warnings[-1].endswith(": 1 for 3 heads.")


def test_a_model_that_fails_the_task_is_not_interpreted(study):
    rows = study.rows | {"clean": study.rows["clean"][::-1].assign(margin=-50.0)}
    reasons = " ".join(score(rows, study.settings).uninterpretable)
    assert "only 0 of 2" in reasons and "does not reliably lower the margin" in reasons


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": PAIRS[2:]}, "no prompt has as many tokens as its corrupted one"),
        ({"data": [PAIRS[0] | {"foil": "Rome is"}]}, "one is a prefix of the other"),
        ({"data": [PAIRS[0], PAIRS[1] | {"corrupted": ""}]}, '"corrupted" is missing or empty'),
        ({"data": [PAIRS[0] | {"corrupted": "", "subject": "dog"}]}, "'dog' does not occur"),
        ({"data": "landmark"}, 'did you mean "landmarks"'),
        ({"paths": [[0, 4]]}, "paths: head 4 is outside"),
        ({"sites": ["heads"]}, "sites: input should be 'resid'"),
        ({"noise": 0}, "noise: input should be greater than 0"),
    ],
)
def test_bad_input_is_refused(lab, tiny_model, options, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        sx.studies.trace(lab, tiny_model("llama"), progress=False, **options)


def test_the_indirect_object_is_named_once_and_first_in_half_of_the_pairs():
    pairs = read_traced("indirect-objects")
    first_count = 0
    for text, corrupted, answer, foil in pairs[["text", "corrupted", "answer", "foil"]].to_numpy():
        assert (text.count(answer), text.count(foil)) == (1, 2)
        assert corrupted == answer.join(text.rsplit(foil, 1))
        first_count += text.index(answer) < text.index(foil)
    assert (len(pairs), first_count, len(read_traced("landmarks"))) == (32, 16, 24)
