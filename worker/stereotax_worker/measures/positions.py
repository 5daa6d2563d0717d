"""Resolves a position selector to token indices of one prompt and its continuation."""

from collections.abc import Sequence

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import resolve_range
from stereotax_schemas.specs.selectors import Range, Selector, SpanToken
from stereotax_schemas.validation.prompts import check_span_exists
from stereotax_worker.models.prompt_table import TokenizedPrompt


def select_positions(
    selector: Selector, prompt: TokenizedPrompt, generated_count: int, path: str
) -> tuple[int, ...]:
    """Ascending and distinct. `generated_count` is the number of tokens after the prompt."""
    selections = [select_item(item, prompt, generated_count, path) for item in selector]
    return tuple(sorted(set().union(*selections)))


def select_item(
    item: int | str | SpanToken | Range, prompt: TokenizedPrompt, generated_count: int, path: str
) -> Sequence[int]:
    """The positions of one item of a selector. Integers and ranges count within the prompt."""
    length = len(prompt.tokens)
    match item:
        case int():
            if not -length <= item < length:
                raise InvalidSpec(
                    f"{path}: {item} is past the {length} tokens of {prompt.name}; "
                    "0 is its first and -1 its last"
                )
            return [item % length]
        case "last":
            return [length - 1]
        case "prompt":
            return range(length)
        case "generated":
            return range(length, length + generated_count)
        case "all":
            return range(length + generated_count)
        case str():
            check_span_exists(item, prompt.spans, prompt.name, path)
            return prompt.spans[item]
        case SpanToken():
            check_span_exists(item.span, prompt.spans, prompt.name, path)
            return [prompt.spans[item.span][0 if item.token == "first" else -1]]
        case Range():
            return resolve_range(item, length, path, f"the {length} tokens of {prompt.name}")
