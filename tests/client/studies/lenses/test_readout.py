"""`readout` against plain lenses, and its scoring on synthetic rows."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score

import stereotax as sx
from stereotax.studies.lenses import concept_planes, number_probe
from stereotax.studies.lenses.readout import score
from tests.reference.lenses import PlainLens
from tests.reference.model import PlainModel

LENSES = ("jacobian", "logit", "random", "permuted")
DRAW_COUNT = 3
QUESTIONS = [
    {"text": "The capital of", "intermediate": "Italy", "answer": "Rome"},
    {"text": "The cat sat on", "intermediate": "mat", "answer": "red"},
    {
        "text": "The dog ran",
        "intermediate": "river",
        "answer": "two",
        "other_intermediates": "city",
    },
    {"text": "What says", "intermediate": "elephant", "answer": "one"},
]
PAIR = {"text": "The spider has", "first": "legs", "second": "three"}
NOUNS = [{"noun": noun} for noun in ("cat", "dog", "mat", "river", "spider")]


@pytest.fixture(scope="module")
def plain(model):
    return PlainModel(model)


@pytest.fixture(scope="module")
def study(lab, model, lens, plain):
    top = plain.tokenizer.decode(plain.run(plain.tokenizer.encode("The dog")).logits[-1].argmax())
    forms = [
        {"text": "The dog", "right": top, "wrong": "cat"},
        {"text": "The cat", "right": "has", "wrong": "has legs"},
    ]
    return sx.studies.readout(
        lab,
        model,
        QUESTIONS,
        lens=lens,
        forms=forms,
        nouns=NOUNS,
        pairs=[PAIR, PAIR | {"second": "elephant"}],
        ks=[10, 60],
        frames=["The {} sat"],
        random_pairs=2,
        draws=DRAW_COUNT,
        progress=False,
    )


def get_token_id(plain, word):
    return plain.tokenizer.encode(" " + word, add_special_tokens=False)[0]


def compute_query_states(plain, text):
    states = plain.run(plain.tokenizer.encode(text)).states
    return [states["resid", layer][-1] for layer in range(plain.n_layers - 1)]


def redraw_matrix(matrix, layer, draw):
    """Return P·J·Q, for the signed permutations of `control_draw` under the seed 0."""
    rng, shape = np.random.default_rng([0, layer, draw]), (2, len(matrix))
    orders, signs = rng.permuted(np.indices(shape)[1], axis=1), rng.choice([-1, 1], shape)
    right, left = np.eye(len(matrix))[orders] * signs[..., None]
    return left @ matrix @ right


def build_plain_lenses(lab, plain, study):
    """Return the draws of each lens."""
    fitted = lab.download(study.settings["lens"]["artifact"])
    random = lab.download(study.settings["control_lenses"]["random"])
    draws, vocab_size = range(study.settings["draws"]), len(plain.unembedding)
    redrawn = [
        {key: redraw_matrix(matrix, int(key[2:]), draw) for key, matrix in random.items()}
        for draw in draws[1:]
    ]
    permuted = [
        fitted | {"permutation": np.random.default_rng(draw).permutation(vocab_size)}
        for draw in draws
    ]
    arrays = zip(LENSES, ([fitted], [None], [random, *redrawn], permuted), strict=True)
    return {name: [PlainLens(plain, draw) for draw in drawn] for name, drawn in arrays}


def make_settings(part, **fields):
    bands = {"lens_early": [0], "lens_workspace": [1, 2], "lens_late": [3]}
    return {"parts": [part], "lens": {"method": "jacobian"}, "seed": 0, "layers": bands, **fields}


def test_pass_at_k_equals_a_plain_computation_under_every_lens(lab, plain, study):
    intermediates = [["Italy"], ["mat"], ["river", "city"]]
    for name, draws in build_plain_lenses(lab, plain, study).items():
        shares = []
        for lens, (item, words) in product(draws, zip(QUESTIONS, intermediates, strict=False)):
            states = compute_query_states(plain, item["text"])
            logits = torch.stack([lens.logits(state, i) for i, state in enumerate(states)])
            ranks = [1 + (logits > logits[:, [get_token_id(plain, w)]]).sum(1).min() for w in words]
            shares.append([np.mean([rank <= k for rank in ranks]) for k in (10, 60)])
        actual = [study.summary["numbers"][f"pass_at_{k}_{name}"] for k in (10, 60)]
        assert actual == pytest.approx(np.mean(shares, axis=0))
    assert study.tables["pass_at_k"]["estimate"].nunique() > 2


def test_the_probes_features_are_band_means_of_the_lens_logits(lab, plain, study):
    lens, states = (
        build_plain_lenses(lab, plain, study)["jacobian"][0],
        compute_query_states(plain, "The cats sat"),
    )
    expected = torch.stack([lens.logits(states[layer], layer) for layer in (3, 4, 5, 6)]).mean(0)
    rows = study.rows["features"].merge(study.rows["subjects"])
    rows = rows.query("text == 'The cats sat' and lens == 'jacobian' and band == 'workspace'")
    assert rows["plural"].all()
    assert set(rows["word"]) == {"is", "has", "do", "cat", "dog", "mat", "river", "spider"}
    assert rows["logit"].tolist() == pytest.approx(expected[rows["token_id"].tolist()], abs=1e-4)
    assert study.rows["subjects"].groupby("noun")["fold"].nunique().eq(1).all()


def compute_path_length(plain, lens, a, b):
    axes = torch.linalg.qr(plain.unembedding[lens.order][[a, b]].T).Q
    transported = [
        torch.tensor(lens.arrays[f"J/{i}"]).double() @ h if lens.arrays else h
        for i, h in enumerate(compute_query_states(plain, PAIR["text"]))
    ]
    return (plain.norm(torch.stack(transported)) @ axes).diff(dim=0).norm(dim=1).sum().item()


def check_paths(lab, plain, study):
    pair = get_token_id(plain, "legs"), get_token_id(plain, "three")
    lenses = build_plain_lenses(lab, plain, study)
    expected = {
        name: np.mean([compute_path_length(plain, lens, *pair) for lens in draws])
        for name, draws in lenses.items()
    }
    lengths = study.tables["path_lengths"].query("kind == 'concepts'").set_index("lens")
    assert lengths["estimate"].to_dict() == pytest.approx(expected, rel=1e-3)
    ratio = expected["jacobian"] / expected["logit"]
    assert study.summary["numbers"]["path_ratio"] == pytest.approx(ratio, rel=1e-3)


def test_path_lengths_equal_a_plain_projection(lab, plain, study):
    check_paths(lab, plain, study)


def test_a_soft_cap_does_not_bend_the_paths(lab, tiny_model):
    gemma = tiny_model("gemma2")
    lens = lab.fit_lens(gemma, ["one two " * 10], max_tokens=20, progress=False)
    study = sx.studies.readout(
        lab,
        gemma,
        lens=lens,
        parts=["paths"],
        pairs=[PAIR],
        random_pairs=1,
        draws=2,
        progress=False,
    )
    check_paths(lab, PlainModel(gemma), study)


def test_what_is_dropped_or_failed_is_reported_and_the_study_reloads(study, reloaded):
    summary = reloaded(study).summary
    assert "gets only 0 of 3 two-hop questions right" in summary["uninterpretable"][0]
    warnings = " ".join(summary["warnings"])
    for dropped in (
        "1 of 4 two-hop",
        "1 of 2 surface forms",
        "1 of 2 concept pairs",
        "omitted: late",
    ):
        assert dropped in warnings
    assert "elephant" in summary["settings"]["split_words"]


def test_pass_at_k_takes_each_words_best_layer_then_averages_within_items():
    ranks = {("0", 7): [9, 1], ("0", 8): [5, 50], ("1", 7): [11, 10]}
    readings = pd.DataFrame(
        {"prompt": p, "token_id": t, "lens": lens, "layer": i, "rank": r + 100 * (lens == "logit")}
        for (p, t), by_layer in ranks.items()
        for i, r in enumerate(by_layer)
        for lens in LENSES[:2]
    )
    items = {"prompt": ["0", "1"], "intermediate": ["a", "b"], "correct": [True, False]}
    rows = {"questions": pd.DataFrame(items).assign(usable=True), "intermediates": readings}
    findings = score(rows, make_settings("pass", ks=[1, 5, 10]))
    assert [findings.numbers[f"pass_at_{k}_jacobian"] for k in (1, 5, 10)] == [0.25, 0.5, 1]
    assert findings.tables["pass_at_k_leads"]["estimate"].tolist() == [0.25, 0.5, 1, 0.5, 1, 1]


def test_a_control_lens_interval_includes_the_variation_between_draws_and_token_pairs():
    lengths = {"jacobian": [1], "logit": [1], "permuted": [2] * 4, "random": [1, 1, 3, 3]}
    points = pd.DataFrame(
        {"kind": kind, "lens": lens, "draw": draw, "prompt": prompt, "pair": pair}
        | {"layer": layer, "x": layer * length * (1 + pair), "y": 0.0}
        for lens, by_draw in lengths.items()
        for draw, length in enumerate(by_draw)
        for kind, pair in [("concepts", 0), *product(["random tokens"], range(3))]
        for prompt, layer in product("abc", (0, 1))
    )
    rows = {"concept_pairs": pd.DataFrame({"usable": [True]}), "points": points}
    table = score(rows, make_settings("paths")).tables["path_lengths"]
    table = table.set_index(["kind", "lens"])[["low", "estimate", "high"]]
    assert list(table.loc["concepts", "permuted"]) == pytest.approx([2, 2, 2])
    low, estimate, high = table.loc["concepts", "random"]
    assert low < 1 and estimate == 2 and high > 3
    low, estimate, high = table.loc["random tokens", "logit"]
    assert low < 1 and estimate == 2 and high > 3


def test_only_one_control_lens_is_stored_and_published_reads_one_draw(lab, model, lens):
    def list_artifacts():
        return {artifact.id for artifact in lab.artifacts()}

    options = {"lens": lens, "parts": ["pass"], "seed": 5, "progress": False}
    before = list_artifacts()
    study = sx.studies.readout(lab, model, QUESTIONS, **options)
    assert list_artifacts() - before == {lens.random_control(5, temporary=True).artifact}
    draw_counts = study.rows["intermediates"].groupby("lens")["draw"].nunique()
    assert draw_counts.to_dict() == {"jacobian": 1, "logit": 1, "random": 10, "permuted": 10}

    rows = sx.studies.readout(lab, model, QUESTIONS, published=True, **options).rows
    rows = rows["intermediates"].query("lens == 'permuted' and prompt == '0'")
    readout = sx.LensReadout(lens=lens.permuted_control(5), top_k=0, tokens=["Italy"])
    experiment = sx.Experiment(model=model, prompts=[QUESTIONS[0]["text"]], measures=[readout])
    expected = lab.run(experiment, progress=False)["lens"]
    assert list(rows["rank"]) == list(expected["rank"])
    assert list(rows["token_id"]) == list(expected["token_id"])


def test_a_band_has_each_correct_items_mean_and_maximum_normalised_difference():
    logits = {  # (right, wrong) at layers 0–3
        "0": [(0, 0), (3, 1), (-1, 1), (1, 1)],
        "1": [(0, 0), (-3, -1), (2, 0), (1, 1)],
        "2": [(9, 0)] * 4,
    }
    readings = pd.DataFrame(
        {"prompt": p, "lens": lens, "layer": i, "token_id": t, "logit": pair[t] * sign}
        for p, by_layer in logits.items()
        for i, pair in enumerate(by_layer)
        for t in (1, 0)
        for lens, sign in zip(LENSES, (1.0, -1.0), strict=False)
    )
    items = pd.DataFrame({"prompt": list(logits), "right": list("abc"), "correct": [1, 1, 0]})
    items = items.assign(wrong="z", right_id=0, wrong_id=1, usable=True).astype({"correct": bool})
    numbers = score({"forms": items, "form_logits": readings}, make_settings("forms")).numbers
    assert numbers == pytest.approx(
        {"form_mean_jacobian": 0, "form_max_jacobian": 0.75, "form_mean_logit": 0}
        | {"form_max_logit": 0.75}
    )
    readings.loc[readings["layer"] == 1, "logit"] = 1.0
    numbers = score(
        {"forms": items.head(1), "form_logits": readings}, make_settings("forms")
    ).numbers
    assert list(numbers.values()) == pytest.approx([-0.5, 0.5, 0, 1])


def test_the_probe_minimises_summed_cross_entropy_plus_the_squared_weights():
    rng = np.random.default_rng(0)
    plural, folds = np.arange(40) % 2 == 1, np.arange(40) // 8
    features = rng.normal(size=(40, 3)) * [1, 5, 0] + plural[:, None] * [1, 2, 0] + 7
    expected = np.empty(40)
    for fold in range(5):
        train = folds != fold
        x = (features - features[train].mean(0)) / (features[train].std(0) + 1e-6)

        def compute_loss(w, x=x[train], sign=2 * plural[train] - 1):
            return np.logaddexp(0, -sign * (x @ w[1:] + w[0])).sum() + w[1:] @ w[1:]

        w = minimize(compute_loss, np.zeros(4)).x
        expected[~train] = x[~train] @ w[1:] + w[0]
    scores = number_probe.compute_held_out_scores(features, plural, folds)
    assert scores == pytest.approx(expected, abs=1e-4)
    tied = scores.round()
    assert number_probe.compute_auc_terms(tied, plural).mean() == pytest.approx(
        roc_auc_score(plural, tied)
    )


def test_selectivity_is_high_only_for_a_lens_whose_logits_encode_number():
    rng = np.random.default_rng(0)
    row = np.arange(200)
    items = pd.DataFrame({"prompt": row.astype(str), "noun": row // 2, "plural": row % 2 == 1})
    items["fold"] = items["noun"] % 5
    features = pd.concat(
        items[["prompt"]].assign(
            band="workspace",
            lens=lens,
            token_id=t,
            logit=rng.normal(size=200) + 100 * items["plural"] * (lens == "jacobian" and t == 0),
        )
        for lens in LENSES[:2]
        for t in range(20)
    )
    numbers = score({"subjects": items, "features": features}, make_settings("number")).numbers
    assert numbers["probe_auc_jacobian"] == 1
    assert numbers["probe_selectivity_jacobian"] == pytest.approx(
        1 - numbers["probe_shuffled_jacobian"]
    )
    assert numbers["probe_selectivity_jacobian"] > 0.3 > abs(numbers["probe_selectivity_logit"])


def test_a_path_is_summed_in_the_order_of_layers():
    points = pd.DataFrame({"layer": [2, 0, 1], "x": [3.0, 0, 3], "y": [0.0, 0, 4]})
    points = points.assign(kind="concepts", lens="logit", draw=0, prompt="0", pair=0)
    assert concept_planes.compute_path_lengths(points)["length"].tolist() == [9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": ["path"]}, 'parts: there is none named "path"; did you mean'),
        ({"parts": ["pass"], "nouns": NOUNS}, 'nouns: only the part "number" reads it'),
        ({"nouns": NOUNS[:4]}, "nouns: 4 cannot fill 5 folds"),
        ({"frames": ["The dog"]}, "frames: .* with {} for the noun"),
        ({"ks": [0]}, "ks: "),
        ({"random_pairs": 0}, "random_pairs: "),
    ],
)
def test_bad_options_are_refused_before_the_model_loads(lab, options, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        sx.studies.readout(lab, "no/such-model", **options)
