"""Decides whether running text has a space between a prompt and its answer.

The prompt is reduced to one of a few endings, so that prompts with equal endings share their
encoded answers. The ending and the start of the answer then decide:

    "The capital is"   word      "Rome" -> " Rome"    "-5" -> " -5"    ", and" -> ", and"
    "From 1861 to 18"  number    "71"   -> "71"       "th" -> "th"     "men"   -> " men"
"""

import re
import unicodedata
from functools import lru_cache
from string import digits
from typing import Literal

Ending = Literal[
    "word",
    "number",
    "digit_prefix",
    "thousands",
    "hour",
    "dotted_name",
    "unspaced_word",
    "joining",
    "space",
    "blank",
]
"""`joining` attaches to any answer. `space` is one space after a word; `blank` other whitespace."""

_CONTINUATIONS: dict[Ending, re.Pattern[str]] = {
    "number": re.compile(r"[-+.]?\d|(st|nd|rd|th|s)\b|[°€]"),
    "digit_prefix": re.compile(r"\d"),
    "thousands": re.compile(r"\d{3}(?!\d)"),
    "hour": re.compile(r"[0-5]\d(?!\d)"),
    "dotted_name": re.compile(r"[a-z_]"),
}
"""By ending, the starts of the answers that continue its number or name."""
_YEAR = re.compile(r"(1\d|20)\d\d\b")
_DOTTED_NAME = re.compile(
    r"""( (?<![\w'\u2019])(self|cls|www|np|pd|plt|sys|tf)  # names that are no words
    | \w[(\[]\w+ | \w\(\)                               # in an unclosed call, or after a call
    | [^\W_]_\w*[^\W_] | (//|\w@)[\w-]+                  # an identifier, or a host name
    | [^\W\d]\w+\.(?!(com|org|net|edu|gov|txt|csv|py)\.)[a-z_]\w+ )\.\Z  # already dotted""",
    re.VERBOSE,
)
_FINAL_NAME = re.compile(r"\b[^\W\d]\w+(?=\.\Z)")

_PUNCTUATED_WORD = re.compile(
    r"""(?!['\u2019](s|t|d|m|re|ve|ll)\b)  # not a contraction
    ( ["'\u201c\u2018\u00ab\u2039*_\#@]+[\w$(\[]  # an opening quote, emphasis, a tag or a handle
    | -?\.?\d | --\w                              # a number or an option
    | [-\u2013\u2014&*/]\s                        # an operator or a dash that stands alone
    | [\u201c\u00ab\u00bf\u00a1\u00a7] )""",
    re.VERBOSE,
)
_CONTRACTION = re.compile(r"n['\u2019]t\b")
_JOINING_SUFFIX = re.compile(
    r"""( \w[-/@^\u2013\u2014] | [\d)][+*\u00d7\u00f7<>] | :// | \\  # inside a word or a formula
    | \b[^\W_]\w*_                                                    # inside an identifier
    | \w([-=]>|\u2192) | [^\W\d],\w+,                                 # an unspaced arrow or list
    | (^|\s)([*_]+\*|@) | <\w+> | [\u00bf\u00a1] )\Z                  # an opening mark""",
    re.VERBOSE,
)
_SIGN = re.compile(r"([^\W\d] |[=:,(\[] ?)[-\u2212]\Z")
_DASH_BEFORE_NUMBER = re.compile(r"[^\W\d] - \d")
_TIME_CONTEXT = re.compile(
    r"\b(at|is|was|by|to|from|until|till|around|about|before|after) \Z|\btime\b|clock|\d:\d\d",
    re.IGNORECASE,
)
_FINAL_INTEGER = re.compile(
    r"""( \s(1\d|20)\d\d                                                        # a year
    | \d\s?([-+*/x^\u00d7\u00f7]|and|by|from|plus|minus|times)\s?\d+ )\.\Z  # a second operand""",
    re.VERBOSE,
)
_UNSPACED_COLON = re.compile(r"[^\W\d]:[^\W\d]")
_OPENING_APOSTROPHE = re.compile(r"(?<!\w)['\u2018]")
_DIGITS = frozenset(digits)
_QUOTES = "\"'`“«»\u2018\u2019\u2039\u203a"
_MAX_SUFFIX_LENGTH = 24
_UNSPACED_SCRIPTS = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "BOPOMOFO", "FULLWIDTH"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "RIGHT CORNER", "RIGHT WHITE CORNER"),
)
"""Prefixes of the Unicode names of characters that are written without spaces between words."""


def classify_ending(text: str) -> Ending:
    """How `text` joins what follows it."""
    last = text[-1:]
    if last.isspace():
        return "space" if last == " " and text[-2:-1].strip() else "blank"
    if last in _DIGITS:
        before = text.rstrip(digits)
        is_in_sequence = before[-1:] == " " and before[-2:-1].isdigit()  # "1 2 3"
        return "word" if is_in_sequence else "number"
    if not last or is_unspaced(last):
        return "joining"
    ending = "word" if last.isalpha() else _classify_punctuation(text)
    if ending == "word" and not text.isascii():
        last_word = text[-_MAX_SUFFIX_LENGTH:].split()[-1]
        if not last_word.isascii() and any(map(is_unspaced, last_word)):
            return "unspaced_word"
    return ending


