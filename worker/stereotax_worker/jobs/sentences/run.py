"""Runs a sentence experiment's chunk, and computes the vectors of its cells."""

import numpy as np

from stereotax_worker.jobs.sentences.model import SentenceModel
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.serialization import deserialize, serialize


def run_sentence_chunk(model: SentenceModel, chunk: bytes) -> Resumable[bytes]:
    header, arrays = deserialize(chunk)
    if "vectors" in arrays:
        decoded = yield from model.decode(arrays["vectors"], **header["options"])
        return serialize({"table": header["table"], "decoded": decoded}, {})
    text_starts = np.cumsum(arrays["lengths"])[:-1]
    token_ids = np.split(arrays["token_ids"], text_starts)
    embeddings = yield from model.embed(token_ids, header["normalize"])
    return serialize({}, {"text_indices": arrays["text_indices"], "embeddings": embeddings})


CELL_DTYPE = np.dtype(
    [
        ("prompt", "i4"),  # index in the experiment
        ("condition", "i4"),  # index in the experiment
        ("text", "i4"),  # row of the embeddings
        ("offset", "i4"),  # row of the offsets; row 0 is the zero vector
    ]
)


def compute_cell_vectors(cells: Array, embeddings: Array, offsets: Array) -> Array:
    """Return float32 [cells, width]."""
    vectors: Array = embeddings[cells["text"]] + offsets[cells["offset"]]
    return vectors
