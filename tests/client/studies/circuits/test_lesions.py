"""`lesion`, `induction` and `criticality` against plain hooks."""

from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import gmean

import stereotax as sx
from stereotax.studies import Bench
from stereotax.studies.circuits import induction, units
from stereotax.studies.circuits.corpus import split_corpus
from stereotax_data.grids import load_grid
from stereotax_data.passages import load_symbolic_prompts
from tests.reference.model import Hooks, PlainModel

CORPUS = [
    "The cat sat on the mat in Rome",
    "The red dog ran to the river and the spider has two legs",
    "The capital of Japan is Tokyo and the capital of Spain is Madrid",
    "The blue cat says one",
]
GRID = [
    {"operand": operand, "operator": operator, "answer": answer}
    | {"template": "The {operator} of {operand} in Rome is"}
    for operand, answers in {
        "Italy": "Rome one",
        "Japan": "Tokyo two",
        "Spain": "Madrid red",
    }.items()
    for operator, answer in zip(("capital", "river"), answers.split(), strict=True)
]
CONTROLS = ["random", "layer", "magnitude"]
QUICK = {"quick": True, "progress": False}


@pytest.fixture(scope="module")
def plain(tiny_model):
    return PlainModel(tiny_model("llama"))


@pytest.fixture(scope="module")
def study(lab, tiny_model):
    sizes = {"heads": [3], "neurons": [10], "networks": ["operand-entity"]}
    return sx.studies.lesion(lab, tiny_model("llama"), data=GRID, corpus=CORPUS, **sizes, **QUICK)


@cache
def run_reference_passages(plain):
    return [plain.run(plain.tokenizer.encode(text)) for text in CORPUS[:2]]


def build_lesion_hooks(plain, kind, lesioned_units):
    """Return hooks that set the units to their means over the first half of the corpus."""

    def set_to_mean(columns, mean, state):
        state[:, columns] = mean[columns]

    passes, hooks = run_reference_passages(plain), Hooks()
    for layer, unit in lesioned_units:
        mean = torch.cat([run.states[kind, layer] for run in passes]).mean(0)
        columns = plain.get_head_columns([unit]) if kind == "heads" else [unit]
        hooks.changes[kind, layer].append(partial(set_to_mean, columns, mean))
    return hooks


def compute_logprobs(plain, ids, hooks=None):
    return plain.run(ids, hooks).logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def compute_perplexity(plain, hooks=None, texts=CORPUS[2:]):
    logprobs = [compute_logprobs(plain, plain.tokenizer.encode(text), hooks) for text in texts]
    return float(torch.cat(logprobs).mean().neg().exp())


def compute_activity(plain, ids, kind, positions):
    """Return [layers, units], averaged over `positions`."""
    states = plain.run(ids).states
    values = torch.stack([states[kind, layer][positions] for layer in range(4)])
    return (
        (values.unflatten(-1, (4, -1)).norm(dim=-1) if kind == "heads" else values).mean(1).numpy()
    )


def compute_cohens_d(a, b):
    deviation = np.sqrt((np.var(a, 0, ddof=1) + np.var(b, 0, ddof=1)) / 2)
    return ((np.mean(a, 0) - np.mean(b, 0)) / (deviation + 1e-6)).ravel()


