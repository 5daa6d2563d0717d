"""Assigns each edit the sources from which it reads its vector.

A patching sweep reads one donor's states at many layers, positions and heads. Merged into a single
source, they take one vector request for each prompt instead of one for each cell. For the same
reason, each term of a sum that differs by prompt has its own source.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.selectors import Selector, SpanToken
from stereotax_schemas.specs.vectors import Activation
from stereotax_schemas.validation.binding import VectorNode
from stereotax_schemas.validation.context import BoundVector, PerPromptVector
from stereotax_schemas.validation.sites import SiteSelection
from stereotax_worker.compiler.edit_lowering import LoweredEdit
from stereotax_worker.compiler.vector_requests import (
    LesionFill,
    estimate_entry_bytes,
    varies_by_position,
)
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.tensor_ops.resumable import Resumable

_MAX_OVERFETCH_RATIO = 4
"""A merged source holds at most this many times the values that its edits read."""


@dataclass(eq=False)
class VectorSource:
    vector: BoundVector | LesionFill
    site_selection: SiteSelection
    layers: tuple[int, ...]
    selectors: dict[Selector, str]
    """Each with the path of an edit that has it. Empty unless the vector varies by position."""
    normalize: bool
    entry_bytes: int
    is_per_prompt: bool
    """Whether prompts with the same layout have different values."""


class SourceTerm(NamedTuple):
    """One term of an edit's vector."""

    source: VectorSource
    weight: float
    layer_indices: tuple[int, ...]
    """For each layer of the edit, its index in `source.layers`."""


class _SourceKey(NamedTuple):
    """What edits must have in common to share a source."""

    vector: BoundVector | LesionFill
    site_selection: SiteSelection
    normalize: bool


def get_terms(edit: LoweredEdit) -> Sequence[tuple[float, BoundVector | LesionFill]]:
    """The weights and vectors that sum to `edit.vector`."""
    vector = edit.vector
    if isinstance(vector, PerPromptVector) and vector.terms and not edit.normalize_vector:
        return vector.terms
    return [] if vector is None else [(1.0, vector)]


def assign_sources(
    edits: Sequence[LoweredEdit], info: ModelInfo, max_prompt_length: int, max_merged_bytes: int
) -> Resumable[dict[LoweredEdit, list[SourceTerm]]]:
    """For one prompt, the merged sources of an edit together take at most `max_merged_bytes`."""
    timer = YieldTimer()
    edits_by_key: defaultdict[_SourceKey, list[LoweredEdit]] = defaultdict(list)
    for edit in edits:
        yield from timer.yield_if_due()
        for _, vector in get_terms(edit):
            edits_by_key[_get_source_key(edit, vector)].append(edit)

    sources: dict[tuple[LoweredEdit, BoundVector | LesionFill], VectorSource] = {}
    for key, group in edits_by_key.items():
        merged = None
        if _is_mergeable(key):
            merged = _merge_sources(key, group, info, max_prompt_length, max_merged_bytes)
        distinct_sources: dict[Hashable, VectorSource] = {}
        for edit in group:
            yield from timer.yield_if_due()
            source = merged or _create_source(key, [edit], info)
            if not merged:
                source = distinct_sources.setdefault((source.layers, *source.selectors), source)
            sources[edit, key.vector] = source

    terms: dict[LoweredEdit, list[SourceTerm]] = {edit: [] for edit in edits}
    for edit in edits:
        yield from timer.yield_if_due()
        for weight, vector in get_terms(edit):
            source = sources[edit, vector]
            layer_indices = tuple(map(source.layers.index, edit.layers))
            terms[edit].append(SourceTerm(source, weight, layer_indices))
    return terms


def _get_source_key(edit: LoweredEdit, vector: BoundVector | LesionFill) -> _SourceKey:
    key = _SourceKey(vector, edit.site_selection, edit.normalize_vector)
    if edit.is_patch and vector is edit.vector and _is_mergeable(key):
        # A patch writes only its own heads, so its source may hold the whole site.
        return key._replace(site_selection=SiteSelection(edit.site_selection.site))
    return key


def _is_mergeable(key: _SourceKey) -> bool:
    """Only a donor's state is independent of the other layers and positions, and never invalid."""
    if not isinstance(key.vector, PerPromptVector) or key.normalize:
        return False
    forms = key.vector.representatives
    return len(forms) == 1 and isinstance(forms[0].spec, Activation)


def _merge_sources(
    key: _SourceKey,
    edits: Sequence[LoweredEdit],
    info: ModelInfo,
    max_prompt_length: int,
    max_merged_bytes: int,
) -> VectorSource | None:
    """One source for all `edits`, or None if it would be too sparsely read or too large."""
    source = _create_source(key, edits, info)
    read_count = len({(layer, edit.selector) for edit in edits for layer in edit.layers})
    if len(source.layers) * len(source.selectors) > _MAX_OVERFETCH_RATIO * read_count:
        return None
    position_count = sum(_count_max_positions(s, max_prompt_length) for s in source.selectors) or 1
    term_count = max(len(get_terms(edit)) for edit in edits)
    byte_count = term_count * len(source.layers) * position_count * source.entry_bytes
    return source if byte_count <= max_merged_bytes else None


def _create_source(key: _SourceKey, edits: Sequence[LoweredEdit], info: ModelInfo) -> VectorSource:
    vector = key.vector
    forms: Sequence[VectorNode | LesionFill] = (
        vector.representatives if isinstance(vector, PerPromptVector) else [vector]
    )
    by_position = any(map(varies_by_position, forms))
    is_resampled = isinstance(vector, LesionFill) and by_position
    return VectorSource(
        vector,
        key.site_selection,
        layers=tuple(sorted({layer for edit in edits for layer in edit.layers})),
        selectors={edit.selector: edit.path for edit in reversed(edits) if by_position},
        normalize=key.normalize,
        entry_bytes=max(estimate_entry_bytes(form, key.site_selection, info) for form in forms),
        is_per_prompt=is_resampled or isinstance(vector, PerPromptVector),
    )


def _count_max_positions(selector: Selector, max_prompt_length: int) -> int:
    is_single = (isinstance(item, int | SpanToken) or item == "last" for item in selector)
    return len(selector) if all(is_single) else max_prompt_length
