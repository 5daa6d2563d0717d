"""Random vectors, resampled lesions and sampled text. Draws are recovered by capturing them."""

from collections import Counter

import numpy as np
import pytest

from tests.reference.cell import compute_reference_states
from tests.tiny import LAYERS, WIDTH
from tests.worker.comparison import TOLERANCE, assert_matches, get_tables
from tests.worker.specs import (
    EVERY_MEASURE,
    EVERY_STATE,
    ITALY,
    JAPAN,
    LONG,
    PROMPTS,
    get_states,
    make_vector,
    patch,
    select_rows,
    steer,
)

REFERENCE = ["The cat sat on the mat", "A spider has eight legs"]
SAMPLING = {"kind": "generate", "temperature": 1.0, "max_new_tokens": 6, "samples": 3}


def random_vector(**fields):
    return {"kind": "random", **fields}


def count_distinct_rows(array):
    return len(np.unique(array.reshape(-1, array.shape[-1]).round(3), axis=0))


@pytest.fixture
def capture_vector(run):
    """A vector's values on two prompts of five tokens: [prompt, layer, position, width]."""

    def capture_vector(vector, layers="all", **fields):
        edits = [patch(layers=layers, positions="prompt", vector=vector)]
        capture = {**EVERY_STATE, "layers": layers}
        result = run("qwen3", [ITALY, JAPAN], [capture], {"drawn": edits}, **fields)
        return get_states(result).reshape(2, -1, 5, WIDTH)

    return capture_vector


@pytest.mark.parametrize(("per", "draw_count"), [("layer", 1), ("prompt", 2), ("position", 10)])
def test_per_sets_how_often_a_vector_is_capture_vector(per, draw_count, capture_vector):
    vectors = capture_vector(random_vector(per=per))
    assert count_distinct_rows(vectors) == LAYERS * draw_count
    assert count_distinct_rows(vectors[0, 0]) == (5 if per == "position" else 1)


@pytest.mark.parametrize(("fields", "std"), [({}, 1), ({"std": 0.25}, 0.25)])
def test_coordinates_are_gaussian_with_the_given_deviation(fields, std, capture_vector):
    standard = capture_vector(random_vector(per="position", **fields)).ravel() / std
    assert abs(standard.mean()) < 0.1
    assert abs(standard.std() - 1) < 0.07
    assert abs((standard**4).mean() - 3) < 0.8


def test_seeds_and_names_fix_the_draw(capture_vector):
    named = {"a": random_vector(), "b": random_vector(), "c": random_vector(seed=5)}
    draws = [capture_vector(name, vectors=named) for name in named]
    draws += [
        capture_vector(random_vector()),
        capture_vector(random_vector(), seed=1),
        capture_vector(random_vector(seed=5), seed=1),
    ]
    assert count_distinct_rows(np.stack(draws)) == len(draws) * LAYERS
    np.testing.assert_array_equal(capture_vector("a", vectors={"a": random_vector()}), draws[0])
    np.testing.assert_array_equal(capture_vector(random_vector(seed=5)), draws[2])
    np.testing.assert_array_equal(capture_vector(random_vector(seed=0)), draws[3])


def test_a_layers_draw_does_not_depend_on_the_other_layers(capture_vector):
    all_layers = capture_vector(random_vector())
    np.testing.assert_array_equal(capture_vector(random_vector(), layers=2)[:, 0], all_layers[:, 2])
    np.testing.assert_array_equal(
        capture_vector(random_vector(from_layer=2))[:, 0], all_layers[:, 2]
    )


@pytest.mark.parametrize("per", ["layer", "prompt", "position"])
@pytest.mark.parametrize("position", ["entity", None])
def test_like_matches_the_norm_at_each_layer_or_over_all(per, position, capture_vector):
    like = {"kind": "activation", "prompts": "self", "position": position}
    target, by_layer, joint, raw = (
        np.linalg.norm(capture_vector(vector), axis=-1)
        for vector in (
            like,
            random_vector(like=like, per=per),
            random_vector(like=like, per=per, norm="joint"),
            random_vector(per=per),
        )
    )
    np.testing.assert_allclose(by_layer, target, rtol=TOLERANCE)
    scale = np.linalg.norm(target, axis=1) / np.linalg.norm(raw, axis=1)
    np.testing.assert_allclose(joint, raw * scale[:, None], rtol=TOLERANCE)


