"""The sparse non-negative decomposition, and its solver against SciPy's."""

import numpy as np
import pytest
import torch
from scipy import optimize

from stereotax_worker.measures.sparse_decomposition import solve_nnls
from tests.reference.lenses import PlainLens
from tests.tiny import WIDTH
from tests.worker.lens_files import make_lens_arrays, upload_lens
from tests.worker.specs import ITALY, make_padded_vector, patch, select_rows

TRUE_COEFFICIENTS = [{"cat": 3.0, "Rome": 2.0, "blue": 0.5}, {"dog": 1.0, "red": 1.0, "mat": 1.0}]
"""For the second, the greedy search selects two wrong tokens and later drops them."""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_known_sum_of_directions_is_recovered_exactly(dtype, run, create_lab):
    lab, measures = create_lab(dtype), []
    lens = upload_lens(lab.upload, make_lens_arrays([1], bias=True))
    for i, expected in enumerate(TRUE_COEFFICIENTS):
        terms = [
            {"weight": weight, "vector": {"kind": "token", "token": word, "lens": lens}}
            for word, weight in expected.items()
        ]
        vector = {"kind": "sum", "terms": terms}
        measures.append({"kind": "decompose", "name": str(i), "lens": lens, "vector": vector})
    result = run("llama", [ITALY], measures, lab=lab)
    for i, expected in enumerate(TRUE_COEFFICIENTS):
        table = result[str(i)]
        weights = {t.strip(): a for t, a in zip(table.token, table.coefficient, strict=True)}
        assert weights == pytest.approx(expected, abs=1e-5)
        np.testing.assert_allclose(table.explained, 1, atol=1e-9)


def test_more_tokens_than_the_width_reconstruct_the_state(run, reference_model):
    selection = {"layers": 1, "positions": "all"}
    measures = [{"kind": "decompose", "k": 100, **selection}, {"kind": "capture", **selection}]
    result = run("gpt2", [ITALY], measures)
    atoms = PlainLens(reference_model("gpt2")).directions(1).numpy()
    for position, state in enumerate(result.array()):
        table = select_rows(result, "decompose", position=position)
        assert len(table) <= WIDTH and table.token_id.is_unique
        reconstruction = table.coefficient.to_numpy() @ atoms[table.token_id]
        np.testing.assert_allclose(reconstruction, state, atol=1e-4)


def test_a_zero_state_has_no_tokens_and_no_cosine(run):
    measures = [
        {"kind": "decompose", "layers": 1, "k": 3},
        {"kind": "probe", "layers": 1, "vectors": make_padded_vector(1)},
    ]
    result = run(
        "qwen3", [ITALY], measures, {"zero": [patch(vector=make_padded_vector())], "clean": []}
    )
    assert result["decompose"].condition.tolist() == ["clean"] * 3
    assert result["probe"].cosine.isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("count", "width", "spread"),
    [(6, 20, 1), (30, 8, 1), (12, 20, 1e-2), (12, 20, 1e-4), (30, 8, 1e-3), (12, 20, 1e-7)],
)
def test_the_solvers_residual_is_as_small_as_scipys(count, width, spread):
    """The atoms form three clusters, each with standard deviation `spread`."""
    rng, problem_count = np.random.default_rng(0), 60
    centres = rng.normal(size=(problem_count, 3, width))[:, np.arange(count) % 3]
    atoms = centres + spread * rng.normal(size=centres.shape)
    atoms /= np.linalg.norm(atoms, axis=2, keepdims=True)
    states = rng.normal(size=(problem_count, width))
    states[::2] += np.einsum("pn,pnw->pw", rng.random((problem_count, count)), atoms)[::2]
    states[0] = 0
    norms = np.linalg.norm(states, axis=1)
    arrays = atoms @ atoms.mT, (atoms @ states[..., None])[..., 0], 0 * atoms[..., 0], 1e-6 * norms

    weights = solve_nnls(*map(torch.from_numpy, arrays)).numpy()

    residuals = np.linalg.norm(states - np.einsum("pn,pnw->pw", weights, atoms), axis=1)
    scipy_residuals = np.array(
        [optimize.nnls(a.T, h)[1] for a, h in zip(atoms, states, strict=True)]
    )
    assert (weights >= 0).all()
    assert (residuals**2 - scipy_residuals**2 <= 1e-5 * norms**2).all()
