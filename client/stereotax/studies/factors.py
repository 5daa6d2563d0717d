"""Two-way decomposition over operands o and operators k: H[o, k] = μ + a[o] + b[k] + e[o, k]."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
FACTOR_NAMES = ("operand", "operator", "interaction")


class Factors(NamedTuple):
    mean: FloatArray
    """μ [...]"""
    operand: FloatArray
    """a [operands, ...]"""
    operator: FloatArray
    """b [operators, ...]"""
    interaction: FloatArray
    """e [operands, operators, ...]"""

    def compute_sums_of_squares(self) -> dict[str, FloatArray]:
        """Return K·Σa², N·Σb² and Σe² for each coordinate [...]. They sum to Σ(H − μ)²."""
        return {
            "operand": len(self.operator) * np.sum(self.operand**2, axis=0),
            "operator": len(self.operand) * np.sum(self.operator**2, axis=0),
            "interaction": np.sum(self.interaction**2, axis=(0, 1)),
        }

    def compute_variance_shares(self) -> dict[str, FloatArray]:
        """Return each factor's share of the variance, summed over the last axis; NaN if none."""
        squares = {
            factor: values.sum(axis=-1) for factor, values in self.compute_sums_of_squares().items()
        }
        total = sum(squares.values())
        return {
            factor: value / np.where(total > 0, total, np.nan) for factor, value in squares.items()
        }


def factorize(values: ArrayLike) -> Factors:
    """Decompose `values` [operands, operators, ...], such as [..., layers, width]."""
    grid = np.asarray(values, dtype=np.float64)
    mean = grid.mean(axis=(0, 1))
    operand, operator = grid.mean(axis=1) - mean, grid.mean(axis=0) - mean
    return Factors(mean, operand, operator, grid - mean - operand[:, None] - operator[None])
