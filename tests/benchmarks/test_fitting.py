"""The benchmark's baseline fits the same matrices as the service. Timings are not tested."""

import numpy as np

import stereotax as sx
from benchmarks.baselines.lens_fit import create_autograd_fitter, time_fit
from benchmarks.fitting import create_lab_fitter
from benchmarks.harness import load_causal_lm


def test_the_autograd_baseline_gives_the_same_matrices(tiny_model):
    task = {"model": tiny_model("llama"), "device": "cpu", "dtype": "float32", "layers": [1, 2]}
    task |= {"text": "The cat sat on the mat " * 9, "max_tokens": 40, "skip_first": 16}
    with sx.local("cpu") as lab:
        actual = time_fit(create_lab_fitter(lab, **task))["matrices"]
    assert actual.shape == (2, 32, 32)
    causal_lm = load_causal_lm(task["model"], "cpu", "float32")
    expected = time_fit(create_autograd_fitter(causal_lm, **task))["matrices"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
