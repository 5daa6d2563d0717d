"""When a sequence stops generating, and that the rest of its batch is unaffected."""

import numpy as np
import pytest

from stereotax_worker.engine import kv_cache
from tests.tiny import CONTEXT, END, EOS
from tests.worker.specs import (
    FIRST_TOKEN,
    ITALY,
    JAPAN,
    PROMPTS,
    knockout,
    patch,
    select_rows,
    steer,
)

FAMILY = "llama"
GENERATED_KL = {"kind": "kl", "positions": "generated", "continuation": "generate"}


def force_token(token, positions):
    """An edit that makes `token` the prediction at `positions`."""
    direction = {"kind": "token", "token": token}
    return patch(layers=-1, positions=positions, vector=direction)


@pytest.mark.parametrize("token", [EOS, END])
def test_an_eos_token_is_in_the_ids_but_not_the_text(token, run_and_compare, reference_model):
    eos_id = reference_model(FAMILY).tokenizer.convert_tokens_to_ids(token)
    conditions = {
        "first": [force_token(eos_id, "last")],
        "second": [force_token("cat", "last"), force_token(eos_id, "generated")],
        "never": [force_token("dog", "all")],
    }
    measures = [{"kind": "generate", "max_new_tokens": 4}, GENERATED_KL]
    table = select_rows(
        run_and_compare(FAMILY, PROMPTS, measures, conditions), "generate", prompt="japan"
    )
    assert table.text.tolist() == ["", " cat", " dog" * 4]
    assert table.finish.tolist() == ["eos", "eos", "length"]
    assert [ids.count(eos_id) for ids in table.token_ids] == [1, 1, 0]


def test_ignore_eos_runs_to_the_full_length(run_and_compare, reference_model):
    eos_id = reference_model(FAMILY).tokenizer.eos_token_id
    generate = {"kind": "generate", "max_new_tokens": 3, "ignore_eos": True}
    conditions = {"forced": [force_token(eos_id, "all")]}
    table = run_and_compare(FAMILY, [ITALY], [generate], conditions)["generate"]
    assert (table.token_ids[0], table.finish[0]) == ([eos_id] * 3, "length")


@pytest.mark.parametrize(
    ("stop", "text", "token_count"),
    [
        (" cat", "", 1),
        ("og", " cat d", 2),
        ("t dog d", " ca", 3),
        (["g", "d"], " cat ", 2),
        ("dog dog dog", " cat ", 4),
    ],
)
def test_a_stop_string_truncates_the_text_and_keeps_the_token_that_completes_it(
    stop, text, token_count, run_and_compare
):
    conditions = {
        "forced": [force_token("cat", "last"), force_token("dog", "generated")],
        "other": [steer()],
    }
    measures = [{"kind": "generate", "max_new_tokens": 4, "stop": stop}, GENERATED_KL]
    row = run_and_compare(FAMILY, [ITALY, JAPAN], measures, conditions)["generate"].iloc[0]
    assert (row.text, len(row.token_ids), row.finish) == (text, token_count, "stop")


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_a_generation_may_fill_the_context_exactly(family, run_and_compare):
    prompt = {"token_ids": list(range(10, 10 + CONTEXT - 3))}
    measures = [{"kind": "generate", "max_new_tokens": 3, "ignore_eos": True}, GENERATED_KL]
    result = run_and_compare(family, [prompt], measures, {"steered": [steer()]})
    assert result["kl"].position.max() == CONTEXT - 1


def test_an_id_that_the_tokenizer_lacks_can_be_generated_and_read(run_and_compare, reference_model):
    padding_id = len(reference_model("qwen3").tokenizer) + 1
    measures = [{"kind": "generate", "max_new_tokens": 2}, {"kind": "lens", "layers": -1}]
    result = run_and_compare(
        "qwen3", [ITALY], measures, {"forced": [force_token(padding_id, "all")]}
    )
    assert result["generate"].token_ids[0] == [padding_id, padding_id]
    assert result["lens"].token_id[0] == padding_id


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_stop_string_may_end_in_a_character_of_several_tokens(family, run, reference_model):
    tokenizer = reference_model(family).tokenizer
    first_id, second_id = tokenizer("é", add_special_tokens=False).input_ids[-2:]
    conditions = {"accent": [force_token(first_id, "last"), force_token(second_id, "generated")]}
    measures = [{"kind": "generate", "max_new_tokens": 4, "stop": "é"}]
    row = run(family, [ITALY], measures, conditions)["generate"].iloc[0]
    assert (row.text, row.token_ids, row.finish) == ("", [first_id, second_id], "stop")


@pytest.mark.parametrize(("family", "seed"), [("llama", 0), ("gemma2", 1), ("qwen2", 2)])
def test_sequences_with_different_prefixes_and_stop_times_match_the_reference(
    family, seed, run_and_compare
):
    rng = np.random.default_rng(seed)
    prefix = rng.integers(10, 200, 90).tolist()
    lengths = [(90, 1), (90, 0), (90, 3), (90, 2), (60, 1), (20, 30), (0, 2), (0, 9)]
    prompts = [
        {
            "token_ids": prefix[:prefix_length] + rng.integers(10, 200, suffix_length).tolist(),
            "spans": {"entity": {"tokens": [0, 1]}},
        }
        for prefix_length, suffix_length in lengths
    ]
    conditions = {"clean": [], "knockout": [knockout(heads=[2])], "last": [steer(positions="last")]}
    measures = [
        {"kind": "generate", "max_new_tokens": 7, "stop": list("abcdefghijklmnopqrst")},
        GENERATED_KL,
        {"kind": "attention", "keys": "entity", "queries": "generated", "continuation": "generate"},
    ]
    table = run_and_compare(family, prompts, measures, conditions)["generate"]
    assert table.token_ids.map(len).nunique() > 2


@pytest.mark.parametrize("short_length", [1, 2])
def test_short_generations_do_not_get_the_kv_cache_capacity_of_a_long_one(
    short_length, run, monkeypatch
):
    capacities = []

    class RecordingCacheGroup(kv_cache.KVCacheGroup):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            keys, _ = self.layers[0]
            capacities.append(keys.untyped_storage().nbytes() // keys[0, :, 0].nbytes)

    run("llama", [ITALY], FIRST_TOKEN)  # loading the model may create caches too
    monkeypatch.setattr(kv_cache, "KVCacheGroup", RecordingCacheGroup)
    long = {"kind": "generate", "ignore_eos": True, "name": "long", "max_new_tokens": 50}
    short = {"name": "short", "max_new_tokens": short_length, "samples": 40, "temperature": 1}
    run("llama", [{"token_ids": list(range(5, 155))}], [long, long | short])
    # The last generated token is never an input, so it has no key.
    assert 150 + 49 <= sum(capacities) <= 2 * 150 + 49 + 40


@pytest.mark.parametrize(
    "measure",
    [
        {"kind": "lens", "positions": "generated", "top_k": 1},
        {"kind": "attention", "queries": ["last", "generated"], "keys": 0},
    ],
    ids=lambda measure: measure["kind"],
)
def test_generated_positions_default_to_the_generate_measure(measure, run):
    generate = {"kind": "generate", "max_new_tokens": 3, "temperature": 1.0, "samples": 2}
    named = {**measure, "name": "named", "continuation": "generate"}
    result = run("llama", ["The cat sat on"], [generate, measure, named])
    assert set(result["named"]["sample"]) == {0, 1}
    assert result[measure["kind"]].equals(result["named"])
