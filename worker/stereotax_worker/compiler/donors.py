"""Runs donor prompts for weighted sums of their states: activation vectors and lesion fills."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from stereotax_schemas.errors import JobFailed
from stereotax_schemas.specs.selectors import Site
from stereotax_worker.compiler.algebra import LazyVector
from stereotax_worker.compiler.prefix_sort import sort_by_prefix
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.engine.batching import (
    estimate_planner_bytes,
    estimate_row_bytes,
    retry_with_split_batch,
    split_into_batches,
)
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.state_sums import SUM_TERM, SiteLayers, sum_states
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.intern_table import InternTable
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray
from stereotax_worker.tensor_ops.resumable import Resumable, run_pipelined
from stereotax_worker.tensor_ops.transfer import download, upload

StateSum = tuple[tuple[TokenizedPrompt, Sequence[int], float], ...]
"""Donors, each with its positions and the weight of each of these positions."""

EditTableFactory = Callable[[Sequence[TokenizedPrompt]], Resumable[EditTable]]
"""Builds a table with one cell for each of the given donors."""

_PartialSums = dict[SiteLayers, tuple[Array, Tensor]]
"""The result of `sum_states` for one batch."""


class ActivationReducer:
    """Collects requests for sums of states, then runs each donor once for all of them."""

    def __init__(
        self,
        model: LanguageModel,
        build_edits: EditTableFactory | None = None,
        sequences_per_donor: int = 1,
    ) -> None:
        """Without `build_edits`, the donors run unedited."""
        self._model, self._build_edits = model, build_edits
        self._sequences_per_donor = sequences_per_donor
        self._requested: defaultdict[SiteLayers, InternTable[StateSum]] = defaultdict(InternTable)
        self._results: dict[SiteLayers, Array] = {}

    def request(self, site_layers: SiteLayers, sums: Sequence[StateSum]) -> LazyVector:
        """The result, float32 [layers, len(sums), site_width], may be called after `run`."""
        indices = list(map(self._requested[site_layers].intern, sums))
        consecutive = range(indices[0], indices[-1] + 1) if indices else range(0)
        if len(indices) == len(consecutive) and indices == list(consecutive):
            return lambda: self._results[site_layers][:, consecutive.start : consecutive.stop]
        return lambda: self._results[site_layers][:, indices]

    def run(self) -> Resumable[None]:
        """Raises `JobFailed` if a donor cannot be computed."""
        donor_table, terms = yield from self._collect_terms()
        if not donor_table:
            return
        tokens = RaggedArray.from_lists([donor.tokens for donor in donor_table])
        order, shared_lengths = yield from sort_by_prefix(tokens)
        if self._build_edits:
            shared_lengths[:] = 0  # edits can differ by donor

        # A state in a common prefix is read from one donor only. Computed in two batches, it would
        # be rounded in two ways, and a difference that should be zero would not be.
        ranks, parents = order.argsort(), _find_prefix_parents(shared_lengths)
        is_read = np.zeros(len(order), bool)
        for each in terms.values():
            each["text"] = _find_owners(
                ranks[each["text"]], each["position"], shared_lengths, parents
            )
            is_read[each["text"]] = True
        read_ranks, new_indices = np.flatnonzero(is_read), is_read.cumsum() - 1
        for key, each in terms.items():
            each["text"] = new_indices[each["text"]]
            terms[key] = each.take(each["text"].argsort(kind="stable"))
        # The prefix that two donors share is the shortest of the adjacent ones between them.
        shared_lengths = np.minimum.reduceat(
            shared_lengths[: read_ranks[-1] + 1], np.append(0, read_ranks[:-1] + 1)
        )
        donors = [donor_table[index] for index in order[read_ranks].tolist()]

        totals = yield from self._run_batches(
            donors, tokens.take(order[read_ranks]), shared_lengths, terms
        )
        for key in list(totals):
            (self._results[key],) = yield from download(totals.pop(key).float())

    def _collect_terms(
        self,
    ) -> Resumable[tuple[InternTable[TokenizedPrompt], dict[SiteLayers, Array]]]:
        """The distinct donors, and `SUM_TERM` arrays whose `text` indexes them."""
        donors, timer = InternTable[TokenizedPrompt](), YieldTimer()
        terms = {}
        for key, sums in self._requested.items():
            rows: list[tuple[int, int, int, float]] = []
            for sum_index, state_sum in enumerate(sums):
                yield from timer.yield_if_due()
                for donor, positions, weight in state_sum:
                    donor_index = donors.intern(donor)
                    for position in positions:
                        rows.append((sum_index, donor_index, position, weight))
            terms[key] = np.array(rows, SUM_TERM)
        return donors, terms

    def _run_batches(
        self,
        donors: Sequence[TokenizedPrompt],
        tokens: RaggedArray,
        shared_lengths: Array,
        terms: dict[SiteLayers, Array],
    ) -> Resumable[dict[SiteLayers, Tensor]]:
        """[layers, sums, site_width] on the device. `terms` are sorted by `text`."""
        totals: dict[SiteLayers, Tensor] = {}

        def run_batch(start: int, stop: int) -> Resumable[_PartialSums]:
            batch_terms = {}
            for key, each in terms.items():
                first, last = each["text"].searchsorted([start, stop])
                if last > first:
                    batch_terms[key] = each[first:last].copy()
                    batch_terms[key]["text"] -= start
            edits = EditTable()
            if self._build_edits:
                edits = yield from self._build_edits(donors[start:stop])
            batch_tokens = tokens.take(np.arange(start, stop))
            return (yield from sum_states(self._model, batch_tokens, batch_terms, edits))

        def accumulate(results: list[_PartialSums]) -> None:
            for key, (sum_indices, values) in (item for each in results for item in each.items()):
                sum_count = len(self._requested[key])
                if len(terms[key]) == sum_count:
                    values = values.float()  # each sum is a single state, so this is exact
                if key not in totals and len(sum_indices) == sum_count:
                    totals[key] = values
                    continue
                if key not in totals:
                    totals[key] = values.new_zeros((len(values), sum_count, values.shape[2]))
                device_indices = upload(sum_indices, values.device)
                for layer_totals, layer_values in zip(totals[key], values, strict=True):
                    layer_totals.index_add_(0, device_indices, layer_values)

        def make_error(index: int, reason: str) -> JobFailed:
            return JobFailed(f"the donor {donors[index].name} {reason}", is_user_error=True)

        costs = self._estimate_costs(np.diff(tokens.offsets), shared_lengths)
        tasks = (
            retry_with_split_batch(run_batch, batch.start, batch.stop, make_error)
            for batch, _ in split_into_batches(self._model, *costs)
        )
        yield from run_pipelined(tasks, accumulate)
        return totals

    def _estimate_costs(self, lengths: Array, shared_lengths: Array) -> tuple[Array, Array]:
        """Each donor's `Cost` after the previous one, and as the first of a batch: [donors, 3]."""
        model = self._model
        distinct_lengths, inverse = np.unique(lengths, return_inverse=True)
        row_costs = np.ones((len(lengths), 3))
        row_bytes = [estimate_row_bytes(model, length) for length in distinct_lengths.tolist()]
        row_costs[:, 1] = np.array(row_bytes)[inverse]
        row_costs[:, 2] = 2 * model.adapter.block_parameter_count * model.info.n_layers
        standalone = lengths[:, None] * row_costs
        planner_bytes = [estimate_planner_bytes(length) for length in distinct_lengths.tolist()]
        standalone[:, 1] += np.array(planner_bytes)[inverse]
        standalone *= self._sequences_per_donor
        return standalone - shared_lengths[:, None] * row_costs, standalone