def test_within_draws_fill_the_span_and_stay_in_it(capture_vector):
    span = [make_vector(1), make_vector(2), make_vector(1)]
    vectors = capture_vector(
        random_vector(within=span, per="position", like=make_vector(3))
    ).reshape(-1, WIDTH)
    basis = np.array([vector["values"] for vector in span])
    np.testing.assert_allclose(vectors @ np.linalg.pinv(basis) @ basis, vectors, atol=TOLERANCE)
    assert np.linalg.matrix_rank(vectors, tol=1e-2) == 2
    norm = np.linalg.norm(make_vector(3)["values"])
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), norm, rtol=TOLERANCE)


def test_like_matches_the_norm_over_the_edited_heads_only(run):
    like = make_vector(width=48)
    edit = steer(site="heads", heads=[3, 1], vector=random_vector(like=like))
    sizes = run("qwen3", [ITALY], [{"kind": "edit_size"}], {"noise": [edit]})["edit_size"]
    norm = np.linalg.norm(np.reshape(like["values"], (4, 12))[[1, 3]])
    np.testing.assert_allclose(sizes.delta_norm, [norm] * 5, rtol=TOLERANCE)


def test_a_random_steer_acts_as_its_recovered_values_do(capture_vector, run, run_and_compare):
    recovered = {
        "kind": "values",
        "values": dict(enumerate(capture_vector(random_vector())[0, :, 0].tolist())),
    }
    expected, actual = (
        get_tables(
            runner("qwen3", PROMPTS, EVERY_MEASURE, {"noise": [steer(layers="all", **edit)]})
        )
        for runner, edit in (
            (run_and_compare, {"vector": recovered}),
            (run, {"vector": random_vector()}),
        )
    )
    assert_matches(actual, expected)


@pytest.mark.parametrize(
    "edit",
    [
        steer(vector=random_vector(per="prompt")),
        steer(vector=random_vector(per="position")),
        {"kind": "lesion", "heads": [[1, 0]], "fill": "resample", "reference": REFERENCE},
    ],
    ids=["per prompt", "per position", "resample"],
)
def test_a_cells_draws_do_not_depend_on_the_other_cells(edit, run, create_lab):
    measures = [*EVERY_MEASURE, {**SAMPLING, "name": "sampled"}]
    alone = run("gemma2", [JAPAN], measures, {"noisy": [edit]})
    conditions = {"other": [steer()], "both": [steer(layers=0), edit], "noisy": [edit]}
    duplicate = {**JAPAN, "id": "duplicate"}
    in_sweep = run(
        "gemma2", [duplicate, *PROMPTS], measures, conditions, lab=create_lab(memory_budget=200_000)
    )
    same_cell = {
        name: [row for row in table if (row["prompt"], row["condition"]) == ("japan", "noisy")]
        for name, table in get_tables(in_sweep).items()
    }
    assert_matches(same_cell, get_tables(alone))


def test_a_position_gets_the_same_draw_generated_forced_or_selected_alone(run):
    noise = patch(positions="all", vector=random_vector(per="position"))
    read = {"kind": "capture", "layers": 1, "positions": "all"}
    measures = [
        {"kind": "generate", "max_new_tokens": 3, "ignore_eos": True},
        {**read, "name": "generated", "continuation": "generate"},
        {**read, "name": "forced", "continuation": "three"},
    ]
    prompt = {**ITALY, "answers": {"three": [7, 8, 9]}}
    result = run("qwen3", [prompt], measures, {"all": [noise], "one": [{**noise, "positions": 3}]})
    generated = get_states(result, "generated", condition="all")
    assert count_distinct_rows(generated) == 8
    np.testing.assert_array_equal(get_states(result, "forced", condition="all"), generated)
    np.testing.assert_array_equal(get_states(result, "forced", condition="one")[3], generated[3])


