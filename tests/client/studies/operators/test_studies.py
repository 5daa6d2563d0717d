"""The operator studies on a tiny model, compared with reference hooks and NumPy."""

from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles

import stereotax as sx
from stereotax.studies.operators import dose_findings
from stereotax.studies.scoring import get_row, select_rows
from stereotax_worker.tensor_ops.rng import create_generator
from tests.reference.model import Hooks, PlainModel

OPERATORS = ("capital", "city", "river")
ANSWERS = {
    "Italy": ("Rome", "red", "red"),
    "Japan": ("Tokyo", "cat", "dog"),
    "France": ("Paris", "blue", "mat"),
    "Spain": ("Madrid", "Italy", "legs"),
}
OPERANDS = tuple(ANSWERS)
GRID = [
    {"operand": o, "operator": k, "answer": answer, "template": "The {op} of {a} is", "frame": "a"}
    for o, answers in ANSWERS.items()
    for k, answer in zip(OPERATORS, answers, strict=True)
]
PAIRS = list(permutations(range(3), 2))
BAND, MIDDLE = [3, 4, 5, 6], 5
RUN_OPTIONS = {"data": GRID, "progress": False}


class Reference:
    """The grid on the reference model. Operands and operators are indices."""

    def __init__(self, model):
        self.model = PlainModel(model)
        passes = [[self.model.run(self.get_prompt_ids(o, k)) for k in range(3)] for o in range(4)]
        self.all_states = np.array(
            [[[p.states["resid", i] for i in range(8)] for p in row] for row in passes]
        )
        self.H = self.all_states[:, :, :, -1]
        self.mean = self.H.mean(axis=(0, 1))
        self.a, self.b = self.H.mean(axis=1) - self.mean, self.H.mean(axis=0) - self.mean

    def get_prompt_ids(self, o, k):
        return self.model.tokenizer(f"The {OPERATORS[k]} of {OPERANDS[o]} is")["input_ids"]

    def get_answer_id(self, o, k):
        text = " " + ANSWERS[OPERANDS[o]][k]
        (token,) = self.model.tokenizer(text, add_special_tokens=False)["input_ids"]
        return token

    def list_operands(self, s, t):
        return [o for o in range(4) if self.get_answer_id(o, s) != self.get_answer_id(o, t)]

    def compute_logits(self, ids, vectors, rows=slice(None), keep=1):
        """Return the logits with `vectors` by layer added at `rows`; `keep=0` replaces instead."""
        hooks = Hooks()
        for layer, vector in vectors.items():
            hooks.changes["resid", layer].append(
                lambda state, v=vector: state[rows].mul_(keep).add_(torch.tensor(v))
            )
        return self.model.run(ids, hooks).logits

    def compute_margin(self, o, s, t, vectors, **options):
        logits = self.compute_logits(self.get_prompt_ids(o, s), vectors, **options)[-1]
        return float(logits[self.get_answer_id(o, t)] - logits[self.get_answer_id(o, s)])

    def compute_contrast(self, delta, layers, alpha):
        """`delta(s, t)` is [layers, width]. Each cell's control is added with both signs."""
        means = []
        for s, t in PAIRS:
            swap, gaps = delta(s, t), []
            for o in self.list_operands(s, t):
                key = "vector", 0, 0, f"{o}-{o}-{s}-{t}"
                noise = np.array(
                    [create_generator(*key, i, -1).standard_normal(32) for i in layers]
                )
                noise *= np.linalg.norm(swap) / np.linalg.norm(noise)
                edits = [dict(zip(layers, alpha * v, strict=True)) for v in (swap, noise, -noise)]
                gaps.append([self.compute_margin(o, s, t, edit) for edit in edits])
            means.append(np.mean(np.array(gaps) @ [1, -0.5, -0.5]))
        return np.mean(means)

    def get_answer_directions(self, k):
        """Return operator k's answer tokens and directions, without the operand " Italy"."""
        tokens = sorted({self.get_answer_id(o, k) for o in range(4)} - {self.get_answer_id(3, 1)})
        return tokens, (self.model.gain * self.model.unembedding[tokens]).numpy()


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


