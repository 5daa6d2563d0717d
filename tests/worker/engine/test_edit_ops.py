"""An op that is added to the registry needs no change to the planner or the editor."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from stereotax_worker.engine.edit_ops import ADD, EDIT_OPS, EDIT_ROW, register_op
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.execution import run_batch
from stereotax_worker.engine.hooks import RESIDUAL, get_hook_index
from stereotax_worker.engine.input_batch import InputBatch
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.engine.recorders import StateRecorder
from stereotax_worker.engine.vector_matrix import VectorMatrix
from stereotax_worker.loader import load_model
from stereotax_worker.tensor_ops.ragged import RaggedArray
from stereotax_worker.tensor_ops.resumable import run_to_completion
from tests.tiny import WIDTH


@pytest.fixture
def builtin_op_count():
    """Unregisters the ops that the test adds."""
    count = len(EDIT_OPS)
    yield count
    del EDIT_OPS[count:]


def double_and_add(offset, edit, activation):
    activation[edit.rows] = 2 * activation[edit.rows] + offset


def compute_edited_states(model, opcode_pairs):
    """One token's state without edits, then after each pair of ops at one hook."""
    hook_index, pair_count = get_hook_index("resid", 1), len(opcode_pairs)
    rows = np.zeros(2 * pair_count, EDIT_ROW)
    rows["edit_set_id"], rows["edit_order"] = np.divmod(np.arange(len(rows)), 2)
    rows["hook_index"], rows["opcode"] = hook_index, np.ravel(opcode_pairs)
    rows["strength"], rows["rank"], rows["cap"] = 1, 1, np.inf
    rows["unit_set"] = rows["key_set"] = rows["matched_set_id"] = -1
    edits = EditTable(
        rows,
        RaggedArray.from_lists([[0]]),
        vectors={RESIDUAL: VectorMatrix(np.ones((1, WIDTH), np.float32))},
        edit_set_ids=np.arange(pair_count),
    )
    sequences = np.arange(pair_count + 1)
    zeros, lengths = np.zeros_like(sequences), np.ones_like(sequences)
    tokens = TokenBatch(np.array([[7]]), zeros)
    batch = InputBatch(tokens, lengths, lengths, sequences - 1, edits, hook_index)
    recorder = StateRecorder(sequences, zeros, [hook_index])
    with model.in_use():
        run_to_completion(run_batch(model, batch, [recorder]))
        return recorder.get_states()[:, 0]


def test_new_ops_get_distinct_opcodes_and_are_applied_separately(
    builtin_op_count, tiny_model, device
):
    # With 2 edit orders, more than 256 groups of (hook, order, opcode).
    offsets = {register_op(partial(double_and_add, offset)): offset for offset in range(130)}
    assert len(offsets) == 130 and min(offsets) >= builtin_op_count

    def apply_op(opcode, state):
        return state + 1 if opcode == ADD else 2 * state + offsets[opcode]

    opcodes = [ADD, *offsets]
    pairs = [*product(opcodes[:8], repeat=2), *zip(opcodes, reversed(opcodes), strict=True)]
    model = load_model(tiny_model("llama"), device=device, dtype="float32", compile=False)
    clean, *edited = compute_edited_states(model, pairs)
    expected = [apply_op(second, apply_op(first, clean)) for first, second in pairs]
    torch.testing.assert_close(edited, expected)
