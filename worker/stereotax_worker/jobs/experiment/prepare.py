"""Compiles an experiment to chunks, each of which holds the vectors that it needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from stereotax_schemas.specs.experiment import Experiment
from stereotax_schemas.validation.experiment import validate_experiment
from stereotax_worker.compiler.cells import CellResolver
from stereotax_worker.compiler.chunking import ChunkBuilder, ChunkPlan
from stereotax_worker.compiler.conditions import lower_conditions
from stereotax_worker.compiler.measure_inputs import MeasureInputs
from stereotax_worker.compiler.stored_vectors import StoredVectors
from stereotax_worker.compiler.texts import tokenize_prompts
from stereotax_worker.compiler.vector_evaluator import VectorEvaluator
from stereotax_worker.compiler.vector_requests import VectorRequest
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.engine.batching import get_available_bytes
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.jobs.experiment.finish import build_job_metadata
from stereotax_worker.jobs.steps import SLICE_SECONDS, Chunk
from stereotax_worker.models.weight_cache import Artifacts, LensStore
from stereotax_worker.tensor_ops.resumable import Resumable

_MAX_CHUNKS_PER_GROUP = 64


def prepare_experiment(
    model: LanguageModel,
    experiment: Experiment,
    artifacts: Artifacts,
    emit: Callable[[Chunk], None],
) -> Resumable[bytes]:
    """Yields after each `emit`, so that a chunk can run while the next one is prepared."""
    lenses, stored = LensStore(model, artifacts), StoredVectors(artifacts, model.info)
    validated = yield from validate_experiment(experiment, model.info, lenses.get_fitted_layers)
    texts = yield from tokenize_prompts(model, experiment, validated.prompt_ids)
    conditions = yield from lower_conditions(model, validated, texts)
    measures = MeasureInputs(model, validated, conditions, lenses)
    resolved = yield from CellResolver(model, validated, texts, conditions, measures).resolve()
    if resolved.capture_bytes:
        artifacts.reserve_captures(resolved.capture_bytes)
    builder = ChunkBuilder(model, experiment, conditions, measures, resolved)
    create_evaluator = partial(
        VectorEvaluator, model, texts, conditions, stored, lenses, experiment.seed
    )

    plans, requests = builder.plan_chunks(SLICE_SECONDS), conditions.positions.requests
    max_bytes = get_available_bytes(model)
    if evaluator := (yield from _add_all_requests(create_evaluator, requests, max_bytes)):
        yield from _emit_chunks(model, builder, evaluator, plans, emit)
    else:
        # The vectors do not fit the budget together, so each group of chunks runs its own donors.
        while True:
            evaluator = create_evaluator()
            group = yield from _take_chunk_group(plans, evaluator, requests, max_bytes)
            if not group:
                break
            yield from _emit_chunks(model, builder, evaluator, group, emit)
    return build_job_metadata(
        model, experiment, texts, measures.executors, resolved.result_row_count
    )


def _add_all_requests(
    create_evaluator: Callable[[], VectorEvaluator],
    requests: Sequence[VectorRequest],
    max_bytes: int,
) -> Resumable[VectorEvaluator | None]:
    """Validate all `requests`. Return their evaluator, or None if they exceed `max_bytes`."""
    evaluator, fits_budget, timer = create_evaluator(), True, YieldTimer()
    for request in requests:  # a donor that runs under a condition appends to `requests`
        yield from timer.yield_if_due()
        evaluator.add(request)
        if evaluator.estimated_bytes > max_bytes:
            evaluator.release()
            evaluator, fits_budget = create_evaluator(), False
    if fits_budget:
        return evaluator
    evaluator.release()
    return None


def _take_chunk_group(
    plans: Iterator[ChunkPlan],
    evaluator: VectorEvaluator,
    requests: Sequence[VectorRequest],
    max_bytes: int,
) -> Resumable[list[ChunkPlan]]:
    """Take plans, adding their requests to `evaluator`, until its values exceed `max_bytes`."""
    group, timer = [], YieldTimer()
    for plan in islice(plans, _MAX_CHUNKS_PER_GROUP):
        group.append(plan)
        yield from timer.yield_if_due()
        for index in plan.edit_builder.request_indices:
            evaluator.add(requests[index])
            yield from timer.yield_if_due()
        if evaluator.estimated_bytes > max_bytes:
            break
    return group


def _emit_chunks(
    model: LanguageModel,
    builder: ChunkBuilder,
    evaluator: VectorEvaluator,
    plans: Iterable[ChunkPlan],
    emit: Callable[[Chunk], None],
) -> Resumable[None]:
    """`evaluator` must hold the requests of all `plans`, and is released at the end."""
    try:
        yield from evaluator.run_model()
        for plan in plans:
            values = yield from evaluator.evaluate(plan.edit_builder.request_indices)
            data = (yield from builder.build_payload(plan, values)).to_bytes()
            overhead_flops = float(plan.cells["overhead_flops"].max())
            seconds = (plan.cost.flops + overhead_flops) / model.profile.flops
            shared_seconds = plan.cost.flops / model.profile.flops
            emit(Chunk(data, len(plan.cells), seconds, shared_seconds, plan.capture_bytes))
            yield None
    finally:
        evaluator.release()
