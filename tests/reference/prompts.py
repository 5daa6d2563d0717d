"""Prompts as tokens, with their spans and answers. Joining covers scripts written with spaces."""

import re
from dataclasses import dataclass

from tests.chat_templates import TEMPLATE_DATE


@dataclass
class TokenizedPrompt:
    spec: dict
    ids: list
    spans: dict
    """name -> token indices."""
    answers: dict
    """name -> token ids."""

    def resolve_variable(self, value):
        """`value`, or this prompt's entry of `vars` if it is a variable."""
        is_variable = isinstance(value, dict) and "var" in value
        return self.spec["vars"][value["var"]] if is_variable else value

    def resolve_list(self, values):
        return [item for value in as_list(values) for item in as_list(self.resolve_variable(value))]


def as_list(value):
    return value if isinstance(value, list) else [value]


def tokenize_prompt(tokenizer, spec):
    text, ids, offsets = _tokenize(tokenizer, spec)
    spans = {
        name: _resolve_span(span, spec, text, offsets)
        for name, span in spec.get("spans", {}).items()
    }
    answers = {
        name: _encode_answer(tokenizer, answer, spec, text)
        for name, answer in spec.get("answers", {}).items()
    }
    return TokenizedPrompt(spec, ids, spans, answers)


def count_leading_whitespace(tokenizer, ids):
    """How many tokens come before the first that is not just whitespace; 0 if there is none."""
    return next((i for i, token in enumerate(ids) if not tokenizer.decode([token]).isspace()), 0)


def encode_single_token(tokenizer, token):
    if isinstance(token, int):
        return token
    text = token["exact"] if isinstance(token, dict) else " " * token[0].isalnum() + token
    ids = tokenizer.encode(text, add_special_tokens=False)
    (only,) = ids[count_leading_whitespace(tokenizer, ids) :]
    return only


def _tokenize(tokenizer, spec):
    if "token_ids" in spec:
        ids = spec["token_ids"]
        text, offsets = tokenizer.decode(ids), [(0, 0)] * len(ids)
    else:
        text = spec["text"] if "text" in spec else _render(tokenizer, spec)
        encoding = tokenizer(text, add_special_tokens="text" in spec, return_offsets_mapping=True)
        ids, offsets = encoding.input_ids, encoding.offset_mapping
    bos, rule = tokenizer.bos_token_id, spec.get("bos", "auto")
    if "text" in spec and (ids[:2] == [bos, bos] or (rule == "never" and ids[0] == bos)):
        ids, offsets = ids[1:], offsets[1:]
    if rule == "always" and ids[0] != bos:
        ids, offsets = [bos, *ids], [(0, 0), *offsets]
    return text, ids, offsets


def _render(tokenizer, spec):
    """The generation prompt, and then a final assistant message as written."""
    *history, last = spec["messages"]
    is_prefill = last["role"] == "assistant"
    text = tokenizer.apply_chat_template(
        history if is_prefill else spec["messages"],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=spec.get("thinking", False),
        date_string=TEMPLATE_DATE,
    )
    return text + _get_separator(tokenizer) + last["content"] if is_prefill else text


def _get_separator(tokenizer):
    """The space that the template writes before a reply, if it does."""
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "REPLY"}]
    return " " * (" REPLY" in tokenizer.apply_chat_template(chat, tokenize=False))


def _resolve_span(span, spec, text, offsets):
    if isinstance(span, dict) and "tokens" in span:
        return list(range(*span["tokens"]))
    base = 0
    if "messages" in spec:
        contents = [message["content"] for message in spec["messages"]]
        if not isinstance(span, dict):
            (index,) = [i for i, content in enumerate(contents) if _find_whole_words(span, content)]
            span = {"message": index, "text": span}
        index = span["message"] % len(contents)
        for message in spec["messages"][: index + 1]:
            base = (
                re.compile(r"(?<=\s)" + re.escape(message["content"]))
                .search(text, base + 1)
                .start()
            )
        text, span = contents[index], span.get("text", [0, len(contents[index])])
    if isinstance(span, str):
        (match,) = _find_whole_words(span, text) or list(re.finditer(re.escape(span), text))
        span = match.span()
    start, stop = base + span[0], base + span[1]
    return [i for i, (left, right) in enumerate(offsets) if max(left, start) < min(right, stop)]


def _find_whole_words(word, text):
    return list(re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", text))


def _encode_answer(tokenizer, answer, spec, text):
    if isinstance(answer, list):
        return answer
    if spec.get("join") == "exact" or answer[0].isspace():
        separator = ""
    elif "messages" in spec and spec["messages"][-1]["role"] != "assistant":
        separator = _get_separator(tokenizer)
    else:
        is_open = re.search(r"""(\s|[(\[{$“]|(^|\s)["']|\S=)\Z""", text)
        finishes_number = text[-1].isdigit() and answer[0].isdigit()
        separator = " " * (answer[0].isalnum() and not is_open and not finishes_number)
    return tokenizer.encode(separator + answer, add_special_tokens=False)
