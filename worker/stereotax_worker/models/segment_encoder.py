"""Encodes many similar texts by encoding each distinct segment once.

A sweep's prompts repeat most of their words, and the tokenizer takes about 3 µs for each word.
A byte-level BPE tokenizer first splits a text by a regular expression, and merges only within the
matches. If no match can contain a visible character followed by a space, then

    encode("The capital of Peru") == encode("The") + encode(" capital") + encode(" of") + ...

Where `Tokenizer.is_segmentable` cannot guarantee this, whole texts are encoded.
"""

from itertools import chain
from os.path import commonprefix

import numpy as np
import pyarrow as pa

from stereotax_worker.models.tokenizer import Tokenizer, Tokens
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray

_MAX_CACHED_SEGMENTS = 2**17
_MIN_SEGMENTED_CHARACTERS = 256
"""A batch with fewer characters is encoded faster than it is split."""


class SegmentEncoder:
    """Holds one job's cache of segments."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cache: dict[str, Tokens] = {}

    def encode_batch(self, texts: list[str]) -> RaggedArray:
        """The int32 token ids of each non-empty text, with special tokens."""
        tokenizer = self._tokenizer
        if not tokenizer.is_segmentable or sum(map(len, texts)) < _MIN_SEGMENTED_CHARACTERS:
            return RaggedArray.from_lists(
                tokenizer.encode_ids(texts, add_special_tokens=True), np.int32
            )
        # The last segment of the common prefix may continue differently in each text.
        common_prefix = commonprefix(texts)  # noqa: RUF071 (these are not paths)
        shared_segments = _split_segments([common_prefix])[0].to_pylist()[:-1]
        shared_length = sum(map(len, shared_segments))
        head = [*tokenizer.leading_tokens, *chain(*self._encode_segments(shared_segments))]

        segments, segment_offsets = _split_segments([text[shared_length:] for text in texts])
        distinct = segments.dictionary_encode()
        pieces = self._encode_segments(distinct.dictionary.to_pylist())
        # Each text is piece 0, the pieces of its own segments, and piece 1.
        piece_tokens = pa.array([head, tokenizer.trailing_tokens, *pieces], pa.list_(pa.int32()))
        piece_offsets = segment_offsets + 2 * np.arange(len(texts) + 1)  # [texts + 1]
        piece_indices = np.full(piece_offsets[-1], -1)
        piece_indices[piece_offsets[:-1]], piece_indices[piece_offsets[1:] - 1] = 0, 1
        piece_indices[piece_indices < 0] = distinct.indices.to_numpy() + 2
        joined = piece_tokens.take(piece_indices)
        token_offsets = joined.offsets.to_numpy()[piece_offsets].astype(np.int64)
        return RaggedArray(joined.values.to_numpy(), token_offsets)

    def _encode_segments(self, segments: list[str]) -> list[Tokens]:
        if len(self._cache) > _MAX_CACHED_SEGMENTS:
            self._cache.clear()
        missing = list(set(segments).difference(self._cache))
        tokens = self._tokenizer.encode_ids(missing, add_special_tokens=False)
        self._cache.update(zip(missing, tokens, strict=True))
        return [self._cache[segment] for segment in segments]


def _split_segments(texts: list[str]) -> tuple[pa.LargeStringArray, Array]:
    """The segments of all `texts`, and the [texts + 1] offsets of each text's among them."""
    _, offset_buffer, data_buffer = pa.array(texts, pa.large_string()).buffers()
    text_offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1)
    utf8 = np.frombuffer(data_buffer, np.uint8, text_offsets[-1])
    # Only after ASCII, since regex engines disagree on which other characters are whitespace.
    is_visible = (utf8 >= ord("!")) & (utf8 <= ord("~"))
    is_boundary = np.zeros(len(utf8) + 1, bool)
    is_boundary[1:-1] = is_visible[:-1] & (utf8[1:] == ord(" "))
    is_boundary[text_offsets] = True
    boundaries = np.flatnonzero(is_boundary)
    segments = pa.LargeStringArray.from_buffers(
        len(boundaries) - 1, pa.py_buffer(boundaries), data_buffer
    )
    return segments, boundaries.searchsorted(text_offsets)
