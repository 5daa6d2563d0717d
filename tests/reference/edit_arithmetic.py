"""The arithmetic of each edit kind, on one state."""

import torch

from tests.reference.vectors import project_onto


def apply_edit(edit, state, vectors, clean=None, norm=None):
    """`clean` is the unedited model's state, if clamped to it; `norm` is a norm to match."""
    if edit["kind"] in ("patch", "lesion"):
        return vectors[0]
    if edit["kind"] == "ablate":
        return state - project_onto(state, vectors)
    strength = edit.get("strength", 1)
    if strength == 0:
        return state
    if norm is not None:
        strength = strength / abs(strength)
    if edit["kind"] == "steer":
        delta = strength * _scale_vector(edit.get("scale", "raw"), *vectors, state)
    elif clean is None:
        delta = strength * _compute_swap_delta(edit, *vectors, state)
    else:
        delta = project_onto(
            clean + strength * _compute_swap_delta(edit, *vectors, clean) - state, vectors
        )
    if norm is not None and delta.any():
        delta = delta / delta.norm() * norm
    if "cap" in edit and delta.norm() > edit["cap"] * state.norm():
        delta = delta / delta.norm() * edit["cap"] * state.norm()
    return state + delta


def is_clamped(edit, layers):
    is_default_clamped = edit.get("mode", "coordinates") == "coordinates" and len(layers) > 1
    return edit["kind"] == "swap" and edit.get("clamp", is_default_clamped)


def _scale_vector(scale, vector, state):
    if scale == "raw":
        return vector
    return vector / vector.norm() * (state.norm() if scale == "relative" else 1)


def _compute_swap_delta(edit, source, target, state):
    if edit.get("mode") == "transfer":
        source, target = source / source.norm(), target / target.norm()
        return (state @ source) * (target - source)
    columns = torch.stack([source, target], dim=1)
    coordinates = torch.linalg.pinv(columns) @ state
    return columns @ (coordinates.flip(0) - coordinates)
