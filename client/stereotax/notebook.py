"""HTML representations of results, jobs and tokenized prompts, for notebooks."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from stereotax_schemas.records.jobs import JobStatus

_MAX_PROMPTS, _MAX_TOKENS = 10, 400
_WHITESPACE_SYMBOLS = str.maketrans({"\n": "↵", "\t": "⇥"})


class PromptTable(pd.DataFrame):
    """The table `prompts`, displayed token by token. Derived frames are plain DataFrames."""

    def _repr_html_(self) -> str | None:
        if not {"prompt", "tokens", "token_ids", "spans"} <= set(self.columns):
            return super()._repr_html_()  # type: ignore[misc,no-any-return]
        rows = self.head(_MAX_PROMPTS).to_dict("records")
        prompts = [(row["prompt"], _list_tokens(row)) for row in rows]
        return _render_template("tokens", prompts=prompts, count=len(self), max_tokens=_MAX_TOKENS)


def render_result(status: JobStatus, previews: Mapping[str, tuple[pd.DataFrame, int]]) -> str:
    """`previews` has each table's first rows and its row count."""
    tables = {
        name: (rows.map(_format_cell).to_html(index=False, border=0), row_count)
        for name, (rows, row_count) in previews.items()
    }
    return _render_template("result", status=status, tables=tables)


def render_job(status: JobStatus) -> str:
    return _render_template("job", status=status)


def show_whitespace(text: str) -> str:
    """Replace leading and trailing spaces, newlines and tabs by visible symbols."""
    text = re.sub(r"\A +| +\Z", lambda spaces: "␣" * len(spaces[0]), text)
    return text.translate(_WHITESPACE_SYMBOLS)


def _format_cell(value: Any) -> Any:
    """pandas would strip the space that distinguishes " The" from "The"."""
    return show_whitespace(value) if isinstance(value, str) else value


def _list_tokens(row: Mapping[Any, Any]) -> list[tuple[str, int, list[str]]]:
    """Each token's text and id, and the names of the spans that contain it."""
    spans = {name: set(positions) for name, positions in row["spans"].items()}
    return [
        (show_whitespace(text), token, [name for name in spans if position in spans[name]])
        for position, (text, token) in enumerate(zip(row["tokens"], row["token_ids"], strict=True))
    ]


def _render_template(name: str, **values: Any) -> str:
    return _get_environment().get_template(f"{name}.html").render(values)


@cache
def _get_environment() -> Environment:
    return Environment(
        loader=PackageLoader("stereotax"), autoescape=True, undefined=StrictUndefined
    )
