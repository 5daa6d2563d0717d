"""The load-time checks of the accelerated paths reject what would be wrong in a job."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from stereotax_worker.engine import acceleration
from stereotax_worker.engine.mixers.torch_attention import TorchAttention
from tests.worker.recorded_graph import get_loaded_model
from tests.worker.specs import EVERY_MEASURE, PROMPTS


class AttentionWithoutKnockouts(TorchAttention):
    def _apply_knockouts(self, group, layer, mask):
        return mask


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_attention_backend_that_ignores_knockouts_is_rejected(dtype, create_lab, tiny_model):
    model = get_loaded_model(create_lab(dtype), tiny_model("llama"))
    with model.in_use():
        kernels = acceleration.check_attention_backend(model, TorchAttention)
        assert kernels.attention_backend is TorchAttention
        with pytest.raises(acceleration.MismatchError, match="layer 0"):
            acceleration.check_attention_backend(model, AttentionWithoutKnockouts)


@pytest.mark.parametrize(("dtype", "capability"), [("float16", (9, 0)), ("bfloat16", (8, 0))])
def test_experts_without_a_native_grouped_product_are_not_captured(
    dtype, capability, create_lab, tiny_model, monkeypatch
):
    model = get_loaded_model(create_lab(dtype), tiny_model("qwen3_moe"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with pytest.raises(ValueError, match="a mixture of experts needs bfloat16"):
        acceleration._build_cuda_graphs(model)


def test_a_path_that_changes_the_logits_runs_eagerly(create_lab, run_and_compare, monkeypatch):
    def build_faulty_blocks(model):
        blocks = [partial(model.adapter.run_block, 0)] * model.info.n_layers
        return replace(model.kernels, blocks=blocks)

    monkeypatch.setattr(acceleration, "_build_blocks", build_faulty_blocks)
    monkeypatch.setattr(acceleration, "_build_backward", lambda model: model.kernels)
    monkeypatch.setattr(acceleration, "FUSABLE_FUNCTIONS", [])

    result = run_and_compare("llama", PROMPTS, EVERY_MEASURE, lab=create_lab(compile=True))

    fallbacks = result.provenance["compile_fallbacks"]
    assert list(fallbacks) == ["blocks"]
    assert "attn_out of layer 1" in fallbacks["blocks"]