def get_cell(rows, o, s, t, **labels):
    names = {"operand": OPERANDS[o], "source": OPERATORS[s], "target": OPERATORS[t]}
    ((_, row),) = select_rows(rows, **names, **labels).iterrows()
    return row


def approx(value):
    return pytest.approx(value, abs=2e-4)


def test_factorize_equals_reference_algebra_on_states_and_on_every_logit(
    lab, model, lens, reference
):
    study = sx.studies.factorize(lab, model, lens=lens, **RUN_OPTIONS)
    numbers, matrices = study.summary["numbers"], lens.matrices()
    for name, states in (
        ("query", reference.H[:, :, MIDDLE]),
        ("entity", reference.all_states[:, :, MIDDLE, -2]),
        ("lens_query", reference.H[:, :, MIDDLE] @ matrices[MIDDLE].T),
    ):
        share = states.mean(axis=0).var(axis=0).sum() / states.var(axis=(0, 1)).sum()
        assert numbers[f"{name}_operator_share"] == approx(share)
    angles = subspace_angles(reference.a[:-1, MIDDLE].T, reference.b[:-1, MIDDLE].T)
    assert numbers["principal_angles"] == pytest.approx(np.degrees(angles[::-1]), abs=1e-2)
    sizes = np.linalg.svd(reference.b[:, BAND].reshape(3, -1), compute_uv=False)
    assert numbers["collinearity"] == approx(sizes[0] ** 2 / np.sum(sizes**2))
    for name, get_matrix in ("logit", lambda i: np.eye(32)), ("given", matrices.get):
        read = [
            reference.model.norm(torch.tensor(reference.H[:, :, i] @ get_matrix(i).T)) for i in BAND
        ]
        logits = (torch.stack(read) @ reference.model.unembedding.T).mean(dim=(0, 1))
        unit = torch.nn.functional.normalize(logits - logits.mean(dim=0))
        mean = (unit @ unit.T).abs().triu(1).sum() / 3
        assert numbers[f"{name}_lens_readout_cosine"] == approx(float(mean))


def test_swap_contrast_and_held_out_margins_equal_reference_hooks(lab, model, reference, reloaded):
    second_frame = [row | {"template": "What {op} of {a} is", "frame": "b"} for row in GRID]
    study = reloaded(sx.studies.swap(lab, model, GRID + second_frame, splits=1, progress=False))
    expected = reference.compute_contrast(
        lambda s, t: (reference.b[t] - reference.b[s])[BAND], BAND, 1 / 4
    )
    assert study.summary["numbers"]["contrast"]["calibrated"] == approx(expected)
    assert not study.summary["interpretable"]  # a random model knows no answer
    assert len(study.tables["phrasings"]) == 2 * 4

    held_out = select_rows(study.rows["held_out"], dose="α = 4", arm="swap")
    assert set(select_rows(held_out, split="first half")["operand"]) == {"France", "Spain"}
    for split, built in ("first half", [0, 1]), ("each alone", [0, 1, 3]):
        delta = (reference.H[built, 2] - reference.H[built, 0]).mean(axis=0)
        margin = reference.compute_margin(2, 0, 2, {i: 4 * delta[i] for i in BAND})
        assert get_cell(held_out, 2, 0, 2, split=split)["margin"] == approx(margin)
        # Every split has the cell's one draw, at the norm of its own vector.
        key = "vector", 0, 0, "2-2-0-2"
        noise = np.array([create_generator(*key, i, -1).standard_normal(32) for i in BAND])
        noise *= 4 * np.linalg.norm(delta[BAND]) / np.linalg.norm(noise)
        control = get_cell(study.rows["held_out"], 2, 0, 2, split=split, dose="α = 4", sign=-1)
        assert control["margin"] == approx(
            reference.compute_margin(2, 0, 2, dict(zip(BAND, -noise, strict=True)))
        )
    same_grid = select_rows(
        study.rows["swaps"], built_on="a", tested_on="a", dose="α = 4", arm="swap"
    )
    assert len(same_grid) == 4 * 6 - 2  # Italy's city and river coincide


