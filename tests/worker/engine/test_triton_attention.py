"""The Triton attention kernel matches the reference. On a CPU it runs in Triton's interpreter."""

import pytest

from tests.worker.recorded_graph import replace_kernels
from tests.worker.specs import ITALY, JAPAN, LONG, knockout, steer

pytest.importorskip("triton")

CONDITIONS = {
    "steer": [steer(positions="last")],
    "knockouts": [knockout(heads=[1, 2]), knockout(layers=[1, 2], keys=0, queries="generated")],
}
MEASURES = [
    {"kind": "generate", "max_new_tokens": 3},
    {"kind": "capture", "layers": -1, "positions": "all", "continuation": "generate"},
    {"kind": "attention", "layers": 2, "keys": "entity"},
]


@pytest.mark.parametrize("is_multi_step", [False, True])
@pytest.mark.parametrize(
    ("family", "prompts"),
    [("gemma2", [ITALY, JAPAN]), ("gpt_neox", [ITALY]), ("gemma3", [LONG]), ("gpt_oss", [ITALY])],
)
def test_the_kernel_matches_the_reference(
    family, prompts, is_multi_step, run_and_compare, create_lab, tiny_model, device
):
    if device == "mps":
        pytest.skip("Triton needs CUDA or a CPU")
    from stereotax_worker.engine.mixers.triton_attention import TritonAttention

    lab, capture_graph = create_lab(), (lambda run_step: run_step) if is_multi_step else None
    replace_kernels(
        lab, tiny_model(family), attention_backend=TritonAttention, capture_graph=capture_graph
    )
    run_and_compare(family, prompts, MEASURES, CONDITIONS, lab=lab)
