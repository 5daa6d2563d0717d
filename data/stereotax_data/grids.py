"""Grids: every operand crossed with every operator, with a prompt and an answer for each."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import pandas as pd

from stereotax_data.builtin.grids import BUILTIN_GRIDS
from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import check_no_columns, describe_source, read_study_table
from stereotax_data.tables import Source, read_list
from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.specs.experiment import Prompt
from stereotax_schemas.validation.spans import find_span

_REQUIRED = ("operand", "operator", "answer")
_OPTIONAL = ("prompt", "template", "aliases", "frame", "wording", "operand_text", "operator_text")
_ALIASES = {
    "operand": ["entity"],
    "operator": ["relation"],
    "prompt": ["text"],
    "aliases": ["alias"],
}
_SLOT = re.compile(r"\{(operand|a|operator|op)\}")
_ROLES = {"operand": "operand", "a": "operand", "operator": "operator", "op": "operator"}


class Phrasing(NamedTuple):
    frame: str
    """The surrounding sentence."""
    wording: str
    """The words for the relations."""

    def __str__(self) -> str:
        return ", ".join(name for name in self if name)


@dataclass(frozen=True)
class GridEntry:
    """One operand under one operator, in one phrasing."""

    operand: str
    operator: str
    frame: str
    wording: str
    text: str
    answer: str
    aliases: tuple[str, ...]
    entity_span: tuple[int, ...]
    """The operand's characters: start and stop."""
    operator_span: tuple[int, ...]
    """Empty if the prompt does not hold the operator's words exactly once."""
    join: Literal["auto", "exact"] = "auto"


class Grid:
    """Indexed by `[operand, operator]`, in its first phrasing; `phrased` gives another."""

    def __init__(self, entries: Iterable[GridEntry], name: str = "grid", origin: str = "") -> None:
        self.entries, self.name = tuple(entries), name
        self.origin = origin or describe_source(self, name)
        """Where the entries came from, for a study's report."""
        self.operands = tuple(dict.fromkeys(entry.operand for entry in self.entries))
        self.operators = tuple(dict.fromkeys(entry.operator for entry in self.entries))
        self.phrasings = tuple(dict.fromkeys(map(_get_phrasing, self.entries)))
        self._entries_by_key = {
            (entry.operand, entry.operator): entry
            for entry in self.entries
            if _get_phrasing(entry) == self.phrasings[0]
        }

    def __getitem__(self, key: tuple[str, str]) -> GridEntry:
        return self._entries_by_key[key]

    def __repr__(self) -> str:
        return (
            f"<Grid {self.name}: {len(self.operands)} operands × {len(self.operators)} operators>"
        )

    def keys(self) -> list[tuple[str, str]]:
        """In operand-major order, so that values reshape to [operands, operators]."""
        return list(product(self.operands, self.operators))

    def prompt(self, operand: str, operator: str, **fields: Any) -> Prompt:
        """With the spans `entity` and `operator`, the answer `answer`, and labels for both."""
        entry = self[operand, operator]
        spans = {"entity": entry.entity_span, "operator": entry.operator_span}
        default_fields = {
            "id": f"o{self.operands.index(operand)}k{self.operators.index(operator)}",
            "text": entry.text,
            "spans": {name: span for name, span in spans.items() if span},
            "answers": {"answer": entry.answer},
            "join": entry.join,
            "labels": {"operand": operand, "operator": operator},
        }
        return Prompt.parse(default_fields | fields)

    def prompts(self) -> list[Prompt]:
        """In the order of `keys`."""
        return [self.prompt(*key) for key in self.keys()]

    def phrased(self, phrasing: Phrasing) -> Self:
        """The same grid in one of its `phrasings` alone."""
        by_key = {
            (entry.operand, entry.operator): entry
            for entry in self.entries
            if _get_phrasing(entry) == phrasing
        }
        return type(self)([by_key[key] for key in self.keys()], self.name, self.origin)

    def first(self, operands: int | None = None, operators: int | None = None) -> Self:
        """The subgrid with this many of the first `operands` and `operators`."""
        keys = set(product(self.operands[:operands], self.operators[:operators]))
        entries = [
            entry
            for phrasing in self.phrasings
            for entry in self.phrased(phrasing).entries
            if (entry.operand, entry.operator) in keys
        ]
        return type(self)(entries, self.name, self.origin)

    def check_operator_spans(self) -> None:
        """For a study that needs the span `operator` in every prompt."""
        for entry in self._entries_by_key.values():
            if not entry.operator_span:
                raise InvalidSpec(
                    f'{self.name}: {entry.text!r:.80} does not hold "{entry.operator}" exactly '
                    'once; give the words that stand for it in a column "operator_text"'
                )

    def to_rows(self) -> pd.DataFrame:
        """The entries as a table that a study can store. `from_rows` is the inverse."""
        rows = pd.DataFrame(map(asdict, self.entries))
        return rows.map(lambda cell: list(cell) if isinstance(cell, tuple) else cell)

    @classmethod
    def from_rows(cls, rows: pd.DataFrame) -> Self:
        def parse_record(
            aliases: Any, entity_span: Any, operator_span: Any, **texts: Any
        ) -> GridEntry:
            entity, operator = tuple(map(int, entity_span)), tuple(map(int, operator_span))
            return GridEntry(
                **texts, aliases=tuple(aliases), entity_span=entity, operator_span=operator
            )

        records: list[Any] = rows.to_dict("records")
        return cls(parse_record(**record) for record in records)


GridLike = Grid | Source
"""A grid, a built-in grid's name, or a table."""


