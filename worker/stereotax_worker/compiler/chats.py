"""Renders chats, and finds their messages in the rendered text.

A final assistant message, the *prefill*, does not go through the chat template, which would trim
it, close its thought or drop the system message. It is appended to the generation prompt instead.

What else a template does is found by rendering markers in place of the messages' contents, once for
each distinct structure of chat. With Mistral's template:

    generation prompt   "[INST] M0 [/INST]"
    with a reply        "[INST] M0 [/INST] M1</s>"

M0 is present, so message 0 is not dropped, and a reply starts after the separator " ".
"""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.prompts import Message, MessageSpan, Passage
from stereotax_schemas.validation.spans import Excerpt, find_span
from stereotax_worker.models.chat_template import apply_template, check_template_kwargs
from stereotax_worker.models.tokenizer import Tokenizer

_MARKER = "STEREOTAX_MARKER"  # ASCII, so that it survives a template's `tojson`
_THOUGHT_TAG = re.compile(
    r"[<\[](?P<closing>/|\|END_)?[\w|:]*think[\w|:]*[>\]]|<\|?channel\|?>(thought|analysis)",
    re.IGNORECASE,
)


class RenderedChat(NamedTuple):
    text: str
    prefill: str
    """The end of `text`, as the user wrote it."""
    separator: str | None
    """What the template writes before an answer; None if that continues the prefill's prose."""


class _TurnFormat(NamedTuple):
    """What a template writes between the last message before the reply and the reply's content."""

    generation_suffix: str
    """In the generation prompt."""
    reply_suffix: str
    """In a chat that has the reply."""


class ChatRenderer:
    """Holds one job's cache of checked chat structures."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._hf_tokenizer = tokenizer.hf_tokenizer
        self._formats: dict[Hashable, _TurnFormat] = {}

    def render_chat(self, passage: Passage, path: str) -> RenderedChat:
        """Raises `InvalidSpec` if the template refuses the chat or leaves part of it out."""
        history, prefill = _split_prefill(passage)
        turn_format = self._get_turn_format(passage, history, path)
        contents = [message.content for message in history]
        text = self._render_history(passage, contents, path)
        for index, content in enumerate(contents):
            # Some templates remove earlier thoughts, which may be all that a message has.
            if content.strip() not in text:
                location = self._locate_excerpt(passage, text, index, 0, len(content), path)
                if location and location[0] == location[1]:
                    raise _make_dropped_message_error(passage, index, path)

        opening, separator = _choose_opening(turn_format, prefill or "", _is_thinking(passage))
        if prefill is None:
            if opening != turn_format.generation_suffix:
                _refuse_text_answers(passage, turn_format, path)
            opening = turn_format.generation_suffix
        if text.endswith(turn_format.generation_suffix):
            text = text.removesuffix(turn_format.generation_suffix) + opening
        if not prefill:
            if passage.join == "auto" and text.endswith(" "):  # it belongs to the next word's token
                text, separator = text[:-1], " " + separator
            return RenderedChat(text, "", separator)
        text += prefill if prefill[0].isspace() else separator + prefill
        return RenderedChat(text, prefill, _find_thought_separator(turn_format, prefill))

    def find_span_range(
        self, passage: Passage, text: str, span: Excerpt | MessageSpan, path: str
    ) -> tuple[int, int]:
        """The span's range of characters in `text`, the rendered chat."""
        history, prefill = _split_prefill(passage)
        contents = [message.content for message in passage.messages or []]
        index, start, stop = find_span(span, contents, True, path)
        if prefill is not None and index == len(history):
            return len(text) - len(prefill) + start, len(text) - len(prefill) + stop
        history_text = self._render_history(passage, contents[: len(history)], path)
        location = self._locate_excerpt(passage, history_text, index, start, stop, path)
        if location is None:
            raise InvalidSpec(
                f"{path}: the chat template removes or rewrites this part of message {index}, as "
                "some do with the thoughts of earlier turns; choose another part, or give "
                '{"tokens": [start, stop]}'
            )
        return location

    def _locate_excerpt(
        self, passage: Passage, history_text: str, index: int, start: int, stop: int, path: str
    ) -> tuple[int, int] | None:
        """The range of `history_text` that the template makes of this range of message `index`.

        A search could find the template's own words, so a marker is rendered in the range's place.
        """
        contents = [message.content for message in _split_prefill(passage)[0]]
        contents[index] = contents[index][:start] + _MARKER + contents[index][stop:]
        parts = self._render_history(passage, contents, path).split(_MARKER)
        if len(parts) == 1:
            return None
        first = len(parts[0])
        last = first + (len(history_text) - sum(map(len, parts))) // (len(parts) - 1)
        return (first, last) if history_text[first:last].join(parts) == history_text else None

    def _render_history(self, passage: Passage, contents: Sequence[str], path: str) -> str:
        """The generation prompt after the passage's first messages, with these `contents`."""
        messages = list(map(_dump_message, passage.messages or [], contents))
        return self._render_generation_prompt(messages, _get_variables(passage), path)

    def _render_generation_prompt(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], path: str
    ) -> str:
        if not messages:  # transformers refuses an empty chat
            return self._render_until_reply(messages, variables, path)
        return apply_template(self._hf_tokenizer, messages, variables, True, path)

    def _render_until_reply(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], path: str
    ) -> str:
        reply = {"role": "assistant", "content": f"{_MARKER}_REPLY"}
        text = apply_template(self._hf_tokenizer, [*messages, reply], variables, False, path)
        return text.rpartition(reply["content"])[0]

    def _get_turn_format(self, passage: Passage, history: list[Message], path: str) -> _TurnFormat:
        structure = [
            (message.role, bool(message.content), message.tool_calls, message.tool_call_id)
            for message in history
        ]
        key = repr((structure, _get_variables(passage)))
        if key not in self._formats:
            self._formats[key] = self._probe_template(passage, history, path)
        return self._formats[key]

    def _probe_template(self, passage: Passage, history: list[Message], path: str) -> _TurnFormat:
        """Check that the template writes every message, tool call and tool of such a chat."""
        check_template_kwargs(self._hf_tokenizer, list(passage.template_kwargs or ()), path)
        variables = _get_variables(passage)
        markers = [f"{_MARKER}_{index}_" for index in range(len(history))]
        messages = [
            _dump_message(message, marker if message.content else "")
            for message, marker in zip(history, markers, strict=True)
        ]
        for index, message in enumerate(messages):
            for call_index, call in enumerate(message.get("tool_calls", ())):
                call["function"]["name"] = f"{_MARKER}_CALL_{index}_{call_index}_"
        text = self._render_generation_prompt(messages, variables, path)

        for index, message in enumerate(messages):
            for call_index, call in enumerate(message.get("tool_calls", ())):
                if call["function"]["name"] not in text:
                    raise InvalidSpec(
                        f"{path}.messages[{index}].tool_calls[{call_index}]: the chat template "
                        "leaves it out; write the call in the message's content instead"
                    )
            if message["content"] not in text:
                raise _make_dropped_message_error(passage, index, path)
        if passage.tools and self._ignores_tools(messages, variables, text):
            raise InvalidSpec(
                f"{path}.tools: the chat template leaves them out; describe them in a message "
                "instead"
            )

        last_marker = max(markers, key=text.rfind, default=_MARKER)
        generation_suffix = text.rpartition(last_marker)[2]
        try:
            reply_text = self._render_until_reply(messages, variables, path)
        except InvalidSpec:  # the template allows a generation prompt here, but no reply
            reply_text = text
        return _TurnFormat(generation_suffix, reply_text.rpartition(last_marker)[2])

    def _ignores_tools(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], text: str
    ) -> bool:
        """Whether the generation prompt is `text` also without the tools in `variables`."""
        try:
            return text == self._render_generation_prompt(messages, variables | {"tools": None}, "")
        except InvalidSpec:  # the template requires tools
            return False


