"""Compares the engine with the model's own forward pass, each time that a model is loaded.

The engine runs the sequences of a `ReferencePass` as one batch: a shared prefix, an edit that forks
it, and two decode steps. After each block its states are recorded and then replaced by the
reference's. Rounding errors therefore do not accumulate, and every layer's attention and MLP are
compared on their own scale, however little they add to the residual stream.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.measures import Generate
from stereotax_schemas.specs.selectors import Site
from stereotax_worker.engine.edit_ops import ADD, EDIT_ROW
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.execution import run_batch
from stereotax_worker.engine.forward_context import ForwardContext
from stereotax_worker.engine.hooks import ATTN_OUT, get_hook_index
from stereotax_worker.engine.input_batch import InputBatch, SamplingGroup
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.overflow import OverflowDetector, StateOverflowError
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.engine.recorders import StateRecorder
from stereotax_worker.engine.reference_pass import (
    DECODE_STEPS,
    TEXT_INDICES,
    ReferencePass,
    get_rounding_unit,
)
from stereotax_worker.engine.vector_matrix import VectorMatrix
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray
from stereotax_worker.tensor_ops.resumable import run_to_completion
from stereotax_worker.tensor_ops.transfer import to_numpy, upload

_TOLERANCE_FACTOR = 4
"""An error may be this many times the rounding."""
_ROUNDING_QUANTILE = 0.75
_MAX_ROUNDING = 0.125
"""Relative to the norm. GPT-2 has up to 0.06 in bfloat16, and Pythia-70m 0.3 in float16."""


class Comparison(NamedTuple):
    """Both numbers are relative to the norm of the compared vectors."""

    name: str
    error: float
    tolerance: float


@torch.inference_mode()
def check_engine(model: LanguageModel, reference: ReferencePass) -> None:
    """Raises `InvalidSpec` unless the engine reproduces `reference`."""
    name, info = model.info.name, model.info
    for layer, expected_window in enumerate(reference.windows):
        window = min(model.adapter.attention_options[layer].window or info.context, info.context)
        if window != expected_window:
            raise InvalidSpec(
                f"model: layer {layer} of {name} attends to {expected_window} positions, but the "
                f"engine would attend to {window}; its attention window is not supported"
            )
    has_16_bits = model.adapter.dtype != torch.float32
    try:
        comparisons = list(compare_with_reference(model, reference))
    except StateOverflowError:
        fix = "use float32" if has_16_bits else "check its weights for NaN and infinity"
        raise InvalidSpec(f"model: {name} overflows in {info.dtype} on plain text; {fix}") from None
    for compared, error, tolerance in comparisons:
        if not error <= tolerance:
            raise InvalidSpec(
                f"model: {compared} differs between the engine and {name}'s own forward pass by "
                f"{error:.2g} of its norm, where rounding allows {tolerance:.2g}; its "
                f"configuration uses something that the {info.family} family does not support here"
            )


@torch.inference_mode()
def is_dtype_accurate(reference: ReferencePass) -> bool:
    """Whether the reference's rounding is at most `_MAX_ROUNDING` at every site and layer."""
    try:
        tolerances = [_measure_errors(copies[0], copies)[1] for copies in reference.states.values()]
    except StateOverflowError:
        return False
    return max(tolerances) <= _TOLERANCE_FACTOR * _MAX_ROUNDING


def compare_with_reference(model: LanguageModel, reference: ReferencePass) -> Iterator[Comparison]:
    """In execution order. Raises `StateOverflowError`."""
    states, dtype = _run_engine(model, reference), reference.logits.dtype
    length = reference.texts.shape[1]
    prompt_length, first_edited = length - DECODE_STEPS, reference.edit_positions.start
    # Only attention reads other positions, so only there can a few rows be wrong. Elsewhere a few
    # may differ legitimately: rounding can route a token to other experts.
    attention_rows = {
        " in the shared prefix": np.s_[0, : first_edited - 1],
        " in the first sequence": np.s_[0, first_edited:prompt_length],
        " in the second sequence": np.s_[1, first_edited:prompt_length],
        " in the edited sequence": np.s_[2, first_edited:prompt_length],
    } | {f" in decode step {i + 1}": np.s_[:, prompt_length + i] for i in range(DECODE_STEPS)}

    block_input = reference.states["embed", 0][0]
    for (site, layer), expected in reference.states.items():
        errors, tolerance = _measure_errors(states[site, layer], expected)
        rows: Mapping[str, tuple[int | slice, ...]] = {"": np.s_[:, :prompt_length]}
        for suffix, index in (attention_rows if site == "attn_out" else rows).items():
            if errors[index].size:
                name = f"{site} of layer {layer}{suffix}"
                yield Comparison(name, float(np.median(errors[index])), tolerance)
        if site == "resid":
            added = [states["attn_out", layer], states["mlp_out", layer]]
            terms = torch.stack([block_input, *added]).float()
            residuals = (terms.sum(0) - states[site, layer]).norm(dim=-1)
            error = float((residuals / _compute_norms(terms.abs().sum(0), dtype)).median())
            name = f"input + attn_out + mlp_out of layer {layer}"
            yield Comparison(name, error, 2 * get_rounding_unit(dtype))
            block_input = expected[0]

    final_states = block_input[:, -reference.logits.shape[2] :].to(model.adapter.dtype)
    logits = model.adapter.compute_logits(final_states.flatten(0, 1))
    errors, tolerance = _measure_errors(logits.view(reference.logits.shape[1:]), reference.logits)
    yield Comparison("the vector of logits", float(np.median(errors)), tolerance)