def load_grid(data: GridLike | None = None, *, columns: Columns | None = None) -> Grid:
    """A built-in grid by its name (by default `countries`), or a user's table."""
    if isinstance(data, Grid):
        check_no_columns(columns)
        return data
    data = "countries" if data is None else data
    name = str(data) if isinstance(data, str | Path) else "grid"
    is_builtin = isinstance(data, str) and data.lower() in BUILTIN_GRIDS
    if is_builtin:
        check_no_columns(columns)
        name = name.lower()
        data = list(BUILTIN_GRIDS[name]())
    elif isinstance(data, str) and not Path(data).suffix and not Path(data).expanduser().exists():
        raise InvalidSpec(
            f'data: "{data}" is no file or built-in grid; {suggest_name(data, BUILTIN_GRIDS)}'
        )
    table = read_study_table(data, _REQUIRED, _OPTIONAL, _ALIASES, columns)
    rows: list[Any] = table.to_dict("records")
    entries = [_parse_entry(row, location) for row, location in zip(rows, table.index, strict=True)]
    grid = Grid(entries, name, describe_source(None if is_builtin else data, name, columns))
    _validate_grid(grid, list(table.index))
    return grid


def _get_phrasing(entry: GridEntry) -> Phrasing:
    return Phrasing(entry.frame, entry.wording)


def _parse_entry(row: dict[str, Any], location: str) -> GridEntry:
    if not (template := row["prompt"] or row["template"]):
        raise InvalidSpec(
            f'{location}: give a "prompt", or a "template" like "The {{operator}} of {{operand}} '
            'is"'
        )
    is_template = not row["prompt"] or _SLOT.search(template)
    if is_template and (unknown := re.search(r"\{\w*\}", _SLOT.sub("", template))):
        raise InvalidSpec(f"{location}: {unknown[0]} is no slot; use {{operand}} and {{operator}}")
    words = {role: row[f"{role}_text"] or row[role] for role in ("operand", "operator")}
    text, slots = "", {}
    for index, piece in enumerate(_SLOT.split(template)):
        if index % 2:  # a slot's name. Of two mentions, the span is the later
            role = _ROLES[piece]
            piece = words[role]
            slots[role] = (len(text), len(text) + len(piece))
        text += piece

    def find_role_span(role: Literal["operand", "operator"]) -> tuple[int, ...]:
        return slots.get(role) or find_span(words[role], [text], False, role)[1:]

    try:
        entity = find_role_span("operand")
    except InvalidSpec:
        raise InvalidSpec(
            f'{location}: {text!r:.80} does not hold "{words["operand"]}" exactly once; write '
            '{operand} in its place, or give its words as they stand in a column "operand_text"'
        ) from None
    try:
        operator = find_role_span("operator")
    except InvalidSpec:
        operator = ()
    answer = row["answer"].strip()
    if row["join"] == "auto" and ("|" in answer.strip("|") or answer.startswith('["')):
        raise InvalidSpec(
            f'{location}: {row["answer"]!r:.60} is several answers; put all but one under "aliases"'
        )
    names = {column: row[column] for column in (*_REQUIRED, "frame", "wording", "join")}
    aliases = tuple(read_list(row["aliases"], location))
    return GridEntry(
        **names, text=text, aliases=aliases, entity_span=entity, operator_span=operator
    )


def _validate_grid(grid: Grid, locations: Sequence[str]) -> None:
    cell_locations: dict[tuple[object, ...], str] = {}
    texts: dict[tuple[object, ...], str] = {}
    answers: dict[tuple[str, str], tuple[str, str]] = {}
    for entry, location in zip(grid.entries, locations, strict=True):
        key, phrasing = (entry.operand, entry.operator), _get_phrasing(entry)
        if (other_location := cell_locations.setdefault((*key, phrasing), location)) != location:
            raise InvalidSpec(
                f"{location}: {_describe_cell(*key, phrasing)} is also in {other_location}; remove "
                'one, or tell them apart in a column "frame" or "wording"'
            )
        if (other_location := texts.setdefault((entry.text, phrasing), location)) != location:
            raise InvalidSpec(
                f"{location}: the prompt {entry.text!r:.80} is also that of {other_location}; each "
                "must name its own operand and operator"
            )
        answer, other_location = answers.setdefault(key, (entry.answer, location))
        if answer.strip() != entry.answer.strip():
            raise InvalidSpec(
                f'{location}: the answer "{entry.answer}" is "{answer}" in {other_location}; every '
                "frame and wording needs the same one"
            )
    for role, names in ("operand", grid.operands), ("operator", grid.operators):
        if len(names) < 2:
            raise InvalidSpec(f'{grid.name}: "{names[0]}" is the only {role}; give at least 2')
    expected_cells = product(grid.operands, grid.operators, grid.phrasings)
    if missing_cell := next((cell for cell in expected_cells if cell not in cell_locations), None):
        cell_count = len(grid.operands) * len(grid.operators) * len(grid.phrasings)
        missing_count = cell_count - len(cell_locations)
        suffix = f" (one of {missing_count} holes)" if missing_count > 1 else ""
        hint = _describe_similar_names(grid.operands) or _describe_similar_names(grid.operators)
        raise InvalidSpec(
            f"{grid.name}: no row for {_describe_cell(*missing_cell)}{suffix}; every operand needs "
            f"every operator, so {hint or 'add it, or check the spelling'}"
        )


def _describe_similar_names(names: Sequence[str]) -> str:
    """A hint if two of `names` differ only in case, accents or punctuation, or else ""."""
    first: dict[str, str] = {}
    for name in names:
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name.casefold())))
        if letters and first.setdefault(letters, name) != name:
            return f"add it, or write {first[letters]!a} and {name!a} the same way"
    return ""


def _describe_cell(operand: str, operator: str, phrasing: Phrasing) -> str:
    suffix = f' in "{phrasing}"' if any(phrasing) else ""
    return f'operand "{operand}" with operator "{operator}"{suffix}'
