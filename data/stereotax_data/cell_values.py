"""Converts cells that hold a list, an object or a template to the text that a model reads."""

import re

from stereotax_data.formats.headers import RawTable, normalize_column_name
from stereotax_data.formats.records import JsonCell, JsonNumber, parse_json
from stereotax_schemas.errors import InvalidSpec

_SERIALIZED = re.compile(r"""[\[{][\[{\s]*["'].+[\]}]""", re.DOTALL)
"""A list of strings or an object, as JSON, Python or NumPy writes it into a CSV cell."""


def unpack_text(cell: str, column: str) -> str:
    """A list of one string is that string. Any other list or object raises `InvalidSpec`."""
    if not isinstance(cell, JsonCell):
        return cell
    value = parse_json(cell, column)
    if not value:
        return ""
    first_item = value[0] if isinstance(value, list) else None
    if len(value) == 1 and isinstance(first_item, str) and not isinstance(first_item, JsonNumber):
        return first_item
    if isinstance(first_item, dict) and "role" in first_item:
        hint = 'a chat goes under "messages"'
    elif isinstance(first_item, JsonNumber):
        hint = 'write a number without brackets; token ids go under "answers" or "token_ids"'
    else:
        key = 0 if isinstance(value, list) else next(iter(value))
        hint = f'select an entry by its path, as in columns={{"{column}.{key}": "{column}"}}'
    raise InvalidSpec(f'"{column}" holds {cell:.60}, not one text; {hint}')


def check_not_serialized(cell: str, column: str) -> None:
    """For an answer in a format without lists, where `['a']` may be a list or the text itself."""
    if _SERIALIZED.fullmatch(cell):
        raise InvalidSpec(
            f'"{column}" holds {cell:.60}, which may be a list or an object that was saved as '
            'text; write one answer, or set "join" to "exact" to score it as written'
        )


def is_exact(join: str) -> bool:
    return join.strip().lower() == "exact"


def fill_templates(table: RawTable, original: RawTable) -> RawTable:
    """Build a missing `text` from `template`, replacing `{}` by `subject`, as in CounterFact.

    `original` is `table` before the user's renaming, which may have left the subject out.
    """
    names = table.header
    if "text" in names:
        has_subject = "subject" in map(normalize_column_name, [*names, *original.header]) or any(
            isinstance(cell, JsonCell) and '"subject": ' in cell for cell in original.rows[0][1]
        )
        text_index = names.index("text")
        if has_subject and all("{}" in cells[text_index] for _, cells in table.rows):
            raise InvalidSpec(
                f"{table.rows[0][0]}: every text holds {{}}, as a template for the subject does; "
                'with columns= or --column, name it "template" and the subject "subject"'
            )
        return table
    subject_name = next((name for name in ("subject", "span.subject") if name in names), None)
    if "template" not in names or subject_name is None:
        return table
    template_index, subject_index = names.index("template"), names.index(subject_name)
    rows = []
    for location, cells in table.rows:
        template, subject = cells[template_index], cells[subject_index]
        is_nested = isinstance(template, JsonCell) or isinstance(subject, JsonCell)
        if is_nested or "{}" not in template or not subject.strip():
            raise InvalidSpec(
                f"{location}: expected a template that holds {{}} and a subject to put there, "
                f"not {template!r:.60} and {subject!r:.60}"
            )
        rows.append((location, [*cells, template.replace("{}", subject)]))
    return table._replace(header=[*names, "text"], rows=rows)