def needs_space(ending: Ending, answer: str) -> bool:
    """Whether a space goes between a text with this `ending` and the non-empty `answer`."""
    first, continuation = answer[0], _CONTINUATIONS.get(ending)
    if ending in ("joining", "space", "blank") or first.isspace():
        return False
    if (continuation and continuation.match(answer)) or _CONTRACTION.match(answer):
        return False
    category = unicodedata.category(first)
    if is_unspaced(first):
        return ending in ("word", "dotted_name") and category.startswith("L")
    if category.startswith("P"):
        return category == "Ps" or bool(_PUNCTUATED_WORD.match(answer))
    return not category.startswith("M")  # a combining mark


def is_ambiguous(ending: Ending, answer: str) -> bool:
    """Whether `answer` may as well finish the text's number as be a year: "Apollo 11", "1969"."""
    return ending == "number" and bool(_YEAR.match(answer))


@lru_cache(2**14)
def is_unspaced(character: str) -> bool:
    """Whether its script is written without spaces between words."""
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


def _classify_punctuation(text: str) -> Ending:
    """The ending of a text whose last character is no letter, digit or whitespace."""
    last, previous = text[-1], text[-2:-1]
    if last in ".,:" and previous.isdigit():
        return _classify_number_separator(text)
    if last == "." and _is_dotted_name(text):
        return "dotted_name"
    if last in ".?!":
        return "word"
    if last == ":":
        is_joining = _is_unspaced_label(text)
    elif last == "=":
        is_joining = bool(text.rstrip("=<>!:")[-1:].strip())
    elif last in "'\u2019" and previous.isalpha():  # "don'", but not "cats'" or "'red'"
        is_joining = previous != "s" and not _OPENING_APOSTROPHE.search(text)
    elif last in _QUOTES:
        # Context decides whether a quote opens: German closes with “, and Danish opens with ».
        is_joining = not previous.strip() or previous in "([{=:" or is_unspaced(previous)
    elif (category := unicodedata.category(last)) == "Sc":
        is_joining = not previous.isdigit()  # a currency sign, before or after its number
    elif last == "#" or (last in "-\u2212" and _SIGN.search(text[-3:])):
        # An earlier "Italy - 59" shows that "Japan -" ends in a dash, not in a minus sign.
        is_dash = last == "-" and text[-3:-2].isalpha() and _DASH_BEFORE_NUMBER.search(text)
        return "word" if is_dash else "digit_prefix"
    else:
        is_joining = category == "Ps" or bool(_JOINING_SUFFIX.search(text[-_MAX_SUFFIX_LENGTH:]))
    return "joining" if is_joining else "word"


def _classify_number_separator(text: str) -> Ending:
    """The ending of a text that ends in digits and then a period, a comma or a colon."""
    separator, before = text[-1], text[:-1].rstrip(digits)
    digit_count = len(text) - 1 - len(before)
    if separator == ".":
        is_list_item, suffix = before.endswith("\n"), text[-_MAX_SUFFIX_LENGTH:]
        ends_sentence = _FINAL_INTEGER.search(suffix) and not re.search(r"\d\.\d", suffix)
        return "word" if is_list_item or ends_sentence else "digit_prefix"
    if separator == ":":
        is_time = digit_count <= 2 and _TIME_CONTEXT.search(before[-_MAX_SUFFIX_LENGTH:])
        return "hour" if is_time and not re.search(r"\d: ", before) else "word"
    if before.endswith(",") and before[-2:-1].isdigit():  # "1,2,"
        return "digit_prefix"
    is_in_sequence = before.endswith(", ") and before[-3:-2].isdigit()  # "100, 200,"
    return "thousands" if digit_count <= 3 and not is_in_sequence else "word"


def _is_dotted_name(text: str) -> bool:
    """Whether the final period of `text` continues a name in code, and ends no sentence."""
    suffix = text[-_MAX_SUFFIX_LENGTH:]
    if _DOTTED_NAME.search(suffix):
        return True
    if not (match := _FINAL_NAME.search(suffix)):
        return False
    name = match[0]
    # The name was imported, or had an attribute before.
    if "import " not in text and text.count(f"{name}.") < 2:
        return False
    return bool(re.search(rf"^\s*import (\S+ as )?{name}$|\b{name}\.[a-z_]", text, re.MULTILINE))


def _is_unspaced_label(text: str) -> bool:
    """Whether no earlier colon has a space after it, or the last line's label had none before."""
    if ": " not in text and _UNSPACED_COLON.search(text):  # "hot:cold, big:"
        return True
    start = text.rfind("\n")
    if start < 0:
        return False
    label = text[start:]
    example = text.rfind(label, 0, start)
    return example >= 0 and text[example + len(label)].isalnum()
