"""Regression tests for bugs that similar tools have shipped."""

import numpy as np
import pytest
import torch

import stereotax as sx
from tests.chat_templates import TEMPLATE_DATE
from tests.reference.model import PlainModel
from tests.tiny import FAMILIES, LAYERS
from tests.worker.comparison import TOLERANCE
from tests.worker.specs import (
    EVERY_STATE,
    ITALY,
    JAPAN,
    LONG,
    PROMPTS,
    get_states,
    knockout,
    make_vector,
    patch,
    select_rows,
    steer,
)

CHAT = [{"role": "user", "content": "What is the capital of Italy?"}]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


def make_equivalent_chat_prompts(tokenizer):
    text = tokenizer.apply_chat_template(
        CHAT,
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
        date_string=TEMPLATE_DATE,
    )
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ids, [{"messages": CHAT}, {"text": text}, {"token_ids": ids}]


def test_a_short_gpt2_prompt_is_the_same_alone_and_batched_with_a_long_one(run_and_compare):
    alone, batched = (
        run_and_compare("gpt2", prompts, [EVERY_STATE]) for prompts in ([JAPAN], [LONG, JAPAN])
    )
    assert_close(get_states(batched, prompt="japan"), get_states(alone))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3"])
def test_batched_greedy_text_equals_each_prompts_text_alone(family, run, run_and_compare):
    prompts, measures = ["a", *PROMPTS], [{"kind": "generate", "max_new_tokens": 12}]
    batched = run_and_compare(family, prompts, measures)["generate"]
    alone = [run(family, [prompt], measures)["generate"].text.item() for prompt in prompts]
    assert batched.text.tolist() == alone


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("site", ["resid", "attn_out", "mlp_out"])
def test_an_unedited_cell_is_unchanged_in_a_batch_with_an_edited_one(family, site, run):
    conditions = {"before": [steer(site=site)], "clean": [], "after": [patch(site=site)]}
    batched = run(family, PROMPTS, [EVERY_STATE], conditions)
    alone = get_states(run(family, PROMPTS, [EVERY_STATE]))
    assert_close(get_states(batched, condition="clean"), alone)
    assert np.abs(get_states(batched, condition="before") - alone).max() > 0.1


@pytest.mark.parametrize("family", ["gemma2", "llama", "qwen3", "gpt2"])
def test_messages_rendered_text_and_ids_give_the_same_tokens(family, run, reference_model):
    ids, prompts = make_equivalent_chat_prompts(reference_model(family).tokenizer)
    assert run(family, prompts, [{"kind": "loss"}])["prompts"].token_ids.tolist() == [ids] * 3


