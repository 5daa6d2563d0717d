"""A loaded sentence model, which tokenizes, embeds and decodes in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from stereotax_schemas.errors import JobFailed
from stereotax_worker.engine.batching import retry_with_split_batch
from stereotax_worker.models.devices import DeviceProfile
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Result, Resumable

TokenIds = Sequence[int]
DecodedText = tuple[str, bool]
"""The text, and whether it ended with the end-of-text token."""

_TOKENIZE_BATCH_SIZE = 2048


class Encoder(Protocol):
    network: Any
    """The transformer."""
    tokenizer: Any
    width: int
    context: int

    def tokenize(self, texts: list[str], language: str | None) -> list[list[int]]:
        """Return untruncated token ids, including the model's special tokens."""

    def embed_batch(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        """Return unnormalized embeddings [texts, width] of right-padded ids [texts, tokens]."""


class Decoder(Protocol):
    network: Any
    context: int

    def get_language_id(self, language: str | None, path: str) -> int: ...

    def decode(
        self, vectors: Tensor, language: int, max_new_tokens: int, beams: int
    ) -> list[DecodedText]: ...


@dataclass
class SentenceModel(LoadedModel):
    encoder: Encoder
    decoder: Decoder | None
    profile: DeviceProfile
    memory_budget: int
    """Bytes that a batch may use in addition to the weights."""
    encoder_parameter_count: int
    """The weights of the encoder's linear layers."""

    @property
    def tokens_per_second(self) -> float:
        return self.profile.flops / (2 * self.encoder_parameter_count)

    def tokenize(self, texts: list[str], language: str | None) -> Resumable[list[list[int]]]:
        token_ids = []
        for start in range(0, len(texts), _TOKENIZE_BATCH_SIZE):
            batch = texts[start : start + _TOKENIZE_BATCH_SIZE]
            token_ids += self.encoder.tokenize(batch, language)
            yield None
        return token_ids

    def embed(self, texts: Sequence[TokenIds | Array], normalize: bool = False) -> Resumable[Array]:
        """Return float32 [texts, width]."""
        lengths = np.array([len(token_ids) for token_ids in texts], int)
        longest_first = np.argsort(-lengths, kind="stable")

        def embed_batch(start: int, stop: int) -> Tensor:
            indices = longest_first[start:stop]
            mask = np.arange(lengths[indices[0]]) < lengths[indices, None]  # [texts, tokens]
            padded_ids = np.full(mask.shape, self.encoder.tokenizer.pad_token_id or 0)
            padded_ids[mask] = np.concatenate([texts[index] for index in indices])
            ids_and_mask = torch.from_numpy(np.stack([padded_ids, mask])).to(self.info.device)
            return self.encoder.embed_batch(*ids_and_mask).float()

        embeddings = np.empty((len(texts), self.info.width), np.float32)
        bounds = self._split_by_length(lengths[longest_first].tolist())
        if batches := (yield from _run_batches(embed_batch, bounds)):
            sorted_embeddings = torch.cat(batches)
            if normalize:
                sorted_embeddings = torch.nn.functional.normalize(sorted_embeddings)
            embeddings[longest_first] = sorted_embeddings.cpu().numpy()
        if not np.isfinite(embeddings).all():
            raise JobFailed(f"an embedding overflows in {self.info.dtype}; use a wider dtype")
        return embeddings

    def decode(
        self, vectors: Array, language: int, max_new_tokens: int, beams: int
    ) -> Resumable[list[DecodedText]]:
        def decode_batch(start: int, stop: int) -> list[DecodedText]:
            assert self.decoder
            batch = torch.tensor(vectors[start:stop], device=self.info.device)
            return self.decoder.decode(batch, language, max_new_tokens, beams)

        batch_size = self.get_decode_batch_size(max_new_tokens, beams)
        starts = range(0, len(vectors), batch_size)
        bounds = ((start, min(start + batch_size, len(vectors))) for start in starts)
        batches = yield from _run_batches(decode_batch, bounds)
        return [text for batch in batches for text in batch]

    def get_decode_batch_size(self, max_new_tokens: int, beams: int) -> int:
        assert self.decoder
        config = self.decoder.network.config
        kv_cache_elements = 2 * config.decoder_layers * config.d_model * max_new_tokens
        bytes_per_beam = 8 * kv_cache_elements + 32 * config.vocab_size
        max_beams = min(int(self.memory_budget // bytes_per_beam), 4 * self.profile.overhead_rows)
        return max(max_beams // beams, 1)

    def _split_by_length(self, lengths: list[int]) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each batch of the descending `lengths`.

        A batch ends when it is full, or when its padding would cost more than another pass.
        """
        token_bytes = 4 * max(self.info.n_neurons or 0, self.info.width)
        max_tokens = min(self.profile.scratch_bytes // 4, self.memory_budget // 8) // token_bytes
        start = padding = 0
        for index, length in enumerate(lengths):
            padding += lengths[start] - length
            is_full = (index + 1 - start) * lengths[start] > max_tokens
            if index > start and (is_full or padding > self.profile.overhead_rows):
                yield start, index
                start, padding = index, 0
        if lengths:
            yield start, len(lengths)


def _run_batches(
    compute: Callable[[int, int], Result], bounds: Iterable[tuple[int, int]]
) -> Resumable[list[Result]]:
    """Call `compute(start, stop)` for each batch, splitting any that runs out of memory."""

    def run_batch(start: int, stop: int) -> Resumable[Result]:
        yield None
        return compute(start, stop)

    def make_error(index: int, reason: str) -> JobFailed:
        return JobFailed("a text does not fit in the device's memory; shorten it")

    results = []
    for start, stop in bounds:
        results += yield from retry_with_split_batch(run_batch, start, stop, make_error)
    return results
