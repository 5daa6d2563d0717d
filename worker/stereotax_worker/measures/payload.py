"""The contents of an experiment's chunk: some cells, and everything needed to run them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import TypeAdapter

from stereotax_schemas.specs.measures import AnyMeasure, Generate, Measure
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.models.prompt_table import PromptTable, TokenizedPrompt
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray
from stereotax_worker.tensor_ops.serialization import deserialize, serialize

CELL = np.dtype(
    [
        ("prompt", "i4"),  # index in the experiment
        ("condition", "i4"),
        ("is_duplicate", "?"),  # has the states of the previous cell, and stays in its batch
    ]
)

_MEASURE_LIST: TypeAdapter[list[AnyMeasure]] = TypeAdapter(list[Measure])


@dataclass(frozen=True, eq=False)
class ChunkPayload:
    cells: Array
    """`CELL`. The cells of one prompt are adjacent."""
    condition_names: dict[int, str]
    prompts: PromptTable
    edits: EditTable
    measures: list[AnyMeasure]
    tracked_tokens: dict[str, dict[int, list[int]]]
    """Token ids, by lens measure and prompt index."""
    measure_vectors: dict[str, dict[int, list[tuple[str, int, int]]]]
    """By measure and prompt index, each vector's label, first entry of `edits.vector_rows`, and
    entries per layer."""
    last_hook_index: int
    seed: int
    estimated_bytes: float
    """If this exceeds the memory budget, the samples are generated in several batches."""
    estimated_rows: float

    @cached_property
    def generate_specs(self) -> dict[str, Generate]:
        return {spec.table: spec for spec in self.measures if isinstance(spec, Generate)}

    @cached_property
    def prompt_rows(self) -> Array:
        """By cell: its prompt's row in `prompts`."""
        return self.prompts.indices.searchsorted(self.cells["prompt"])

    def to_bytes(self) -> bytes:
        prompts = self.prompts
        header = {
            "condition_names": list(self.condition_names.items()),
            "prompt_ids": prompts.ids,
            "layouts": [(p.id, p.tokens, p.spans, p.answers) for p in prompts.layouts],
            "measures": _MEASURE_LIST.dump_python(self.measures, mode="json"),
            "tracked_tokens": {k: list(v.items()) for k, v in self.tracked_tokens.items()},
            "measure_vectors": {k: list(v.items()) for k, v in self.measure_vectors.items()},
            "last_hook_index": self.last_hook_index,
            "seed": self.seed,
            "estimated_bytes": self.estimated_bytes,
            "estimated_rows": self.estimated_rows,
        }
        arrays = {
            "cells": self.cells,
            "prompt_indices": prompts.indices,
            "layout_indices": prompts.layout_indices,
            "token_ids": prompts.tokens.items.astype(np.int32),
            "token_offsets": prompts.tokens.offsets,
        }
        return serialize(header, arrays | self.edits.to_arrays())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = deserialize(data)
        layouts = [
            TokenizedPrompt(name, tuple(tokens), _as_tuples(spans), _as_tuples(answers))
            for name, tokens, spans, answers in header["layouts"]
        ]
        tokens = RaggedArray(arrays["token_ids"], arrays["token_offsets"])
        return cls(
            cells=arrays["cells"],
            condition_names=dict(header["condition_names"]),
            prompts=PromptTable(
                arrays["prompt_indices"],
                header["prompt_ids"],
                tokens,
                arrays["layout_indices"],
                layouts,
            ),
            edits=EditTable.from_arrays(arrays),
            measures=_MEASURE_LIST.validate_python(header["measures"]),
            tracked_tokens={k: dict(v) for k, v in header["tracked_tokens"].items()},
            measure_vectors={k: dict(v) for k, v in header["measure_vectors"].items()},
            last_hook_index=header["last_hook_index"],
            seed=header["seed"],
            estimated_bytes=header["estimated_bytes"],
            estimated_rows=header["estimated_rows"],
        )


def _as_tuples(lists: dict[str, list[int]]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(values) for name, values in lists.items()}
