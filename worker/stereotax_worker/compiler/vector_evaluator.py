"""Evaluates vector requests. Given values and donor states are float32; the algebra is float64."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from graphlib import TopologicalSorter

import numpy as np

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.selectors import Selector, Site, as_selector
from stereotax_schemas.specs.vectors import (
    Activation,
    Random,
    Stored,
    TokenDirection,
    Values,
)
from stereotax_schemas.validation.binding import VectorNode, get_source_layers
from stereotax_schemas.validation.sites import SiteSelection, find_layer_indices
from stereotax_worker.compiler.algebra import (
    LazyVector,
    define_derived_vector,
    normalize_vector,
)
from stereotax_worker.compiler.conditions import ConditionResolver
from stereotax_worker.compiler.donors import (
    ActivationReducer,
    StateSum,
    average_all_tokens,
    cache_reference_mean,
)
from stereotax_worker.compiler.edit_table_builder import EditTableBuilder
from stereotax_worker.compiler.stored_vectors import StoredVectors
from stereotax_worker.compiler.texts import TokenizedTexts
from stereotax_worker.compiler.token_directions import TokenDirections
from stereotax_worker.compiler.vector_requests import LesionFill, TargetPositions, VectorRequest
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.measures.positions import select_item, select_positions
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.models.weight_cache import LensStore
from stereotax_worker.models.words import encode_single_token
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.rng import create_generator


class VectorEvaluator:
    """Works in three phases: `add` validates each request, `run_model` computes the donors' states
    and the token directions for all requests, and `evaluate` does the algebra."""

    def __init__(
        self,
        model: LanguageModel,
        texts: TokenizedTexts,
        conditions: ConditionResolver,
        stored: StoredVectors,
        lenses: LensStore,
        seed: int,
    ) -> None:
        self._model, self._texts, self._conditions = model, texts, conditions
        self._stored, self._lenses, self._seed = stored, lenses, seed
        self._values: dict[VectorRequest, LazyVector] = {}
        self._directions = TokenDirections(model)
        self._default_references: dict[Site, tuple[TokenizedPrompt, ...]] = {}
        self._reducers: dict[int | None, ActivationReducer] = {None: ActivationReducer(model)}
        """By the condition under which their donors run; None for unedited donors."""
        self._dependencies: dict[int, set[int]] = {}
        """By such a condition, the others whose donors its edits need."""
        self._edited_donors: dict[tuple[int, TokenizedPrompt], tuple[int, int]] = {}
        """By condition and donor, the result of `ConditionResolver.resolve_on_donor`."""
        self.estimated_bytes = 0
        """Of the values of all requests so far."""

    def add(self, request: VectorRequest) -> LazyVector:
        """Raises `InvalidSpec`."""
        if (value := self._values.get(request)) is None:
            self.estimated_bytes += 2 * request.estimate_bytes(self._model.info)
            value = self._values[request] = cache(self._define_value(request))
        return value

    def run_model(self) -> Resumable[None]:
        yield from self._directions.compute()
        for site, passages in self._default_references.items():
            yield from cache_reference_mean(self._model, passages, site)
        yield from self._reducers[None].run()
        for condition_index in TopologicalSorter(self._dependencies).static_order():
            yield from self._reducers[condition_index].run()

    def evaluate(self, request_indices: Iterable[int]) -> Resumable[list[Array]]:
        """For each request, [layers, positions or 1, rank, the width of its site selection]."""
        requests, timer, arrays = self._conditions.positions.requests, YieldTimer(), []
        for index in request_indices:
            yield from timer.yield_if_due()
            with np.errstate(over="ignore", invalid="ignore"):
                array = self._values[requests[index]]()
            arrays.append(array if array.ndim == 4 else array[:, :, None])
        return arrays

    def release(self) -> None:
        """Free the values now. They refer back to `self`, so would wait for the cycle collector."""
        self._values.clear()
        self._reducers.clear()

    def _add_operand(self, request: VectorRequest) -> LazyVector:
        value = self.add(request)
        return lambda: np.asarray(value(), np.float64)

    def _define_value(self, request: VectorRequest) -> LazyVector:
        node, info = request.vector, self._model.info
        if isinstance(node, LesionFill):
            return self._define_fill(node, request)
        if request.normalize:
            operand = self._add_operand(request._replace(normalize=False))
            return partial(normalize_vector, operand, node.path, request.layers)
        site_selection, target = request.site_selection, request.target
        layers = get_source_layers(node, request.layers, info)

        def add_child(child: VectorNode) -> LazyVector:
            child_target = target if child.is_per_position else None
            return self._add_operand(VectorRequest(child, site_selection, layers, child_target))

        match spec := node.spec:
            case Activation():
                donors = [self._texts.get_donor(*donor) for donor in node.donors]
                reducer = self._reducers[None]
                if node.condition is not None:
                    reducer = self._add_edited_donors(node.condition, donors, node.path)
                sums = _average_donors(spec, donors, target, f"{node.path}.position")
                site = spec.site or site_selection.site
                donor_layers = (0,) * len(layers) if site == "embed" else layers
                return self._request_sums(
                    reducer, sums, SiteSelection(site, site_selection.heads), donor_layers
                )
            case Values():
                return partial(self._read_values, spec, site_selection, layers)
            case Stored():
                values = self._stored.read(spec, layers, node.path)
                site_selection.check_width(values.shape[1], info, f"{node.path}.key")
                return partial(self._select_heads, values[:, None], site_selection)
            case TokenDirection():
                path = node.path
                token_id = encode_single_token(self._model.tokenizer, node.token, f"{path}.token")
                lens = self._lenses.open(spec.lens, f"{path}.lens")
                lens.check_layers(layers, f"{path}.lens")
                return self._directions.request(lens, token_id, spec.gain, layers)
        is_per_position = isinstance(spec, Random) and spec.per == "position"
        positions = target.positions if target and is_per_position else [-1]
        width = site_selection.get_width(info)
        return define_derived_vector(node, self._seed, add_child, layers, positions, width)

    def _define_fill(self, fill: LesionFill, request: VectorRequest) -> LazyVector:
        _, site_selection, layers, target, _ = request
        if fill.kind == "zero":
            shape = len(layers), 1, site_selection.get_width(self._model.info)
            return partial(np.zeros, shape, np.float32)
        if target is not None:
            sums = _resample_reference(fill.reference, target, self._seed)
        elif fill.has_default_reference:
            self._default_references[site_selection.site] = fill.reference
            return lambda: self._model.reference_means[site_selection.site][list(layers)]
        else:
            sums = [average_all_tokens(fill.reference)]
        return self._request_sums(self._reducers[None], sums, site_selection, layers)

    def _read_values(
        self, spec: Values, site_selection: SiteSelection, layers: tuple[int, ...]
    ) -> Array:
        if isinstance(spec.values, list):
            lists, indices = [spec.values], [0] * len(layers)
        else:
            lists = list(spec.values.values())
            indices = find_layer_indices(spec.values, layers, self._model.info, "values")
        # In float32, so that inline values and an uploaded array give the same result.
        rows = {
            index: self._select_heads(np.array(lists[index], np.float32), site_selection)
            for index in set(indices)
        }
        return np.array([rows[index] for index in indices])[:, None]

    def _select_heads(self, values: Array, site_selection: SiteSelection) -> Array:
        """`values` may have the whole site's width, or already that of the selected heads."""
        if values.shape[-1] == site_selection.get_width(self._model.info):
            return values
        return values[..., site_selection.get_coordinates(self._model.info)]

    def _request_sums(
        self,
        reducer: ActivationReducer,
        sums: Sequence[StateSum],
        site_selection: SiteSelection,
        layers: tuple[int, ...],
    ) -> LazyVector:
        get_sums = reducer.request((site_selection.site, layers), sums)
        return lambda: self._select_heads(get_sums(), site_selection)

    def _add_edited_donors(
        self, condition_index: int, donors: Sequence[TokenizedPrompt], path: str
    ) -> ActivationReducer:
        """Add the vectors that the condition needs on `donors`, and return its reducer."""
        conditions, positions = self._conditions, self._conditions.positions
        if condition_index not in self._reducers:
            self._dependencies[condition_index] = set()
            self._reducers[condition_index] = ActivationReducer(
                self._model,
                partial(self._build_donor_edits, condition_index),
                conditions.count_sequences(condition_index),
            )
        for donor in donors:
            if (condition_index, donor) in self._edited_donors:
                continue
            prompt_index, resolved_index = self._edited_donors[condition_index, donor] = (
                conditions.resolve_on_donor(condition_index, donor, f"{path}.condition")
            )
            for source_index in conditions.resolved[resolved_index].source_indices:
                request = positions.requests[positions.request_source(source_index, prompt_index)]
                self.add(request)
                if isinstance(request.vector, VectorNode):
                    self._dependencies[condition_index].update(request.vector.conditions)
        return self._reducers[condition_index]

    def _build_donor_edits(
        self, condition_index: int, donors: Sequence[TokenizedPrompt]
    ) -> Resumable[EditTable]:
        cells = np.array([self._edited_donors[condition_index, donor] for donor in donors])
        builder = EditTableBuilder(self._model.info, self._conditions, cells[:, 0], cells[:, 1])
        values = yield from self.evaluate(builder.request_indices)
        return (yield from builder.build(values))


