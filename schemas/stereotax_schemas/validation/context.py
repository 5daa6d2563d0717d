"""The state that the validation of one experiment's edits and measures shares."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import Experiment
from stereotax_schemas.specs.selectors import (
    POSITION_KEYWORDS,
    Layers,
    Positions,
    Site,
    SpanToken,
    as_selector,
)
from stereotax_schemas.validation.binding import VectorBinder, VectorNode
from stereotax_schemas.validation.prompts import check_span_exists
from stereotax_schemas.validation.sites import SiteSelection


class PerPromptVector:
    """A vector whose value depends on the prompt. Its nodes are created on first use."""

    def __init__(
        self,
        bind: Callable[[int], VectorNode],
        prompt_indices: Sequence[int],
        terms: list[tuple[float, "BoundVector"]],
    ) -> None:
        self._bind, self._prompt_indices = bind, prompt_indices
        self.terms = terms
        """A sum's weights and terms. Conditions share terms, so no cell needs its own node."""
        is_uniform = terms and all(len(get_representatives(term)) == 1 for _, term in terms)
        nodes = [bind(prompt_indices[0])] if is_uniform else list(self.nodes.values())
        self.representatives = list({node.structure_id: node for node in reversed(nodes)}.values())

    @cached_property
    def nodes(self) -> dict[int, VectorNode]:
        """By prompt index."""
        return {index: self._bind(index) for index in self._prompt_indices}


BoundVector = VectorNode | PerPromptVector

GetLensLayers = Callable[[str, str], Sequence[int]]
"""Returns a lens's fitted layers, given its artifact id and its field path."""


def get_representatives(vector: BoundVector | None) -> list[VectorNode]:
    """One node for each `structure_id`. Nodes with the same one pass the same checks."""
    if isinstance(vector, PerPromptVector):
        return vector.representatives
    return [vector] if vector else []


def collect_lenses(nodes: Iterable[VectorNode]) -> dict[str, str]:
    return {lens: path for node in nodes for lens, path in node.lenses.items()}


class ValidationContext:
    def __init__(
        self, experiment: Experiment, info: ModelInfo, get_lens_layers: GetLensLayers | None
    ) -> None:
        self.experiment, self.info, self._get_lens_layers = experiment, info, get_lens_layers
        self.binder = VectorBinder(experiment, info)
        self.prompt_ids = self.binder.prompt_ids
        self._per_prompt_vectors: dict[Hashable, PerPromptVector] = {}
        self._checked_spans: set[tuple[str, Sequence[int]]] = set()

    def bind(
        self, vector: Any, path: str, prompt_indices: Sequence[int], seed_path: str = ""
    ) -> BoundVector:
        if node := self.binder.bind_shared(vector, path, seed_path):
            return node
        vector_key = vector if isinstance(vector, str) else (vector.model_dump_json(), seed_path)
        if (key := (vector_key, prompt_indices)) not in self._per_prompt_vectors:
            bind = partial(self.binder.bind, vector, path, seed_path=seed_path)
            bind(prompt_indices[0])  # raises on a cycle, before the recursion into the terms
            terms = [
                (term.weight, self.bind(term.vector, term.path, prompt_indices, term.seed_path))
                for term in self.binder.get_sum_terms(vector, path, seed_path)
            ]
            self._per_prompt_vectors[key] = PerPromptVector(bind, prompt_indices, terms)
        return self._per_prompt_vectors[key]

    def resolve_layers(
        self, selector: Layers | None, path: str, site: Site, lenses: dict[str, str]
    ) -> tuple[int, ...]:
        """A band is narrowed to the layers at which all `lenses` are fitted.

        Without `get_lens_layers` such a band gives no layers, and the worker validates it later.
        """
        layers = self.info.resolve_layers(selector, path, site)
        if not isinstance(selector, str) or not lenses:
            return layers
        if not self._get_lens_layers:
            return ()
        for lens, lens_path in lenses.items():
            fitted_layers = self._get_lens_layers(lens, lens_path)
            if not (layers := tuple(layer for layer in layers if layer in fitted_layers)):
                raise InvalidSpec(
                    f'{path}: the lens has no layer in the band "{selector}", only '
                    f"{list(fitted_layers)}; choose among those"
                )
        return layers

    def check_vector_use(
        self,
        nodes: Iterable[VectorNode],
        path: str,
        selection: SiteSelection,
        layers: tuple[int, ...],
    ) -> None:
        """As `VectorBinder.check_use`. An error also names `path`, the field that uses `nodes`."""
        for node in nodes:
            try:
                if selection.site == "embed" and node.lenses:
                    raise InvalidSpec(
                        f"{next(iter(node.lenses.values()))}: a lens has nothing for the site "
                        '"embed"; take a fitted layer\'s direction with from_layer'
                    )
                self.binder.check_use(node, selection, layers)
            except InvalidSpec as error:
                suffix = "" if str(error).startswith(path) else f" (used by {path})"
                raise InvalidSpec(f"{error}{suffix}") from None

    def check_spans(self, positions: Positions, path: str, prompt_indices: Sequence[int]) -> None:
        """Each of these prompts must have every span that `positions` names."""
        for item in as_selector(positions):
            name = item.span if isinstance(item, SpanToken) else item
            is_span = isinstance(name, str) and item not in POSITION_KEYWORDS
            if is_span and (key := (str(name), prompt_indices)) not in self._checked_spans:
                self._checked_spans.add(key)
                for index in prompt_indices:
                    if name not in (spans := self.experiment.prompts[index].spans):
                        prompt_name = f'prompt "{self.prompt_ids[index]}"'
                        check_span_exists(str(name), spans, prompt_name, path)
