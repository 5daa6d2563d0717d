"""Validates an experiment or a tokenize request, without a tokenizer."""

from collections.abc import Collection, Generator
from typing import NamedTuple

from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import Experiment, Tokenize
from stereotax_schemas.specs.prompts import Passage
from stereotax_schemas.validation.context import GetLensLayers, ValidationContext
from stereotax_schemas.validation.edits import (
    ITEMS_PER_YIELD,
    ValidatedCondition,
    validate_conditions,
)
from stereotax_schemas.validation.measures import ValidatedMeasure, validate_measure
from stereotax_schemas.validation.prompts import check_labels, check_unique, validate_prompts
from stereotax_schemas.validation.workload import (
    check_cell_count,
    count_cells,
    estimate_token_count,
)


@pause_gc()
def validate_prompt_request(request: Tokenize, info: ModelInfo) -> int:
    """Raise `InvalidSpec` if `request` cannot run on the model that `info` describes.

    Returns its estimated token count, which the scheduler uses to recognize small jobs.
    """
    if not isinstance(request, Experiment):
        validate_prompts(request, request.get_prompt_ids(), info)
        return len(request.prompts)
    steps = validate_experiment(request, info)
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return estimate_token_count(request, stop.value.donors)


class ValidatedExperiment(NamedTuple):
    """An experiment with its layers as indices and its vectors bound."""

    experiment: Experiment
    prompt_ids: list[str]
    conditions: list[ValidatedCondition]
    measures: list[ValidatedMeasure]
    donors: Collection[Passage]


def validate_experiment(
    experiment: Experiment, info: ModelInfo, get_lens_layers: GetLensLayers | None = None
) -> Generator[None, None, ValidatedExperiment]:
    """Yields every `ITEMS_PER_YIELD` items, so that a worker can interleave other jobs.

    Without `get_lens_layers`, a lens's layers are not checked.
    """
    check_cell_count(count_cells(experiment))
    context = ValidationContext(experiment, info, get_lens_layers)
    validate_prompts(experiment, context.prompt_ids, info)
    yield
    check_unique([condition.name for condition in experiment.conditions], "conditions", "name")
    check_unique([measure.table for measure in experiment.measures], "measures", "name")
    check_labels(experiment)

    for index, name in enumerate(experiment.vectors, 1):
        context.binder.bind_shared(name, "vectors")
        if not index % ITEMS_PER_YIELD:
            yield
    conditions = yield from validate_conditions(context)
    # A prompt that is in no cell is only a donor.
    measured_indices = tuple(sorted(set().union(*{condition.prompts for condition in conditions})))
    measures = [
        validate_measure(context, measure, f"measures[{index}]", measured_indices)
        for index, measure in enumerate(experiment.measures)
    ]
    return ValidatedExperiment(
        experiment, context.prompt_ids, conditions, measures, context.binder.get_donors()
    )
