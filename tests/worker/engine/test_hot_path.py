"""Host overhead that would stall a GPU, counted on any device, and the fast CPU kernels."""

import cProfile
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stereotax_worker import loader
from stereotax_worker.engine.logits import find_top_k
from stereotax_worker.engine.model_runner import ModelRunner
from stereotax_worker.jobs.registry import KINDS
from stereotax_worker.models.devices import DeviceProfile
from stereotax_worker.models.onednn import _is_packing_faster, onednn_attention
from stereotax_worker.tensor_ops.resumable import run_to_completion
from tests.worker.specs import (
    EVERY_MEASURE,
    ITALY,
    JAPAN,
    ablate,
    knockout,
    make_vector,
    patch,
    steer,
    swap,
)

EDITS = {
    "steer": [steer(layers="all", scale="relative", cap=0.5)],
    "matched": [steer(layers="all", vector={"kind": "random"}, match={"condition": "steer"})],
    "patch": [patch(layers="all", vector={"kind": "activation", "prompts": "japan"})],
    "lesion": [{"kind": "lesion", "heads": [[0, 1], [2, 0]], "fill": "zero"}],
    "knockout": [knockout(heads=[1])],
    "ablate": [ablate(layers="all")],
    "swap": [swap(layers="all")],
}
MEASURES = [
    *EVERY_MEASURE,
    {"kind": "edit_size"},
    {"kind": "probe", "vectors": [{"kind": "random"}]},
    {"kind": "capture", "name": "means", "positions": "all", "reduce": "mean"},
]


def create_mixed_conditions(copy_count):
    return EDITS | {
        f"{name} {i}": [steer(strength=i + 2), *edits]
        for name, edits in EDITS.items()
        for i in range(copy_count)
    }


def create_sum_conditions(copy_count):
    """Every cell gets a different vector sum."""
    own_state = {"vector": {"kind": "activation", "prompts": "self"}}
    sums = (
        [own_state, {"vector": make_vector(), "weight": i}] for i in range(copy_count * len(EDITS))
    )
    return {str(i): [patch(vector={"kind": "sum", "terms": terms})] for i, terms in enumerate(sums)}


def create_donor_conditions(copy_count):
    """Every prompt has its own donor, which all of its cells share."""
    donor = {"kind": "activation", "prompts": "self", "from_layer": 0}
    return {
        str(i): [patch(layers=1 + i % 3, positions=i % 4, vector=donor)]
        for i in range(copy_count * len(EDITS))
    }


@pytest.mark.parametrize(
    "create_conditions", [create_mixed_conditions, create_sum_conditions, create_donor_conditions]
)
def test_python_calls_scale_with_prompts_plus_conditions_and_not_with_cells(
    run, create_lab, monkeypatch, create_conditions
):
    monkeypatch.setattr(loader, "get_device_profile", lambda *_: DeviceProfile(2e14, 1024, 2**30))
    lab, profile, steps = create_lab(memory_budget=2**34), cProfile.Profile(), KINDS["experiment"]

    def profile_step(step, *arguments):
        yield None
        return profile.runcall(lambda: run_to_completion(step(*arguments)))

    profiled = {name: partial(profile_step, getattr(steps, name)) for name in ("prepare", "run")}
    monkeypatch.setitem(KINDS, "experiment", replace(steps, **profiled))

    def count_calls(prompt_count, copy_count):
        prompts = [{**ITALY, "id": str(i), "text": f"{i:03} Italy is"} for i in range(prompt_count)]
        profile.clear()
        run("qwen3", [JAPAN, *prompts], MEASURES, create_conditions(copy_count), lab=lab)
        return sum(entry.callcount for entry in profile.getstats())

    assert count_calls(1, 1) > 1000  # also fills the caches
    # The second difference cancels the calls per prompt and the calls per condition.
    cell_calls = count_calls(42, 6) - count_calls(42, 1) - count_calls(2, 6) + count_calls(2, 1)
    assert cell_calls < 40 * 5 * len(EDITS)


class SynchronizationCounter(TorchDispatchMode):
    """Counts operators by name, and those for whose result or shape the host has to wait."""

    def __init__(self):
        super().__init__()
        self.operator_counts, self.synchronization_count = Counter(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        has_boolean_index = "index" in name and any(
            getattr(index, "dtype", None) == torch.bool
            for index in (args[1] if isinstance(args[1], list | tuple) else ())
        )
        reads_values = name in ("item", "_local_scalar_dense", "is_nonzero", "nonzero")
        self.operator_counts[name] += 1
        self.synchronization_count += reads_values or has_boolean_index
        return operator(*args, **(kwargs or {}))


def test_a_forward_pass_never_synchronizes_with_the_device(run, monkeypatch):
    counter, run_forward = SynchronizationCounter(), ModelRunner.run_forward

    def run_counted_forward(*arguments):
        yield None
        with counter, monkeypatch.context() as patches:
            for method in ("cpu", "numpy", "tolist"):
                patches.setattr(torch.Tensor, method, None)
            return run_to_completion(run_forward(*arguments))

    monkeypatch.setattr(ModelRunner, "run_forward", run_counted_forward)
    run("qwen3", [ITALY, JAPAN], MEASURES, EDITS)
    assert counter.operator_counts.total() > 1000
    assert counter.operator_counts["copysign"], "the operators of hooks were not counted"
    assert counter.synchronization_count == 0
    with counter:
        assert torch.ones(1).any()
    assert counter.synchronization_count == 1


@pytest.mark.parametrize("vocab_size", [5120, 5247, 50_257])
def test_find_top_k_equals_topk_with_clustered_and_tied_logits(vocab_size, device):
    generator = torch.Generator().manual_seed(vocab_size)
    logits = torch.randn(4, vocab_size, generator=generator).to(device)
    logits[1, -10:] += 9
    logits[2, 300:310] += 9
    logits[3] = logits[3].round()
    top_logits, token_ids = find_top_k(logits, 10)
    assert torch.equal(top_logits, logits.topk(10).values)
    assert torch.equal(top_logits, logits.gather(1, token_ids))
    assert all(len(set(row)) == 10 for row in token_ids.tolist())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("mask_head_count", [1, 3])
def test_onednn_attention_on_large_tiles_equals_the_fused_kernel(mask_head_count):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, count, 3, 16).transpose(1, 2) for count in (256, 520, 520))
    mask = torch.where(torch.rand(2, mask_head_count, 256, 520) < 0.5, 0.0, -torch.inf)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.3)
    torch.testing.assert_close(onednn_attention(q, k, v, mask, scale=0.3), expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_selecting_kernels_does_not_change_the_thread_settings(monkeypatch):
    expected = torch.__config__.parallel_info()
    monkeypatch.delattr(torch, "set_num_threads")
    _is_packing_faster.__wrapped__()
    assert torch.__config__.parallel_info() == expected
