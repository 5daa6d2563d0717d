"""Non-negative orthogonal matching pursuit over a lens's token directions, for many states."""

from typing import NamedTuple

import torch
from torch import Tensor

from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.models.lens import Lens
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import get_widest_float

_RELATIVE_TOLERANCE = 1e-6
"""Of the state's norm. A smaller inner product is float32 rounding, not a part of the state."""


class Decomposition(NamedTuple):
    logit_indices: Tensor
    """[states, k]: rows of the unembedding, in the order in which they were selected."""
    coefficients: Tensor
    """[states, k]; zero where a token dropped out again, or the search had stopped."""
    explained: Tensor


def decompose_states(
    model: LanguageModel, lens: Lens, layer: int, states: Tensor, k: int
) -> Resumable[Decomposition]:
    """Add the token that best fits the residual, refit all coefficients, and repeat."""
    adapter, block_rows = model.adapter, max(model.scratch_bytes // (4 * model.info.width), 1)
    direction_norms = yield from lens.compute_direction_norms(layer, block_rows)
    inverse_norms = torch.where(direction_norms > 0, 1 / direction_norms, 0)
    states = residual = states.to(get_widest_float(states.device))
    state_norms = states.norm(dim=1)
    tolerance, is_improving = _RELATIVE_TOLERANCE * state_norms, state_norms > 0
    selected = torch.zeros((len(states), k), dtype=torch.int64, device=states.device)
    atoms = states.new_zeros((len(states), k, states.shape[1]))
    gram = states.new_zeros((len(states), k, k))
    correlations, weights = states.new_zeros((2, len(states), k))
    for step in range(k):
        yield None
        # At unit norm, the residual neither overflows nor underflows in a 16-bit unembedding.
        transported = lens.transport(residual, layer, bias=False) * adapter.gain
        scores = adapter.unembed(torch.nn.functional.normalize(transported, dim=1)).mul_(
            inverse_norms
        )
        selected[:, step] = best = scores.scatter_(1, selected[:, :step], -torch.inf).argmax(dim=1)
        atom = (lens.get_directions(best, layer) * inverse_norms[best, None]).to(states.dtype)
        is_improving &= (atom * residual).sum(dim=1) > tolerance
        if not is_improving.any():
            break
        atoms[:, step] = atom = atom * is_improving[:, None]
        used = slice(step + 1)
        gram[:, step, used] = gram[:, used, step] = (atoms[:, used] @ atom[:, :, None])[..., 0]
        correlations[:, step] = (atom * states).sum(dim=1)
        weights[:, used] = solve_nnls(
            gram[:, used, used], correlations[:, used], weights[:, used], tolerance
        )
        residual = states - (weights[:, None, used] @ atoms[:, used])[:, 0]
    explained = 1 - (residual.norm(dim=1) / state_norms).square()
    coefficients = weights * (weights > tolerance[:, None]) * inverse_norms[selected]
    return Decomposition(selected, coefficients, explained)


def solve_nnls(gram: Tensor, correlations: Tensor, initial: Tensor, tolerance: Tensor) -> Tensor:
    """Lawson and Hanson's active-set method, on normal equations [problems, n, n].

    `initial` is non-negative and optimal on its own support. Gradients under `tolerance` are zero.
    """
    weights, identity = initial, torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    is_free, is_feasible = initial > 0, torch.ones_like(tolerance, dtype=torch.bool)
    for _ in range(30 * gram.shape[1]):
        gradient = (correlations - (gram @ weights[:, :, None])[..., 0]).masked_fill_(is_free, 0)
        steepest, steepest_indices = gradient.max(dim=1)
        adds_variable = is_feasible & (steepest > tolerance / 2)
        if (is_feasible & ~adds_variable).all():
            return weights
        is_free = is_free | (adds_variable[:, None] & identity[steepest_indices].bool())
        system = torch.where(is_free[:, :, None] & is_free[:, None], gram, identity)
        solution = torch.linalg.solve(system, correlations * is_free)
        # Move towards the solution until a weight reaches zero, and fix that weight there.
        is_violated = is_free & (solution <= 0)
        max_steps = torch.where(
            is_violated, (weights / (weights - solution)).nan_to_num(0), torch.inf
        )
        step_size = max_steps.amin(dim=1, keepdim=True).clamp(max=1)
        is_free, is_feasible = is_free & (max_steps > step_size), ~is_violated.any(dim=1)
        weights = (weights + step_size * (solution - weights)) * is_free
    raise ArithmeticError("non-negative least squares did not converge")
