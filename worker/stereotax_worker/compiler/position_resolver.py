"""Resolves the selectors of edits to positions, once for all prompts with the same layout."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.selectors import Selector
from stereotax_schemas.validation.binding import VectorNode
from stereotax_schemas.validation.context import PerPromptVector
from stereotax_schemas.validation.sites import SiteSelection
from stereotax_worker.compiler.edit_lowering import LoweredEdit
from stereotax_worker.compiler.texts import PromptList
from stereotax_worker.compiler.vector_requests import (
    LesionFill,
    Selections,
    TargetPositions,
    VectorRequest,
    varies_by_position,
)
from stereotax_worker.compiler.vector_sources import SourceTerm, VectorSource
from stereotax_worker.measures.positions import select_positions
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.intern_table import InternTable


class PromptLayout(NamedTuple):
    """Everything about a cell's prompt that selectors depend on."""

    length: int
    spans: tuple[tuple[str, tuple[int, ...]], ...]
    continuation_length: int | None
    """The number of tokens computed after the prompt; None if no measure continues it."""

    @classmethod
    def from_prompt(cls, prompt: TokenizedPrompt, continuation_length: int | None) -> Self:
        return cls(len(prompt.tokens), tuple(prompt.spans.items()), continuation_length)


class ResolvedEdit(NamedTuple):
    """An edit on one layout. An index is -1 where it does not apply."""

    edit: LoweredEdit
    position_set: int
    """Index into `PositionResolver.index_sets`, as is `key_set`."""
    key_set: int
    term_list: int = -1
    """Index into `PositionResolver.term_lists`."""
    matched_condition: int = -1
    """Index of the resolved condition that holds the matched edit."""


class ResolvedTerm(NamedTuple):
    source_index: int
    """Index into `PositionResolver.sources`."""
    position_offset: int
    """Where the edit's positions start among the source's."""
    position_count: int
    """1 unless the source varies by position."""
    layer_index_set: int
    """Index into `PositionResolver.index_sets` of the `SourceTerm.layer_indices`."""
    weight: float


class ResolvedSource(NamedTuple):
    """A source on one layout."""

    source: VectorSource
    selections: Selections
    position_offsets: Mapping[Selector, int]
    first_prompt_index: int
    """The prompt that represents the layout, unless the source is per prompt."""


