"""Applies a model's chat template, with a fixed date and checked arguments."""

import inspect
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from stereotax_schemas.errors import InvalidSpec

TEMPLATE_DATE = datetime(2024, 7, 26)
"""What templates get as today's date. Llama 3.1's template has this one built in."""

_DATE_DIRECTIVES = [f"%{letter}" for letter in "aAbBdHIjmMpSwyY"]
_DATE_FIELDS = {
    "%F": "%Y-%m-%d",
    "%T": "%H:%M:%S",
    "%-d": str(TEMPLATE_DATE.day),
    "%-m": str(TEMPLATE_DATE.month),
    **{directive: TEMPLATE_DATE.strftime(directive) for directive in _DATE_DIRECTIVES},
}
# transformers passes no callable to a template, so a macro shadows its global `strftime_now`.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({old!r}, {new!r})" for old, new in _DATE_FIELDS.items())
    + " }}{% endmacro %}\n"
)


def apply_template(
    hf_tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    add_generation_prompt: bool,
    path: str,
) -> str:
    """`variables` are `tools` and checked `template_kwargs`. Raises `InvalidSpec`."""
    try:
        source = hf_tokenizer.get_chat_template(tools=variables.get("tools"))
        text: str = hf_tokenizer.apply_chat_template(
            messages,
            chat_template=_fix_date(source),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **variables,
        )
    except Exception as error:  # a template is a program, and may raise any error on its input
        raise InvalidSpec(f"{path}.messages: the chat template refuses them: {error}") from None
    return text


def check_template_kwargs(hf_tokenizer: Any, names: Sequence[str], path: str) -> None:
    """Refuse the names that control rendering, and those that the template would ignore."""
    parameters = inspect.signature(hf_tokenizer.apply_chat_template).parameters
    reserved = {*parameters, "self", "messages", "conversations", "strftime_now"} - {"documents"}
    templates = hf_tokenizer.chat_template
    source = " ".join(templates.values()) if isinstance(templates, dict) else templates
    identifiers = {*re.findall(r"\w+", source), "enable_thinking"}
    for name in names:
        if name in reserved:
            raise InvalidSpec(
                f"{path}.template_kwargs.{name}: it is reserved for rendering; remove it, and give "
                "messages and tools in the prompt's own fields"
            )
        if name not in identifiers:
            raise InvalidSpec(
                f'{path}.template_kwargs.{name:.80}: the chat template has no variable "{name:.80}"'
                ", so it would change nothing; check its spelling, or remove it"
            )


@lru_cache(16)
def _fix_date(source: str) -> str:
    return _DATE_MACRO + source if "strftime_now" in source else source
