"""Loading a study's grid, and locating the entity token in its prompts."""

from stereotax.studies.bench import Bench
from stereotax.studies.findings import Findings, Settings
from stereotax_data.grids import Grid, GridLike, load_grid
from stereotax_schemas.specs.selectors import Position, SpanToken


def record_grid(bench: Bench, data: GridLike | None, quick_size: tuple[int, int] = (4, 3)) -> Grid:
    """Load a grid and keep it as the raw table `grid`.

    A quick run uses only the first `quick_size` operands and operators.
    """
    grid = load_grid(data)
    bench.record_origin(grid.origin)
    grid = grid.first(*quick_size) if bench.quick else grid
    bench.keep("grid", grid.to_rows())
    return grid


def get_entity_position(bench: Bench) -> Position:
    return -2 if bench.published else SpanToken(span="entity", token="last")


def check_entity_position(findings: Findings, grid: Grid, settings: Settings) -> None:
    """Warn if the published entity position, −2, is not the operand in some prompt."""
    entries = grid.phrased(grid.phrasings[0]).entries
    mismatched = [
        entry.text for entry in entries if len(entry.text[entry.entity_span[1] :].split()) != 1
    ]
    if settings["published"] and mismatched:
        findings.warn(
            "The published entity is position −2, which is not the operand in "
            f"{mismatched[0]!r:.80}."
        )
