"""Finds the header among the rows of a CSV file or a sheet, and validates the rows below it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import eq
from typing import NamedTuple

from stereotax_schemas.errors import InvalidSpec, suggest_name

HEADER_SEARCH_ROWS = 50

Row = tuple[str, list[str]]
"""A source location, such as `grid.csv, line 3`, and the cells there."""


class InvalidCell(str):
    """The error message of a cell that has no reliable text. It is ignored above the header."""


class RawTable(NamedTuple):
    """A table of strings, whose rows are all as wide as its header."""

    location: str
    header: list[str]
    rows: list[Row]
    is_typed: bool = False
    """Whether the format distinguishes a list from a string that looks like one, as JSON does."""


class HeaderScore(NamedTuple):
    """The row with the greatest score is the header."""

    known_count: int
    non_empty_count: int


@dataclass(frozen=True)
class ColumnSpec:
    """The columns that a reader expects."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.optional]

    def resolve_names(self, header: Iterable[str]) -> list[str]:
        """Normalize `header`, and replace each alias of a column that it lacks."""
        names = list(map(normalize_column_name, header))
        canonical_names = {normalize_column_name(name): name for name in self.names}
        for name, aliases in self.aliases.items():
            if normalize_column_name(name) not in names:
                by_alias = dict.fromkeys(map(normalize_column_name, aliases), name)
                canonical_names = by_alias | canonical_names
        return [canonical_names.get(name, name) for name in names]

    def count_known(self, header: Iterable[str]) -> int:
        return len({*self.names} & {*self.resolve_names(header)})

    def check_required(self, names: Collection[str], location: str) -> None:
        for name in self.required:
            if name not in names and not (name == "text" and {"template", "subject"} <= {*names}):
                hint = suggest_name(name, [each for each in names if each not in ("", *self.names)])
                if not hint.startswith("did you mean"):
                    hint = f"it has {', '.join(filter(None, names)):.200}"
                raise InvalidSpec(
                    f'{location}: no column "{name}"; {hint} '
                    f"(the header must name {', '.join(self.required)}; {describe_renaming(name)})"
                )


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def describe_renaming(name: str) -> str:
    """The hint in an error about the missing column `name`."""
    return f'to rename one, pass columns={{"NAME": "{name}"}} or --column NAME={name}'


def count_non_empty(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(rows: Sequence[list[str]], spec: ColumnSpec) -> tuple[HeaderScore, int]:
    """The score and the index of the header. At least one of `rows` must be non-empty."""
    indices = [index for index, cells in enumerate(rows) if count_non_empty(cells)]
    scores = {
        index: HeaderScore(spec.count_known(rows[index]), count_non_empty(rows[index]))
        for index in indices[:HEADER_SEARCH_ROWS]
    }
    header_index = max(scores, key=scores.__getitem__)
    score = scores[header_index]
    next_index = next((index for index in scores if index > header_index), header_index)
    if scores[next_index] == score == (1, 1) and rows[next_index] != rows[header_index]:
        header_index = next_index  # below a title such as "Prompts" is the single column "text"
    # One known name below a row that is as wide is a value, in a table with another header.
    previous_width = scores.get(header_index - 1, HeaderScore(0, 0)).non_empty_count
    is_value = score.known_count == 1 and previous_width >= max(score.non_empty_count, 2)
    if not score.known_count or is_value:
        header_index = next((i for i in scores if scores[i].non_empty_count > 1), indices[0])
    return scores[header_index], header_index


def build_table(rows: Sequence[Row], spec: ColumnSpec) -> RawTable:
    """`rows` starts with the header. Empty rows and columns are dropped."""
    header_location, header = rows[0]
    names = spec.resolve_names(header)
    spec.check_required(names, header_location)
    body = [row for row in rows[1:] if count_non_empty(row[1])]
    for location, cells in [rows[0], *body]:
        for cell in cells:
            if isinstance(cell, InvalidCell):
                raise InvalidSpec(f"{location}: {cell}")

    named_indices = [index for index, name in enumerate(names) if name]
    # R and pandas write their row numbers in a first column with no name.
    has_row_numbers = not names[0] and all(cells[0].isdecimal() for _, cells in body)
    table = RawTable(header_location, [header[index] for index in named_indices], [])
    normalized_header = list(map(normalize_column_name, table.header))
    for location, cells in body:
        if len(cells) <= named_indices[-1]:
            raise InvalidSpec(
                f"{location}: only {len(cells)} of the header's {named_indices[-1] + 1} cells; "
                "give every column a cell, even if empty, or remove the line"
            )
        for index in range(has_row_numbers, len(cells)):
            if (index >= len(names) or not names[index]) and cells[index].strip():
                raise InvalidSpec(
                    f"{location}: cell {index + 1}, {cells[index]!r:.60}, is under no column name; "
                    "name the column, or put text that holds the separator in double quotes"
                )
        values = [cells[index] for index in named_indices]
        if len(values) > 1 and all(map(eq, map(normalize_column_name, values), normalized_header)):
            raise InvalidSpec(f"{location}: the header again; remove this row")
        table.rows.append((location, values))
    return table
