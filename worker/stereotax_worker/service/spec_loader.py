"""Parses a stored spec. A large one is parsed in batches, so that small jobs can run in between."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import msgspec
from pydantic import TypeAdapter
from pydantic_core import from_json

from stereotax_schemas.specs.experiment import Experiment, Request
from stereotax_schemas.specs.serialization import load_stored_json, restore_prompt
from stereotax_worker.tensor_ops.resumable import Resumable

_MIN_BATCHED_BYTES = 2**23
_BATCH_SIZE = 1024
_MAX_GC_THRESHOLD = 2**31 - 1


@contextmanager
def defer_full_gc(spec: bytes) -> Iterator[None]:
    """If `spec` is large, collect only the young generations until its objects have been freed.

    A full collection would scan millions of them in one pause of seconds, for which every job
    waits. The block may yield, since the setting is meant for the tasks that preempt it too.
    """
    thresholds = gc.get_threshold()
    if len(spec) >= _MIN_BATCHED_BYTES:
        gc.set_threshold(*thresholds[:2], _MAX_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def load_spec(request_type: type[Request], spec: bytes) -> Resumable[Request]:
    """`spec` must be one that the server has validated and stored."""
    if len(spec) < _MIN_BATCHED_BYTES or request_type is not Experiment:
        return load_stored_json(request_type, spec)
    fields: dict[str, Any] = {}
    for name, value in msgspec.json.decode(spec, type=dict[str, msgspec.Raw]).items():
        if name == "vectors":
            vectors = msgspec.json.decode(value, type=dict[str, msgspec.Raw])
            fields[name] = {}
            entries = iter(vectors.items())
            while batch := dict(islice(entries, _BATCH_SIZE)):
                yield None
                fields[name] |= _ADAPTERS[name].validate_python(_decode_batch(batch))
        elif name in ("prompts", "conditions"):
            items, fields[name] = msgspec.json.decode(value, type=list[msgspec.Raw]), []
            for start in range(0, len(items), _BATCH_SIZE):
                yield None
                decoded = _decode_batch(items[start : start + _BATCH_SIZE])
                if name == "prompts":
                    decoded = list(map(restore_prompt, decoded))
                fields[name] += _ADAPTERS[name].validate_python(decoded)
        else:
            fields[name] = _decode_batch(value)
    return Experiment.parse(fields)


def _decode_batch(raw_values: object) -> Any:
    return from_json(msgspec.json.encode(raw_values))


_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    name: TypeAdapter(Experiment.model_fields[name].rebuild_annotation())
    for name in ("prompts", "conditions", "vectors")
}
