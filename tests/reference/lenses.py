"""A lens, from its artifact's arrays, and the sparse decomposition over its directions."""

import numpy as np
import torch
from scipy.optimize import nnls


class PlainLens:
    """With no arrays, the logit lens."""

    def __init__(self, model, arrays=None):
        self.model, self.arrays = model, arrays or {}
        all_indices = range(model.n_layers)
        self.layers = [layer for layer in all_indices if not arrays or f"J/{layer}" in arrays]
        self.order = self.arrays.get("permutation", slice(None))

    def _get_array(self, name, layer, default):
        assert layer in self.layers or layer == self.model.n_layers - 1
        array = self.arrays.get(f"{name}/{layer}")
        return default if array is None else torch.tensor(array, dtype=self.model.dtype)

    def _get_matrix(self, layer):
        return self._get_array(
            "J", layer, torch.eye(self.model.widths["resid"], dtype=self.model.dtype)
        )

    def logits(self, state, layer):
        transported = self._get_matrix(layer) @ state + self._get_array("bias", layer, 0)
        return self.model.unembed(transported)[self.order]

    def directions(self, layer, tokens=slice(None), gain=True):
        ids = np.arange(len(self.model.unembedding))[self.order][tokens]
        return (
            self.model.unembedding[ids] * (self.model.gain if gain else 1) @ self._get_matrix(layer)
        )


def decompose_state(state, atoms, k):
    """The rows of `atoms` in the order chosen, their coefficients, and the share explained."""
    units = atoms / np.linalg.norm(atoms, axis=1, keepdims=True)
    chosen, coefficients, residual, size = [], np.zeros(0), state, np.linalg.norm(state)
    floor = 1e-6 * size
    while len(chosen) < k:
        scores = units @ residual
        scores[chosen] = -np.inf
        if scores.max() <= floor:
            break
        chosen.append(int(scores.argmax()))
        coefficients = nnls(atoms[chosen].T, state)[0]
        residual = state - coefficients @ atoms[chosen]
    coefficients = coefficients * (coefficients * np.linalg.norm(atoms[chosen], axis=1) > floor)
    return chosen, coefficients, 1 - (residual @ residual) / size**2 if size else np.nan
