"""Prints rows as aligned columns, for a terminal."""


def print_table(rows: list[dict[str, str]]) -> None:
    lines = [[name.upper() for name in rows[0]]]
    lines += [[_escape_unprintable(cell) or "-" for cell in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else repr(text)
