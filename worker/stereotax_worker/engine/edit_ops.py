"""The registry of edit ops: each op's parameters and arithmetic, which is in float32.

`register_op` assigns the opcode and adds the op's parameters to `EDIT_ROW`. Every column of that
row is part of an edit's identity unless it is listed in `_ADDRESS_COLUMNS`, so two edits that
differ in a new parameter can never share a state.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.kernels import Kernels, fusable
from stereotax_worker.models.adapter import ModelAdapter

_BISECTION_STEPS = 10


@dataclass(frozen=True)
class EditBatch:
    """Applications of one op at one hook, each to a different row. Tensors are [applications]."""

    kernels: Kernels
    rows: Tensor
    reference_rows: Tensor
    """The unedited sequence's row where `clamp` is set; otherwise `rows`."""
    vectors: Tensor
    """float32 [vector_rows, site_width]"""
    vector_rows: Tensor
    ranks: Tensor
    max_rank: int
    parameters: Mapping[str, Tensor]
    """float32, by name."""
    is_resized: bool
    """Whether any application is relative, capped or matched."""
    get_unit_mask: Callable[[int], Tensor | None]
    """From the site's width to bool [applications, width], or None if all units are edited."""
    matches: Sequence[tuple[Tensor, Callable[[], Tensor]]]
    """Indices of applications, with a function for the norm that each one's change must have."""

    def get_vectors(self, index: int = 0) -> Tensor:
        """Each application's vector with this index, or zero if its rank is too low."""
        if not index:
            return self.vectors.index_select(0, self.vector_rows)
        exists = index < self.ranks
        return self.vectors.index_select(0, self.vector_rows + index * exists).mul_(exists[:, None])


class EditOp(NamedTuple):
    apply: Callable[[EditBatch, Tensor], None] | None
    """Modifies the activation [rows, site_width] in place. None if the mixer applies the op."""
    parameters: Mapping[str, str]
    """Its columns of `EDIT_ROW`, with their dtypes."""


EDIT_OPS: list[EditOp] = []
"""By opcode."""


def register_op(apply: Callable[[EditBatch, Tensor], None] | None, **parameters: str) -> int:
    EDIT_OPS.append(EditOp(apply, parameters))
    return len(EDIT_OPS) - 1