def test_nulls_equal_reference_hooks(lab, model, reference, reloaded):
    study = reloaded(sx.studies.nulls(lab, model, draws=1, **RUN_OPTIONS))
    early = reference.compute_contrast(
        lambda s, t: (reference.b[t] - reference.b[s])[3:6], [0, 1, 2], 1 / 3
    )
    assert study.summary["numbers"]["contrast"]["calibrated"]["wrong layer"] == approx(early)

    rows = select_rows(study.rows["nulls"], dose="α = 4", arm="swap")
    delta, third = reference.b[1] - reference.b[0], reference.b[2] - reference.b[0]
    third *= np.linalg.norm(delta, axis=1, keepdims=True) / np.linalg.norm(third, axis=1)[:, None]
    margin = reference.compute_margin(1, 0, 1, {i: 4 * third[i] for i in BAND})
    assert get_cell(rows, 1, 0, 1, null="other relation")["margin"] == approx(margin)

    shuffled = select_rows(rows, null="shuffled answers")
    assert (shuffled["answer_of"] != shuffled["operand"]).all()
    row = get_cell(shuffled, 1, 0, 1)
    logits = reference.compute_logits(
        reference.get_prompt_ids(1, 0), {i: 4 * delta[i] for i in BAND}
    )[-1]
    other = reference.get_answer_id(OPERANDS.index(row["answer_of"]), 1)
    assert row["margin"] == approx(float(logits[other] - logits[reference.get_answer_id(1, 0)]))


def test_layer_sweep_edits_each_layer_alone_and_published_leads_with_4(lab, model, reference):
    study = sx.studies.layer_sweep(lab, model, published=True, **RUN_OPTIONS)
    assert study.settings["doses"] == ["α = 4", "calibrated"]
    assert study.settings["layers"]["swept"] == list(range(7))
    row = get_cell(study.rows["swaps"], 3, 2, 0, layer=2, dose="calibrated", arm="swap")
    assert row["margin"] == approx(
        reference.compute_margin(3, 2, 0, {2: (reference.b[0] - reference.b[2])[2]})
    )
    assert len(study.figures["layers"].axes) == 4
    cells = (
        select_rows(study.rows["swaps"], layer=2, dose="calibrated").groupby("arm")["margin"].mean()
    )
    contrast = get_row(study.tables["causal"], layer=2, dose="calibrated")["estimate"]
    assert contrast == approx(cells["swap"] - cells["random"])  # over cells, though pairs differ


def test_composed_patches_and_their_texts_equal_reference_hooks(lab, model, reference, reloaded):
    study = reloaded(sx.studies.compose(lab, model, **RUN_OPTIONS))
    rows, H, margin_changes = study.rows["patches"], reference.H, []
    patch = {"rows": slice(5, 6), "keep": 0}
    for s, t in PAIRS:
        for o in reference.list_operands(s, t):
            state = reference.mean + reference.a[o] + reference.b[t]
            margin = reference.compute_margin(o, s, t, {i: state[i] for i in BAND}, **patch)
            margin_changes.append(margin - reference.compute_margin(o, s, t, {}))
    ladder = get_row(study.tables["ladder"], band="workspace", variant="composed")
    assert ladder["delta_margin"] == approx(np.mean(margin_changes))

    others = np.delete(H.reshape(12, 8, 32), 3 * 3 + 1, axis=0)
    for variant, state in {
        "operator only": H[:, 1].mean(axis=0),
        "operand only": H[3].mean(axis=0),
        "leave-one-cell-out": H[3, [0, 2]].mean(0) + H[:3, 1].mean(0) - others.mean(0),
        "held-out cell": H[3, [0, 2]].mean(0) + H[:3, 1].mean(0) - H[:3, [0, 2]].mean((0, 1)),
        "wrong operand": reference.mean + reference.a[0] + reference.b[1],
        "interaction only": H[3, 1] - reference.a[3] - reference.b[1],
        "donor": H[3, 1],
    }.items():
        row = get_cell(rows, 3, 0, 1, band="middle", variant=variant)
        assert row["margin"] == approx(
            reference.compute_margin(3, 0, 1, {MIDDLE: state[MIDDLE]}, **patch)
        )
    ids = reference.get_prompt_ids(3, 0)
    for _ in range(3):
        ids.append(
            int(reference.compute_logits(ids, {MIDDLE: H[3, 1, MIDDLE]}, **patch)[-1].argmax())
        )
    assert row["text3"] == reference.model.tokenizer.decode(ids[-3:])


