"""Resolves every cell of an experiment, and rejects an experiment that cannot run."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.validation.experiment import ValidatedExperiment
from stereotax_schemas.validation.workload import check_row_count
from stereotax_worker.compiler.cell_templates import CellTemplate, CellTemplateBuilder
from stereotax_worker.compiler.conditions import ConditionResolver
from stereotax_worker.compiler.cost_model import CostModel
from stereotax_worker.compiler.measure_inputs import MeasureInputs
from stereotax_worker.compiler.ordering import SortedPrompts, order_cells
from stereotax_worker.compiler.position_resolver import PromptLayout
from stereotax_worker.compiler.prefix_sort import sort_by_prefix
from stereotax_worker.compiler.texts import TokenizedTexts
from stereotax_worker.compiler.vector_locality import cluster_prompts_by_vectors
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.measures.capture import CaptureExecutor
from stereotax_worker.models.prompt_table import PromptTable
from stereotax_worker.tensor_ops.intern_table import InternTable
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable


class ResolvedCells(NamedTuple):
    cells: Array
    """`COSTED_CELL`, in execution order."""
    prompts: PromptTable
    """Every prompt of the experiment."""
    result_row_count: int
    """In all result tables together, at most."""
    capture_bytes: int


class _PromptGroup(NamedTuple):
    """Prompts with the same `layout_key`, conditions and numbers of measure vectors."""

    cost_model: CostModel
    template_index: int


class CellResolver:
    def __init__(
        self,
        model: LanguageModel,
        validated: ValidatedExperiment,
        texts: TokenizedTexts,
        conditions: ConditionResolver,
        measures: MeasureInputs,
    ) -> None:
        self._model, self._validated, self._texts = model, validated, texts
        self._conditions, self._measures = conditions, measures
        self._timer = YieldTimer()
        self._template_builder = CellTemplateBuilder(conditions, measures.last_hook_index)
        self._templates: list[CellTemplate] = []
        self._template_indices: dict[Hashable, int] = {}
        self._result_row_count = 0
        self._capture_bytes = sum(
            4 * prod(executor.shape) * len(validated.conditions)
            for executor in measures.executors
            if isinstance(executor, CaptureExecutor) and executor.spec.over == "prompts"
        )

    def resolve(self) -> Resumable[ResolvedCells]:
        table = self._texts.table
        condition_lists, list_indices = yield from self._find_condition_lists()
        has_cells = np.array([bool(conditions) for conditions in condition_lists])[list_indices]
        prompt_indices = np.flatnonzero(has_cells)
        tokens = table.tokens if has_cells.all() else table.tokens.take(prompt_indices)
        order, shared_lengths = yield from sort_by_prefix(tokens)
        prompt_indices = prompt_indices[order]  # the arrays below are [prompts], in this order

        groups, group_indices = yield from self._resolve_groups(
            prompt_indices, table.layout_indices, condition_lists, list_indices
        )
        template_indices = np.array([group.template_index for group in groups])[group_indices]
        planner_bytes = np.array([group.cost_model.planner_bytes for group in groups])[
            group_indices
        ]
        yield from self._resolve_measure_inputs(prompt_indices, group_indices, groups)
        if any(template.per_prompt_sources for template in self._templates):
            vector_sets = yield from self._request_per_prompt_vectors(
                prompt_indices, template_indices
            )
            order, shared_lengths = yield from cluster_prompts_by_vectors(
                self._model,
                self._templates,
                template_indices,
                tokens.take(order),
                shared_lengths,
                *vector_sets,
            )
            prompt_indices, template_indices = prompt_indices[order], template_indices[order]
            planner_bytes = planner_bytes[order]
        yield from self._check_edits_reach_a_measure()

        vector_bytes = yield from self._estimate_measure_vector_bytes(prompt_indices)
        prompts = SortedPrompts(
            prompt_indices,
            template_indices,
            shared_lengths,
            marginal_bytes=planner_bytes + vector_bytes[0],
            standalone_bytes=planner_bytes + vector_bytes[1],
        )
        cells = yield from order_cells(
            self._model, self._texts, self._conditions, self._templates, prompts
        )
        return ResolvedCells(cells, table, self._result_row_count, self._capture_bytes)

    def _find_condition_lists(self) -> Resumable[tuple[list[tuple[int, ...]], Array]]:
        """The distinct lists of conditions that apply to a prompt, and each prompt's list."""
        prompt_count = len(self._texts.table.ids)
        conditions_by_prompts: defaultdict[Sequence[int], list[int]] = defaultdict(list)
        for index, condition in enumerate(self._validated.conditions):
            conditions_by_prompts[condition.prompts].append(index)
        unrestricted = conditions_by_prompts.pop(range(prompt_count), [])

        # Conditions with the same `prompts` form a subset, and are handled together.
        subsets = list(conditions_by_prompts.values())
        subsets_by_prompt: defaultdict[int, list[int]] = defaultdict(list)
        for subset_index, prompt_indices in enumerate(conditions_by_prompts):
            yield from self._timer.yield_if_due()
            for prompt_index in prompt_indices:
                subsets_by_prompt[prompt_index].append(subset_index)
        combinations = InternTable[tuple[int, ...]]([()])
        list_indices = np.zeros(prompt_count, np.int64)
        for prompt_index, subset_indices in subsets_by_prompt.items():
            list_indices[prompt_index] = combinations.intern(tuple(subset_indices))

        condition_lists = []
        for combination in combinations:
            yield from self._timer.yield_if_due()
            restricted = [index for subset_index in combination for index in subsets[subset_index]]
            condition_lists.append(tuple(sorted(unrestricted + restricted)))
        return condition_lists, list_indices

    def _resolve_groups(
        self,
        prompt_indices: Array,
        layout_indices: Array,
        condition_lists: Sequence[tuple[int, ...]],
        list_indices: Array,
    ) -> Resumable[tuple[list[_PromptGroup], Array]]:
        """The groups, and that of each of `prompt_indices`, which index the other two arrays."""
        keys = yield from self._split_by_vector_counts(
            layout_indices * len(condition_lists) + list_indices
        )
        _, first_members, key_indices, sizes = np.unique(
            keys[prompt_indices], return_index=True, return_inverse=True, return_counts=True
        )
        groups, order = [], first_members.argsort()
        for prompt_index, size in zip(
            prompt_indices[first_members[order]].tolist(), sizes[order].tolist(), strict=True
        ):
            yield from self._timer.yield_if_due()
            condition_indices = condition_lists[list_indices[prompt_index]]
            groups.append((yield from self._resolve_group(prompt_index, condition_indices)))
            self._check_result_size(groups[-1], size)
        return groups, order.argsort()[key_indices]

    def _split_by_vector_counts(self, group_keys: Array) -> Resumable[Array]:
        """Refine each prompt's key by the number of vectors that each measure has for it."""
        if not self._measures.vector_requests:
            return group_keys
        distinct_keys, refined_keys = InternTable[Hashable](), []
        for prompt_index, key in enumerate(group_keys.tolist()):
            yield from self._timer.yield_if_due()
            vector_counts = self._measures.count_vectors(prompt_index)
            refined_keys.append(distinct_keys.intern((key, vector_counts)))
        return np.array(refined_keys)

    def _resolve_group(
        self, prompt_index: int, condition_indices: tuple[int, ...]
    ) -> Resumable[_PromptGroup]:
        """Resolve the group of which `prompt_index` is the first member."""
        prompt, measures = self._texts.prompts[prompt_index], self._measures
        vector_counts = measures.count_vectors(prompt_index)
        cost_model = CostModel(
            self._model, prompt, measures.executors, vector_counts, measures.last_hook_index
        )
        continuation_length = cost_model.continuation_length if measures.has_continuation else None
        layout = PromptLayout.from_prompt(prompt, continuation_length)
        key = layout, cost_model.key, condition_indices
        template_index = self._template_indices.setdefault(key, len(self._templates))
        if template_index == len(self._templates):
            template = yield from self._template_builder.build(
                condition_indices, prompt_index, layout, cost_model
            )
            self._templates.append(template)
        return _PromptGroup(cost_model, template_index)

    def _resolve_measure_inputs(
        self, prompt_indices: Array, group_indices: Array, groups: Sequence[_PromptGroup]
    ) -> Resumable[None]:
        if self._measures.tracked_tokens or self._measures.vector_requests:
            for prompt_index, index in zip(
                prompt_indices.tolist(), group_indices.tolist(), strict=True
            ):
                yield from self._timer.yield_if_due()
                self._measures.resolve_prompt(prompt_index, groups[index].cost_model)

    def _request_per_prompt_vectors(
        self, prompt_indices: Array, template_indices: Array
    ) -> Resumable[tuple[Array, Array]]:
        """For each prompt, an id of the requests that its edits make for it, and their bytes."""
        positions, info = self._conditions.positions, self._model.info
        vector_sets, set_ids, set_bytes = InternTable[tuple[int, ...]](), [], list[int]()
        for prompt_index, index in zip(
            prompt_indices.tolist(), template_indices.tolist(), strict=True
        ):
            yield from self._timer.yield_if_due()
            sources = self._templates[index].per_prompt_sources
            requests = tuple([positions.request_source(each, prompt_index) for each in sources])
            set_ids.append(vector_sets.intern(requests))
            if len(set_bytes) < len(vector_sets):
                set_bytes.append(sum(positions.requests[i].estimate_bytes(info) for i in requests))
        return np.array(set_ids), np.array(set_bytes)[set_ids]

    def _estimate_measure_vector_bytes(self, prompt_indices: Array) -> Resumable[Array]:
        """[2, prompts]: bytes of the measures' vectors, after the previous prompt and alone."""
        byte_counts = np.zeros((2, len(prompt_indices)), np.int64)
        if not self._measures.vector_requests:
            return byte_counts
        requests, previous = self._conditions.positions.requests, set[int]()
        for row, prompt_index in enumerate(prompt_indices.tolist()):
            yield from self._timer.yield_if_due()
            current = self._measures.get_request_indices([prompt_index])
            sizes = {index: requests[index].estimate_bytes(self._model.info) for index in current}
            byte_counts[:, row] = sum(sizes[i] for i in current - previous), sum(sizes.values())
            previous = current
        return byte_counts

    def _check_result_size(self, group: _PromptGroup, prompt_count: int) -> None:
        """Add a group's results to the totals, and check the rows against their limit."""
        template, cost_model = self._templates[group.template_index], group.cost_model
        cell_count = prompt_count * len(template.cells)
        self._result_row_count += cell_count * cost_model.result_row_count
        self._result_row_count += prompt_count * template.edit_size_row_count
        for executor, reads in zip(self._measures.executors, cost_model.read_requests, strict=True):
            if isinstance(executor, CaptureExecutor):
                tensor_count = cell_count * executor.count_tensors(reads)
                self._capture_bytes += 4 * tensor_count * prod(executor.shape)
        check_row_count(self._result_row_count)

    def _check_edits_reach_a_measure(self) -> Resumable[None]:
        conditions = self._conditions
        if not conditions.all_edits:
            return
        for measure in self._validated.measures:
            if any(node.conditions for nodes in measure.vectors.values() for _, node in nodes):
                return  # it reads the states of an edited donor
        for template in self._templates:
            for resolved_index in template.cells["resolved_condition"].tolist():
                yield from self._timer.yield_if_due()
                for resolved in conditions.resolved[resolved_index].edits:
                    if self._measures.has_edit_size and resolved.key_set < 0:
                        return
                    positions = conditions.positions.get_positions(resolved)
                    if template.cost_model.reaches_measure(
                        resolved.edit.hook_indices[0], positions
                    ):
                        return
        raise InvalidSpec(
            f"{conditions.all_edits[0].path}: no edit can reach any measure, since a change flows "
            "only to later layers and later positions; edit earlier, or measure later"
        )