def _average_donors(
    spec: Activation, donors: Sequence[TokenizedPrompt], target: TargetPositions | None, path: str
) -> list[StateSum]:
    """One sum for each target position, or a single one if `spec` has its own `position`."""
    weight = 1 / len(donors)
    if spec.position is None:
        assert target is not None
        aligned = [
            [
                (donor, (position,), weight)
                for selector, positions in target.selections
                for position in _align_positions(target.prompt, selector, positions, donor, path)
            ]
            for donor in donors
        ]  # [donors][target positions]
        return list(zip(*aligned, strict=True))
    selector = as_selector(spec.position)
    if "generated" in selector:
        raise InvalidSpec(f"{path}: a donor generates nothing; choose positions of its prompt")
    selected = [(donor, select_positions(selector, donor, 0, path)) for donor in donors]
    return [tuple((donor, positions, weight / len(positions)) for donor, positions in selected)]


def _align_positions(
    prompt: TokenizedPrompt,
    selector: Selector,
    positions: Sequence[int],
    donor: TokenizedPrompt,
    path: str,
) -> list[int]:
    """The donor's position for each of the `positions` that `selector` selects in `prompt`."""
    if positions[-1] >= len(prompt.tokens):
        raise InvalidSpec(
            f"{path}: it is needed, since the donor has nothing to match generated or "
            'teacher-forced positions; give one, or use positions such as "prompt"'
        )
    alignment: dict[int, int] = {}
    for item in reversed(selector):  # where items overlap, the first one decides
        in_prompt, in_donor = select_item(item, prompt, 0, path), select_item(item, donor, 0, path)
        if len(in_prompt) != len(in_donor):
            raise InvalidSpec(
                f"{path}: {item!r} is {len(in_prompt)} tokens in {prompt.name} but {len(in_donor)} "
                f"in the donor {donor.name}; give a position to average over, or one end of the "
                "span"
            )
        alignment.update(zip(in_prompt, in_donor, strict=True))
    return [alignment[position] for position in positions]


def _resample_reference(
    reference: Sequence[TokenizedPrompt], target: TargetPositions, seed: int
) -> list[StateSum]:
    """For each target position, the state of one token drawn uniformly from `reference`."""
    offsets = np.cumsum([0, *(len(text.tokens) for text in reference)])
    sums: list[StateSum] = []
    for position in target.positions:
        generator = create_generator("resample", seed, target.prompt.id, position)
        token_index = generator.integers(offsets[-1])
        text_index = int(offsets.searchsorted(token_index, side="right")) - 1
        sums.append(((reference[text_index], (int(token_index - offsets[text_index]),), 1.0),))
    return sums