def test_vocabulary_split_equals_reference_algebra(lab, model, reference, reloaded):
    study = reloaded(sx.studies.vocab_split(lab, model, draws=2, **RUN_OPTIONS))
    numbers, shares = study.summary["numbers"], []

    def project(vectors, *operators):
        span = np.vstack([reference.get_answer_directions(k)[1] for k in operators])
        return vectors @ np.linalg.pinv(span) @ span

    for s, t in PAIRS:
        delta = reference.b[t] - reference.b[s]
        part = project(delta, s, t)
        shares.append(np.sum(part[BAND] ** 2) / np.sum(delta[BAND] ** 2))
    assert numbers["energy_share"] == approx(np.mean(shares))
    assert numbers["excluded_share"] == 1 / 12  # Spain's city is "Italy"
    assert any("1 of the answers' 12 first tokens (8%)" in warning for warning in study.warnings)
    rows = study.rows["parts"]
    margin = reference.compute_margin(1, s, t, {i: 4 * part[i] for i in BAND})
    row = get_cell(rows, 1, s, t, edit="workspace/all, α = 4", part="answer part")
    assert row["margin"] == approx(margin)
    margin = reference.compute_margin(1, s, t, {MIDDLE: (delta - part)[MIDDLE]}, rows=slice(5, 6))
    assert get_cell(rows, 1, s, t, edit="middle/query, α = 1", part="rest")["margin"] == approx(
        margin
    )
    state = reference.mean + reference.a[1] + project(reference.b[t], t)
    margin = reference.compute_margin(
        1, s, t, {i: state[i] for i in BAND}, rows=slice(5, 6), keep=0
    )
    row = get_cell(rows, 1, s, t, edit="workspace/query, patched", part="answer part")
    assert row["margin"] == approx(margin)

    def read(states):
        return (reference.model.norm(torch.tensor(states)) @ reference.model.unembedding.T).numpy()

    change = read(reference.H[:, :, MIDDLE]) - read((reference.H - reference.b)[:, :, MIDDLE])
    matrix = np.array(
        [change[:, :, reference.get_answer_directions(j)[0]].mean(axis=(0, 2)) for j in range(3)]
    )
    on = np.eye(3, dtype=bool)
    assert numbers["diagonal_contrast"] == approx(matrix[on].mean() - matrix[~on].mean())

    assert study.settings["marker"] == ["city", "river", "capital"]
    m = reference.H[0, 1] - reference.H[0, 2]
    margin_changes = [
        sign
        * (
            reference.compute_margin(o, s, t, {i: -2 * m[i] for i in BAND})
            - reference.compute_margin(o, s, t, {})
        )
        for o in (1, 2, 3)
        for s, t, sign in ((2, 1, 1), (1, 2, -1))
    ]
    row = get_row(study.tables["marker"], test="held out", arm="marker", alpha=-2)
    assert row["estimate"] == approx(np.mean(margin_changes))