def average_all_tokens(texts: Sequence[TokenizedPrompt]) -> StateSum:
    weight = 1 / sum(len(text.tokens) for text in texts)
    return tuple((text, range(len(text.tokens)), weight) for text in texts)


def cache_reference_mean(
    model: LanguageModel, passages: Sequence[TokenizedPrompt], site: Site
) -> Resumable[None]:
    """Set `model.reference_means[site]`, the mean over the built-in `passages`, if it is missing.

    They run in batches of their own, so the mean does not depend on which job needed it first.
    """
    if site not in model.reference_means:
        reducer, all_layers = ActivationReducer(model), tuple(range(model.info.n_layers))
        get_mean = reducer.request((site, all_layers), [average_all_tokens(passages)])
        yield from reducer.run()
        model.reference_means[site] = get_mean()


def _find_prefix_parents(shared_lengths: Array) -> Array:
    """For each sorted donor, the last earlier one with a smaller shared length; or -1."""
    lengths, parents, stack = shared_lengths.tolist(), [], list[int]()
    for index, length in enumerate(lengths):
        while stack and lengths[stack[-1]] >= length:
            stack.pop()
        parents.append(stack[-1] if stack else -1)
        stack.append(index)
    return np.array(parents)


def _find_owners(donors: Array, positions: Array, shared_lengths: Array, parents: Array) -> Array:
    """For each state, the first sorted donor that has the same tokens up to its position."""
    owners = donors.copy()
    pending = np.flatnonzero(positions < shared_lengths[owners])
    while len(pending):
        owners[pending] = parents[owners[pending]]
        pending = pending[positions[pending] < shared_lengths[owners[pending]]]
    return owners
