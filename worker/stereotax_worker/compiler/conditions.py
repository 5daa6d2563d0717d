"""Resolves an experiment's conditions on the layouts of its prompts.

A cell is a prompt and a *resolved condition*, which all prompts of one layout have in common.
"""

from typing import NamedTuple

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.validation.context import PerPromptVector
from stereotax_schemas.validation.experiment import ValidatedExperiment
from stereotax_worker.compiler.edit_lowering import EditLowering, LoweredEdit
from stereotax_worker.compiler.knockouts import check_knockouts
from stereotax_worker.compiler.position_resolver import PositionResolver, PromptLayout, ResolvedEdit
from stereotax_worker.compiler.texts import TokenizedTexts
from stereotax_worker.compiler.vector_sources import assign_sources, get_terms
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.engine.batching import get_available_bytes
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable

_MAX_MERGED_SOURCE_BYTES = 2**26


class ResolvedCondition(NamedTuple):
    edits: list[ResolvedEdit]
    matched_conditions: set[int]
    """The indices of the resolved conditions whose norms its edits match."""
    source_indices: list[int]
    """The sources that its edits read, and those of `matched_conditions`."""
    is_per_prompt: bool
    """Whether any of these sources is."""


class ConditionResolver:
    def __init__(
        self,
        model: LanguageModel,
        lowered_edits: dict[int, list[LoweredEdit]],
        edit_rows: Array,
        positions: PositionResolver,
    ) -> None:
        self._model = model
        self.lowered_edits = lowered_edits
        """By condition index."""
        self.all_edits = [edit for edits in lowered_edits.values() for edit in edits]
        self.edit_rows = edit_rows
        """`EDIT_ROW` of `all_edits`, without the fields that differ by cell."""
        self.positions = positions
        self.resolved: list[ResolvedCondition] = []
        self._resolved_indices: dict[tuple[int, PromptLayout], int] = {}

    def resolve(self, condition_index: int, prompt_index: int, layout: PromptLayout) -> int:
        """The index in `resolved` of a condition on `layout`. Errors name the given prompt."""
        if (condition_index, layout) not in self._resolved_indices:
            resolved = self._resolve_edits(condition_index, prompt_index, layout)
            self._resolved_indices[condition_index, layout] = len(self.resolved)
            self.resolved.append(resolved)
        return self._resolved_indices[condition_index, layout]

    def resolve_on_donor(
        self, condition_index: int, donor: TokenizedPrompt, path: str
    ) -> tuple[int, int]:
        """The donor's index in `positions.prompts`, and that of its resolved condition."""
        prompt_index = self.positions.prompts.intern(donor)
        for index in self._include_matched(condition_index):
            for edit in self.lowered_edits[index]:
                for _, vector in get_terms(edit):
                    if isinstance(vector, PerPromptVector) and prompt_index not in vector.nodes:
                        raise InvalidSpec(
                            f"{path}: {edit.path} differs by prompt, and its condition does not "
                            f"apply to the donor {donor.name}; make the donor one of that "
                            "condition's prompts"
                        )
        layout = PromptLayout.from_prompt(donor, 0)
        return prompt_index, self.resolve(condition_index, prompt_index, layout)

    def count_sequences(self, condition_index: int) -> int:
        """For one cell: its own sequence, those that it matches, and a clean one for a clamp."""
        indices = self._include_matched(condition_index)
        edits = (edit for index in indices for edit in self.lowered_edits[index])
        return len(indices) + any(edit.parameters.clamp for edit in edits)

    def _include_matched(self, condition_index: int) -> list[int]:
        edits = self.lowered_edits[condition_index]
        return [condition_index, *{edit.match.condition_index for edit in edits if edit.match}]

    def _resolve_edits(
        self, condition_index: int, prompt_index: int, layout: PromptLayout
    ) -> ResolvedCondition:
        positions = self.positions
        edits = [
            resolved
            for edit in self.lowered_edits[condition_index]
            if (resolved := positions.resolve_edit(edit, prompt_index, layout))
        ]
        if knockouts := [resolved for resolved in edits if resolved.key_set >= 0]:
            prompt = positions.prompts[prompt_index]
            check_knockouts(self._model, prompt, knockouts, positions.index_sets)
        edits = [self._resolve_match(resolved, prompt_index, layout) for resolved in edits]

        matched_conditions = {resolved.matched_condition for resolved in edits} - {-1}
        source_indices = [term.source_index for each in edits for term in positions.get_terms(each)]
        for index in matched_conditions:
            source_indices += self.resolved[index].source_indices
        is_per_prompt = any(map(positions.is_per_prompt, source_indices))
        return ResolvedCondition(edits, matched_conditions, source_indices, is_per_prompt)

    def _resolve_match(
        self, resolved: ResolvedEdit, prompt_index: int, layout: PromptLayout
    ) -> ResolvedEdit:
        """Set `matched_condition`, if the edit has a match and is not a no-op."""
        if not (match := resolved.edit.match):
            return resolved
        matched_condition = self.resolve(match.condition_index, prompt_index, layout)
        unmatched_positions = set(self.positions.get_positions(resolved))
        for other in self.resolved[matched_condition].edits:
            if other.edit is match.edit:
                unmatched_positions.difference_update(self.positions.get_positions(other))
        if unmatched_positions:
            raise InvalidSpec(
                f"{resolved.edit.path}.match: {match.edit.path} changes nothing at position "
                f"{min(unmatched_positions)} of {self.positions.prompts[prompt_index].name}, so "
                "has no size there; keep to its positions"
            )
        if resolved.edit.is_noop:
            return resolved
        return resolved._replace(matched_condition=matched_condition)


def lower_conditions(
    model: LanguageModel, validated: ValidatedExperiment, texts: TokenizedTexts
) -> Resumable[ConditionResolver]:
    """Do the part of the conditions' work that does not depend on a prompt."""
    lowering, timer = EditLowering(model.info, texts), YieldTimer()
    lowered_edits: dict[int, list[LoweredEdit]] = {}
    # A condition that is matched has no match itself, so this lowers it first.
    for index, condition in sorted(
        enumerate(validated.conditions), key=lambda item: item[1].has_match
    ):
        yield from timer.yield_if_due()
        lowered_edits[index] = lowering.lower_condition(condition.edits, lowered_edits)
    source_terms = yield from assign_sources(
        [edit for edits in lowered_edits.values() for edit in edits],
        model.info,
        max_prompt_length=int(texts.table.tokens.lengths.max()),
        max_merged_bytes=min(get_available_bytes(model) // 16, _MAX_MERGED_SOURCE_BYTES),
    )
    positions = PositionResolver(texts.prompts, lowering.index_sets, source_terms)
    return ConditionResolver(model, lowered_edits, lowering.build_rows(), positions)
