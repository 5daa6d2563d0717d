"""Tokenizes passages: their text, chat or token ids, and their spans and answers."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from string import ascii_letters

import numpy as np

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import resolve_range
from stereotax_schemas.specs.prompts import Passage, Span, TokenSpan
from stereotax_schemas.specs.selectors import Range
from stereotax_schemas.validation.spans import find_span
from stereotax_worker.compiler.answers import AnswerEncoder
from stereotax_worker.compiler.chats import ChatRenderer
from stereotax_worker.compiler.span_keys import compute_span_keys, supports_span_key
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.models.segment_encoder import SegmentEncoder
from stereotax_worker.models.tokenizer import CUT_MARGIN_TOKENS, Offsets, Tokenizer, Tokens
from stereotax_worker.tensor_ops.ragged import RaggedArray

_MIN_CHECKED_CHARACTERS = 2**14
_ASCII_LETTERS = frozenset(ascii_letters)


class PassageTokenizer:
    """Holds one job's caches of encoded segments, chat structures and answers."""

    def __init__(self, model: LanguageModel) -> None:
        self._tokenizer, self._info = model.tokenizer, model.info
        self._encoder = SegmentEncoder(model.tokenizer)
        self._answers, self._chats = AnswerEncoder(model.tokenizer), ChatRenderer(model.tokenizer)

    def tokenize_batch(
        self, passages: Sequence[Passage], ids: Sequence[str], paths: Sequence[str]
    ) -> list[TokenizedPrompt]:
        """Raises `InvalidSpec` for the first invalid passage, naming its entry of `paths`."""
        self.check_longest_text(passages, paths.__getitem__)
        encoded = self.encode_texts(passages)
        text_tokens = map(encoded.get_tuple, range(len(passages)))
        return self.build_prompts(passages, text_tokens, ids, paths)

    def check_longest_text(
        self, passages: Sequence[Passage], get_path: Callable[[int], str]
    ) -> int:
        """Refuse it if it is far past the context. Returns its length in characters."""
        lengths = [len(passage.text or "") for passage in passages]
        if length := max(lengths, default=0):
            index = lengths.index(length)
            self._check_text_start(passages[index].text or "", get_path(index))
        return length

    def _check_text_start(self, text: str, path: str) -> None:
        """Encodes only as much of a long `text` as shows that it is past the context."""
        context = self._info.context
        if len(text) < _MIN_CHECKED_CHARACTERS:
            return
        if len(self._tokenizer.encode_start(text, context)) > context + CUT_MARGIN_TOKENS:
            raise InvalidSpec(
                f"{path}: the prompt takes more than {context + CUT_MARGIN_TOKENS} tokens, past "
                f"the model's context of {context}; shorten it"
            )

    def encode_texts(self, passages: Sequence[Passage]) -> RaggedArray:
        """The token ids of each text that needs no offsets, and none for other passages."""
        texts = [
            None
            if passage.spans and not supports_span_key(self._tokenizer, passage)
            else passage.text
            for passage in passages
        ]
        tokens = self._encoder.encode_batch(list(filter(None, texts)))
        text_counts = np.cumsum([0, *map(bool, texts)])
        return RaggedArray(tokens.items, tokens.offsets[text_counts])

    def get_layout_keys(
        self, passages: Sequence[Passage], encoded: RaggedArray
    ) -> list[Hashable | None]:
        """Keys that are equal only for passages with one layout, all valid or all invalid.

        `encoded` is their `encode_texts`. A key is None unless those are the final token ids.
        """
        tokenizer, lengths = self._tokenizer, encoded.lengths
        if not len(encoded.items) or encoded.items.max() >= tokenizer.vocab_size:
            return [None] * len(passages)
        second_tokens = encoded.items.take(encoded.offsets[:-1] + 1, mode="clip")
        last_tokens = encoded.items.take(encoded.offsets[1:] - 1, mode="clip")
        may_repeat_bos = bool(tokenizer.leading_tokens) & (second_tokens == tokenizer.bos_token_id)
        is_final = (lengths > 0) & ~may_repeat_bos
        span_keys = compute_span_keys(tokenizer, passages, encoded)
        get_boundary_key = self._answers.get_boundary_key
        return [
            (length, spans, repr(passage.answers), boundary_key)
            if is_usable
            and spans is not None
            and (text := passage.text)
            and passage.bos == "auto"
            and (
                # Most texts end in an ASCII word, which needs no call.
                boundary_key := passage.join
                if text[-1] in _ASCII_LETTERS and text.isascii()
                else get_boundary_key(passage, text, last_token)
            )
            else None
            for passage, is_usable, length, spans, last_token in zip(
                passages,
                is_final.tolist(),
                lengths.tolist(),
                span_keys,
                last_tokens.tolist(),
                strict=True,
            )
        ]

    def build_prompts(
        self,
        passages: Sequence[Passage],
        text_tokens: Iterable[Tokens],
        ids: Sequence[str],
        paths: Sequence[str],
    ) -> list[TokenizedPrompt]:
        """`tokenize_batch`, given each passage's result of `encode_texts`."""
        tokenizer = self._tokenizer
        # Offsets are slow to compute, and only spans need them.
        encodings = iter(tokenizer.encode_batch([p.text for p in passages if p.text and p.spans]))
        prompts = []
        for passage, tokens, prompt_id, path in zip(passages, text_tokens, ids, paths, strict=True):
            text, chat = passage.text, None
            offsets: Offsets = []
            if text and passage.spans:
                encoding = next(encodings)
                tokens, offsets = tuple(encoding.ids), encoding.offsets
            elif passage.token_ids:
                tokens, text = tuple(passage.token_ids), tokenizer.decode(passage.token_ids)
                offsets = tokenizer.compute_offsets(tokens) if passage.spans else []
            elif not text:
                chat = self._chats.render_chat(passage, path)
                text = chat.text
                self._check_text_start(text, path)
                encoding = tokenizer.encode(text, add_special_tokens=False)
                tokens, offsets = tuple(encoding.ids), encoding.offsets if passage.spans else []
            prompt = self._build_prompt(passage, prompt_id, path, text, tokens, offsets)
            if passage.answers:
                prose, separator = (chat.prefill, chat.separator) if chat else (text, None)
                boundary = self._answers.find_boundary(prose, prompt.tokens[-1], separator)
                prompt.answers = self._answers.encode_answers(passage, boundary, path)
            prompts.append(prompt)
        return prompts

    def _build_prompt(
        self,
        passage: Passage,
        prompt_id: str,
        path: str,
        text: str,
        tokens: Tokens,
        offsets: Offsets,
    ) -> TokenizedPrompt:
        """The prompt with its final tokens and its spans, but without its answers."""
        tokenizer, bos_token_id = self._tokenizer, self._tokenizer.bos_token_id
        if count_extra_bos_tokens(tokenizer, tokens, passage):
            tokens, offsets = tokens[1:], offsets[1:]
        if passage.bos == "always" and tokens[:1] != (bos_token_id,):
            if bos_token_id is None:
                raise InvalidSpec(f'{path}.bos: this tokenizer has no BOS token; use "auto"')
            tokens, offsets = (bos_token_id, *tokens), [(0, 0), *offsets]
        if not tokens:
            raise InvalidSpec(f"{path}: the prompt has no tokens; give it some text")
        if len(pieces := self._answers.split_last_token(passage, text, tokens[-1])) > 1:
            tokens = tokens[:-1] + pieces
            start = len(text) - len(tokenizer.decode(pieces))
            offsets = offsets[:-1] + [
                (start + a, start + b) for a, b in tokenizer.compute_offsets(pieces)
            ]
        self._info.check_length(len(tokens), path, "the prompt")
        if passage.token_ids or tokenizer.max_token_id >= tokenizer.vocab_size:
            self._info.check_token_ids(tokens, path)

        spans = {}
        for name, span in passage.spans.items():
            spans[name] = self._resolve_span(passage, text, offsets, span, f"{path}.spans.{name}")
        return TokenizedPrompt(prompt_id, tokens, spans)

    def _resolve_span(
        self, passage: Passage, text: str, offsets: Offsets, span: Span, path: str
    ) -> tuple[int, ...]:
        """The positions of the tokens that overlap `span`. `offsets` are into `text`."""
        if isinstance(span, TokenSpan):
            token_range = Range(start=span.tokens[0], stop=span.tokens[1])
            description = f"the prompt's {len(offsets)} tokens"
            return tuple(resolve_range(token_range, len(offsets), path, description))
        if passage.messages:
            start, stop = self._chats.find_span_range(passage, text, span, path)
        else:
            _, start, stop = find_span(span, [text], False, path)
        positions = [
            position
            for position, (token_start, token_stop) in enumerate(offsets)
            if start < token_stop and token_start < stop and token_start < token_stop
        ]
        if not positions or start >= stop:
            raise InvalidSpec(
                f"{path}: no token overlaps it; choose characters other than whitespace"
            )
        return tuple(positions)


def count_extra_bos_tokens(tokenizer: Tokenizer, tokens: Sequence[int], passage: Passage) -> int:
    """1 if the tokenizer or chat template prepended a BOS that is refused or duplicated, else 0."""
    if not tokens or tokens[0] != tokenizer.bos_token_id or passage.token_ids:
        return 0
    if passage.messages:
        # Some templates open every turn with the token that is also BOS; that one is kept.
        was_prepended = tokens.count(tokens[0]) == 1
    else:
        was_prepended = bool(tokenizer.leading_tokens)
    is_duplicated = len(tokens) > 1 and tokens[1] == tokens[0]
    return int(was_prepended and (passage.bos == "never" or is_duplicated))
