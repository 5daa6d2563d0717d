"""The chunks that `prepare` emits: when it yields, which cells are adjacent, and what is shared."""

from dataclasses import replace

import numpy as np
import pytest

import stereotax as sx
from stereotax_worker import loader
from stereotax_worker.compiler import yield_timer
from stereotax_worker.compiler.prefix_sort import sort_by_prefix
from stereotax_worker.jobs.experiment.prepare import prepare_experiment
from stereotax_worker.measures.payload import ChunkPayload
from stereotax_worker.tensor_ops.ragged import RaggedArray
from stereotax_worker.tensor_ops.resumable import run_to_completion
from tests.tiny import WIDTH
from tests.worker.specs import (
    EVERY_STATE,
    FIRST_TOKEN,
    ITALY,
    JAPAN,
    make_padded_vector,
    patch,
    steer,
)

DONOR_FROM_VAR = {"kind": "activation", "prompts": [{"var": "donor"}], "position": "last"}


@pytest.fixture(scope="module")
def model(tiny_model, device):
    return loader.load_model(tiny_model("llama"), device=device, dtype="float32")


def record_prepare(model, prompts, edit_lists):
    """In order: each emitted chunk's payload, and None for each yield."""
    conditions = [{"name": str(i), "edits": edits} for i, edits in enumerate(edit_lists)]
    spec = {"model": "tiny", "prompts": prompts, "conditions": conditions, "measures": FIRST_TOKEN}
    events = []

    def emit(chunk):
        events.append(ChunkPayload.from_bytes(chunk.data))

    with model.in_use():
        for _ in prepare_experiment(model, sx.Experiment.parse(spec), None, emit):
            events.append(None)
    return events


def prepare_chunks(model, prompts, edit_lists):
    return list(filter(None, record_prepare(model, prompts, edit_lists)))


def test_prepare_yields_after_every_chunk(model, monkeypatch):
    monkeypatch.setattr(yield_timer, "_YIELD_INTERVAL_SECONDS", np.inf)
    edit_lists = [[steer(strength=i + 1)] for i in range(200)]
    events = record_prepare(replace(model, memory_budget=2**20), [ITALY], edit_lists)
    chunk_indices = [index for index, event in enumerate(events) if event]
    assert len(chunk_indices) > 2
    assert all(events[index + 1] is None for index in chunk_indices)


def test_prepare_can_yield_between_conditions(model, monkeypatch):
    monkeypatch.setattr(yield_timer, "_YIELD_INTERVAL_SECONDS", 0)
    events = record_prepare(model, [ITALY], [[steer(strength=i + 1)] for i in range(200)])
    assert not any(events[:200])


def test_shared_lengths_stop_at_the_end_of_a_sequence_that_is_padded_with_token_0():
    sequences = [[1, 0, 0, 2], [2], [1, 0], [1, 0, 0, 2], [1]]
    order, shared_lengths = run_to_completion(sort_by_prefix(RaggedArray.from_lists(sequences)))
    assert order.tolist() == [4, 2, 0, 3, 1]
    assert shared_lengths.tolist() == [0, 1, 2, 4, 0]


def test_shared_lengths_are_right_across_blocks():
    sequences = [[7, index // 250, index % 250] for index in range(1000)]
    order, shared_lengths = run_to_completion(sort_by_prefix(RaggedArray.from_lists(sequences)))
    assert order.tolist() == list(range(1000))
    assert shared_lengths.tolist() == [0] + [2 if index % 250 else 1 for index in range(1, 1000)]


def test_vectors_share_a_row_exactly_if_every_coordinate_is_equal(model):
    one_hot = [make_padded_vector(*[0] * index, 1) for index in range(WIDTH)]
    equal_sums = [{"kind": "sum", "terms": [{"vector": vector}]} for vector in one_hot]
    edit_lists = [[steer(vector=vector)] for vector in one_hot + equal_sums]
    (chunk,) = prepare_chunks(model, [ITALY], edit_lists)
    edits, (matrix,) = chunk.edits, chunk.edits.vectors.values()
    edit_rows = edits.rows[edits.edit_set_ids[chunk.cells["condition"].argsort()]]
    matrix_rows = edits.vector_rows[edit_rows["vector_entry"]].reshape(2, WIDTH)
    np.testing.assert_array_equal(*matrix_rows)
    vectors = matrix.to_device(model.adapter.device).cpu().numpy()
    np.testing.assert_array_equal(vectors[matrix_rows[0]], np.eye(WIDTH))


@pytest.mark.parametrize(("flops", "is_clustered"), [(1e15, True), (1e9, False)])
def test_prompts_with_one_donor_share_a_chunk_unless_their_prefixes_cost_more(
    flops, is_clustered, model
):
    prompts = [
        {"token_ids": [prefix, 9, 9, operand], "vars": {"donor": {"token_ids": [operand]}}}
        for prefix in (5, 6, 7)
        for operand in range(10, 110)
    ]
    model = replace(model, memory_budget=2**20, profile=replace(model.profile, flops=flops))
    chunks = prepare_chunks(model, prompts, [[patch(vector=DONOR_FROM_VAR)]])
    assert len(chunks) > 3
    assert sorted(np.concatenate([chunk.cells["prompt"] for chunk in chunks])) == list(range(300))
    row_count = sum(len(matrix) for chunk in chunks for matrix in chunk.edits.vectors.values())
    assert row_count < 100 + len(chunks) if is_clustered else row_count == 300


@pytest.mark.parametrize("budget", [None, 1])
def test_donors_run_after_the_donors_that_their_condition_needs(
    budget, run_and_compare, create_lab
):
    mean = {"kind": "activation", "prompts": ["italy", "japan"]}
    conditions = {
        "third": [patch(layers=2, vector=mean | {"condition": "second"})],
        "second": [steer(layers=1, positions="prompt", vector=mean | {"condition": "first"})],
        "first": [patch(layers=0, vector=mean)],
    }
    lab = create_lab(memory_budget=budget)
    run_and_compare("llama", [ITALY, JAPAN], [EVERY_STATE], conditions, lab=lab)
