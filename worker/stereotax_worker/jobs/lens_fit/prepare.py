"""Checks a fit, tokenizes its texts and emits its chunks."""

from collections.abc import Callable
from hashlib import sha256
from typing import Literal

import numpy as np
import pyarrow as pa

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.lenses import LensInfo
from stereotax_schemas.specs.lens_fit import LensFit
from stereotax_schemas.specs.prompts import Passage
from stereotax_schemas.validation.lens_fit import resolve_source_layers
from stereotax_worker.compiler.prompts import count_extra_bos_tokens
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.jobs.lens_fit.chunking import split_fit
from stereotax_worker.jobs.lens_fit.precision import select_fit_dtype
from stereotax_worker.jobs.steps import Chunk
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.serialization import serialize


def prepare_fit(
    model: LanguageModel, request: LensFit, emit: Callable[[Chunk], None]
) -> Resumable[bytes]:
    layers, skip_first = resolve_source_layers(request, model.info), request.skip_first
    tokens = []
    for index in range(len(request.texts)):
        tokens.append(_tokenize_text(model, request, index))
        yield None
    lengths = np.array([len(token_ids) for token_ids in tokens])
    positions = np.maximum(lengths - 1 - skip_first, 0)
    usable = {int(i): int(lengths[i]) for i in np.flatnonzero(positions)}
    if not usable:
        raise InvalidSpec(
            f"texts: none is long enough: the longest has {lengths.max()} tokens, and with "
            f"skip_first {skip_first} a text needs {skip_first + 2}; give passages of prose, "
            "or lower skip_first"
        )

    dtype = yield from select_fit_dtype(model)
    text_hashes = {index: _hash_tokens(tokens[index]) for index in usable}
    for chunk in split_fit(model, usable, text_hashes, skip_first, layers):
        header = {
            "rows": [chunk.rows.start, chunk.rows.stop],
            "half": chunk.half,
            "layers": layers,
            "skip_first": skip_first,
            "dtype": dtype,
        }
        data = serialize(header, {str(prompt): tokens[prompt] for prompt in chunk.prompts})
        emit(Chunk(data, len(chunk.prompts), chunk.seconds, chunk.seconds))
        yield None

    info = LensInfo(
        layers=layers,
        width=model.info.width,
        n_prompts=len(usable),
        model=model.info.name,
        revision=model.info.revision,
        max_tokens=request.max_tokens,
        skip_first=skip_first,
        bos=_resolve_bos(model, request),
        dtype=dtype,
        text_hashes=tuple(sorted(set(text_hashes.values()))),
    )
    prompts = {
        "prompt": [str(i) for i in range(len(tokens))],
        "n_tokens": lengths,
        "n_positions": positions,
        "used": positions > 0,
    }
    return serialize({"lens": info.model_dump()}, {"prompts": pa.table(prompts)})


def _hash_tokens(token_ids: Array) -> str:
    return sha256(token_ids.astype("<i4").tobytes()).hexdigest()[:16]


def _resolve_bos(model: LanguageModel, request: LensFit) -> Literal["always", "never"]:
    if request.bos != "auto":
        return request.bos
    return "always" if model.tokenizer.bos_token_id in model.tokenizer.leading_tokens else "never"


def _tokenize_text(model: LanguageModel, request: LensFit, index: int) -> Array:
    tokenizer, passage = model.tokenizer, Passage(text=request.texts[index], bos=request.bos)
    tokens = tokenizer.encode_start(request.texts[index], request.max_tokens).ids
    tokens = tokens[count_extra_bos_tokens(tokenizer, tokens, passage) :]
    if request.bos == "always" and tokens[:1] != [tokenizer.bos_token_id]:
        if tokenizer.bos_token_id is None:
            raise InvalidSpec(f'bos: {model.info.name} has no BOS token; use "auto"')
        tokens = [tokenizer.bos_token_id, *tokens]
    tokens = tokens[: request.max_tokens]
    if tokens:
        model.info.check_token_ids(tokens, f"texts[{index}]")
    return np.array(tokens, np.int32)
