"""Finds the character range of a span in a prompt's text or messages."""

from collections.abc import Iterator, Sequence

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.prompts import MessageSpan, Passage, TokenSpan

Excerpt = str | tuple[int, int]


def check_spans_match(prompt: Passage, path: str) -> None:
    """Each span that is given in characters must match the prompt's text exactly once."""
    texts = [prompt.text] if prompt.text else [each.content for each in prompt.messages or ()]
    for name, span in prompt.spans.items():
        if texts and not isinstance(span, TokenSpan):
            find_span(span, texts, prompt.text is None, f"{path}.{name}")


def find_span(
    span: Excerpt | MessageSpan, texts: Sequence[str], is_chat: bool, path: str
) -> tuple[int, int, int]:
    """The index of the item of `texts` that contains `span`, and its start and stop offsets."""
    if not isinstance(span, MessageSpan):
        return _find_excerpt(span, dict(enumerate(texts)), path)
    if not is_chat:
        raise InvalidSpec(f"{path}: only a chat has messages; give the substring itself")
    if not -len(texts) <= span.message < len(texts):
        raise InvalidSpec(
            f"{path}.message: {span.message} is past the chat's {len(texts)} messages; "
            "-1 is its last"
        )
    index = span.message % len(texts)
    return _find_excerpt(span.text or (0, len(texts[index])), {index: texts[index]}, path)


def _find_excerpt(excerpt: Excerpt, texts: dict[int, str], path: str) -> tuple[int, int, int]:
    if isinstance(excerpt, tuple):
        if len(texts) > 1:
            raise InvalidSpec(
                f'{path}: say which message it is in: {{"message": i, "text": [start, stop]}}'
            )
        ((index, text),) = texts.items()
        if not 0 <= excerpt[0] < excerpt[1] <= len(text):
            raise InvalidSpec(
                f"{path}: {list(excerpt)} is not a range within the text's {len(text)} "
                "characters; give [start, stop] with start before stop"
            )
        return index, *excerpt

    matches = [
        (index, start, start + len(excerpt))
        for index, text in texts.items()
        for start in _iter_match_starts(excerpt, text)
    ]
    if not matches:
        raise InvalidSpec(
            f"{path}: {excerpt!r:.80} does not occur in the prompt; check its spelling and case"
        )
    whole_word_matches = [
        (index, start, stop)
        for index, start, stop in matches
        if not _splits_word(texts[index], start) and not _splits_word(texts[index], stop)
    ]
    candidates = whole_word_matches or matches
    if len(candidates) > 1:
        index, start, stop = candidates[-1]
        last_range = f"[{start}, {stop}]"
        if len(texts) > 1:
            last_range = f'{{"message": {index}, "text": {last_range}}}'
        raise InvalidSpec(
            f"{path}: {excerpt!r:.80} is ambiguous: it occurs {len(candidates)} times; give a "
            f"longer substring or a character range, such as {last_range} for the last"
        )
    return candidates[0]


def _iter_match_starts(excerpt: str, text: str) -> Iterator[int]:
    """Overlapping matches are included."""
    start = -1
    while (start := text.find(excerpt, start + 1)) >= 0:
        yield start


def _splits_word(text: str, offset: int) -> bool:
    return 0 < offset < len(text) and text[offset - 1].isalnum() and text[offset].isalnum()
