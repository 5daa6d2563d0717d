"""Reads a list of texts from plain text, a table, a Series or a list."""

import re
from collections.abc import Sequence
from itertools import dropwhile, groupby, pairwise
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from stereotax_data.column_mapping import Columns, check_new_names
from stereotax_data.formats.files import check_row_count, read_text
from stereotax_data.formats.headers import (
    HEADER_SEARCH_ROWS,
    ColumnSpec,
    count_non_empty,
    normalize_column_name,
)
from stereotax_data.tables import Source, is_table_file, read_table
from stereotax_schemas.errors import InvalidSpec

Texts: TypeAlias = "Source | Sequence[str] | pd.Series[Any]"
Split = Literal["lines", "paragraphs"]

TEXT_ALIASES = {"text": ("prompt", "passage", "texts", "prompts", "passages")}
_TEXT_COLUMN_NAMES = {"text", *TEXT_ALIASES["text"]}


def read_texts(
    source: Texts, split: Split | None = None, *, columns: Columns | None = None
) -> list[str]:
    """The texts of a list, a Series, a plain text file or a table with a `text` column.

    A plain file has one text on each line, or with `split="paragraphs"` between blank lines.
    `columns` renames a table's columns, as in `{"statement": "text"}`.
    """
    check_new_names(columns, ColumnSpec(["text"], aliases=TEXT_ALIASES))
    rows = to_table_source(source, split, columns)
    return list(read_table(rows, ["text"], aliases=TEXT_ALIASES, columns=columns)["text"])


def to_table_source(source: Any, split: Split | None, columns: Columns | None) -> Source:
    """Convert plain text, a Series or an array to rows. A table is returned unchanged."""
    if split not in (None, "lines", "paragraphs"):
        raise InvalidSpec(f'split: expected "lines" or "paragraphs", not {split!r}')
    if split and columns:
        raise InvalidSpec("split: applies to plain text, and columns to a table; remove one")
    is_path = isinstance(source, str | PathLike)
    if is_path and not columns and not is_table_file(path := Path(source)):
        text = read_text(path)
        check_row_count(text.count("\n") - 1, str(path))
        if split or not _is_table(text, str(path)):
            return [{"text": each} for each in _split_text(text, str(path), split)]
    elif split:
        raise InvalidSpec("split: applies only to a plain text file; remove it")
    if isinstance(source, pd.Series | pd.Index | pd.api.extensions.ExtensionArray | np.ndarray):
        source = list(source)
    for index, item in enumerate(source if isinstance(source, list | tuple) else ()):
        if not item.strip() if isinstance(item, str) else pd.isna(item) is True:
            raise InvalidSpec(f"list[{index}]: the text is empty; fill it in or remove it")
    table: Source = source
    return table


def _is_table(text: str, name: str) -> bool:
    """Excel saves tables as .txt. Raises `InvalidSpec` if `text` may be either."""
    lines = [
        (line_number, line) for line_number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    for index, (line_number, line) in enumerate(lines[:HEADER_SEARCH_ROWS]):
        cells = [
            normalize_column_name(cell.strip('"')) for cell in re.split(r"\t|[,;|](?! )", line)
        ]
        if _TEXT_COLUMN_NAMES.isdisjoint(cells):
            continue
        if count_non_empty(cells) > 1 or all(_is_title(title) for _, title in lines[:index]):
            return True
        raise InvalidSpec(
            f'{name}, line {line_number}: "{line.strip()}" may be a header or one of the texts; '
            'remove the lines above it if they are a title, or read the file with split="lines"'
        )
    rows = list(dropwhile(lambda line: "\t" not in line[1], lines))
    if 2 * len(rows) > len(lines) and all("\t" in line for _, line in rows):
        raise InvalidSpec(
            f"{name}, line {rows[0][0]}: every line from here holds a tab, as in a table, but no "
            'column is named "text"; give that name to the column of texts, or read the file '
            'with split="lines"'
        )
    return False


def _is_title(line: str) -> bool:
    """Such as `Set 2:` or `My prompts`."""
    return line.rstrip().endswith(":") or line.lower().split()[-1] in _TEXT_COLUMN_NAMES


def _split_text(text: str, name: str, split: Split | None) -> list[str]:
    runs = groupby(enumerate(text.split("\n"), 1), key=lambda line: bool(line[1].strip()))
    numbered_blocks = [list(run) for has_text, run in runs if has_text]
    blocks = [[line for _, line in run] for run in numbered_blocks]
    if not blocks:
        raise InvalidSpec(f"{name}: the file is empty")
    if split == "paragraphs":
        return ["\n".join(block) for block in blocks]
    if split is None and len(blocks) > 1 and _may_be_paragraphs(blocks):
        run = next(run for run in numbered_blocks if len(run) > 1)
        raise InvalidSpec(
            f"{name}, lines {run[0][0]} to {run[-1][0]}: blank lines set these apart, so they may "
            "be one text or several; put each text on one line with no blank lines between, or "
            'read the file with split="lines" or split="paragraphs"'
        )
    return [line for block in blocks for line in block]


def _may_be_paragraphs(blocks: list[list[str]]) -> bool:
    """Every block has several lines, or a sentence runs on from one line to the next."""
    return all(len(block) > 1 for block in blocks) or any(
        block[0].lstrip()[0].isupper() and line.rstrip()[-1].isalpha() and next_line[0].islower()
        for block in blocks
        for line, next_line in pairwise(block)
    )
