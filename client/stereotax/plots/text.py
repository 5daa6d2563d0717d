"""Draws tokens and user text literally, with no math markup and no missing glyphs."""

import re
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.text import Text

from stereotax.notebook import show_whitespace

_FONT = "DejaVu Sans"


def format_label(value: object) -> str:
    """Format `value` with symbols for outer whitespace, and escapes for glyphs that no font has."""
    if isinstance(value, float | np.floating):
        return f"{value:g}".replace("-", "−")
    text = show_whitespace(str(value))
    return "".join(
        character if character.isprintable() and _find_font(character) else ascii(character)[1:-1]
        for character in text
    )


def set_label(label: Text, value: object, **style: Any) -> None:
    """Set the text of `label` to `value`, with markup disabled."""
    text = format_label(value)
    label.set(text=text, **get_literal_text_style(text), **style)


def get_literal_text_style(text: str) -> dict[str, Any]:
    """Return the text properties that disable markup and supply fonts for all of `text`."""
    fonts = dict.fromkeys([_FONT, *filter(None, map(_find_font, text))])
    return {"fontfamily": list(fonts), "parse_math": False, "usetex": False}


@cache
def _find_font(character: str) -> str | None:
    for family in (_FONT, *_list_fallback_fonts()):
        file = font_manager.findfont(font_manager.FontProperties(family=[family]))
        if font_manager.get_font(file).get_char_index(ord(character)):
            return family
    return None


@cache
def _list_fallback_fonts() -> list[str]:
    """List installed fonts, except matplotlib's placeholder font and its non-Unicode TeX fonts."""
    return sorted(
        {
            font.name
            for font in font_manager.fontManager.ttflist
            if font.style == "normal"
            and font.weight in (400, 500)
            and not re.match(r"Last ?Resort|cm\w+10|STIXNonUni", font.name)
        }
    )
