"""The tables that describe a job's inputs: each prompt's tokens, and the labels."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.specs.experiment import Tokenize
from stereotax_worker.models.prompt_table import PromptTable
from stereotax_worker.models.tokenizer import Tokenizer

_INT_LISTS_BY_NAME = pa.map_(pa.string(), pa.list_(pa.int64()))


def build_label_table(
    name_column: str, names: Sequence[str], labels: Sequence[Mapping[str, Any]]
) -> pa.Table:
    """One row for each name, and one column for each label. A missing label is null."""
    keys = dict.fromkeys(key for row in labels for key in row)
    columns = {key: _build_label_column([row.get(key) for row in labels]) for key in keys}
    return pa.table({name_column: pa.array(names, pa.string())} | columns)


@pause_gc()
def build_prompts_table(tokenizer: Tokenizer, request: Tokenize, prompts: PromptTable) -> pa.Table:
    """The `prompts` table of a result."""
    labels = [prompt.labels for prompt in request.prompts]
    table = build_label_table("prompt", prompts.ids, labels)
    offsets, items = pa.array(prompts.tokens.offsets, pa.int32()), prompts.tokens.items
    token_ids = pa.ListArray.from_arrays(offsets, pa.array(items, pa.int64()))
    spans = pa.array([list(each.spans.items()) for each in prompts.layouts], _INT_LISTS_BY_NAME)
    answers = pa.array([list(each.answers.items()) for each in prompts.layouts], _INT_LISTS_BY_NAME)
    texts, token_texts = tokenizer.decode_lists(token_ids)
    columns = {
        "text": texts,
        "n_tokens": token_ids.value_lengths().cast(pa.int64()),
        "token_ids": token_ids,
        "tokens": token_texts,
        "spans": spans.take(prompts.layout_indices),
        "answers": answers.take(prompts.layout_indices),
    }
    for name, column in columns.items():
        table = table.append_column(name, column)
    return table


def attach_labels(table: pa.Table, prompts: pa.Table, conditions: pa.Table) -> pa.Table:
    """Replace the first two columns, prompt and condition indices, with names and labels.

    `prompts` and `conditions` are label tables. Text comes out dictionary-encoded, so that it is
    not copied for each row; Parquet stores it as plain strings.
    """
    columns = dict.fromkeys(("prompt", "condition"))
    for index_column, label_table in (("prompt", prompts), ("condition", conditions)):
        indices = table[index_column].combine_chunks()
        # Parquet writes the whole dictionary with each row group, so keep only the range in use.
        first, last = (bound.as_py() or 0 for bound in pc.min_max(indices).values())
        indices = pc.subtract(indices, pa.scalar(first, indices.type))
        for name in label_table.column_names:
            values = label_table[name][first : last + 1].combine_chunks()
            if pa.types.is_string(values.type):
                values = values.dictionary_encode()
            columns[name] = values.take(indices)
    return pa.table(columns | {name: table[name] for name in table.column_names[2:]})


def _build_label_column(values: list[Any]) -> pa.Array:
    """Integers mixed with floats become floats, if exactly; any other mixture becomes JSON text."""
    types = {type(value) for value in values if value is not None}
    if len(types) == 1:
        return pa.array(values)
    if types == {int, float} and all(value is None or float(value) == value for value in values):
        floats = [value if value is None else float(value) for value in values]
        return pa.array(floats, pa.float64())
    texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return pa.array(texts, pa.string())
