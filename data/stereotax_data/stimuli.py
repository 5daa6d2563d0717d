"""What the readers of all studies' stimuli share: loading, validation and provenance."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import as_file, files

import pandas as pd

from stereotax_data.column_mapping import Columns, check_new_names
from stereotax_data.formats.files import split_fragment
from stereotax_data.formats.headers import ColumnSpec
from stereotax_data.passages import read_reference_passages
from stereotax_data.tables import Source, read_table
from stereotax_data.texts import Texts, read_texts
from stereotax_schemas.errors import InvalidSpec


def describe_source(source: object, builtin: str, columns: Columns | None = None) -> str:
    """`source` is the caller's data, or None for the built-in set named `builtin`."""
    if source is None:
        return f"{builtin} (built in, model-written)"
    origin = "given by the caller"
    if (
        isinstance(source, str | os.PathLike)
        and (path := split_fragment(source)[0].expanduser()).is_file()
    ):
        digest = sha256(path.read_bytes()).hexdigest()
        origin = f"the file {os.fspath(source)} (SHA-256 {digest:.12})"
    renamings = ", ".join(f"{old}={new or ''}" for old, new in (columns or {}).items())
    return f"{origin}, with the columns {renamings}" if renamings else origin


_TEXT_ALIASES = {"text": ["prompt", "question"]}
_PROMPT_COLUMNS = {"text", "prompt", "template", "corrupted", "before", "after"}
_ANSWER_COLUMNS = {
    *("answer", "foil", "swap_answer", "target_answer", "right", "wrong"),
    *("positive", "negative", "article", "swap_article"),
}
_LIST_COLUMNS = {"aliases", "near_misses", "other_intermediates", "nationality"}
_PROMPT_OPTIONS = {"join": ("auto", "exact"), "bos": ("auto",), "thinking": ("false",)}
"""For each option of `read_prompts`, the values that studies support, the default first."""


def read_stimuli(
    source: Source | None,
    builtin: str,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    columns: Columns | None = None,
) -> pd.DataFrame:
    """As `read_study_table`. If `source` is None, reads the built-in file named `builtin`."""
    aliases = aliases or {}
    if source is not None:
        return read_study_table(source, required, optional, aliases, columns)
    check_no_columns(columns)
    with as_file(files("stereotax_data.builtin") / builtin) as path:
        return read_study_table(path, required, optional, aliases, None)


def read_study_table(
    source: Source,
    required: Sequence[str],
    optional: Sequence[str],
    aliases: Mapping[str, Sequence[str]],
    columns: Columns | None,
) -> pd.DataFrame:
    """These columns of `source`, indexed by row location. A table of answers also has `join`.

    Prompts and answers stay as written. Other cells are names, and lose their outer whitespace.
    """
    names = [*required, *optional]
    has_answers = not _ANSWER_COLUMNS.isdisjoint(names)
    aliases = {name: each for name, each in {**_TEXT_ALIASES, **aliases}.items() if name in names}
    kept_names = [*names, "join"] if has_answers else names
    check_new_names(columns, ColumnSpec(kept_names, (), aliases))
    table = read_table(
        source,
        required,
        [*optional, *_PROMPT_OPTIONS],
        aliases,
        columns=columns,
        text_columns={*names, *_PROMPT_OPTIONS} - _LIST_COLUMNS,
        answer_columns=_ANSWER_COLUMNS,
    )
    for name in names:
        stripped = table[name].str.strip(" \xa0" if name in _ANSWER_COLUMNS else None)
        is_verbatim = name in _PROMPT_COLUMNS or name in _ANSWER_COLUMNS
        table[name] = table[name].where(stripped != "", "") if is_verbatim else stripped
    for name, supported in _PROMPT_OPTIONS.items():
        table[name] = table[name].str.strip().str.lower().replace("", supported[0])
        for location, value in table[name][~table[name].isin(supported)].items():
            raise InvalidSpec(
                f'{location}: "{name}" is {value!r:.60}, but a study takes only '
                f"{' or '.join(supported)}; change it or leave it empty"
            )
    return table[kept_names].copy()


def check_no_columns(columns: Columns | None) -> None:
    """For built-in data, where `columns` means that the user left their table out."""
    if columns:
        raise InvalidSpec("columns: applies to a table of your own; give that too, or remove it")


def check_columns_differ(items: pd.DataFrame, first_column: str, second_column: str) -> None:
    """The columns must differ in every row. Outer spaces count only if `join` is `exact`."""
    first, second = items[first_column], items[second_column]
    is_same = first == second
    if "join" in items:
        is_same |= (items["join"] == "auto") & (first.str.strip(" ") == second.str.strip(" "))
    equal_rows = first[is_same & (first != "")]
    if len(equal_rows):
        raise InvalidSpec(
            f'{equal_rows.index[0]}: "{first_column}" and "{second_column}" are both '
            f"{equal_rows.iloc[0]!r:.60}; make them differ"
        )


def check_no_duplicates(items: pd.DataFrame, columns: Sequence[str]) -> None:
    """A row that is given twice would count twice, and narrow the intervals."""
    keys = pd.DataFrame({name: items[name].str.strip(" ") for name in columns})
    duplicates = items[keys.duplicated()]
    if len(duplicates):
        raise InvalidSpec(
            f"{duplicates.index[0]}: an earlier row has the same {', '.join(columns)}, "
            f"{duplicates[columns[0]].iloc[0]!r:.60}; keep one"
        )


@dataclass(frozen=True)
class Passages:
    """A corpus for a study or a lens fit, and its provenance."""

    texts: list[str]
    origin: str


def read_passages(source: "Texts | Passages | None", columns: Columns | None = None) -> Passages:
    """The user's corpus, or the built-in passages if `source` is None."""
    if isinstance(source, Passages):
        return source
    if source is None:
        check_no_columns(columns)
    texts = (
        list(read_reference_passages()) if source is None else read_texts(source, columns=columns)
    )
    return Passages(texts, describe_source(source, "reference passages", columns))


def check_not_in_text(word: str, text: str, location: str) -> None:
    """If `word` is in the prompt, reading it with a lens is no evidence of a latent step."""
    if re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE):
        raise InvalidSpec(
            f"{location}: {word!r:.60} is in the text, but must go unspoken; describe it instead"
        )