def compute_norms(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The norm of each row of `values`, over the coordinates in `mask`."""
    norms: Tensor = torch.linalg.vector_norm(values if mask is None else values * mask, dim=1)
    return norms


def _create_set_inputs(adapter: ModelAdapter, size: int) -> list[Tensor]:
    width = 64 * size.bit_length() + 1  # dynamic, since it differs by site
    rows = torch.arange(size, device=adapter.device)
    vectors = adapter.create_random(size + 2, width, dtype=torch.float32)
    return [adapter.create_random(size + 1, width), rows + 1, vectors, rows + 2]


def _create_add_inputs(adapter: ModelAdapter, size: int) -> list[Tensor]:
    return [*_create_set_inputs(adapter, size), adapter.create_random(size, dtype=torch.float32)]


@fusable("edits", _create_set_inputs)
def _set_rows(activation: Tensor, rows: Tensor, vectors: Tensor, vector_rows: Tensor) -> None:
    activation.index_copy_(0, rows, vectors.index_select(0, vector_rows).to(activation.dtype))


@fusable("edits", _create_add_inputs)
def _add_to_rows(
    activation: Tensor, rows: Tensor, vectors: Tensor, vector_rows: Tensor, strength: Tensor
) -> None:
    edited = activation.index_select(0, rows).float()
    edited.addcmul_(vectors.index_select(0, vector_rows), strength[:, None])
    activation.index_copy_(0, rows, edited.to(activation.dtype))


def _apply_set(edit: EditBatch, activation: Tensor) -> None:
    if (mask := edit.get_unit_mask(activation.shape[1])) is None:
        edit.kernels.get(_set_rows)(activation, edit.rows, edit.vectors, edit.vector_rows)
        return
    original = activation.index_select(0, edit.rows)
    edited = torch.where(mask, edit.get_vectors().to(activation.dtype), original)
    activation.index_copy_(0, edit.rows, edited)


def _apply_add(edit: EditBatch, activation: Tensor) -> None:
    strength = edit.parameters["strength"]
    if edit.is_resized:
        strength = _resize_strength(edit, activation, edit.get_vectors(), strength)
    edit.kernels.get(_add_to_rows)(activation, edit.rows, edit.vectors, edit.vector_rows, strength)


def _apply_project_out(edit: EditBatch, activation: Tensor) -> None:
    """The vectors are an orthonormal basis."""
    remainder = activation.index_select(0, edit.rows).float()
    for index in range(edit.max_rank):
        direction = edit.get_vectors(index)
        remainder.addcmul_(direction, _dot(remainder, direction), value=-1)
    activation.index_copy_(0, edit.rows, remainder.to(activation.dtype))


def _apply_swap(edit: EditBatch, activation: Tensor) -> None:
    """Add ⟨reference, vector 0⟩ · vector 1; vectors 2 and 3 are a basis of the swap's plane.

    With `clamp`, the row's coordinates in that plane also become those of the reference row.
    """
    original = activation.index_select(0, edit.rows).float()
    reference = activation.index_select(0, edit.reference_rows).float()
    coefficients = _dot(reference, edit.get_vectors(0)) * edit.parameters["strength"][:, None]
    delta = edit.get_vectors(1).mul_(coefficients)
    difference = reference.sub_(original)  # zero without `clamp`
    for direction in map(edit.get_vectors, (2, 3)):
        delta.addcmul_(direction, _dot(difference, direction))
    strength = torch.ones_like(edit.parameters["strength"])
    if edit.is_resized:
        strength = _resize_strength(edit, activation, delta, strength)
    edited = original.addcmul_(delta, strength[:, None])
    activation.index_copy_(0, edit.rows, edited.to(activation.dtype))


def _resize_strength(
    edit: EditBatch, activation: Tensor, delta: Tensor, strength: Tensor
) -> Tensor:
    """The factor on `delta` after applying `relative`, a match and `cap`, in that order."""
    original = activation.index_select(0, edit.rows).float()
    state_norms = compute_norms(original, edit.get_unit_mask(activation.shape[1]))
    delta_norms = compute_norms(delta)
    strength = torch.where(edit.parameters["relative"] > 0, strength * state_norms, strength)
    for indices, get_target_norms in edit.matches:
        target_norms = get_target_norms()
        matched = torch.where(delta_norms[indices] > 0, target_norms / delta_norms[indices], 0)
        matched = matched.copysign(strength[indices])
        if activation.dtype != torch.float32:
            exact = delta[indices] * matched[:, None]
            matched *= _correct_rounding(original[indices], exact, target_norms, activation.dtype)
        strength[indices] = matched
    limit = (edit.parameters["cap"] * state_norms / delta_norms).nan_to_num(torch.inf, torch.inf)
    return strength.clamp(-limit, limit)


def _correct_rounding(
    original: Tensor, delta: Tensor, target_norms: Tensor, dtype: torch.dtype
) -> Tensor:
    """The factor on `delta`, from ½ to 2, whose change in `dtype` is closest to `target_norms`.

    The rounded change is monotonic in the factor, so bisection finds it.
    """
    factor = best_factor = torch.ones_like(target_norms)
    best_error = torch.full_like(target_norms, torch.inf)
    for step in range(1, _BISECTION_STEPS + 1):
        edited = original.addcmul(delta, factor[:, None]).to(dtype)
        error = compute_norms(edited - original) - target_norms
        best_factor = torch.where(error.abs() < best_error, factor, best_factor)
        best_error = best_error.fmin(error.abs())
        factor = factor * torch.exp2(-error.sign() / 2**step)
    return best_factor


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=1, keepdim=True)


ADD = register_op(_apply_add, strength="f4", relative="?", cap="f4")
SET = register_op(_apply_set)
MASK_ATTENTION = register_op(None)
"""Hides the positions of `key_set` from the heads of `unit_set`."""
PROJECT_OUT = register_op(_apply_project_out)
SWAP = register_op(_apply_swap, strength="f4", relative="?", cap="f4")

PARAMETER_COLUMNS = {name: dtype for op in EDIT_OPS for name, dtype in op.parameters.items()}
_COMMON_COLUMNS = {
    "hook_index": "i4",
    "edit_order": "i4",  # how many of the condition's edits act at this hook before it
    "opcode": "i4",
    "unit_set": "i4",  # the site's coordinates, or heads for MASK_ATTENTION; -1 for all
    "key_set": "i4",
    "rank": "i4",  # how many consecutive vectors one entry has
    "clamp": "?",  # whether the op reads the unedited sequence
    "matched_set_id": "i4",  # the edit set whose change at this hook sets this one's norm, or -1
    "matched_order": "i4",
}
_ADDRESS_COLUMNS = {
    "edit_set_id": "i4",
    "edit_index": "i4",  # in the condition
    "layer": "i4",  # as the spec counts it
    "is_noop": "?",  # changes nothing, so the cell keeps sharing its states
    "position_set": "i4",
    "vector_entry": "i4",  # index into `EditTable.vector_rows`
    "row_offset": "i4",  # added to that entry's row
    "by_position": "?",  # whether consecutive positions take consecutive entries
}
"""They say where an edit applies and where its vector is. The planner hashes what they refer to."""

EDIT_ROW = np.dtype([*(_ADDRESS_COLUMNS | _COMMON_COLUMNS | PARAMETER_COLUMNS).items()])
IDENTITY_COLUMNS = tuple(name for name in EDIT_ROW.names or () if name not in _ADDRESS_COLUMNS)
