"""Sums that differ by prompt and by condition, which the device evaluates for each chunk."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.vectors import Activation
from stereotax_schemas.validation.binding import VectorNode
from stereotax_schemas.validation.context import PerPromptVector
from stereotax_schemas.validation.sites import SiteSelection
from stereotax_worker.compiler.edit_lowering import LoweredEdit, OpParameters
from stereotax_worker.compiler.vector_sources import assign_sources
from stereotax_worker.engine import vector_matrix
from stereotax_worker.engine.vector_matrix import VectorMatrix, WeightedSums
from stereotax_worker.tensor_ops.resumable import run_to_completion
from tests.worker.specs import (
    EVERY_STATE,
    ITALY,
    JAPAN,
    get_states,
    make_padded_vector,
    make_vector,
    patch,
    steer,
)

DONOR = {"kind": "activation", "prompts": [{"var": "other"}]}
DONOR_AT_LAST = DONOR | {"position": "last"}
PROMPTS = [
    ITALY | {"vars": {"other": "japan", "a": "last", "b": "last"}},
    JAPAN | {"vars": {"other": "italy", "a": "last", "b": "other"}},
]
VECTORS = {"other": DONOR, "last": DONOR_AT_LAST, "fixed": make_vector()}
MEASURES = [EVERY_STATE, {"kind": "edit_size"}, {"kind": "probe", "vectors": ["last", "fixed"]}]


def make_weighted_sum(*terms, **fields):
    return {
        "kind": "sum",
        "terms": [{"weight": weight, "vector": vector} for weight, vector in terms],
        **fields,
    }


SHIFTED_DONOR = make_weighted_sum((1, "other"), (0.5, "fixed"), (-0.25, "last"))
EDITS = {
    "one term": patch(vector=make_weighted_sum((1, "other"))),
    "scaled": patch(vector=make_weighted_sum((2, "other"))),
    "every position": patch(vector=SHIFTED_DONOR, layers=[0, 2], positions="prompt"),
    "some heads": patch(
        vector=make_weighted_sum((1, "other"), (2, "last")), site="heads", heads=[1, 3]
    ),
    "plain patch of the same donor": patch(vector="other", site="heads", heads=[1, 3]),
    "repeated term": steer(vector=make_weighted_sum((1, "last"), (2, "last")), positions="prompt"),
    "nested": steer(
        vector=make_weighted_sum((0.5, SHIFTED_DONOR), (1, "last")), positions="entity", cap=0.5
    ),
    "normalized": steer(vector=SHIFTED_DONOR, positions="prompt", scale="relative"),
    "from_layer": patch(vector=SHIFTED_DONOR | {"from_layer": 0}, layers=2),
    "term with from_layer": patch(
        vector=make_weighted_sum((1, DONOR | {"from_layer": 0}), (1, "last")), layers=[1, 2]
    ),
    "var a": patch(vector=make_weighted_sum((1, {"var": "a"}), (1, "fixed")), positions="prompt"),
    "var b": patch(vector=make_weighted_sum((1, {"var": "b"}), (1, "fixed")), positions="prompt"),
    "edited donor": patch(
        vector=make_weighted_sum((1, DONOR | {"condition": "scaled"}), (1, "fixed"))
    ),
}


def test_sums_equal_the_reference(run_and_compare, create_lab, run, monkeypatch):
    grid = {
        f"{layer} {position}": [patch(vector=SHIFTED_DONOR, layers=layer, positions=position)]
        for layer in range(3)
        for position in range(5)
    }
    conditions = {name: [edit] for name, edit in EDITS.items()} | grid
    expected = run_and_compare("qwen3", PROMPTS, MEASURES, conditions, vectors=VECTORS)
    monkeypatch.setattr(vector_matrix, "_CPU_SCRATCH_ELEMENTS", 100)
    lab = create_lab(memory_budget=2**20)
    chunked = run("qwen3", PROMPTS, MEASURES, conditions, vectors=VECTORS, lab=lab)
    np.testing.assert_allclose(get_states(chunked), get_states(expected), atol=1e-4)


@pytest.mark.parametrize("named", [False, True])
def test_a_sum_of_draws_is_the_same_on_the_host_and_on_the_device(run, named):
    def capture_patched(vector):
        edits, vectors = {"sum": [patch(vector="sum" if named else vector)]}, {"sum": vector}
        return get_states(run("qwen3", PROMPTS, [EVERY_STATE], edits, vectors=VECTORS | vectors))

    vector = make_weighted_sum(
        (1, "last"), (1, {"kind": "random"}), (1, {"kind": "random", "per": "prompt"})
    )
    # With `from_layer`, the compiler evaluates the whole sum for each prompt.
    np.testing.assert_array_equal(
        capture_patched(vector), capture_patched(vector | {"from_layer": 1})
    )


def test_terms_that_cancel_sum_to_exactly_zero(run):
    cancelling = make_weighted_sum((0.1, "last"), (0.2, "last"), (-0.3, "last"))
    result = run(
        "qwen3", PROMPTS, [EVERY_STATE], {"zero": [patch(vector=cancelling)]}, vectors=VECTORS
    )
    assert not get_states(result, layer=1, position=4).any()


def test_a_vector_that_overflows_float32_is_rejected_by_path(run):
    def run_patches(*terms):
        edits = {
            str(w): [patch(vector=make_weighted_sum(*terms, (w, make_padded_vector(1e30))))]
            for w in (1e-30, 1e30)
        }
        run("qwen3", PROMPTS, [EVERY_STATE], edits, vectors=VECTORS)

    for terms in ([(1, "last")], []):
        with pytest.raises(InvalidSpec, match=r"conditions\[1\].edits\[0\].vector: its values"):
            run_patches(*terms)


def test_the_merged_sources_of_a_sum_together_fit_max_merged_bytes():
    info = SimpleNamespace(get_site_width=lambda site: 32)
    nodes = [VectorNode(Activation(prompts="self"), "", is_per_position=True) for _ in range(4)]
    terms = [(1.0, PerPromptVector(lambda _, node=node: node, [0], [])) for node in nodes]

    def get_source_layers(term_count):
        vector = PerPromptVector(lambda _: nodes[0], [0], terms[:term_count])
        grid = [
            LoweredEdit("", OpParameters(0), SiteSelection("resid"), (i,), [i], (0,), vector)
            for i in range(3)
        ]
        terms_by_edit = run_to_completion(
            assign_sources(grid, info, 5, max_merged_bytes=3 * 3 * 8 * 32)
        )
        return terms_by_edit[grid[0]][0].source.layers

    assert (get_source_layers(3), get_source_layers(4)) == ((0, 1, 2), (0,))


def test_the_error_names_a_later_prompt_that_lacks_a_var(run):
    with pytest.raises(InvalidSpec, match='prompt "japan" has no var "other"'):
        run(
            "qwen3",
            [PROMPTS[0], JAPAN],
            MEASURES[:1],
            {"a": [patch(vector=make_weighted_sum((2, DONOR)))]},
        )


def test_a_finite_sum_of_very_large_terms_is_accepted(run):
    # The first term overflows float32 before it is weighted, so the cheap bound cannot decide.
    large = {"kind": "sum", "terms": [{"vector": make_padded_vector(1e30), "weight": 1e30}]}
    prompts = [ITALY | {"vars": {"large": "large"}}]
    vector = make_weighted_sum((1e-60, {"var": "large"}), (2, make_padded_vector(0, 1)))
    capture = [{"kind": "capture", "layers": 1}]
    result = run("qwen3", prompts, capture, {"a": [patch(vector=vector)]}, vectors={"large": large})
    np.testing.assert_allclose(result.array()[0], make_padded_vector(1, 2)["values"], rtol=1e-6)


def make_matrix():
    terms = np.array([[1, 2], [10, -20], [1e-9, 0]], np.float32)
    term_indices = np.array([[0, 1, 0], [0, 0, 0], [2, 2, 2]])
    weights = np.array([[1, 0.5, 2], [0.1, 0.2, -0.3], [1e9, 1e9, 0]])
    sums = VectorMatrix(np.array([[7, 8]], np.float32), WeightedSums(terms, term_indices, weights))
    return VectorMatrix.concatenate([sums, VectorMatrix(np.array([[5, 6]], np.float32))])


def test_a_vector_matrix_evaluates_its_blocks_in_order(device):
    matrix = VectorMatrix.from_arrays(make_matrix().to_arrays())
    rows = matrix.to_device(torch.device(device))
    assert (len(matrix), rows.dtype) == (5, torch.float32)
    np.testing.assert_allclose(rows.cpu(), [[7, 8], [8, -4], [0, 0], [2, 0], [5, 6]], rtol=1e-6)


def test_evaluating_a_vector_matrix_does_not_wait_for_the_device():
    # A meta tensor has no values, so reading one on the host raises.
    assert make_matrix().to_device(torch.device("meta")).shape == (5, 2)
