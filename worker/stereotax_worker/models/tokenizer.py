"""A wrapper of the model's tokenizer that can also encode and decode continuations of a text."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Encoding
from tokenizers.decoders import ByteLevel, DecodeStream
from tokenizers.models import BPE
from tokenizers.normalizers import NFC

from stereotax_worker.tensor_ops.ragged import Array

Tokens = tuple[int, ...]
Offsets = list[tuple[int, int]]
"""Each token's `[start, stop)` range of characters."""

_CACHED_CONTINUATIONS = 4096
_REPLACEMENT_CHARACTER = "\ufffd"
_SEGMENTABLE_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Qwen's, Llama 3's
]
_SEGMENTABLE_SPLITS = [
    {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    for pattern in _SEGMENTABLE_PATTERNS
]
_CHARACTERS_PER_TOKEN = 5
CUT_MARGIN_TOKENS = 256
"""Cutting a text changes only the tokens near the cut."""


class Tokenizer:
    def __init__(self, tokenizer: Any, eos: int | list[int] | None, vocab_size: int) -> None:
        """`eos` and `vocab_size` are the model's, which may differ from the tokenizer's."""
        self.hf_tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.bos_token_id: int | None = tokenizer.bos_token_id
        eos_candidates = [*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id]
        self.eos_token_ids = frozenset(token for token in eos_candidates if token is not None)
        added_tokens = tokenizer.added_tokens_decoder
        self.special_token_ids = frozenset(i for i, token in added_tokens.items() if token.special)
        self.added_token_ids = frozenset(added_tokens)
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.is_segmentable = _is_segmentable(self._backend)
        """Whether a text may be encoded in pieces, cut between visible ASCII and a space."""
        sample = self.encode("a", add_special_tokens=True)
        is_added = bytes(sample.special_tokens_mask)
        self.leading_tokens: Tokens = tuple(sample.ids[: is_added.find(0)])
        """The special tokens that `add_special_tokens` puts before a text."""
        self.trailing_tokens: Tokens = tuple(sample.ids[is_added.rfind(0) + 1 :])
        vocab = self._backend.get_vocab()
        self.max_token_id: int = max([*vocab.values(), *sample.ids, self.bos_token_id or 0])
        """The largest id that the tokenizer can produce."""
        self.token_lengths: Array | None = None
        """By token id, its characters in an ASCII text; None if offsets do not follow from them."""
        if self.is_segmentable and not _trims_offsets(self._backend):
            self.token_lengths = np.zeros(self.max_token_id + 1, np.int64)
            self.token_lengths[list(vocab.values())] = list(map(len, vocab))
        # Continuations are decoded after this prefix, which is then cut off.
        self._prefix_tokens = self._encode_plain("a")
        self._prefix_length = len(self.decode(self._prefix_tokens))
        self._token_texts: dict[int, str] = {}
        self.encode_continuation = lru_cache(_CACHED_CONTINUATIONS)(self._encode_continuation)

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        encoding: Encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        return encoding

    def encode_start(self, text: str, token_count: int) -> Encoding:
        """Like `encode`, but a long `text` is cut somewhere after `token_count` tokens."""
        min_count = token_count + CUT_MARGIN_TOKENS
        length = _CHARACTERS_PER_TOKEN * min_count
        while True:
            encoding = self.encode(text[:length], add_special_tokens=True)
            if length >= len(text) or len(encoding) > min_count:
                return encoding
            length *= 2

    def encode_batch(self, texts: list[str]) -> list[Encoding]:
        """Encode with special tokens, on all cores."""
        encodings: list[Encoding] = self._backend.encode_batch(texts)
        return encodings

    def encode_ids(self, texts: list[str], add_special_tokens: bool) -> list[Tokens]:
        """Encode on all cores, without computing offsets."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [tuple(encoding.ids) for encoding in encodings]

    def _encode_continuation(self, text: str) -> Tokens | None:
        """The tokens of `text` in the middle of a document; None if it merges with every prefix.

        Encoded alone, it would get the space that SentencePiece puts at the start of a text.
        """
        for prefix in ("a", "\n") if text[0].isspace() else ("\n", "a"):
            prefix_tokens, tokens = self._encode_plain(prefix), self._encode_plain(prefix + text)
            start = len(prefix_tokens)
            if tokens[:start] == prefix_tokens and len(tokens) > start:
                return tuple(tokens[start:])
        return None

    def encode_after_token(self, token: int, text: str) -> Tokens | None:
        """The tokens of `text` directly after `token`; None if the two merge.

        Some SentencePiece tokenizers start a new word after an added token.
        """
        tokens = self.encode_continuation(self.decode_token(token) + text)
        if tokens is None or tokens[0] != token or max(tokens) >= self.vocab_size:
            return None
        return tokens[1:] or None

    def split_before_word(self, token: int) -> Tokens:
        """The tokens that have the text of `token` when a word follows; itself if they merge."""
        text = self.decode_token(token)
        tokens = (self.encode_continuation(text + "a") or ())[:-1]
        return tokens if self.decode_continuations([tokens]) == [text] else (token,)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=False))

    def decode_batch(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts: list[str] = self._backend.decode_batch(sequences, skip_special_tokens=False)
        return texts

    def decode_continuations(self, sequences: Iterable[Sequence[int]]) -> list[str]:
        """Decode, keeping the leading space that SentencePiece drops at the start of a text."""
        texts = self.decode_batch([[*self._prefix_tokens, *tokens] for tokens in sequences])
        return [text[self._prefix_length :] for text in texts]

    def decode_token(self, token: int) -> str:
        """The text of one token, as a continuation."""
        if token not in self._token_texts:
            self._token_texts[token] = self.decode_continuations([[token]])[0]
        return self._token_texts[token]

    def decode_tokens(self, tokens: Array) -> pa.Array:
        """`decode_token` of each element, as a string array."""
        return self._decode_to_dictionary(tokens).dictionary_decode()

    def decode_lists(self, token_ids: pa.ListArray) -> tuple[pa.Array, pa.ListArray]:
        """`decode` of each list, and the dictionary-encoded `decode_token` of its elements."""
        flat_texts = self._decode_to_dictionary(token_ids.values.to_numpy())
        token_texts = pa.ListArray.from_arrays(token_ids.offsets, flat_texts)
        texts = pc.binary_join(token_texts.cast(pa.list_(pa.string())), "")
        # Joining is exact for a byte-level decoder, unless a token holds part of a character.
        needs_decoding = pa.repeat(True, len(texts))
        if isinstance(self._backend.decoder, ByteLevel):
            needs_decoding = pc.match_substring_regex(texts, _REPLACEMENT_CHARACTER)
        decoded = self.decode_batch(token_ids.filter(needs_decoding).to_pylist())
        texts = pc.replace_with_mask(texts, needs_decoding, pa.array(decoded, pa.string()))
        return texts, token_texts

    def compute_offsets(self, tokens: Sequence[int]) -> Offsets:
        """Offsets into `decode(tokens)`. The byte tokens of one character all get its range."""
        stream = DecodeStream(skip_special_tokens=False)
        offsets: Offsets = []
        start = 0
        for token_count, token in enumerate(tokens, start=1):
            if text := stream.step(self._backend, token):
                offsets += [(start, start + len(text))] * (token_count - len(offsets))
                start += len(text)
        return offsets + [(start, start + 1)] * (len(tokens) - len(offsets))

    def _decode_to_dictionary(self, tokens: Array) -> pa.DictionaryArray:
        is_present = np.bincount(tokens) > 0
        texts = self.decode_continuations(np.flatnonzero(is_present)[:, None].tolist())
        text_indices = np.cumsum(is_present) - 1  # by token id
        return pa.array(texts, pa.string()).dictionary_encode().take(text_indices[tokens])

    def _encode_plain(self, text: str) -> list[int]:
        return list(self.encode(text, add_special_tokens=False).ids)


def splits_at_spaces(hf_tokenizer: Any) -> bool:
    """Whether no token has a space and a letter after its first character."""
    return not re.search("[ Ġ▁](?<=..)[A-Za-z]", "\n".join(hf_tokenizer.get_vocab()))


def _trims_offsets(backend: Any) -> bool:
    """Whether a token's offsets leave out its spaces."""
    processor = backend.post_processor
    return processor is not None and b'"trim_offsets":true' in processor.__getstate__()


def _is_segmentable(backend: Any) -> bool:
    """Whether every stage of the tokenizer treats the two sides of a cut independently."""
    if backend.pre_tokenizer is None or not isinstance(backend.model, BPE) or backend.model.dropout:
        return False
    if not isinstance(backend.normalizer, NFC | None):
        return False
    for token in backend.get_added_tokens_decoder().values():
        depends_on_neighbours = token.lstrip or token.rstrip or token.single_word
        if depends_on_neighbours or re.search("[^ ] ", token.content):
            return False
    config = json.loads(backend.pre_tokenizer.__getstate__())
    *splits, last_stage = config.get("pretokenizers") or [config]
    if last_stage["type"] != "ByteLevel" or last_stage["add_prefix_space"]:
        return False
    if last_stage["use_regex"]:  # GPT-2's pattern
        return not splits
    return len(splits) == 1 and splits[0] in _SEGMENTABLE_SPLITS