class PositionResolver:
    def __init__(
        self,
        prompts: PromptList,
        index_sets: InternTable[tuple[int, ...]],
        source_terms: Mapping[LoweredEdit, Sequence[SourceTerm]],
    ) -> None:
        self.prompts = prompts
        self.index_sets = index_sets
        self.sources: list[ResolvedSource] = []
        self.term_lists = InternTable[tuple[ResolvedTerm, ...]]()
        """An edit's vector is the weighted sum of one such list. Most have a single term."""
        self.requests = InternTable[VectorRequest]()
        self._source_terms = source_terms
        self._source_indices: dict[tuple[VectorSource, PromptLayout | None], int] = {}
        self._position_sets: dict[tuple[PromptLayout, Selector], int] = {}
        self._targets: dict[Hashable, TargetPositions] = {}
        self._request_indices: dict[tuple[int, int], int] = {}

    def resolve_edit(
        self, edit: LoweredEdit, prompt_index: int, layout: PromptLayout
    ) -> ResolvedEdit | None:
        """None if `edit` selects only positions that are never computed."""
        path = f"{edit.path}.{'positions' if edit.key_selector is None else 'queries'}"
        position_set = self._resolve_selector(edit.selector, prompt_index, layout, path)
        key_set = -1
        if edit.key_selector is not None:
            path = f"{edit.path}.keys"
            key_set = self._resolve_selector(edit.key_selector, prompt_index, layout, path)
        positions = self.index_sets[position_set]
        if not positions or (key_set >= 0 and not self.index_sets[key_set]):
            return None
        if edit.vector is None:
            return ResolvedEdit(edit, position_set, key_set)
        terms = []
        for source, weight, layer_indices in self._source_terms[edit]:
            source_index = self._resolve_source(source, prompt_index, layout)
            offset = self.sources[source_index].position_offsets.get(edit.selector, 0)
            position_count = len(positions) if source.selectors else 1
            layer_index_set = self.index_sets.intern(layer_indices)
            terms.append(
                ResolvedTerm(source_index, offset, position_count, layer_index_set, weight)
            )
        return ResolvedEdit(edit, position_set, key_set, self.term_lists.intern(tuple(terms)))

    def get_positions(self, resolved: ResolvedEdit) -> tuple[int, ...]:
        return self.index_sets[resolved.position_set]

    def get_terms(self, resolved: ResolvedEdit) -> Sequence[ResolvedTerm]:
        return self.term_lists[resolved.term_list] if resolved.term_list >= 0 else ()

    def is_per_prompt(self, source_index: int) -> bool:
        return self.sources[source_index].source.is_per_prompt

    def has_per_prompt_term(self, term_list: int) -> bool:
        terms = self.term_lists[term_list] if term_list >= 0 else ()
        return any(self.is_per_prompt(term.source_index) for term in terms)

    def request_source(self, source_index: int, prompt_index: int) -> int:
        """The index in `requests` of a source's value for one prompt."""
        source, selections, _, first_prompt_index = self.sources[source_index]
        if not source.is_per_prompt:
            prompt_index = first_prompt_index
        if (request_index := self._request_indices.get((source_index, prompt_index))) is None:
            vector = source.vector
            request_index = self._request_indices[source_index, prompt_index] = self.request_vector(
                vector.nodes[prompt_index] if isinstance(vector, PerPromptVector) else vector,
                source.site_selection,
                source.layers,
                TargetPositions(self.prompts[prompt_index], selections),
                source.normalize,
            )
        return request_index

    def request_vector(
        self,
        vector: VectorNode | LesionFill,
        site_selection: SiteSelection,
        layers: tuple[int, ...],
        target: TargetPositions,
        normalize: bool = False,
    ) -> int:
        """The request's index in `requests`."""
        by_position = varies_by_position(vector)
        if by_position and isinstance(vector, VectorNode):
            # Prompts with the same layout align with a donor in the same way, so they can share.
            key = PromptLayout.from_prompt(target.prompt, 0), target.selections
            target = self._targets.setdefault(key, target)
        return self.requests.intern(
            VectorRequest(
                vector, site_selection, layers, target if by_position else None, normalize
            )
        )

    def _resolve_source(self, source: VectorSource, prompt_index: int, layout: PromptLayout) -> int:
        key = source, layout if source.selectors else None
        if key not in self._source_indices:
            selections, offsets, position_count = [], {}, 0
            for selector, edit_path in source.selectors.items():
                path = f"{edit_path}.positions"
                position_set = self._resolve_selector(selector, prompt_index, layout, path)
                if positions := self.index_sets[position_set]:
                    selections.append((selector, positions))
                    offsets[selector] = position_count
                    position_count += len(positions)
            self._source_indices[key] = len(self.sources)
            self.sources.append(ResolvedSource(source, tuple(selections), offsets, prompt_index))
        return self._source_indices[key]

    def _resolve_selector(
        self, selector: Selector, prompt_index: int, layout: PromptLayout, path: str
    ) -> int:
        """The index in `index_sets` of the positions selected."""
        if (position_set := self._position_sets.get((layout, selector))) is None:
            prompt = self.prompts[prompt_index]
            positions = select_positions(selector, prompt, layout.continuation_length or 0, path)
            if not positions and layout.continuation_length is None:
                raise InvalidSpec(
                    f"{path}: nothing is generated or teacher-forced after {prompt.name}; choose "
                    "positions of the prompt, or add a generate or answers measure"
                )
            position_set = self._position_sets[layout, selector] = self.index_sets.intern(positions)
        return position_set
