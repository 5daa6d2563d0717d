"""The executor for each kind of measure."""

from collections.abc import Sequence
from typing import Any

from stereotax_schemas.specs.measures import AnyMeasure
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.measures.answers import AnswersExecutor
from stereotax_worker.measures.attention import AttentionExecutor
from stereotax_worker.measures.base import MeasureExecutor
from stereotax_worker.measures.capture import CaptureExecutor
from stereotax_worker.measures.decompose import DecomposeExecutor
from stereotax_worker.measures.edit_size import EditSizeExecutor
from stereotax_worker.measures.generate import GenerateExecutor
from stereotax_worker.measures.kl import KLExecutor
from stereotax_worker.measures.lens import LensExecutor
from stereotax_worker.measures.loss import LossExecutor
from stereotax_worker.measures.probe import ProbeExecutor
from stereotax_worker.models.weight_cache import LensStore

_EXECUTORS: dict[str, type[MeasureExecutor[Any]]] = {
    "answers": AnswersExecutor,
    "lens": LensExecutor,
    "probe": ProbeExecutor,
    "decompose": DecomposeExecutor,
    "generate": GenerateExecutor,
    "loss": LossExecutor,
    "kl": KLExecutor,
    "attention": AttentionExecutor,
    "edit_size": EditSizeExecutor,
    "capture": CaptureExecutor,
}


def create_executors(
    model: LanguageModel, measures: Sequence[AnyMeasure], lenses: LensStore
) -> list[MeasureExecutor[Any]]:
    return [
        _EXECUTORS[measure.kind](measure, f"measures[{i}]", model, measures, lenses)
        for i, measure in enumerate(measures)
    ]
