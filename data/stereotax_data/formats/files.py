"""Reads a user's file, within the size limits."""

import re
from json import JSONDecodeError
from os import PathLike, fspath
from pathlib import Path

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec

MAX_BYTES = limits.SPEC_BYTES
MAX_ROWS = limits.CELLS

_FRAGMENT = re.compile(r"(.*?\.xls[xm])#([^/\\]+)|(.*)#quotes=([^/\\]*)", re.IGNORECASE | re.DOTALL)


def split_fragment(source: str | PathLike[str]) -> tuple[Path, str | None]:
    """The file, and the `Sheet` of `book.xlsx#Sheet` or the `csv` of `table.csv#quotes=csv`."""
    if match := _FRAGMENT.fullmatch(fspath(source)):
        return (Path(match[1]), match[2]) if match[1] else (Path(match[3]), match[4])
    return Path(source), None


def read_bytes(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidSpec(f"{path!s:.300}: {error.strerror}") from None
    check_byte_count(len(data), str(path))
    return data


def read_text(path: Path) -> str:
    """Decode UTF-8, dropping a byte-order mark and converting line endings to line feeds."""
    data = read_bytes(path)
    try:
        text = data.decode("utf-8-sig")
        invalid_offset = data.find(b"\0")
    except UnicodeDecodeError as error:
        data, invalid_offset = error.object, error.start
    if invalid_offset >= 0:
        line_number = len(data[: invalid_offset + 1].splitlines())
        raise InvalidSpec(
            f"{path}, line {line_number}: not UTF-8 text (byte {data[invalid_offset]:#04x}); save "
            'it as UTF-8 (in Excel, "CSV UTF-8"), without NUL characters'
        )
    if text.lstrip().startswith("```") and text.rstrip().endswith("```") and text.count("```") == 2:
        raise InvalidSpec(f"{path}: the file is inside a Markdown fence; remove the two ``` lines")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def describe_json_error(error: JSONDecodeError) -> str:
    """The parser's message, with the cause if that is a common mistake in handwritten JSON."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    cause = error.msg
    if after.startswith(("//", "/*", "#")):
        cause = "JSON has no comments; remove this one"
    elif after.startswith("```"):
        cause = "remove the ``` lines of the Markdown fence"
    elif before.endswith(",") and after.startswith(("]", "}")):
        cause = "remove the trailing comma"
    elif after.startswith("'"):
        cause = "strings take double quotes"
    return f"not valid JSON: {cause} (column {error.colno})"


def check_byte_count(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InvalidSpec(f"{name}: larger than the limit of {MAX_BYTES >> 20} MiB; use a part")


def check_row_count(count: int, name: str) -> None:
    if count > MAX_ROWS:
        raise InvalidSpec(f"{name}: more than the limit of {MAX_ROWS:,} rows; use a part")
