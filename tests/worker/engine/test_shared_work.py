"""Nearly identical cells, whose states the planner could wrongly merge."""

import shutil
from itertools import permutations, product

import numpy as np
import pytest
import torch
import transformers

import stereotax as sx
from tests.reference import experiment as reference
from tests.reference.model import PlainModel
from tests.tiny import HEADS, LAYERS, WIDTH
from tests.worker.comparison import assert_matches, get_tables
from tests.worker.specs import ITALY, JAPAN, LONG, knockout, make_vector, patch, steer

MEASURES = [
    {"kind": "answers", "tokens": "first"},
    {"kind": "generate", "max_new_tokens": 2},
    {"kind": "capture", "layers": -1, "positions": "all", "continuation": "generate"},
]


def number_conditions(edit_lists):
    return {str(index): list(edits) for index, edits in enumerate(edit_lists)}


def test_edits_that_differ_in_one_field_are_not_merged(run_and_compare):
    head_site_fields = {"site": "heads", "vector": make_vector(width=48)}
    steers = [
        {},
        {"layers": 2},
        {"layers": [1, 2]},
        {"strength": -1},
        {"scale": "unit"},
        {"scale": "relative"},
        {"cap": 0.1},
        {"cap": 0.2},
        {"vector": make_vector(1)},
        *({"positions": positions} for positions in ("prompt", "generated", "last", -2)),
        *({"site": site} for site in ("attn_out", "mlp_out")),
        *({**head_site_fields, "site": site} for site in ("heads", "neurons")),
        *({**head_site_fields, "heads": heads} for heads in ([0], [1], [0, 1])),
    ]
    knockouts = [{}, {"keys": 0}, {"heads": [0]}, {"heads": [1]}, {"queries": "last"}]
    units = [{site: [[1, unit]]} for site in ("heads", "neurons") for unit in (0, 1)]
    edits = [
        patch(positions="all"),
        *(steer(**fields) for fields in steers),
        *(knockout(**fields) for fields in knockouts),
        *({"kind": "lesion", "fill": fill, **unit} for fill in ("zero", "mean") for unit in units),
    ]
    run_and_compare("gemma2", [ITALY], MEASURES, number_conditions([edit] for edit in edits))


def test_the_order_and_number_of_edits_at_one_site_matter(run_and_compare):
    edits = [steer(), steer(scale="relative", vector=make_vector(1)), patch(vector=make_vector(2))]
    stacks = [*permutations(edits), *product(edits, repeat=2), *([edit] for edit in edits)]
    run_and_compare("qwen3", [ITALY], [*MEASURES, {"kind": "edit_size"}], number_conditions(stacks))


@pytest.mark.parametrize("site", ["resid", "attn_out", "mlp_out", "heads", "neurons"])
def test_a_layer_by_position_patch_grid_matches(site, run_and_compare):
    donor = {"kind": "activation", "prompts": "japan"}
    grid = number_conditions(
        [patch(site=site, layers=layer, positions=position, vector=donor)]
        for layer, position in product(range(LAYERS), range(-4, 0))
    )
    measures = [{"kind": "kl"}, {"kind": "attention", "keys": "entity"}]
    run_and_compare("gemma3", [ITALY, JAPAN, LONG], measures, grid)


@pytest.mark.parametrize("budget", [None, 400_000])
def test_a_sweep_of_knockout_windows_on_a_long_prompt_matches(budget, run_and_compare, create_lab):
    windows = number_conditions(
        [knockout(layers={"start": start, "stop": stop}, heads=[head])]
        for start, stop in permutations(range(LAYERS + 1), 2)
        for head in range(HEADS)
        if start < stop
    )
    measures = [{"kind": "answers", "tokens": "first"}, {"kind": "attention", "keys": "entity"}]
    run_and_compare("qwen2", [LONG], measures, windows, lab=create_lab(memory_budget=budget))


def test_prompts_with_equal_suffixes_but_different_prefixes_are_not_merged(run_and_compare):
    prompts = [{"token_ids": list(ids)} for n in (1, 2, 4) for ids in product((70, 71), repeat=n)]
    measures = [{"kind": "capture", "layers": -1, "positions": "all"}]
    run_and_compare("llama", prompts, measures, {"clean": [], "last": [steer(positions="last")]})


def test_a_batch_that_runs_out_of_memory_is_halved_until_it_fits(run, create_lab):
    lab, oom_shapes = create_lab(), []
    conditions = number_conditions([steer(strength=strength)] for strength in range(12))
    expected = get_tables(run("qwen3", [ITALY, JAPAN], MEASURES, conditions, lab=lab))

    def raise_oom_above_30_rows(_module, args):
        if args and torch.is_tensor(args[0]) and args[0].shape[:-1].numel() > 30 * HEADS:
            oom_shapes.append(args[0].shape)
            raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(raise_oom_above_30_rows):
        actual = get_tables(run("qwen3", [ITALY, JAPAN], MEASURES, conditions, lab=lab))
    assert len(oom_shapes) > 1
    assert_matches(actual, expected)


def test_stored_rows_map_to_the_layers_given_at_upload(lab, run):
    array = np.random.default_rng(0).normal(size=(2, WIDTH)).astype(np.float32)
    stored = {"kind": "stored", "artifact": lab.upload({"v": array}, {"v": [3, 1]}), "key": "v"}
    conditions = {"patched": [patch(layers=[1, 3], vector=stored)]}
    result = run("qwen3", [ITALY], [{"kind": "capture", "layers": [1, 3]}], conditions)
    np.testing.assert_array_equal(result.array(), array[::-1])


def make_spec_with_config(source, destination, **fields):
    config = transformers.AutoConfig.from_pretrained(shutil.copytree(source, destination))
    config.update(fields)
    config.save_pretrained(destination)
    return {"model": str(destination), "prompts": [ITALY, LONG], "measures": MEASURES}


def test_a_neox_whose_mlp_follows_its_attention_matches(lab, tiny_model, tmp_path):
    spec = make_spec_with_config(
        tiny_model("gpt_neox"), tmp_path / "model", use_parallel_residual=False
    )
    spec["conditions"] = [{"name": "steered", "edits": [steer(site="attn_out")]}]
    expected = reference.run(PlainModel(spec["model"]), spec)
    assert_matches(get_tables(lab.run(spec, progress=False)), expected)


def test_a_model_that_attends_to_later_tokens_is_refused(lab, tiny_model, tmp_path):
    spec = make_spec_with_config(
        tiny_model("gemma3"), tmp_path / "model", use_bidirectional_attention=True
    )
    with pytest.raises(sx.InvalidSpec, match=r"^model: "):
        lab.run(spec, progress=False)


def test_a_length_dependent_rope_limits_the_context_to_its_original_length(
    lab, tiny_model, tmp_path
):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 64}
    rope |= {"factor": 4.0, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    spec = make_spec_with_config(tiny_model("llama"), tmp_path / "model", rope_parameters=rope)
    with pytest.raises(sx.InvalidSpec, match=r"^prompts\[1\]: .*context of 64"):
        lab.run(spec, progress=False)
