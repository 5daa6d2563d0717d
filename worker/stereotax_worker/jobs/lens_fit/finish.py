"""Joins a fit's partial results into a lens, with one block of rows in memory beside it."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np
import pyarrow as pa
from safetensors.numpy import save

from stereotax_schemas.records.lenses import LensInfo, get_matrix_key
from stereotax_worker.jobs.steps import TableStream
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.serialization import deserialize


def finish_fit(
    job_metadata: bytes, partial_results: Iterable[bytes], artifacts: Artifacts
) -> TableStream:
    header, tables = deserialize(job_metadata)
    info = LensInfo.model_validate(header["lens"])
    layer_count, width = len(info.layers), info.width
    matrices = np.empty((layer_count, width, width), np.float32)
    inner_products, traces = np.zeros((layer_count, 2, 2)), np.zeros((layer_count, 2))
    results = map(deserialize, partial_results)
    for (start, stop), block_results in groupby(results, lambda result: result[0]["rows"]):
        sums: dict[int, Array] = {}  # by half, [layers, rows, width]
        for chunk_header, arrays in block_results:
            half, addend = chunk_header["half"], arrays["sum"]
            sums[half] = np.add(sums[half], addend, dtype=np.float64) if half in sums else addend
            yield None
        halves = np.zeros((2, stop - start, width))
        for index in range(layer_count):  # a layer at a time, to stay in the cache
            for half, total in sums.items():
                halves[half] = total[index]
            matrices[index, start:stop] = (halves[0] + halves[1]) / info.n_prompts
            flat = halves.reshape(2, -1)
            inner_products[index] += flat @ flat.T
            traces[index] += halves.trace(start, 1, 2)

    info = info.model_copy(update={"agreement": _compute_agreement(info, inner_products, traces)})
    keys = map(get_matrix_key, info.layers)
    artifact = artifacts.put(save(dict(zip(keys, matrices, strict=True)), info.to_metadata()))
    columns = {
        "layer": info.layers,
        "artifact": [artifact] * layer_count,
        "n_prompts": [info.n_prompts] * layer_count,
        "agreement": pa.array(map(info.agreement.get, info.layers), pa.float64()),
    }
    yield "lens", pa.table(columns)
    yield "prompts", tables["prompts"]


def _compute_agreement(info: LensInfo, inner_products: Array, traces: Array) -> dict[int, float]:
    """The cosine between the two halves' matrices, each less its multiple of the identity.

    `inner_products` is [layers, 2, 2]. A layer has no value if a half is empty.
    """
    centred = inner_products - traces[:, :, None] * traces[:, None] / info.width
    return {
        layer: float(np.clip(cross / np.sqrt(first * second), -1, 1))
        for layer, ((first, cross), (_, second)) in zip(info.layers, centred, strict=True)
        if min(first, second) > 0
    }