@pytest.mark.parametrize("kind", ["heads", "neurons"])
def test_localizers_and_a_lesions_perplexity_equal_plain_hooks(study, plain, kind):
    encode, table = plain.tokenizer.encode, study.rows[kind]
    prompts = [encode(prompt.text) for prompt in load_grid(GRID).prompts()]
    entity = np.array([compute_activity(plain, ids, kind, [4]) for ids in prompts]).reshape(
        3, 2, -1
    )
    centred = entity - entity.mean((0, 1))
    operand = 2 * (centred.mean(1) ** 2).sum(0) - 3 * (centred.mean(0) ** 2).sum(0)
    assert table["operand-entity"].to_numpy() == pytest.approx(operand, abs=1e-3)
    query = np.abs([compute_activity(plain, ids, kind, [-1]) for ids in prompts]).mean(0)
    assert table["magnitude"].to_numpy() == pytest.approx(query.ravel(), abs=1e-4)

    symbolic = [encode(text) for text in load_symbolic_prompts()[:8]]
    length = round(np.median([len(ids) for ids in symbolic]))
    sides = [encode(text)[:length] for text in CORPUS], symbolic
    text = compute_cohens_d(
        *([compute_activity(plain, ids, kind, [-1]) for ids in side] for side in sides)
    )
    assert table["text"].to_numpy() == pytest.approx(text, abs=1e-3)

    verdict = study.tables["signatures"].set_index("kind").loc[kind]
    best = [divmod(int(i), len(operand) // 4) for i in np.argsort(-operand)[: verdict["size"]]]
    ratio = compute_perplexity(plain, build_lesion_hooks(plain, kind, best)) / compute_perplexity(
        plain
    )
    assert verdict["ratio"] == pytest.approx(ratio, 1e-4) and abs(ratio - 1) > 1e-3


def test_a_lesion_study_keeps_every_generation_and_reports_that_the_model_fails(study, reloaded):
    assert list(study.rows["lesions"]["set"]) == ["targeted", *CONTROLS * 3] * 2
    assert list(study.tables["lesions"]["set"]) == ["targeted", *CONTROLS] * 2
    assert len(study.rows["generations"]) == 6 * (1 + study.rows["lesions"]["condition"].nunique())
    assert study.rows["lesions"].query("set != 'magnitude'")["condition"].is_unique
    assert "0 of 6 questions" in reloaded(study).summary["uninterpretable"][0]


def test_a_mixture_of_experts_has_only_its_heads_lesioned(lab, tiny_model):
    run = partial(
        sx.studies.lesion, lab, tiny_model("qwen3_moe"), data=GRID, corpus=CORPUS, **QUICK
    )
    study = run(networks=["text"], published=True)
    assert set(study.rows["lesions"]["kind"]) == {"heads"}
    assert list(study.rows["lesions"]["set"]) == ["targeted", *CONTROLS]
    assert any("only heads" in warning for warning in study.warnings)
    assert any("position −2, which is not the operand" in warning for warning in study.warnings)
    with pytest.raises(sx.InvalidSpec, match="mixture of experts"):
        run(neurons=[4])


def test_induction_scores_equal_plain_hooks(lab, tiny_model, plain, reloaded):
    study = sx.studies.induction(lab, tiny_model("llama"), data=CORPUS, sizes=[2], **QUICK)
    answers = study.rows["copying"].query("condition == 'clean'")
    xs, ys = (list(answers[answers["answer"] == name]["token_ids"]) for name in ("repeat", "fresh"))
    sides = [x + x for x in xs], [x + y for x, y in zip(xs, ys, strict=True)]
    last = slice(32, None)
    scores = compute_cohens_d(
        *([compute_activity(plain, ids, "heads", last) for ids in side] for side in sides)
    )
    assert study.rows["heads"]["score"].to_numpy() == pytest.approx(scores, abs=1e-3)

    hooks = build_lesion_hooks(plain, "heads", [divmod(int(i), 4) for i in np.argsort(-scores)[:2]])
    repeat, fresh = (
        np.mean([compute_logprobs(plain, i, hooks)[-32:].mean() for i in s]) for s in sides
    )
    actual = study.tables["lesions"].set_index("set").loc["targeted", "score"]
    assert actual == pytest.approx(repeat - fresh, abs=1e-4)
    assert not reloaded(study).summary["interpretable"]

    draw_scores = []
    for heads in study.rows["lesions"].query("set == 'random'")["units"]:
        hooks = build_lesion_hooks(plain, "heads", heads)
        repeat, fresh = (
            np.mean([compute_logprobs(plain, ids, hooks)[-32:].mean() for ids in side])
            for side in sides
        )
        draw_scores.append(repeat - fresh)
    actual = study.tables["lesions"].set_index("set").loc["random", "score"]
    assert len(set(draw_scores)) == 3 and actual == pytest.approx(np.mean(draw_scores), abs=1e-4)

    published, reseeded = (
        induction.score(study.rows, study.settings | {"published": True, "seed": seed}).tables
        for seed in (0, 1)
    )
    for name in ("lesions", "against_controls"):
        assert not reseeded[name]["low"].equals(published[name]["low"])


def test_induction_intervals_include_the_variation_between_draws(lab, tiny_model):
    study = sx.studies.induction(lab, tiny_model("llama"), data=CORPUS, sizes=[2], draws=4, **QUICK)
    lesions = study.rows["lesions"].assign(condition=lambda t: t["set"] + t["draw"].astype(str))
    scores = {"clean": 10, "targeted0": 1}
    scores |= {f"{role}{draw}": 6 for role in CONTROLS for draw in range(4)}
    scores |= {"random0": 10, "random1": 10, "random2": 2, "random3": 2}

    def repeat_clean_rows(name):
        clean = study.rows[name].query("condition == 'clean'")
        return pd.concat([clean.assign(condition=key) for key in scores], ignore_index=True)

    rows = {name: repeat_clean_rows(name) for name in ("loss", "arithmetic", "copying")}
    copying = rows["copying"]
    copying["logprob"] = 32.0 * copying["condition"].map(scores) * (copying["answer"] == "repeat")
    findings = induction.score(study.rows | rows | {"lesions": lesions}, study.settings)
    differences = findings.tables["against_controls"].set_index("control")
    assert list(differences["estimate"]) == pytest.approx([-5] * 3)
    assert differences.loc["layer", "high"] == pytest.approx(-5)
    assert differences.loc["random", "high"] > 0 and findings.numbers["anchored_sizes"] == []


@pytest.mark.parametrize(
    ("published", "search_texts", "test_texts", "draw_count"),
    [(False, CORPUS[2:3], CORPUS[3:], 5), (True, CORPUS[2:], CORPUS[2:], 1)],
)
def test_the_greedy_search_its_controls_and_sink_mass_equal_plain_hooks(
    lab, tiny_model, plain, reloaded, published, search_texts, test_texts, draw_count
):
    def compute_ratio(heads, texts):
        hooks = build_lesion_hooks(plain, "heads", heads)
        return compute_perplexity(plain, hooks, texts) / compute_perplexity(plain, None, texts)

    options = {"data": CORPUS, "rounds": 2, "published": published, "progress": False}
    study = reloaded(sx.studies.criticality(lab, tiny_model("llama"), **options))
    selected, heads = [], [(layer, head) for layer in range(4) for head in range(4)]
    for _ in range(2):
        selected.append(max(heads, key=lambda head: compute_ratio([*selected, head], search_texts)))
        heads.remove(selected[-1])
    numbers = study.summary["numbers"]
    assert numbers["joint_heads"] == [f"L{layer}H{head}" for layer, head in selected]
    assert numbers["joint_ratio"] == pytest.approx(compute_ratio(selected, test_texts), 1e-4)

    draws = [heads for name, heads in study.settings["controls"].items() if "2 random" in name]
    expected = gmean([compute_ratio(heads, test_texts) for heads in draws])
    actual = study.tables["joint"].set_index(["heads", "set"]).loc[(2, "random"), "ratio"]
    assert len(set(map(str, draws))) == draw_count and actual == pytest.approx(expected, 1e-4)

    rows = [plain.run(plain.tokenizer.encode(text)).attention[2][1, :, 0] for text in CORPUS]
    sink = study.tables["heads"].set_index("name").loc["L2H1", "sink"]
    assert sink == pytest.approx(float(torch.cat(rows).mean()), abs=1e-5)


def test_passages_are_truncated_by_tokens_even_past_the_context(lab, tiny_model, plain):
    texts = [" one two" * 400, " é" * 400, *CORPUS[:1], " red" * 400]
    corpus = split_corpus(Bench("cut", lab, tiny_model("llama"), quick=True), texts, 20)
    # After BOS there is room for 31 tokens, and " é" is three.
    assert corpus.reference == [" one two" * 15 + " one", " é" * 10 + " "]
    ids = [plain.tokenizer.encode(text)[:20] for text in texts[2:]]
    assert [prompt.token_ids for prompt in corpus.held_out] == ids


def test_a_localizer_deletes_its_own_capture_but_not_an_equal_earlier_one(lab, tiny_model):
    bench, prompts = Bench("own", lab, tiny_model("llama"), progress=False), [sx.Prompt(text="a")]
    bench.run(prompts=prompts, measures=[sx.Capture(site="heads")])
    before = {artifact.id for artifact in lab.artifacts()}
    for kind in ("heads", "neurons"):
        units.measure_activity(bench, prompts, kind, "last")
    assert {artifact.id for artifact in lab.artifacts()} == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("induction", {"data": CORPUS[:1]}, "corpus: it has one passage"),
        ("induction", {"sizes": [9]}, "sizes: 9 of the model's 16 heads"),
        ("lesion", {"networks": ["operator"]}, "networks: input should be 'operator-query'"),
        ("lesion", {"heads": []}, "heads: .* at least 1"),
        ("induction", {"draws": 0}, "draws: input should be greater"),
        ("criticality", {"rounds": 0}, "rounds: input should be greater"),
        ("criticality", {"tokens": 1}, "tokens: input should be greater"),
    ],
)
def test_bad_options_are_refused(lab, tiny_model, name, options, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        getattr(sx.studies, name)(lab, tiny_model("llama"), **options, **QUICK)
