"""Measures that read a vector instead of a state, and readouts of the whole vocabulary."""

import numpy as np
import pytest

from tests.worker.specs import ITALY


def test_a_captured_vector_is_not_rounded_to_the_models_dtype(run, create_lab, reference_model):
    values = np.linspace(0.001, 1, reference_model("llama").widths["heads"], dtype=np.float32)
    capture = {"kind": "capture", "site": "heads", "vector": {"kind": "values", "values": values}}
    result = run("llama", [ITALY], [capture], lab=create_lab("bfloat16"))
    assert np.array_equal(result.array(), np.tile(values, (4, 1)))


def test_a_captured_activation_follows_the_positions(run_and_compare):
    donor = {"kind": "activation", "prompts": [{"text": "the red cat ran to"}]}
    capture = {"kind": "capture", "layers": [0, 2], "positions": [1, -1], "vector": donor}
    run_and_compare("gpt2", [ITALY], [capture, capture | {"name": "mean", "reduce": "mean"}])


def test_a_lens_tracks_every_token_of_the_vocabulary(run_and_compare, reference_model):
    token_ids = list(range(len(reference_model("llama").unembedding)))
    assert len(token_ids) > 300
    run_and_compare(
        "llama", [ITALY], [{"kind": "lens", "layers": 1, "top_k": 0, "tokens": token_ids}]
    )


def test_the_soft_cap_can_be_disabled(run, reference_model):
    lenses = [{"kind": "lens", "name": str(cap), "soft_cap": cap} for cap in (True, False)]
    result, cap = run("gemma2", [ITALY], lenses), reference_model("gemma2").soft_cap
    uncapped, capped = (result[name]["logit"].to_numpy() for name in ("False", "True"))
    assert cap * np.tanh(uncapped / cap) == pytest.approx(capped, abs=1e-5)
    assert (uncapped - capped).max() > 0.1
