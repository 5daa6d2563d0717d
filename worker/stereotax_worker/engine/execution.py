"""The engine's entry point: runs one batch from its tokens to its results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stereotax_worker.engine.decoder import Decoder
from stereotax_worker.engine.input_batch import GeneratedTokens, InputBatch
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.model_runner import ModelRunner
from stereotax_worker.engine.overflow import OverflowDetector
from stereotax_worker.engine.recorders import Recorder
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable, gather
from stereotax_worker.tensor_ops.transfer import upload


class BatchOutput(NamedTuple):
    lengths: Array
    """By sequence: its known and generated tokens."""
    generated: GeneratedTokens


def run_batch(
    model: LanguageModel,
    batch: InputBatch,
    recorders: Sequence[Recorder],
    create_reductions: Callable[[BatchOutput], Sequence[Resumable[Any]]] = lambda _: (),
) -> Resumable[list[Any]]:
    """Run `batch` and fill `recorders`, then return the results of the reductions.

    The reductions queue their device work right behind the last pass, so the host waits only once.
    Raises `StateOverflowError`, before any reduction is resumed from a wait.
    """
    overflow = OverflowDetector(model.adapter.device)
    decoder = Decoder(model, batch) if batch.sampling_groups else None
    yield from _run_passes(model, batch, recorders, overflow, decoder)
    no_tokens = np.zeros_like(batch.known_lengths)
    generated = GeneratedTokens(no_tokens[:, None], no_tokens, no_tokens)
    if decoder:
        generated = yield from decoder.finish()

    lengths = batch.known_lengths + generated.counts[batch.token_sources]
    overflow.finish(batch.get_required_lengths(generated.counts))
    for recorder in recorders:
        recorder.finish(lengths, overflow)
    reductions = create_reductions(BatchOutput(lengths, generated))
    _, *results = yield from gather([overflow.check(), *reductions])
    return results


def _run_passes(
    model: LanguageModel,
    batch: InputBatch,
    recorders: Sequence[Recorder],
    overflow: OverflowDetector,
    decoder: Decoder | None,
) -> Resumable[None]:
    """Queue prefill and decode. On return their memory is free for the next batch."""
    runner = ModelRunner(model, batch, recorders, overflow)
    required_lengths = batch.get_required_lengths(batch.max_new_tokens)
    stop = np.minimum(required_lengths, batch.known_lengths)[runner.parents]
    tokens = batch.tokens._replace(text_indices=batch.tokens.text_indices[runner.parents])
    context = runner.prepare_pass(tokens, np.zeros_like(stop), stop)

    plan = context.plan
    input_nodes = plan.row_nodes[: plan.row_counts[0]]
    texts = tokens.text_indices[plan.tree.owners[input_nodes]]
    token_ids = upload(tokens.texts[texts, plan.positions[input_nodes]], context.device)
    states = yield from runner.run_forward(token_ids)
    context.counter.completed = 1
    if decoder:
        yield from decoder.generate(runner, plan, states)
