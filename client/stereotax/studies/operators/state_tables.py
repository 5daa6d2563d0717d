"""Stores a grid's states as a compact raw table that preserves their inner products."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from stereotax.studies.factors import FloatArray, factorize
from stereotax.studies.operators.geometry import compute_span_coordinates
from stereotax_data.grids import Grid


def build_state_table(
    states: FloatArray, grid: Grid, layers: Sequence[int], **labels: str
) -> pd.DataFrame:
    """Tabulate H − μ for each entry and layer, as `coordinates` in the span of that layer."""
    centred = states - states.mean(axis=(0, 1))
    entries = pd.DataFrame(grid.keys(), columns=["operand", "operator"])
    tables = []
    for index, layer in enumerate(layers):
        coordinates = compute_span_coordinates(
            centred[:, :, index].reshape(len(entries), -1)
        ).astype(np.float32)
        tables.append(
            entries.assign(**labels, layer=layer, coordinates=pd.Series(list(coordinates)))
        )
    return pd.concat(tables, ignore_index=True)


def iter_layer_states(rows: pd.DataFrame, grid: Grid) -> Iterator[tuple[int, FloatArray]]:
    """Yield each layer of a state table with its states [operands, operators, coordinates]."""
    for layer in rows["layer"].unique():
        coordinates = rows[rows["layer"] == layer].set_index(["operand", "operator"])["coordinates"]
        states = np.array(coordinates.loc[grid.keys()].tolist(), dtype=np.float64)
        yield int(layer), states.reshape(len(grid.operands), len(grid.operators), -1)


def compute_shares_by_layer(rows: pd.DataFrame, grid: Grid) -> pd.DataFrame:
    """Return a row for each `layer`, with each factor's share of the variance."""
    return pd.DataFrame(
        {"layer": layer}
        | {
            factor: float(share)
            for factor, share in factorize(states).compute_variance_shares().items()
        }
        for layer, states in iter_layer_states(rows, grid)
    )
