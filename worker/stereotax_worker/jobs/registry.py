"""The kinds of job, each as its three steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stereotax_schemas.specs.experiment import Tokenize
from stereotax_schemas.validation.experiment import validate_prompt_request
from stereotax_schemas.validation.workload import count_cells
from stereotax_worker.compiler.texts import tokenize_prompts
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.jobs.experiment.finish import finish_experiment
from stereotax_worker.jobs.experiment.prepare import prepare_experiment
from stereotax_worker.jobs.experiment.run import run_chunks
from stereotax_worker.jobs.lens_fit.finish import finish_fit
from stereotax_worker.jobs.lens_fit.prepare import prepare_fit
from stereotax_worker.jobs.lens_fit.run import run_fit_chunk
from stereotax_worker.jobs.metadata_tables import build_prompts_table
from stereotax_worker.jobs.sentences.finish import finish_sentences
from stereotax_worker.jobs.sentences.prepare import prepare_sentences
from stereotax_worker.jobs.sentences.run import run_sentence_chunk
from stereotax_worker.jobs.steps import Chunk, Model, Steps, TableStream
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.resumable import Resumable, gather, run_pipelined
from stereotax_worker.tensor_ops.serialization import deserialize, serialize


def _prepare_tokenize(
    model: LanguageModel, request: Tokenize, artifacts: Artifacts, emit: Callable[[Chunk], None]
) -> Resumable[bytes]:
    """Emits no chunk: the job metadata is the result."""
    validate_prompt_request(request, model.info)
    prompts = (yield from tokenize_prompts(model, request, request.get_prompt_ids())).table
    return serialize({}, {"prompts": build_prompts_table(model.tokenizer, request, prompts)})


def _finish_tokenize(
    job_metadata: bytes, partial_results: Iterable[bytes], artifacts: Artifacts
) -> TableStream:
    _, tables = deserialize(job_metadata)
    yield from tables.items()


def _run_sequentially(
    run_chunk: Callable[[Model, bytes], Resumable[bytes]],
) -> Callable[[Model, Sequence[bytes], Sequence[Artifacts]], Resumable[list[bytes]]]:
    """Make the `run` step of a kind whose chunks never share a batch."""

    def run(
        model: Model, chunks: Sequence[bytes], artifacts: Sequence[Artifacts]
    ) -> Resumable[list[bytes]]:
        partial_results: list[bytes] = []
        tasks = (run_chunk(model, chunk) for chunk in chunks)
        yield from run_pipelined(tasks, partial_results.append, depth=1)
        return partial_results

    return run


KINDS: dict[str, Steps[Any, Any]] = {
    "experiment": Steps(
        prepare_experiment,
        run_chunks,
        finish_experiment,
        count_cells,
        pipeline_depth=2,
        finishes_incrementally=True,
    ),
    "tokenize": Steps(_prepare_tokenize, lambda *_: gather([]), _finish_tokenize),
    "lens_fit": Steps(
        lambda model, request, _, emit: prepare_fit(model, request, emit),
        _run_sequentially(run_fit_chunk),
        finish_fit,
        pipeline_depth=2,
    ),
    "sentences": Steps(prepare_sentences, _run_sequentially(run_sentence_chunk), finish_sentences),
}
