"""Runs one chunk of a fit: sums a block of the Jacobians' rows over its prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stereotax_schemas.errors import JobFailed
from stereotax_worker.engine.batching import retry_with_split_batch
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.overflow import StateOverflowError
from stereotax_worker.jobs.lens_fit.jacobian import compute_jacobian_rows
from stereotax_worker.models.devices import DTYPES
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.serialization import deserialize, serialize
from stereotax_worker.tensor_ops.transfer import download


def run_fit_chunk(model: LanguageModel, chunk: bytes) -> Resumable[bytes]:
    header, prompts = deserialize(chunk)
    rows, layers = range(*header["rows"]), header["layers"]
    shape = (len(layers), len(rows), model.info.width)
    total = torch.zeros(shape, dtype=torch.float32, device=model.adapter.device)
    for index, token_ids in prompts.items():
        path = f"texts[{index}]"
        total += yield from _compute_prompt(
            model, token_ids, header["skip_first"], layers, rows, header["dtype"], path
        )
    (sums,) = yield from download(total)
    return serialize(header, {"sum": sums})


def _compute_prompt(
    model: LanguageModel,
    token_ids: Array,
    skip_first: int,
    layers: Sequence[int],
    rows: range,
    dtype: str,
    path: str,
) -> Resumable[Tensor]:
    """Takes fewer rows at once if memory runs out, which would not help against an overflow."""

    def compute(start: int, stop: int) -> Resumable[Tensor]:
        try:
            return (
                yield from compute_jacobian_rows(
                    model, token_ids, skip_first, layers, range(start, stop), DTYPES[dtype]
                )
            )
        except StateOverflowError:
            raise JobFailed(
                f"{path}: its states or gradients overflow in {dtype}; leave it out, or "
                "load the model in a wider dtype"
            ) from None

    error = JobFailed(f"{path}: it does not fit in the device's memory; lower max_tokens")
    blocks = yield from retry_with_split_batch(compute, rows.start, rows.stop, lambda *_: error)
    return torch.cat(blocks, dim=1)