@pytest.mark.parametrize("family", ["gemma2", "qwen3"])
def test_every_cached_step_equals_an_uncached_loop_for_each_kind_of_position(
    family, run_and_compare
):
    first = {"span": "entity", "token": "first"}
    kinds = [0, -2, "entity", first, {"start": 1}, "last", "prompt", "generated", "all"]
    conditions = {str(kind): [steer(positions=kind)] for kind in kinds}
    generate = {"kind": "generate", "max_new_tokens": 8, "ignore_eos": True}
    steps = {"kind": "lens", "layers": -1, "positions": "generated", "continuation": "generate"}
    result = run_and_compare(family, [ITALY], [generate, steps], conditions)
    assert len(result["lens"]) == len(kinds) * 8 * 10


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_layers_lens_equals_the_models_logits(family, run, reference_model):
    model = reference_model(family)
    ids = model.tokenizer.encode(ITALY["text"])
    logits = model.causal_lm(torch.tensor([ids])).logits[0, -1].numpy()
    lens = run(family, [ITALY], [{"kind": "lens", "layers": -1, "top_k": len(logits)}])["lens"]
    assert_close(lens.sort_values("token_id").logit, logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_block_input_plus_attn_out_plus_mlp_out_is_block_output(family, run):
    sites = ("embed", "attn_out", "mlp_out", "resid")
    result = run(family, [ITALY], [{**EVERY_STATE, "name": site, "site": site} for site in sites])
    stream = get_states(result, "embed")
    for layer in range(LAYERS):
        attn_out, mlp_out, output = (get_states(result, site, layer=layer) for site in sites[1:])
        assert_close(stream + attn_out + mlp_out, output)
        stream = output


@pytest.mark.parametrize("family", FAMILIES)
def test_zeroing_a_head_equals_zeroing_its_columns_of_the_output_projection(
    family, run, tiny_model
):
    model = PlainModel(tiny_model(family))
    weight = model.module("heads", 1).weight
    (weight.T if family == "gpt2" else weight)[:, model.get_head_columns([2])] = 0
    expected = model.run(model.tokenizer.encode(ITALY["text"])).states["resid", LAYERS - 1]
    lesion = {"kind": "lesion", "heads": [[1, 2]], "fill": "zero"}
    result = run(family, [ITALY], [EVERY_STATE], {"edited": [lesion]})
    assert_close(get_states(result, layer=LAYERS - 1), expected)


@pytest.mark.parametrize(
    "edit",
    [
        steer(site="heads", heads=[1], vector=make_vector(width=12)),
        {"kind": "lesion", "heads": [[1, 1]], "fill": "zero"},
        knockout(layers=1, heads=[1]),
    ],
    ids=lambda edit: edit["kind"],
)
def test_an_edit_to_one_query_head_leaves_the_rest_of_its_group_unchanged(edit, run):
    capture = {"kind": "capture", "site": "heads", "layers": 1}
    result = run("qwen3", [ITALY], [capture], {"clean": [], "edited": [edit]})
    change = np.abs(get_states(result, condition="edited") - get_states(result, condition="clean"))
    assert (change.reshape(4, 12).max(1) > TOLERANCE).tolist() == [False, True, False, False]


def test_every_form_of_a_chat_prompt_gives_the_same_kl(run, reference_model):
    _, prompts = make_equivalent_chat_prompts(reference_model("gemma2").tokenizer)
    kl = run("gemma2", prompts, [{"kind": "kl"}], {"steered": [steer()]})["kl"].kl
    assert kl[0] > 0.01
    assert_close(kl, [kl[0]] * 3)


def test_a_misspelt_field_is_refused_and_not_ignored(run):
    with pytest.raises(sx.InvalidSpec, match=r"edits\[0\]\.strenght.*strength"):
        run("gemma2", [{"messages": CHAT}], [{"kind": "kl"}], {"steered": [steer(strenght=2)]})


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2", "gpt_neox"])
def test_a_knockout_leaves_earlier_positions_unchanged(family, run):
    conditions = {"clean": [], "edited": [knockout(keys=1, queries=[-2, -1])]}
    result = run(family, [ITALY], [{**EVERY_STATE, "layers": -1}], conditions)
    clean, knocked_out = (get_states(result, condition=name) for name in conditions)
    assert_close(knocked_out[:-2], clean[:-2])
    assert np.abs(knocked_out[-2:] - clean[-2:]).max(1).min() > 0.01


@pytest.mark.parametrize(
    ("family", "edits"),
    [
        ("qwen3", [knockout(keys="prompt")]),
        ("qwen3", [knockout(keys=0, queries="all")]),
        ("qwen3", [knockout(keys="all", queries="generated")]),
        ("qwen3", [knockout(keys={"stop": 3}), knockout(keys={"start": 3}, heads=[2], layers=1)]),
        ("mistral", [knockout(keys={"start": -6}, queries="last")]),
    ],
    ids=["last", "first", "generated", "two edits together", "all of a sliding window"],
)
def test_a_query_left_with_no_key_is_refused(family, edits, run):
    with pytest.raises(sx.InvalidSpec, match=r"^conditions\[0\]\.edits"):
        run(family, [LONG], [{"kind": "generate"}], {"masked": edits})


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_a_bfloat16_self_patch_stays_within_rounding_of_no_effect(family, run, create_lab):
    self_activation = {"kind": "activation", "prompts": "self"}
    conditions = {
        f"{layer} {positions}": [patch(layers=layer, positions=positions, vector=self_activation)]
        for layer in range(LAYERS)
        for positions in ("entity", "last", "prompt")
    }
    result = run(family, PROMPTS, [{"kind": "kl"}], conditions, lab=create_lab("bfloat16"))
    # Logits of size 8 or less have a bfloat16 error of about 2⁻⁵, and KL is quadratic in that.
    assert result["kl"].kl.abs().max() < 2**-9


def test_logits_of_a_bfloat16_model_are_not_rounded_to_bfloat16(run, create_lab):
    lens = {"kind": "lens", "layers": -1, "top_k": 100}
    logits = torch.tensor(run("qwen3", [ITALY], [lens], lab=create_lab("bfloat16"))["lens"].logit)
    assert (logits != logits.bfloat16()).sum() > 90


def test_a_readout_has_only_the_requested_rows(run):
    lens = {"kind": "lens", "layers": [0, 2], "positions": [1, 2, 3], "top_k": 0, "tokens": "cat"}
    result = run("qwen3", [ITALY], [lens])
    assert len(select_rows(result, "lens", token=" cat")) == len(result["lens"]) == 6