def test_dose_edits_the_right_sites_and_measures_both_kls(lab, model, reference, reloaded):
    corpus = ["The cat sat on the mat"]
    study = reloaded(sx.studies.dose(lab, model, corpus=corpus, quick=True, **RUN_OPTIONS))
    b = reference.H[:3].mean(axis=0)  # a quick run has three operands

    def kl(ids, vectors, **options):
        p, q = (reference.compute_logits(ids, v, **options).log_softmax(1) for v in ({}, vectors))
        return (p.exp() * (p - q)).sum(dim=1).numpy()

    half = {i: (b[1] - b[0])[i] / 2 for i in (4, 5)}
    row = get_cell(study.rows["swaps"], 1, 0, 1, band="half", positions="entity", alpha=0.5)
    assert row["margin"] == approx(reference.compute_margin(1, 0, 1, half, rows=slice(4, 5)))
    assert row["kl"] == approx(kl(reference.get_prompt_ids(1, 0), half, rows=slice(4, 5))[-1])

    # Of its 16 cells, only Japan's capital → river now says the target unedited, and late.
    clean = study.rows["clean"].assign(text3="no", text8="no")
    clean.loc[clean.eval("operand == 'Japan' and operator == 'capital'"), "text8"] = "a dog"
    numbers = dose_findings.score(study.rows | {"clean": clean}, study.settings).numbers
    assert (numbers["unedited_says_target"], numbers["unedited_says_target_in_8"]) == (0, 1 / 16)

    ids = reference.model.tokenizer(corpus[0])["input_ids"]
    edits = [{MIDDLE: 4 * (b[t] - b[s])[MIDDLE]} for s, t in PAIRS[:3]]
    kls = np.array([kl(ids, edit, rows=slice(-1, None)) for edit in edits])
    row = get_row(study.tables["positions"], dose="α = 4", band="middle", positions="query")
    assert (row["off_task_kl"], row["undiluted_kl"]) == (
        approx(kls.mean()),
        approx(kls[:, -1].mean()),
    )


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_states_are_unembedded_without_the_cap_under_either_norm(lab, tiny_model, family):
    from stereotax.studies import unembedding

    model = tiny_model(family)
    bench, reference = sx.studies.Bench("test", lab, model, progress=False), PlainModel(model)
    states = np.random.default_rng(0).standard_normal((2, 32)) + 0.5
    logits = (reference.norm(torch.tensor(states)) @ reference.unembedding.T).numpy()
    expected = logits[0] - logits[1]
    change = [1, -1] @ unembedding.normalize_states(states, bench.info)
    assert unembedding.fetch_token_directions(bench, [7, 9]) @ change == approx(expected[[7, 9]])
    (read,) = unembedding.compute_logit_directions(bench, change[None])
    assert read / np.linalg.norm(read) == approx(expected / np.linalg.norm(expected))


def test_a_soft_capped_model_has_its_readout_geometry(lab, tiny_model):
    study = sx.studies.factorize(lab, tiny_model("gemma2"), **RUN_OPTIONS)
    assert len(study.tables["readout"]) == 3


def test_margins_read_the_first_differing_token_and_name_answers_that_have_none(
    lab, model, reference
):
    answers = {"Italy": ("12", "13"), "Japan": ("red", "red cat")}
    grid = [
        {"operand": o, "operator": k, "answer": answer, "template": "The {op} of {a} is"}
        for o, operand_answers in answers.items()
        for k, answer in zip(OPERATORS, operand_answers, strict=False)
    ]
    study = sx.studies.compose(lab, model, grid, progress=False)
    assert any('"red" and "red cat"' in warning for warning in study.warnings)
    rows = study.rows["patches"]
    assert set(rows["operand"]) == {"Italy"}
    space, ten, two = reference.model.tokenizer(" 12", add_special_tokens=False)["input_ids"]
    logits = reference.compute_logits([*reference.get_prompt_ids(0, 0), space, ten], {})[-1]
    three = reference.model.tokenizer.convert_tokens_to_ids("3")
    row = get_cell(rows, 0, 0, 1, band="middle", variant="donor")
    assert row["clean_margin"] == approx(float(logits[three] - logits[two]))


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        ("swap", {"alpha": 0}, "alpha"),
        ("swap", {"splits": 0}, "splits"),
        ("nulls", {"draws": 0}, "draws"),
        ("vocab_split", {"marker": ["city", "rivr"]}, 'did you mean "river"'),
        ("vocab_split", {"marker": ["city", "capital"]}, "no operand has the same answer"),
    ],
)
def test_invalid_options_are_named(lab, model, study, options, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        getattr(sx.studies, study)(lab, model, **RUN_OPTIONS, **options)
