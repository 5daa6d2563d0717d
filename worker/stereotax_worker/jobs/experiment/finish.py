"""The last step of an experiment: merges its partial results into sorted, labelled tables."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from stereotax_schemas.specs.experiment import Experiment
from stereotax_schemas.specs.measures import Capture
from stereotax_schemas.validation.prompts import TABLE_COLUMNS
from stereotax_worker.compiler.texts import TokenizedTexts
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.jobs.experiment.capture_store import CaptureStore
from stereotax_worker.jobs.experiment.sorting import ExternalSorter
from stereotax_worker.jobs.metadata_tables import (
    attach_labels,
    build_label_table,
    build_prompts_table,
)
from stereotax_worker.jobs.steps import TableStream
from stereotax_worker.measures.base import MeasureExecutor
from stereotax_worker.measures.capture import CaptureExecutor
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.serialization import deserialize, serialize


def build_job_metadata(
    model: LanguageModel,
    experiment: Experiment,
    texts: TokenizedTexts,
    executors: Sequence[MeasureExecutor[Any]],
    estimated_rows: int,
) -> bytes:
    """Serialize what `finish_experiment` needs, so that it needs neither the spec nor the model."""
    captures = {
        each.spec.table: (each.spec.model_dump(mode="json"), each.layers, each.shape)
        for each in executors
        if isinstance(each, CaptureExecutor)
    }
    header = {
        "table_names": [executor.spec.table for executor in executors],
        "captures": captures,
        "estimated_rows": estimated_rows,
    }
    condition_names = [condition.name for condition in experiment.conditions]
    condition_labels = [condition.labels for condition in experiment.conditions]
    tables = {
        "prompts": build_prompts_table(model.tokenizer, experiment, texts.table),
        "conditions": build_label_table("condition", condition_names, condition_labels),
    }
    return serialize(header, tables)


def finish_experiment(
    job_metadata: bytes, partial_results: Iterable[bytes], artifacts: Artifacts
) -> TableStream:
    """Each table with its name. A large table comes as several consecutive partitions."""
    header, metadata_tables = deserialize(job_metadata)
    prompts, conditions = metadata_tables["prompts"], metadata_tables["conditions"]
    with ExitStack() as scratch_files:
        collectors: dict[str, ExternalSorter | CaptureStore] = {}
        for name in header["table_names"]:
            file = scratch_files.enter_context(artifacts.open_scratch_file())
            if name in header["captures"]:
                spec, layers, shape = header["captures"][name]
                collectors[name] = CaptureStore(file, Capture.parse(spec), layers, shape, artifacts)
            else:
                collectors[name] = ExternalSorter(
                    file, len(prompts), len(conditions), header["estimated_rows"]
                )
        for partial_result in partial_results:
            _, tables = deserialize(partial_result)
            for name, table in tables.items():
                collectors[name].add(table)
            yield None
        prompt_labels = prompts.drop_columns(list(TABLE_COLUMNS["prompts"]))
        for name, collector in collectors.items():
            for table in collector.iter_tables():
                yield (
                    None
                    if table is None
                    else (name, attach_labels(table, prompt_labels, conditions))
                )
    yield "prompts", prompts