def _measure_errors(actual: Tensor, copies: Tensor) -> tuple[Array, float]:
    """The relative errors of `actual` [sequences, positions, width], and their tolerance.

    They are relative to the smaller norm, so a deleted output exceeds even a tolerance above 1.
    """
    exact, perturbed = copies.float()
    compared = torch.stack([actual.float(), perturbed])
    norms = _compute_norms(compared, copies.dtype).minimum(_compute_norms(exact, copies.dtype))
    errors, rounding = to_numpy((compared - exact).norm(dim=-1) / norms)
    if not np.isfinite(rounding).all():
        raise StateOverflowError
    typical = max(float(np.quantile(rounding, _ROUNDING_QUANTILE)), get_rounding_unit(copies.dtype))
    return errors, _TOLERANCE_FACTOR * typical


def _compute_norms(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    """With a lower bound, since subnormal numbers of `dtype` round by an absolute amount."""
    norms: Tensor = vectors.norm(dim=-1)
    return norms.clamp(min=torch.finfo(dtype).smallest_normal * vectors.shape[-1] ** 0.5)


def _run_engine(model: LanguageModel, reference: ReferencePass) -> dict[tuple[Site, int], Tensor]:
    """The engine's values of `reference.states`, each [sequences, positions, width]."""
    sequence_count, length = len(TEXT_INDICES), reference.texts.shape[1]
    hook_indices = [get_hook_index(site, layer) for site, layer in reference.states]
    sequences = np.arange(sequence_count)
    spec = Generate(max_new_tokens=DECODE_STEPS, temperature=0, ignore_eos=True)
    batch = InputBatch(
        tokens=TokenBatch(reference.texts[:, :-DECODE_STEPS], TEXT_INDICES),
        known_lengths=np.full(sequence_count, length - DECODE_STEPS),
        read_lengths=np.full(sequence_count, length),
        cell_indices=np.array([-1, -1, 0]),
        edits=_create_edit_table(reference),
        last_hook_index=hook_indices[-1],
        sampling_groups=[SamplingGroup(spec, sequences, sequences)],
    )
    requests = sequences.repeat(length), np.tile(np.arange(length), sequence_count)
    block_inputs = {
        get_hook_index(site, layer): copies[0].flatten(0, 1).to(model.adapter.dtype)
        for (site, layer), copies in reference.states.items()
        if site in ("embed", "resid")
    }
    recorder = StateRecorder(*requests, hook_indices)
    run_to_completion(run_batch(model, batch, [recorder, _StateReplacer(*requests, block_inputs)]))
    states = torch.unflatten(recorder.get_states(), 0, (sequence_count, length))
    return dict(zip(reference.states, states.unbind(2), strict=True))


def _create_edit_table(reference: ReferencePass) -> EditTable:
    rows = np.zeros(1, EDIT_ROW)
    rows["opcode"], rows["hook_index"] = ADD, get_hook_index("attn_out", reference.edit_layer)
    rows["unit_set"] = rows["key_set"] = rows["matched_set_id"] = -1
    rows["rank"], rows["strength"], rows["cap"] = 1, 1, np.inf
    return EditTable(
        rows,
        RaggedArray.from_lists([reference.edit_positions]),
        vectors={ATTN_OUT: VectorMatrix(to_numpy(reference.edit_vector[None]))},
        edit_set_ids=np.arange(1),
    )


class _StateReplacer:
    """A `Recorder` that overwrites states, after the recorders before it have read them."""

    def __init__(self, sequences: Array, positions: Array, states: Mapping[int, Tensor]) -> None:
        """`states` is by hook index, each [requests, width]."""
        self._sequences, self._positions, self._states = sequences, positions, states

    def install(self, context: ForwardContext) -> None:
        requests, steps, nodes = context.locate(self._sequences, self._positions)
        for hook_index, states in self._states.items():
            rows, columns = np.unique(context.plan.get_rows(hook_index, nodes), return_inverse=True)
            sources = np.zeros((context.counter.limit, len(rows)), np.int64)
            sources[steps, columns] = requests
            by_step = states[upload(sources, context.device)]  # [steps, rows, width]
            hook = partial(
                _replace_rows, upload(rows, context.device), by_step, context.counter.index
            )
            context.add_hook(hook_index, hook)

    def finish(self, lengths: Array, overflow: OverflowDetector) -> None:
        pass


def _replace_rows(rows: Tensor, by_step: Tensor, step: Tensor, activation: Tensor) -> None:
    activation.index_copy_(0, rows, by_step.index_select(0, step)[0])