def test_resample_sets_all_units_to_one_reference_token_for_each_position(run, reference_model):
    units = {"heads": [[0, 1], [2, 3]], "neurons": [[1, 5], [1, 40]]}
    lesion = {"kind": "lesion", **units, "fill": "resample", "reference": REFERENCE}
    read = {**EVERY_STATE, "continuation": "target"}
    measures = [{**read, "name": site, "site": site} for site in units]
    model = reference_model("qwen3")
    lesioned = [
        ("heads", 0, model.get_head_columns([1])),
        ("heads", 2, model.get_head_columns([3])),
        ("neurons", 1, [5, 40]),
    ]
    tokens = compute_reference_states(model, REFERENCE)
    reference_rows = np.hstack(
        [tokens[site, layer][:, columns] for site, layer, columns in lesioned]
    )

    def find_sampled_tokens(seed):
        result = run("qwen3", [LONG], measures, {"resampled": [lesion]}, seed=seed)
        filled = np.hstack(
            [get_states(result, site, layer=layer)[:, columns] for site, layer, columns in lesioned]
        )
        distances = np.abs(filled[:, None] - reference_rows[None]).max(-1)
        assert distances.min(1).max() < TOLERANCE
        return distances.argmin(1).tolist()

    assert set(find_sampled_tokens(0)) == set(range(len(reference_rows)))
    assert find_sampled_tokens(0) != find_sampled_tokens(1)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.6, None, 1.0), (1.5, None, 0.3), (1.5, 5, 1.0), (1.5, 12, 0.5), (0.6, 10**6, 1.0)],
)
def test_sampled_tokens_follow_the_tempered_and_truncated_distribution(
    temperature, top_k, top_p, run, reference_model
):
    model, count = reference_model("gemma2"), 1000
    logits = model.run(model.tokenizer.encode(ITALY["text"])).logits[-1]
    probabilities, order = (logits / temperature).softmax(-1).sort(descending=True)
    probabilities, order = probabilities[:top_k] / probabilities[:top_k].sum(), order[:top_k]
    kept = probabilities.cumsum(0) - probabilities < top_p
    probabilities = dict(
        zip(order[kept].tolist(), probabilities[kept] / probabilities[kept].sum(), strict=True)
    )
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"samples": count, "max_new_tokens": 1}
    table = run("gemma2", [ITALY], [{"kind": "generate", **options}])["generate"]

    token_counts = Counter(ids[0] for ids in table.token_ids)
    assert table["sample"].tolist() == list(range(count))
    is_truncated = top_p < 1 or len(order) < len(logits)
    assert set(token_counts) == set(probabilities) if is_truncated else len(token_counts) > 20
    for token, probability in probabilities.items():
        assert abs(token_counts[token] - count * probability) < 4 * (count * probability) ** 0.5 + 2


def test_sampling_draws_differ_by_seed_prompt_and_sample_but_not_by_condition(run):
    near_uniform = {**SAMPLING, "temperature": 50.0, "ignore_eos": True}
    conditions = {"clean": [], "perturbed": [steer(strength=1e-6)]}
    prompts = [ITALY, {**ITALY, "id": "duplicate"}]
    texts = []
    for seed in (0, 1):
        result = run("llama", prompts, [near_uniform], conditions, seed=seed)
        clean, perturbed = (
            select_rows(result, "generate", condition=c).token_ids for c in conditions
        )
        assert clean.tolist() == perturbed.tolist()
        texts += map(tuple, clean)
    assert len(set(texts)) == 2 * 2 * 3
    assert all(len(set(text)) > 3 for text in texts), "each step must use a new random number"


def test_measures_of_a_sampled_continuation_equal_those_of_its_tokens_forced(run, run_and_compare):
    reads = [
        {"kind": "lens", "positions": "all", "top_k": 2},
        {"kind": "kl", "positions": "generated"},
        {"kind": "attention", "queries": "generated", "keys": ["entity", "generated"]},
        {"kind": "edit_size"},
        {"kind": "capture", "positions": "generated", "reduce": "mean"},
    ]
    conditions = {"steered": [steer()]}
    measures = [SAMPLING, *({**read, "continuation": "generate"} for read in reads)]
    sampled = get_tables(run("gemma2", [ITALY], measures, conditions))
    generations = sampled.pop("generate")
    assert len(generations) == 3
    for generation in generations:
        prompt = {**ITALY, "answers": {"drawn": generation["token_ids"]}}
        measures = [{**read, "continuation": "drawn"} for read in reads]
        forced = get_tables(run_and_compare("gemma2", [prompt], measures, conditions))
        sample = {"sample": generation["sample"]}
        assert_matches(
            {
                name: [r for r in t if r["sample"] == sample["sample"]]
                for name, t in sampled.items()
            },
            {name: [{**row, **sample} for row in table] for name, table in forced.items()},
        )
