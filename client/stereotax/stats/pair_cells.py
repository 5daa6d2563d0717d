"""Cells indexed by group, operator pair and operand, with their jackknife and bootstrap."""

from collections import defaultdict

import numpy as np
import pandas as pd

from stereotax.stats.jackknife import Bounds, Factor, summarize_deletions
from stereotax.stats.observations import (
    FloatArray,
    IntArray,
    check_unique_keys,
    format_row_keys,
    index_groups,
    list_columns,
    sum_by_group,
)
from stereotax.stats.resampling import Bootstrap
from stereotax_schemas.errors import InvalidSpec


class PairCells:
    """Indexed cells. A pair's score is its mean or, with `flips`, whether that mean is positive."""

    def __init__(
        self,
        rows: pd.DataFrame,
        value: str,
        source: str,
        target: str,
        operand: list[str],
        by: list[str],
        flips: bool,
    ) -> None:
        check_unique_keys(rows, list_columns(by, source, target, operand))
        operator_names = pd.concat([rows[source].astype(object), rows[target].astype(object)])
        operators = index_groups(operator_names.to_frame("operator"), ["operator"]).reshape(2, -1).T
        if (is_self_pair := operators[:, 0] == operators[:, 1]).any():
            pair = format_row_keys(rows, [source, target], int(is_self_pair.argmax()))
            raise InvalidSpec(f"table: {pair} pairs an operator with itself; drop those rows")
        self.flips = flips
        self.groups, total, self.cell_count = sum_by_group(rows, value, by)
        self.cell_mean = total / self.cell_count

        # [cells], sorted by group, source, target and operand
        group, operands = index_groups(rows, by), index_groups(rows, operand)
        order = np.lexsort((operands, *operators.T[::-1], group))
        self._values, self._operands = rows[value].to_numpy()[order], operands[order]
        self._cell_group, self._cell_operators = group[order], operators[order]
        pair_keys = np.column_stack([self._cell_group, self._cell_operators])
        is_pair_start = np.diff(pair_keys, axis=0, prepend=-1).any(axis=1)
        self._cell_pair = is_pair_start.cumsum() - 1

        # [pairs]
        self._starts = np.flatnonzero(is_pair_start)
        self._pair_group = self._cell_group[self._starts]
        self._sizes = np.bincount(self._cell_pair)
        self._sums = np.add.reduceat(self._values, self._starts)
        self._max_abs = np.maximum.reduceat(np.abs(self._values), self._starts)
        self.scores = self._score_pairs(self._sums, self._sizes, self._max_abs)

        # [2 × pairs]: each pair under its source, and then under its target
        self._operator_unit, self._operator_group = _index_units(
            np.tile(self._pair_group, 2), self._cell_operators[self._starts].T.ravel()
        )
        self.pair_count = np.bincount(self._pair_group)
        self.operator_count = np.bincount(self._operator_group)

    def average_pairs(self, scores: FloatArray) -> FloatArray:
        """Average `scores` [pairs] within each group, to [groups]."""
        return np.asarray(np.bincount(self._pair_group, scores) / self.pair_count)

    def compute_absolute_mean(self) -> FloatArray:
        return self.average_pairs(np.add.reduceat(np.abs(self._values), self._starts) / self._sizes)

    def delete_operators(self) -> Factor:
        """Jackknife over operators. Deleting an operator removes every pair that contains it."""
        lost_score = np.bincount(self._operator_unit, np.tile(self.scores, 2)).astype(float)
        lost_pairs = np.bincount(self._operator_unit)
        return self._summarize_losses(self._operator_group, lost_score, lost_pairs, lost_pairs)

    def delete_operands(self) -> Factor:
        """Jackknife over operands. A pair is rescored, or removed if it has no other operand."""
        pair, remaining_cells = self._cell_pair, self._sizes[self._cell_pair] - 1
        rescored = self._score_pairs(
            self._sums[pair] - self._values, np.maximum(remaining_cells, 1), self._max_abs[pair]
        )
        unit, group = _index_units(self._cell_group, self._operands)
        lost_score = np.bincount(unit, self.scores[pair] - rescored).astype(float)
        weights = np.bincount(unit, 1 / self._sizes[pair])
        return self._summarize_losses(
            group, lost_score, np.bincount(unit, remaining_cells == 0), weights
        )

    def compute_percentile_bounds(self, bootstrap: Bootstrap, groups: IntArray) -> Bounds:
        """Run the dyadic bootstrap on `groups`. The bounds of all other groups are NaN."""
        splits = self.cell_count.cumsum()[:-1]
        values, operators = np.split(self._values, splits), np.split(self._cell_operators, splits)
        designs = defaultdict(list)
        for group in groups:
            design = np.unique(operators[group].ravel(), return_inverse=True)[1]
            designs[design.tobytes()].append(group)
        bounds = np.full((len(self.groups), 2), np.nan)
        for key, design_groups in designs.items():
            cells = np.frombuffer(key, dtype=np.intp).reshape(-1, 2)
            pairs, sizes = np.unique(cells, axis=0, return_counts=True)
            for batch, rng in bootstrap.iter_batches(np.array(design_groups)):
                by_pair = np.split(
                    np.stack([values[member] for member in batch]), sizes.cumsum()[:-1], 1
                )
                replicates = self._draw_replicates(pairs, by_pair, bootstrap, rng)
                bounds[batch] = bootstrap.compute_percentiles(replicates)
        return bounds[:, 0], bounds[:, 1]

    def _draw_replicates(
        self,
        pairs: IntArray,
        by_pair: list[FloatArray],
        bootstrap: Bootstrap,
        rng: np.random.Generator,
    ) -> FloatArray:
        """Return [groups, usable replicates]. Each of `by_pair` is [groups, operands]."""
        operator_counts = np.vstack(list(bootstrap.draw_counts(rng, int(pairs.max()) + 1)))
        total = np.zeros((len(by_pair[0]), bootstrap.replicates))
        total_weight = np.zeros(bootstrap.replicates)
        for (source, target), values in zip(pairs, by_pair, strict=True):
            weight = operator_counts[:, source] * operator_counts[:, target]
            sums = bootstrap.draw_sums(rng, values)
            max_abs = np.abs(values).max(axis=1, keepdims=True)
            total += weight * self._score_pairs(sums, values.shape[1], max_abs)
            total_weight += weight
        return np.asarray(total[:, total_weight > 0] / total_weight[total_weight > 0])

    def _score_pairs(
        self, sums: FloatArray, sizes: IntArray | int, max_abs: FloatArray
    ) -> FloatArray:
        """Return the pairs' scores. A flip needs a sum above the rounding error of `max_abs`."""
        return np.asarray(sums > 1e-12 * max_abs if self.flips else sums / sizes, np.float64)

    def _summarize_losses(
        self,
        group: IntArray,
        lost_score: FloatArray,
        lost_pairs: IntArray,
        weights: FloatArray | IntArray,
    ) -> Factor:
        """Summarize deletions from the score and pair count that each removes: all [units]."""
        remaining_score = np.bincount(self._pair_group, self.scores)[group] - lost_score
        remaining_pairs = self.pair_count[group] - lost_pairs
        estimates = remaining_score / np.where(remaining_pairs > 0, remaining_pairs, np.nan)
        return summarize_deletions(estimates, weights.astype(float), group, len(self.groups))


def _index_units(group: IntArray, label: IntArray) -> tuple[IntArray, IntArray]:
    """Index the distinct (group, label) pairs. Returns each entry's unit and each unit's group."""
    label_count = label.max() + 1
    keys, unit = np.unique(group * label_count + label, return_inverse=True)
    return unit, keys // label_count
