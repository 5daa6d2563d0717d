"""Classify a model's answers to a grid's prompts, and estimate its accuracy."""

import pandas as pd

from stereotax import stats
from stereotax.studies import generations
from stereotax.studies.findings import Settings
from stereotax_data.grids import Grid

# These studies ask the true question, so no answer belongs to a source operator.
ANSWER_CLASSES = [name for name in generations.ANSWER_CLASSES if name != "source"]


def classify_generations(
    generated: pd.DataFrame, grid_rows: pd.DataFrame, settings: Settings
) -> pd.DataFrame:
    """Add `class` and `correct` to a `generate` table of the grid's prompts."""
    grid = Grid.from_rows(grid_rows)
    classes = [
        generations.classify(text, grid, operand, operator, published=settings["published"])
        for text, operand, operator in generated[["text", "operand", "operator"]].to_numpy()
    ]
    return generated.assign(**{"class": classes}, correct=[name == "target" for name in classes])


def estimate_accuracy(cells: pd.DataFrame, by: list[str], published: bool) -> pd.DataFrame:
    """Return the columns of `stats.wilson`.

    Unless `published`, the interval is over operands, and over the column `draw` if there is one.
    """
    table = stats.wilson(cells, "correct", by=by, published=published).drop(columns="clusters")
    if not published:
        crossed = ["draw"] if "draw" in cells else []
        clustered = stats.cluster_bootstrap(cells, "correct", "operand", by=by, crossed=crossed)
        table[["low", "high"]] = clustered[["low", "high"]]
    return table
