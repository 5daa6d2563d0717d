"""The built-in passages of prose, and the built-in arithmetic and logic prompts.

They are model-written, for this project. The passages are the default reference for lesions and a
corpus for losses: a sample of ordinary English, not a source of facts.
"""

from functools import cache
from importlib.resources import files


@cache
def read_reference_passages() -> tuple[str, ...]:
    """48 passages of 600 characters or more. Each half covers a similar mix of subjects."""
    return tuple(_read_lines("passages.txt"))


def load_symbolic_prompts() -> list[str]:
    """48 prompts, alternately arithmetic and logic."""
    return _read_lines("symbolic.txt")


def _read_lines(file_name: str) -> list[str]:
    text = files("stereotax_data.builtin").joinpath(file_name).read_text(encoding="utf-8")
    return [line for line in text.splitlines() if line and not line.startswith("#")]