def _split_prefill(passage: Passage) -> tuple[list[Message], str | None]:
    """The messages that go through the template, and the content of a final assistant message."""
    messages = passage.messages or []
    if messages[-1].role == "assistant":
        return messages[:-1], messages[-1].content
    return messages, None


def _dump_message(message: Message, content: str) -> dict[str, Any]:
    return message.model_dump(exclude_none=True) | {"content": content}


def _get_variables(passage: Passage) -> dict[str, Any]:
    kwargs = passage.template_kwargs or {}
    return {"enable_thinking": passage.thinking, **kwargs, "tools": passage.tools or None}


def _is_thinking(passage: Passage) -> bool:
    variables = _get_variables(passage)
    return bool(variables["enable_thinking"] or variables.get("thinking"))  # DeepSeek's name


def _choose_opening(turn_format: _TurnFormat, prefill: str, is_thinking: bool) -> tuple[str, str]:
    """What replaces `generation_suffix` before `prefill`, and the whitespace that follows it."""
    generation, reply = turn_format
    added = reply.removeprefix(generation) if reply.startswith(generation) else ""
    if own_tag := _THOUGHT_TAG.search(prefill):
        # The prefill's own thought replaces any that the template opens or closes.
        suffix = generation + added
        tag = _THOUGHT_TAG.search(suffix)
        if not prefill[: own_tag.start()].strip() and not own_tag["closing"]:
            if tag or not added.isspace():
                return suffix[: tag.start()] if tag else generation, ""
        elif own_tag["closing"] and tag and not tag["closing"]:
            return suffix[: tag.end() + suffix.startswith("\n", tag.end())], ""
    if _ends_in_open_thought(generation):
        return generation if is_thinking else reply, ""
    if added.isspace():
        return generation, added
    # An empty thought that only finished replies get is not part of what the model writes.
    return generation if _THOUGHT_TAG.search(added) else generation + added, ""


def _ends_in_open_thought(text: str) -> bool:
    tags = _THOUGHT_TAG.finditer(text)
    return any(not tag["closing"] and not text[tag.end() :].strip() for tag in tags)


def _find_thought_separator(turn_format: _TurnFormat, prefill: str) -> str | None:
    """If `prefill` ends by closing a thought, the whitespace that the template writes next."""
    for suffix in (turn_format.reply_suffix, turn_format.generation_suffix):
        for tag in _THOUGHT_TAG.finditer(suffix):
            rest = suffix[tag.end() :]
            if tag["closing"] and prefill.endswith(tag[0]) and not rest.strip():
                return rest
    return None


def _refuse_text_answers(passage: Passage, turn_format: _TurnFormat, path: str) -> None:
    """For a generation prompt that does not end where a reply starts."""
    if passage.join == "auto" and any(isinstance(each, str) for each in passage.answers.values()):
        generation, reply = (suffix[-40:] for suffix in turn_format)
        raise InvalidSpec(
            f"{path}.answers: the generation prompt ends in {generation!r}, but the chat template "
            f'writes a reply after {reply!r}; end messages with {{"role": "assistant", "content": '
            '""} to score the answers as that reply, or set join to "exact"'
        )


def _make_dropped_message_error(passage: Passage, index: int, path: str) -> InvalidSpec:
    role = (passage.messages or [])[index].role
    fix = 'give it the role "system"' if role == "developer" else "move it into another message"
    return InvalidSpec(
        f'{path}.messages[{index}]: the chat template leaves out the content of this "{role}" '
        f"message, so the model would not read it; {fix}, or remove it"
    )
