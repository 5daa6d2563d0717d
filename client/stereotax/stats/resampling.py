"""Resampling with replacement and percentile intervals, for both published bootstraps."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from stereotax.stats.observations import FloatArray, IntArray
from stereotax_schemas.errors import InvalidSpec

DEFAULT_REPLICATES = 10_000
_MAX_ARRAY_SIZE = 2**21  # elements of any temporary array


@dataclass(frozen=True)
class Bootstrap:
    level: float
    replicates: int
    seed: int

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise InvalidSpec(f"level: {self.level} is not between 0 and 1; 95% is 0.95")
        if not isinstance(self.replicates, Integral) or self.replicates < 100:
            raise InvalidSpec(f"replicates: {self.replicates} is not an integer of at least 100")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise InvalidSpec(f"seed: {self.seed} is not a non-negative integer")

    def iter_batches(self, groups: IntArray) -> Iterator[tuple[IntArray, np.random.Generator]]:
        """Yield batches of `groups`, each with a freshly seeded generator.

        All groups get the same draws, so a group's interval does not depend on the other groups.
        """
        batch_size = max(1, _MAX_ARRAY_SIZE // self.replicates)
        for start in range(0, len(groups), batch_size):
            yield groups[start : start + batch_size], np.random.default_rng(self.seed)

    def draw_counts(self, rng: np.random.Generator, size: int) -> Iterator[FloatArray]:
        """Yield how often each of `size` items is drawn, in blocks of [replicates, size]."""
        block_size = max(1, _MAX_ARRAY_SIZE // size)
        for start in range(0, self.replicates, block_size):
            row_count = min(block_size, self.replicates - start)
            drawn = (
                rng.integers(size, size=(row_count, size)) + size * np.arange(row_count)[:, None]
            )
            counts = np.bincount(drawn.ravel(), minlength=row_count * size)
            yield counts.reshape(row_count, size).astype(np.float64)

    def draw_sums(self, rng: np.random.Generator, values: FloatArray) -> FloatArray:
        """Return [series, replicates] sums of `values` [series, items], with shared draws."""
        return np.hstack([values @ counts.T for counts in self.draw_counts(rng, values.shape[1])])

    def compute_percentiles(self, replicates: FloatArray) -> FloatArray:
        """Return the percentile bounds [groups, 2] of `replicates` [groups, replicates]."""
        tail = (1 - self.level) / 2
        # Sorting first is several times faster than quantile's own partition.
        return np.asarray(np.quantile(np.sort(replicates), [tail, 1 - tail], axis=1).T)
