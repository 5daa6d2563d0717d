"""Checks a sentence experiment, computes its offsets and emits its chunks.

Each distinct text is embedded once: here if an offset or a decode measure needs it, and otherwise
in a chunk. Texts are indexed so that those embedded here come first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.sentences import Decode, SentenceExperiment
from stereotax_schemas.validation.sentences import ValidatedSentences
from stereotax_worker.jobs.metadata_tables import build_label_table
from stereotax_worker.jobs.sentences.model import SentenceModel, TokenIds
from stereotax_worker.jobs.sentences.offsets import OffsetBuilder
from stereotax_worker.jobs.sentences.run import CELL_DTYPE, compute_cell_vectors
from stereotax_worker.jobs.steps import SLICE_SECONDS, Chunk
from stereotax_worker.models.tokenizer import CUT_MARGIN_TOKENS
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.serialization import serialize

_CHECKED_CHARACTERS_PER_TOKEN = 16
_MAX_CHUNK_BYTES = 2**25
_MAX_OFFSET_NORM = 1e18  # its square is still finite in float32

_LazyOffset = Callable[[], Array]


def prepare_sentences(
    model: SentenceModel,
    request: SentenceExperiment,
    artifacts: Artifacts,
    emit: Callable[[Chunk], None],
) -> Resumable[bytes]:
    validated = ValidatedSentences(request, model.info)
    decode_headers = _build_decode_headers(model, request)
    needed_now = validated.donors | set(validated.prompts) if decode_headers else validated.donors
    texts = sorted(validated.texts, key=lambda text: text not in needed_now)
    text_indices = {text: index for index, text in enumerate(texts)}
    _check_longest_text(model, validated.texts, request.language)
    token_ids = yield from model.tokenize(texts, request.language)
    for text, ids in zip(texts, token_ids, strict=True):
        model.info.check_length(len(ids), validated.texts[text], "the text")

    # Every vector is checked before any text is embedded.
    builder = OffsetBuilder(
        model.info, artifacts, request.seed, lambda text: embeddings[text_indices[text]]
    )
    lazy_offsets = [list(map(builder.add, condition.offsets)) for condition in validated.conditions]
    embeddings: Array = yield from model.embed(token_ids[: len(needed_now)], request.normalize)
    cells, offsets = yield from _build_cells(request, validated, lazy_offsets, model.info.width)
    prompt_text_indices = np.array([text_indices[text] for text in validated.prompts])
    cells["text"] = prompt_text_indices[cells["prompt"]]
    arrays = {"embeddings": embeddings, "cells": cells, "offsets": offsets}

    for chunk in _generate_embedding_chunks(model, token_ids, len(needed_now), request.normalize):
        emit(chunk)
        yield None
    if decode_headers:
        # Cells with the same vector are decoded once, and so agree exactly.
        vectors = compute_cell_vectors(cells, embeddings, offsets)
        distinct_vectors, arrays["decode_indices"] = np.unique(vectors, axis=0, return_inverse=True)
        for decode_header in decode_headers:
            for chunk in _generate_decode_chunks(model, distinct_vectors, decode_header):
                emit(chunk)
                yield None

    header = {
        "measures": [measure.model_dump(mode="json") for measure in request.measures],
        "texts": texts if validated.candidates else [],
        "text_count": len(texts),
        "candidates": _index_candidates(validated, text_indices),
    }
    names, labels = zip(*((each.name, each.labels) for each in request.conditions), strict=True)
    prompt_token_ids = [token_ids[index] for index in prompt_text_indices]
    tables = {
        "prompts": _build_prompts_table(model, request, prompt_token_ids),
        "conditions": build_label_table("condition", names, labels),
    }
    return serialize(header, arrays | tables)


def _check_longest_text(model: SentenceModel, paths: dict[str, str], language: str | None) -> None:
    """Refuse it if it is far past the context, before any other text is tokenized."""
    text, context = max(paths, key=len), model.info.context
    max_tokens = context + CUT_MARGIN_TOKENS
    prefix = text[: _CHECKED_CHARACTERS_PER_TOKEN * max_tokens]
    if len(prefix) > max_tokens and len(model.encoder.tokenize([prefix], language)[0]) > max_tokens:
        raise InvalidSpec(
            f"{paths[text]}: the text takes more than {max_tokens} tokens, past the model's "
            f"context of {context}; shorten it"
        )


def _build_decode_headers(
    model: SentenceModel, request: SentenceExperiment
) -> list[dict[str, Any]]:
    """Return the chunk header of each decode measure."""
    headers = []
    for index, measure in enumerate(request.measures):
        if isinstance(measure, Decode) and model.decoder:
            path = f"measures[{index}].language" if measure.language else "language"
            language = model.decoder.get_language_id(measure.language or request.language, path)
            options = measure.model_dump(include={"max_new_tokens", "beams"})
            headers.append({"table": measure.table, "options": options | {"language": language}})
    return headers


def _build_cells(
    request: SentenceExperiment,
    validated: ValidatedSentences,
    lazy_offsets: Sequence[Sequence[_LazyOffset]],
    width: int,
) -> Resumable[tuple[Array, Array]]:
    """Return the cells, sorted by prompt and without `text`, and the offsets [offsets, width]."""
    offsets = [np.zeros(width)]
    cells_by_condition = []
    for index, condition in enumerate(validated.conditions):
        cells = np.zeros(len(condition.prompts), CELL_DTYPE)
        cells["prompt"], cells["condition"] = condition.prompts, index
        if lazy_offsets[index]:  # one for all of the condition's cells, or one for each
            cells["offset"] = len(offsets) + np.arange(len(lazy_offsets[index]))
        for lazy_offset in lazy_offsets[index]:
            offsets.append(_compute_offset(lazy_offset, request.conditions[index].strength, index))
            yield None
        cells_by_condition.append(cells)
    cells = np.concatenate(cells_by_condition)
    return cells[np.argsort(cells["prompt"], kind="stable")], np.array(offsets, np.float32)


def _compute_offset(lazy_offset: _LazyOffset, strength: float, condition_index: int) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        offset: Array = strength * lazy_offset()[0, 0]
        if not np.linalg.norm(offset) < _MAX_OFFSET_NORM:
            raise InvalidSpec(
                f"conditions[{condition_index}].offset: its norm is past {_MAX_OFFSET_NORM:.0e}; "
                "make it smaller"
            )
    return offset


def _generate_embedding_chunks(
    model: SentenceModel, token_ids: Sequence[TokenIds], first_index: int, normalize: bool
) -> Iterator[Chunk]:
    """Split the texts from `first_index` on into chunks, sorted by length to minimize padding."""
    lengths = np.array([len(ids) for ids in token_ids])
    longest_first = first_index + np.argsort(-lengths[first_index:], kind="stable")
    if not len(longest_first):
        return
    cumulative_seconds = np.cumsum(lengths[longest_first]) / model.tokens_per_second
    cumulative_bytes = np.cumsum(4 * (lengths[longest_first] + model.info.width))
    # This key increases whenever either total passes a multiple of its limit.
    chunk_keys = cumulative_seconds // (SLICE_SECONDS / 2) + cumulative_bytes // _MAX_CHUNK_BYTES
    chunk_starts = np.flatnonzero(np.diff(chunk_keys)) + 1
    for indices in np.split(longest_first, chunk_starts):
        flat_ids = np.concatenate([token_ids[index] for index in indices], dtype=np.int32)
        arrays = {"text_indices": indices, "token_ids": flat_ids, "lengths": lengths[indices]}
        seconds = (len(flat_ids) + model.profile.overhead_rows) / model.tokens_per_second
        yield Chunk(serialize({"normalize": normalize}, arrays), len(indices), seconds, seconds)


def _generate_decode_chunks(
    model: SentenceModel, vectors: Array, header: dict[str, Any]
) -> Iterator[Chunk]:
    max_new_tokens, beams = header["options"]["max_new_tokens"], header["options"]["beams"]
    batch_size = model.get_decode_batch_size(max_new_tokens, beams)
    for start in range(0, len(vectors), batch_size):
        batch = vectors[start : start + batch_size]
        rows_per_step = len(batch) * beams + model.profile.overhead_rows
        seconds = max_new_tokens * rows_per_step / model.tokens_per_second
        yield Chunk(serialize(header, {"vectors": batch}), len(batch), seconds, seconds)


def _index_candidates(
    validated: ValidatedSentences, text_indices: Mapping[str, int]
) -> dict[str, Any]:
    """For each similarity table: the shared candidates, and each prompt's own, as text indices."""
    return {
        table: (
            [text_indices[text] for text in shared],
            [
                (prompt, [text_indices[text] for text in candidates_of_prompt])
                for prompt, candidates_of_prompt in by_prompt.items()
            ],
        )
        for table, (shared, by_prompt) in validated.candidates.items()
    }


def _build_prompts_table(
    model: SentenceModel, request: SentenceExperiment, token_ids: Sequence[TokenIds]
) -> pa.Table:
    prompts, unknown_id = request.prompts, model.encoder.tokenizer.unk_token_id
    return (
        build_label_table("prompt", request.get_prompt_ids(), [prompt.labels for prompt in prompts])
        .append_column("text", pa.array([prompt.text for prompt in prompts], pa.string()))
        .append_column("n_tokens", pa.array(map(len, token_ids), pa.int64()))
        .append_column("n_unknown", pa.array([ids.count(unknown_id) for ids in token_ids]))
    )
