"""The `columns` option of every reader: renames, drops and extracts a table's columns."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from stereotax_data.formats.headers import ColumnSpec, RawTable, Row, normalize_column_name
from stereotax_data.formats.records import format_cell, parse_json
from stereotax_schemas.errors import InvalidSpec, suggest_name

Columns = Mapping[str, str | None]
"""Maps a column of the source, or a dotted path into one, to its new name. None drops it."""


def normalize_columns(columns: Columns | None) -> dict[str, str]:
    """Keys and values as `normalize_column_name` writes them; "" drops a column."""
    if columns is None:
        return {}
    if not isinstance(columns, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in columns.items()
    ):
        raise InvalidSpec(
            f'columns: expected a dict such as {{"question": "text"}}, not {columns!r:.60}'
        )
    mapping: dict[str, str] = {}
    for old, new in columns.items():
        old_name, new_name = normalize_column_name(old), normalize_column_name(new or "")
        if old_name in mapping or (new_name and new_name in mapping.values()):
            repeated = old_name if old_name in mapping else new_name
            raise InvalidSpec(f'columns: "{repeated}" is given twice; keep one')
        mapping[old_name] = new_name
    return mapping


def split_columns(columns: Columns | None, *options: str) -> list[dict[str, str | None]]:
    """The entries for a study's `data`, then those for each of its other tables `options`.

    The key of such an entry starts with the option's name, as in `corpus:body`.
    """
    normalize_columns(columns)  # raises unless it is a mapping of names
    by_option: dict[str, dict[str, str | None]] = {name: {} for name in ("data", *options)}
    for old, new in (columns or {}).items():
        option, colon, name = old.partition(":")
        if not (colon and option in options):
            option, name = "data", old
        by_option[option][name] = new
    return list(by_option.values())


def check_new_names(columns: Columns | None, spec: ColumnSpec) -> None:
    """For a reader that ignores other columns, where a misspelt name would have no effect."""
    known_names = spec.names
    if "text" in known_names:
        known_names = list(dict.fromkeys([*known_names, "template", "subject"]))
    for old, new in normalize_columns(columns).items():
        if new and spec.resolve_names([new])[0] not in known_names:
            hint = (
                _describe_reversal(old, new)
                if old in known_names
                else suggest_name(new, known_names)
            )
            raise InvalidSpec(f'columns: the new name "{new}" is not a column read here; {hint}')


def _describe_reversal(old: str, new: str) -> str:
    return f'give the source\'s name first, as in {{"{new}": "{old}"}}'


def get_source_spec(spec: ColumnSpec, mapping: Mapping[str, str]) -> ColumnSpec:
    """The columns by which to find a header that `mapping` has not been applied to yet."""
    if not mapping:
        return spec
    roots = [path.partition(".")[0] for path in mapping]
    aliases = [alias for names in spec.aliases.values() for alias in names]
    # A required column may be there under another name, so it is checked after the renaming.
    required = [name for name in spec.required if name not in {*mapping.values(), *spec.aliases}]
    return ColumnSpec(required, [*spec.required, *spec.optional, *aliases, *mapping, *roots], {})


def apply_columns(cells: RawTable, mapping: Mapping[str, str]) -> RawTable:
    """A renamed column replaces one that has its new name. A path consumes the column it is in."""
    names = list(map(normalize_column_name, cells.header))
    consumed, extracted = set(mapping.values()), {}
    for old, new in mapping.items():
        root, *keys = [old] if old in names else old.split(".")
        if root not in names:
            is_reversed = new in names and not get_close_matches(root, names)
            hint = _describe_reversal(old, new) if is_reversed else suggest_name(root, names)
            raise InvalidSpec(f'{cells.location}: columns: there is no column "{root}"; {hint}')
        if names.count(root) > 1:
            raise InvalidSpec(f'{cells.location}: two columns are named "{root}"; keep one')
        consumed.add(root)
        if new:
            extracted[new] = _extract_column(cells.rows, names.index(root), root, keys)
    kept_indices = [index for index, name in enumerate(names) if name not in consumed]
    rows = [
        (location, [*(row[index] for index in kept_indices), *new_cells])
        for (location, row), *new_cells in zip(cells.rows, *extracted.values(), strict=True)
    ]
    return cells._replace(
        header=[*(cells.header[index] for index in kept_indices), *extracted], rows=rows
    )


def _extract_column(rows: list[Row], index: int, root: str, keys: list[str]) -> list[str]:
    """Each row's value at `keys` within its cell `index`; "" where the row has none."""
    if not keys:
        return [row[index] for _, row in rows]
    values = [parse_json(row[index] or "null", f"{location}: {root}") for location, row in rows]
    path = root
    for key in keys:
        containers = list(map(_index_children, values))
        if not any(key in children for children in containers):
            known_keys = dict.fromkeys(name for children in containers for name in children)
            raise InvalidSpec(
                f'{rows[0][0]}: columns: "{path}" has no entry "{key}"; '
                f"{suggest_name(key, known_keys)}"
            )
        values, path = [children.get(key) for children in containers], f"{path}.{key}"
    return [
        format_cell(str(value).lower() if isinstance(value, bool) else value, location)
        for value, (location, _) in zip(values, rows, strict=True)
    ]


def _index_children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {normalize_column_name(key): child for key, child in value.items()}
    return {str(i): child for i, child in enumerate(value)} if isinstance(value, list) else {}
