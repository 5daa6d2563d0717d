"""Joins a sentence experiment's partial results, and computes its measures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors.numpy import save

from stereotax_schemas.errors import JobFailed
from stereotax_worker.jobs.metadata_tables import attach_labels
from stereotax_worker.jobs.sentences.model import DecodedText
from stereotax_worker.jobs.sentences.run import compute_cell_vectors
from stereotax_worker.jobs.steps import TableStream
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.serialization import deserialize

_MAX_BATCH_COSINES = 2**21


def finish_sentences(
    job_metadata: bytes, partial_results: Iterable[bytes], artifacts: Artifacts
) -> TableStream:
    header, items = deserialize(job_metadata)
    prepared_embeddings, cells = items["embeddings"], items["cells"]
    embeddings = np.empty((header["text_count"], prepared_embeddings.shape[1]), np.float32)
    embeddings[: len(prepared_embeddings)] = prepared_embeddings
    decoded: defaultdict[str, list[DecodedText]] = defaultdict(list)
    for result_header, arrays in map(deserialize, partial_results):
        if "decoded" in result_header:
            decoded[result_header["table"]] += result_header["decoded"]
        else:
            embeddings[arrays["text_indices"]] = arrays["embeddings"]
        yield None
    vectors = compute_cell_vectors(cells, embeddings, items["offsets"])

    prompt_labels = items["prompts"].drop_columns(["text", "n_tokens", "n_unknown"])
    for measure in header["measures"]:
        name = measure["name"] or measure["kind"]
        tables: Iterable[pa.Table]
        if measure["kind"] == "similarity":
            shared, by_prompt = header["candidates"][name]
            ranker = _CandidateRanker(header["texts"], embeddings, shared, dict(by_prompt))
            tables = ranker.rank(cells, vectors, measure["top_k"])
        elif measure["kind"] == "decode":
            cell_texts = (decoded[name][index] for index in items["decode_indices"])
            texts, has_eos = zip(*cell_texts, strict=True)
            tables = [_build_table(cells, text=texts, finish=np.where(has_eos, "eos", "length"))]
        else:
            capture = _capture_means if measure["over"] == "prompts" else _capture_cells
            tables = [capture(cells, vectors, artifacts)]
        for table in tables:
            yield name, attach_labels(table, prompt_labels, items["conditions"])
    yield "prompts", items["prompts"]


def _build_table(cells: Array, **columns: Any) -> pa.Table:
    return pa.table({"prompt": cells["prompt"], "condition": cells["condition"]} | columns)


def _capture_cells(cells: Array, vectors: Array, artifacts: Artifacts) -> pa.Table:
    """Store one tensor [cells, width]."""
    artifact = artifacts.put(save({"embeddings": vectors}))
    return _build_table(
        cells,
        artifact=pa.repeat(artifact, len(cells)),
        key=pa.repeat("embeddings", len(cells)),
        index=np.arange(len(cells)),
    )


def _capture_means(cells: Array, vectors: Array, artifacts: Artifacts) -> pa.Table:
    """Store one tensor [1, width] for each condition: the mean over its cells."""
    counts = np.bincount(cells["condition"])
    sums = np.zeros((len(counts), vectors.shape[1]))
    np.add.at(sums, cells["condition"], vectors)
    means = {str(i): (sums[[i]] / count).astype(np.float32) for i, count in enumerate(counts)}
    columns = {
        "prompt": pa.nulls(len(means), pa.int32()),
        "condition": np.arange(len(means)),
        "artifact": pa.repeat(artifacts.put(save(means)), len(means)),
        "key": list(means),
        "index": np.zeros(len(means), int),
    }
    return pa.table(columns)


class _CandidateRanker:
    """Ranks candidate texts by their cosine with each cell's vector."""

    def __init__(
        self,
        texts: list[str],
        embeddings: Array,
        shared_indices: list[int],
        indices_by_prompt: Mapping[int, list[int]],
    ) -> None:
        """The indices are rows of `texts` and `embeddings`."""
        self._texts = pa.array(texts, pa.string())
        self._embeddings = embeddings
        self._shared_indices = np.array(shared_indices, int)
        self._indices_by_prompt = indices_by_prompt

    def rank(self, cells: Array, vectors: Array, top_k: int | None) -> Iterator[pa.Table]:
        zero_cells = cells[~vectors.any(axis=1)]
        if len(zero_cells):
            raise JobFailed(
                f"conditions[{zero_cells[0]['condition']}]: it makes the embedding of "
                f"prompts[{zero_cells[0]['prompt']}] zero, which has no cosine; change its offset"
            )
        shared_units = _normalize_rows(self._embeddings[self._shared_indices])
        max_own_count = max(map(len, self._indices_by_prompt.values()), default=0)
        elements_per_cell = max(len(shared_units) + max_own_count, vectors.shape[1])
        batch_size = max(_MAX_BATCH_COSINES // elements_per_cell, 1)
        for start in range(0, len(cells), batch_size):
            batch = slice(start, start + batch_size)
            cell_units = _normalize_rows(vectors[batch])
            yield self._rank_batch(cells[batch], cell_units, shared_units, top_k)

    def _rank_batch(
        self, cells: Array, cell_units: Array, shared_units: Array, top_k: int | None
    ) -> pa.Table:
        shared_cosines = cell_units @ shared_units.T  # [cells, shared candidates]
        ranked_indices, ranked_cosines = [], []
        for prompt, unit, cosines in zip(cells["prompt"], cell_units, shared_cosines, strict=True):
            own_indices = np.array(self._indices_by_prompt.get(prompt, []), int)
            own_cosines = _normalize_rows(self._embeddings[own_indices]) @ unit
            cosines = np.concatenate([cosines, own_cosines])
            nearest = np.argsort(-cosines, kind="stable")[:top_k]
            ranked_indices.append(np.concatenate([self._shared_indices, own_indices])[nearest])
            ranked_cosines.append(cosines[nearest].clip(-1, 1))
        # Equal cosines share the lowest of their ranks.
        ranks = [1 + np.searchsorted(-cosines, -cosines) for cosines in ranked_cosines]
        return _build_table(
            cells.repeat([len(indices) for indices in ranked_indices]),
            rank=np.concatenate(ranks),
            candidate=self._texts.take(np.concatenate(ranked_indices)),
            cosine=np.concatenate(ranked_cosines),
        )


def _normalize_rows(vectors: Array) -> Array:
    upcast = vectors.astype(np.float64)
    units: Array = upcast / np.linalg.norm(upcast, axis=1, keepdims=True)
    return units
