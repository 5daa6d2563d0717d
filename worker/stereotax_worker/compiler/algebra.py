"""Sums, projections, bases and random draws of vectors, in float64.

`path` is the spec field that an error names, and `layers` are the layers of the first axis.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.vectors import Project, Random, Sum
from stereotax_schemas.validation.binding import Basis, SwapVectors, VectorNode
from stereotax_worker.engine.vector_matrix import CANCELLATION_TOLERANCE
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.rng import create_generator

_RANK_TOLERANCE = 1e-5
"""On singular values of unit vectors: above float32 rounding, below any intended difference."""

LazyVector = Callable[[], Array]
"""Returns [layers, positions or 1, width]. May be called only after the donors have run."""


def define_derived_vector(
    node: VectorNode,
    experiment_seed: int,
    add_child: Callable[[VectorNode], LazyVector],
    layers: Sequence[int],
    positions: Sequence[int],
    width: int,
) -> LazyVector:
    """A vector that is computed from its children alone, for a model of any kind.

    `positions` are those at which a `random` vector is drawn.
    """
    inputs, basis = list(map(add_child, node.inputs)), list(map(add_child, node.basis))
    match spec := node.spec:
        case Random():
            shape = layers, positions, width
            return partial(_draw_random_vector, node, experiment_seed, *shape, inputs, basis)
        case Project():
            return partial(_project_vector, inputs[0], basis, spec.keep == "inside")
        case Sum():
            return partial(_compute_weighted_sum, [term.weight for term in spec.terms], inputs)
        case Basis():
            return partial(_compute_basis, basis, node.path, layers)
        case SwapVectors():
            return partial(_compute_swap_vectors, spec, basis, node.path, layers)
    raise TypeError(f"{node.path}: {type(spec).__name__} is not a derived vector")


def _compute_weighted_sum(weights: list[float], terms: list[LazyVector]) -> Array:
    products = [weight * term() for weight, term in zip(weights, terms, strict=True)]
    largest_term = reduce(np.maximum, map(_compute_max_norm, products))
    return _zero_if_cancelled(reduce(np.add, products), largest_term)


def _project_vector(vector: LazyVector, onto: list[LazyVector], keep_inside: bool) -> Array:
    """The component of `vector` inside the span of `onto`, or the component orthogonal to it."""
    basis, value = _orthonormalize(_stack_vectors(onto)), vector()
    coefficients = basis @ value[..., None]  # [layers, positions, rank, 1]
    inside: Array = (basis.mT @ coefficients)[..., 0]
    return _zero_if_cancelled(inside if keep_inside else value - inside, _compute_max_norm(value))


def normalize_vector(vector: LazyVector, path: str, layers: Sequence[int]) -> Array:
    value = vector()
    _check_nonzero(value, f"{path}: it is zero", layers)
    normalized: Array = value / np.linalg.norm(value, axis=2, keepdims=True)
    return normalized


def _compute_basis(vectors: list[LazyVector], path: str, layers: Sequence[int]) -> Array:
    """An orthonormal basis of their span, [layers, positions or 1, rank, width]."""
    basis = _orthonormalize(_stack_vectors(vectors))
    _check_nonzero(basis[..., 0, :], f"{path}.vectors: they are all zero", layers)
    return basis


def _compute_swap_vectors(
    spec: SwapVectors, source_and_target: list[LazyVector], path: str, layers: Sequence[int]
) -> Array:
    """[layers, positions or 1, 4, width].

    A swap adds ⟨h, row 0⟩ · row 1 to the state h. Rows 2 and 3 are an orthonormal basis of the
    plane of source and target.
    """
    pair = _stack_vectors(source_and_target)
    for index, name in enumerate(("source", "target")):
        _check_nonzero(pair[..., index, :], f"{path}.{name}: it is zero", layers)
    plane = _orthonormalize(pair)
    if spec.mode == "transfer":
        source, target = np.moveaxis(pair / np.linalg.norm(pair, axis=-1, keepdims=True), -2, 0)
        read = source
    else:
        source, target = np.moveaxis(pair, -2, 0)
        # `plane` has fixed the rank, so `pinv` cannot mistake a much shorter vector for rounding.
        dual_basis = np.linalg.pinv(plane @ pair.mT) @ plane
        read = dual_basis[..., 0, :] - dual_basis[..., 1, :]
    write = _zero_if_cancelled(target - source, _compute_max_norm(source))
    if spec.matched:
        _check_nonzero(write, f"{path}.match: source and target are the same", layers)
    return np.concatenate([np.stack([read, write], axis=-2), plane], axis=-2)


def _compute_max_norm(vector: Array) -> Array:
    norm: Array = np.abs(vector).max(axis=-1, keepdims=True)
    return norm


def _zero_if_cancelled(result: Array, operand_norm: Array) -> Array:
    """Zero the vectors that are only rounding error, which normalizing them would magnify."""
    is_negligible = _compute_max_norm(result) <= CANCELLATION_TOLERANCE * operand_norm
    is_cancelled = is_negligible & np.isfinite(operand_norm)
    return np.where(is_cancelled, 0.0, result) if is_cancelled.any() else result


def _stack_vectors(vectors: list[LazyVector]) -> Array:
    """[layers, positions or 1, len(vectors), width]"""
    return np.stack(np.broadcast_arrays(*(vector() for vector in vectors)), axis=-2)


def _orthonormalize(rows: Array) -> Array:
    """Orthonormal rows with the same span. The rows past its rank are zero."""
    norms = np.linalg.norm(rows, axis=-1, keepdims=True)
    unit_rows = rows / np.where(norms > 0, norms, 1)
    _, singular_values, basis = np.linalg.svd(unit_rows, full_matrices=False)
    truncated: Array = basis * (singular_values > _RANK_TOLERANCE)[..., None]
    return truncated


def _check_nonzero(vector: Array, message: str, layers: Sequence[int]) -> None:
    has_zero = np.abs(vector).max(axis=2).min(axis=1) == 0  # [layers]
    if has_zero.any():
        raise InvalidSpec(
            f"{message} at layer {layers[int(has_zero.argmax())]}, so there is no direction; "
            "leave that layer out"
        )


def _draw_random_vector(
    node: VectorNode,
    experiment_seed: int,
    layers: Sequence[int],
    positions: Sequence[int],
    width: int,
    like: list[LazyVector],
    within: list[LazyVector],
) -> Array:
    """[layers, positions, width]. `like` holds at most one vector, whose norm the result takes."""
    spec = node.spec
    assert isinstance(spec, Random)
    draw: Array = np.empty((len(layers), len(positions), width))
    for row, layer in enumerate(layers):
        for column, position in enumerate(positions):
            key = "vector", experiment_seed, node.seed, node.prompt_id, layer, position
            draw[row, column] = create_generator(*key).standard_normal(width)
    if within:
        draw = _project_vector(lambda: draw, within, keep_inside=True)
    if not like:
        return draw * (1.0 if spec.std is None else spec.std)
    axes = (0, 2) if spec.norm == "joint" else 2
    target_norm = np.linalg.norm(like[0](), axis=axes, keepdims=True)
    draw_norm = np.linalg.norm(draw, axis=axes, keepdims=True)
    if ((draw_norm == 0) & (target_norm > 0)).any():
        raise InvalidSpec(f"{node.path}.within: these vectors are zero, so span nothing")
    scaled: Array = draw * (target_norm / np.where(draw_norm > 0, draw_norm, 1))
    return scaled
