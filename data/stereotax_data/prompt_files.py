"""Reads prompts from a table, from prompt objects or from plain text."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from stereotax_data.cell_values import check_not_serialized, is_exact, unpack_text
from stereotax_data.column_mapping import Columns, normalize_columns
from stereotax_data.formats.headers import ColumnSpec, describe_renaming
from stereotax_data.formats.records import JsonCell
from stereotax_data.tables import read_raw_table
from stereotax_data.texts import TEXT_ALIASES, Split, Texts, to_table_source
from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.specs.base import load_json
from stereotax_schemas.specs.experiment import Prompt
from stereotax_schemas.validation.spans import check_spans_match

_FIELDS = Prompt.model_fields
_CONTENT_FIELDS = ("text", "messages", "token_ids")
_DICT_FIELDS = ("answers", "spans", "vars", "labels")
_KEYWORD_FIELDS = ("bos", "join", "thinking")
_JSON_FIELDS = [name for name in _FIELDS if name not in ("text", "id", *_KEYWORD_FIELDS)]
_MESSAGE_COLUMNS = {f"message.{role}": role for role in ("system", "user", "assistant")}
_ENTRY = re.compile(r"(?P<field>answer|span|var|label)s?[.:]_?(?P<name>.+)")
_UNDERSCORED_ENTRY = re.compile(r"(?P<field>answer|span|var)s?__?(?P<name>.+)")
_METADATA_NAME = re.compile(
    r"(.+_)?(id|idx|index|indice|key|type|kind|category|categorie|class|format|label|name|lang"
    r"|language|start|end|offset|pos|position|span|len|length|count|num|token|prob|probability"
    r"|logprob|logit|rank|score|confidence|freq|frequency|choice|option|alias|aliase|note|comment"
    r"|explanation|rationale|reason|reasoning|date|url|prefix|suffix)s?"
)
"""After `answer_`, `span_` or `var_`, such a name describes the entry and is not one itself."""
_ALTERNATIVE_NAME = re.compile(
    r"[a-z]|\d+|right|wrong|(in)?correct|true|false|source|target|foil|positive|negative|clean"
    r"|corrupt(ed)?|(not_)?matching_behaviou?r"
)
"""Several `answer_NAME` columns with such names are alternative answers."""

_Entries = dict[str, tuple[str, str]]
"""By column: the field of a prompt that it belongs to, and its name there."""


@pause_gc()
def read_prompts(
    source: "Texts | Sequence[Prompt]",
    split: Split | None = None,
    *,
    columns: Columns | None = None,
) -> list[Prompt]:
    """One prompt for each row, object or line.

    A table has `text` (or `prompt`) and may have `id`, `answer`, `answer.NAME`, `span.NAME`,
    `var.NAME` and any other field of a prompt. Every other column is a label. `columns` renames
    the source's columns, as in `{"question": "text", "target.str": "answer", "notes": None}`.
    """
    items: Any = to_table_source(source, split, columns)
    if isinstance(items, list | tuple):
        items = [dict(item) if isinstance(item, Prompt) else item for item in items]
    spec = ColumnSpec((), [*_FIELDS, *_MESSAGE_COLUMNS], TEXT_ALIASES)
    _, names, rows, is_typed = read_raw_table(items, spec, columns)
    entry_columns = [name for name in names if name not in spec.optional]
    if {*_CONTENT_FIELDS, *_MESSAGE_COLUMNS}.isdisjoint(names):
        raise InvalidSpec(
            f'{rows[0][0]}: the column "text" (or "prompt") is missing or empty; '
            f"{suggest_name('text', entry_columns)} ({describe_renaming('text')})"
        )
    if "prompt" in entry_columns:
        if "text" not in normalize_columns(columns).values():
            raise InvalidSpec(
                f'{rows[0][0]}: has both "text" and "prompt"; rename one, to "id" if it is that'
            )
        entry_columns.remove("prompt")
    entries = _classify_columns(entry_columns, normalize_columns(columns).values(), rows[0][0])
    prompts = []
    locations_by_id: dict[str, str] = {}
    for index, (location, cells) in enumerate(rows):
        try:
            prompts.append(_build_prompt(dict(zip(names, cells, strict=True)), entries, is_typed))
        except InvalidSpec as error:
            raise InvalidSpec(f"{location}: {error}") from None
        name = prompts[-1].id or str(index)
        if locations_by_id.setdefault(name, location) != location:
            raise InvalidSpec(
                f'{location}: the id "{name}" is also that of {locations_by_id[name]}; change one'
            )
    return prompts


def _classify_columns(
    names: list[str], renamed_columns: Collection[str], location: str
) -> _Entries:
    entries, ambiguous_names = {}, []
    for name in names:
        underscored = _UNDERSCORED_ENTRY.fullmatch(name)
        if name in ("answer", "span"):
            entries[name] = f"{name}s", name
        elif entry := _ENTRY.fullmatch(name):
            entries[name] = f"{entry['field']}s", entry["name"]
        elif underscored and not _METADATA_NAME.fullmatch(underscored["name"]):
            if underscored["field"] == "answer" and name not in renamed_columns:
                ambiguous_names.append(name)
            entries[name] = f"{underscored['field']}s", underscored["name"]
        else:
            entries[name] = "labels", name
    has_alternatives = len(ambiguous_names) > 1 and "answer" not in names
    for name in ambiguous_names:
        if not (has_alternatives and _ALTERNATIVE_NAME.fullmatch(entries[name][1])):
            raise InvalidSpec(
                f'{location}: the column "{name}" may hold answers or describe them; name it '
                f'"answer.{entries[name][1]}" or "label.{name}", in the file or with columns= or '
                "--column"
            )
    return entries


def _build_prompt(row: dict[str, str], entries: _Entries, is_typed: bool) -> Prompt:
    fields = _parse_fields(row)
    is_literal = is_typed or is_exact(row.get("join", ""))
    for column, (field, name) in entries.items():
        if (value := _parse_entry(row[column], column, field, name, is_literal)) == "":
            continue
        field_entries = fields.setdefault(field, {})
        if name in field_entries:
            raise InvalidSpec(f'{field}: "{name}" is given twice; remove the column "{column}"')
        field_entries[name] = value
    prompt = Prompt.parse(fields)
    check_spans_match(prompt, "spans")
    return prompt


def _parse_fields(row: dict[str, str]) -> dict[str, Any]:
    """The fields that have a column of their own, and the messages of `message.ROLE` columns."""
    fields: dict[str, Any] = {}
    for column, cell in row.items():
        if column not in _FIELDS or not cell.strip():
            continue
        if column in _JSON_FIELDS:
            fields[column] = _parse_json_field(column, cell)
        elif (text := unpack_text(cell, column)).strip():
            fields[column] = text.strip().lower() if column in _KEYWORD_FIELDS else text
    messages = [
        {"role": role, "content": content}
        for column, role in _MESSAGE_COLUMNS.items()
        if column in row and (content := unpack_text(row[column], column)).strip()
    ]
    if messages and fields.setdefault("messages", messages) is not messages:
        raise InvalidSpec('has both "messages" and a "message.ROLE" column; keep one')
    if not fields.keys() & _CONTENT_FIELDS:
        raise InvalidSpec('"text" is empty; fill it in or remove the row')
    return fields


def _parse_entry(cell: str, column: str, field: str, name: str, is_literal: bool) -> Any:
    """The value of one answer, span, var or label; "" if the row has none."""
    if field == "answers":
        cell = unpack_text(cell, column)
        if not is_literal:
            check_not_serialized(cell, column)
        if cell and not cell.strip(" \xa0"):
            raise InvalidSpec(
                f"{column}: holds only spaces, which may be a mistake or the answer; empty the "
                f'cell, or write {{"{name}": "{cell}"}} under "answers"'
            )
    elif field != "labels" and isinstance(cell, JsonCell):
        return load_json(cell)
    elif cell.startswith(("{", "[")) and (intended_field := _find_misspelt_field(column)):
        raise InvalidSpec(
            f'{column}: unknown field; did you mean "{intended_field}"? To keep it as a label, '
            f'name it "label.{column}"'
        )
    return str(cell) if cell.strip(" \xa0") else ""


@lru_cache
def _find_misspelt_field(column: str) -> str | None:
    """A name with more words than the field's, such as `wrong_answers`, is no misspelling."""
    fields = [name for name in _JSON_FIELDS if abs(len(name) - len(column)) <= 2]
    return next(iter(get_close_matches(column, fields, 1, 0.75)), None)


def _parse_json_field(column: str, cell: str) -> Any:
    try:
        value = load_json(cell)
    except (ValueError, RecursionError) as error:
        value, cause = None, f" ({error})"
    else:
        cause = ""
    if column in _DICT_FIELDS and not isinstance(value, dict):
        raise InvalidSpec(
            f"{column}: {cell!r:.60} is not a JSON object{cause}; write one, or give each entry "
            f'a column of its own, named "{column[:-1]}.NAME", as '
            f'columns={{"{column}.0": "{column[:-1]}.first"}} does'
        )
    if cause:
        raise InvalidSpec(f"{column}: {cell!r:.60} is not valid JSON{cause}")
    return value
