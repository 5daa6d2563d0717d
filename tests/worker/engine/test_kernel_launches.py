"""How many kernels a compiled decode step launches for each layer, counted on any device."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stereotax_worker.engine.model_runner import ModelRunner
from tests.tiny import LAYERS
from tests.worker.recorded_graph import replace_kernels
from tests.worker.specs import ITALY, JAPAN, steer


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that compute something, which a view or an allocation does not."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "stereotax":  # it calls back into Python, whose operators count
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = op(*args, **(kwargs or {}))
        inputs, outputs = (
            {
                leaf.untyped_storage().data_ptr()
                for leaf in tree_leaves(tree)
                if torch.is_tensor(leaf)
            }
            for tree in (args, result)
        )
        is_view = outputs <= inputs and not op._schema.is_mutable
        self.count += not is_view and "empty" not in op.__name__
        return result


def count_launches(function, device):
    """On a CPU: the operators that torch dispatches, and the calls of Inductor's fused kernels."""
    if device == "cuda":
        with torch.profiler.profile() as profiler:
            function()
            torch.cuda.synchronize()
        return sum(event.device_type.name == "CUDA" for event in profiler.events())
    fused_calls = []

    def count_fused_call(frame, event, called):
        if event == "c_call" and called.__name__ == "kernel":
            fused_calls.append(called)

    with OperatorCounter() as counter:
        sys.setprofile(count_fused_call)
        try:
            function()
        finally:
            sys.setprofile(None)
    assert fused_calls
    return counter.count + len(fused_calls)


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_steered_layer_of_a_decode_step_launches_at_most_20_kernels(
    family, create_lab, run, tiny_model, device, monkeypatch, record_property
):
    lab, counts, run_layers = create_lab(compile=True), [], ModelRunner._run_layers
    replace_kernels(lab, tiny_model(family), capture_graph=lambda run_step: run_step)

    def run_counted(runner, layers, rotary):
        for layer in layers:
            single = range(layer, layer + 1)
            counts.append(count_launches(lambda: run_layers(runner, single, rotary), device))  # noqa: B023

    monkeypatch.setattr(ModelRunner, "_run_layers", run_counted)
    generate = {"kind": "generate", "max_new_tokens": 4, "ignore_eos": True}
    run(family, [ITALY, JAPAN], [generate], {"steered": [steer(layers="all")]}, lab=lab)

    later_layers = counts[-LAYERS:-1]  # of the last step; the first also builds the step's mask
    record_property("launches", later_layers)
    assert all(10 <= count <= 20 for count in later_layers), later_layers
