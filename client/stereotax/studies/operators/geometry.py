"""Linear algebra on direction vectors. The last axis is the model's width."""

import numpy as np

from stereotax.studies.factors import FloatArray

_RANK_TOLERANCE = 1e-5


def compute_norms(vectors: FloatArray) -> FloatArray:
    return np.asarray(np.linalg.norm(vectors, axis=-1, keepdims=True))


def match_norms(vectors: FloatArray, like: FloatArray) -> FloatArray:
    """Scale `vectors` to the norms of `like`. A zero vector stays zero."""
    current_norms = compute_norms(vectors)
    return vectors * compute_norms(like) / np.where(current_norms > 0, current_norms, 1)


def compute_cosines(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return cosine similarities [rows of a, rows of b], which are 0 for a zero vector."""
    return match_norms(a, np.ones(1)) @ match_norms(b, np.ones(1)).mT


def compute_basis(rows: FloatArray, scale: float | None = None) -> FloatArray:
    """Return an orthonormal basis [rank, width] of the span of `rows` [count, width].

    Singular values that are negligible relative to `scale` (by default the largest) are dropped.
    """
    _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
    threshold = _RANK_TOLERANCE * (singular_values.max(initial=0) if scale is None else scale)
    return np.asarray(directions[singular_values > threshold])


def project_onto_span(vectors: FloatArray, rows: FloatArray) -> FloatArray:
    """Project `vectors` onto the span of `rows`."""
    basis = compute_basis(rows)
    return vectors @ basis.T @ basis


def draw_in_span(rng: np.random.Generator, operators: FloatArray, like: FloatArray) -> FloatArray:
    """Draw Gaussian vectors in each layer's span of `operators` [count, layers, width].

    The result has the shape and the norms of `like` [..., layers, width].
    """
    noise = rng.standard_normal(like.shape)
    by_layer = [project_onto_span(noise[..., i, :], operators[:, i]) for i in range(like.shape[-2])]
    return match_norms(np.stack(by_layer, axis=-2), like)


def shuffle_operator_labels(rng: np.random.Generator, states: FloatArray) -> FloatArray:
    """Permute the operator axis of `states` [operands, operators, ...] for each operand."""
    operands, operators = np.indices(states.shape[:2])
    shuffled: FloatArray = states[operands, rng.permuted(operators, axis=1)]
    return shuffled


def differences(operators: FloatArray) -> FloatArray:
    """Return b[target] − b[source] as [1, sources, targets, ...], for `operators` b."""
    return (operators[None, :] - operators[:, None])[None]


def compute_span_coordinates(rows: FloatArray) -> FloatArray:
    """Express `rows` [count, width] in a basis of their span, which preserves inner products."""
    return np.asarray(np.linalg.qr(rows.T, mode="r")).T
