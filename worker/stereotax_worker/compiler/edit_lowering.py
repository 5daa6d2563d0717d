"""Lowers edit specs to the engine's ops, as far as that does not depend on the prompt.

`EditLowering._lower_edit` is the only code of the compiler that tells the kinds of edit apart.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

import numpy as np

from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.edits import (
    Ablate,
    ComposedPatch,
    KnockoutWindow,
    LesionSet,
    SizedEdit,
    Steer,
    Swap,
)
from stereotax_schemas.specs.selectors import Selector, Site, as_selector
from stereotax_schemas.validation.context import BoundVector
from stereotax_schemas.validation.edits import ValidatedEdit
from stereotax_schemas.validation.sites import SiteSelection
from stereotax_worker.compiler.texts import TokenizedTexts
from stereotax_worker.compiler.vector_requests import LesionFill
from stereotax_worker.engine.edit_ops import ADD, EDIT_ROW, MASK_ATTENTION, PROJECT_OUT, SET, SWAP
from stereotax_worker.engine.hooks import get_attention_hook_index, get_hook_index
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.intern_table import InternTable
from stereotax_worker.tensor_ops.ragged import Array

_StateEdit = Steer | ComposedPatch | Ablate | Swap

_MIN_MATCHING_EDIT_ORDER = 2**20
"""An edit with a `match` runs after all edits without one, so its target norm is known by then."""


class OpParameters(NamedTuple):
    """Fields of `EDIT_ROW` that are the same at every layer of an edit."""

    opcode: int
    strength: float = 1.0
    relative: bool = False
    cap: float = np.inf
    clamp: bool = False


_ROW_FIELDS = (
    *("edit_index", "layer", "is_noop"),
    *("hook_index", "edit_order", "matched_order", "unit_set"),
    *OpParameters._fields,
)


class MatchedEdit(NamedTuple):
    condition_index: int
    edit: "LoweredEdit"


@dataclass(eq=False)
class LoweredEdit:
    """One op at one site, over some layers. Only a lesion is lowered to several."""

    path: str
    parameters: OpParameters
    site_selection: SiteSelection
    layers: tuple[int, ...]
    hook_indices: list[int]
    selector: Selector
    """For a knockout, its queries."""
    vector: BoundVector | LesionFill | None = None
    unit_set: int = -1
    """Index into `EditLowering.index_sets` of the coordinates or heads edited; -1 for all."""
    key_selector: Selector | None = None
    normalize_vector: bool = False
    is_patch: bool = False
    is_noop: bool = False

    edit_index: int = field(default=0, init=False)
    """In its condition."""
    match: MatchedEdit | None = field(default=None, init=False)
    """The edit whose norm it takes."""
    edit_orders: dict[int, int] = field(default_factory=dict, init=False)
    """By hook index."""
    first_row: int = field(default=0, init=False)
    """Its rows, one for each layer, start at this index of `EditLowering.build_rows()`."""
    effect_id: int = field(default=0, init=False)
    """Equal for edits that have the same effect, given the same positions and vector."""


class EditLowering:
    def __init__(self, info: ModelInfo, texts: TokenizedTexts) -> None:
        self._info, self._texts = info, texts
        self._rows: list[tuple[float, ...]] = []
        self._effects = InternTable[Hashable]()
        self.index_sets = InternTable[tuple[int, ...]]()

    def lower_condition(
        self, edits: Sequence[ValidatedEdit], lowered_conditions: Mapping[int, list[LoweredEdit]]
    ) -> list[LoweredEdit]:
        """`lowered_conditions` must already hold the conditions that `edits` match."""
        lowered_edits, next_orders = [], Counter[int]()
        for edit_index, edit in enumerate(edits):
            for lowered in self._lower_edit(edit):
                lowered.edit_index = edit_index
                if edit.match:
                    condition_index, matched_index = edit.match
                    candidates = lowered_conditions[condition_index]
                    matched = next(each for each in candidates if each.edit_index == matched_index)
                    lowered.match = MatchedEdit(condition_index, matched)
                    lowered.is_noop |= matched.is_noop
                min_order = _MIN_MATCHING_EDIT_ORDER if edit.match and not lowered.is_noop else 0
                for hook_index in lowered.hook_indices:
                    lowered.edit_orders[hook_index] = max(next_orders[hook_index], min_order)
                    if not lowered.is_noop:
                        next_orders[hook_index] = lowered.edit_orders[hook_index] + 1
                self._append_rows(lowered)
                lowered_edits.append(lowered)
        return lowered_edits

    def build_rows(self) -> Array:
        """`EDIT_ROW` for every edit lowered so far, without the fields that differ by cell."""
        rows = np.zeros(len(self._rows), EDIT_ROW)
        columns = np.array(self._rows).reshape(-1, len(_ROW_FIELDS)).T
        with np.errstate(over="ignore"):
            for name, column in zip(_ROW_FIELDS, columns, strict=True):
                rows[name] = column
        return rows

    def _append_rows(self, edit: LoweredEdit) -> None:
        matched_orders = edit.match.edit.edit_orders if edit.match else {}
        effects = tuple(
            (hook_index, order, matched_orders.get(hook_index, 0), edit.unit_set, *edit.parameters)
            for hook_index, order in edit.edit_orders.items()
        )
        edit.first_row = len(self._rows)
        edit.effect_id = self._effects.intern((effects, edit.match))
        self._rows += [
            (edit.edit_index, layer, edit.is_noop, *effect)
            for layer, effect in zip(edit.layers, effects, strict=True)
        ]

    def _lower_edit(self, edit: ValidatedEdit) -> list[LoweredEdit]:
        match spec := edit.spec:
            case Steer():
                parameters = _get_sized_parameters(ADD, spec, relative=spec.scale == "relative")
                lowered = self._lower_state_edit(edit, spec, parameters)
                uses_direction_only = spec.scale != "raw" or spec.match is not None
                lowered.normalize_vector = uses_direction_only and not lowered.is_noop
            case ComposedPatch():
                lowered = self._lower_state_edit(edit, spec, OpParameters(SET))
                lowered.is_patch = True
            case Ablate():
                lowered = self._lower_state_edit(edit, spec, OpParameters(PROJECT_OUT))
            case Swap():
                default_clamp = spec.mode == "coordinates" and len(edit.layers) > 1
                clamp = default_clamp if spec.clamp is None else spec.clamp
                parameters = _get_sized_parameters(SWAP, spec, clamp=clamp)
                lowered = self._lower_state_edit(edit, spec, parameters)
            case KnockoutWindow():
                lowered = self._lower_knockout(edit, spec)
            case LesionSet():
                return list(self._lower_lesion(edit, spec))
            case _:
                assert_never(spec)
        return [lowered]

    def _lower_state_edit(
        self, edit: ValidatedEdit, spec: _StateEdit, parameters: OpParameters
    ) -> LoweredEdit:
        site_selection = SiteSelection(spec.site, edit.heads)
        coordinates = tuple(site_selection.get_coordinates(self._info))
        return LoweredEdit(
            edit.path,
            parameters,
            site_selection,
            edit.layers,
            hook_indices=[get_hook_index(spec.site, layer) for layer in edit.layers],
            selector=as_selector(spec.positions),
            vector=edit.vector,
            unit_set=self.index_sets.intern(coordinates) if edit.heads else -1,
            is_noop=parameters.strength == 0,
        )

    def _lower_knockout(self, edit: ValidatedEdit, spec: KnockoutWindow) -> LoweredEdit:
        return LoweredEdit(
            edit.path,
            OpParameters(MASK_ATTENTION),
            SiteSelection("heads", edit.heads),
            edit.layers,
            hook_indices=[get_attention_hook_index(layer) for layer in edit.layers],
            selector=as_selector(spec.queries),
            key_selector=as_selector(spec.keys),
            unit_set=self.index_sets.intern(edit.heads) if edit.heads else -1,
        )

    def _lower_lesion(self, edit: ValidatedEdit, spec: LesionSet) -> Iterator[LoweredEdit]:
        """One edit for each site and layer, so that lesion sets share the layers they agree on."""
        sites: list[tuple[Site, list[tuple[int, int]], int]]
        sites = [("heads", spec.heads, self._info.head_dim), ("neurons", spec.neurons, 1)]
        for site, units, unit_width in sites:
            if not units:
                continue
            coordinates_by_layer: defaultdict[int, set[int]] = defaultdict(set)
            for layer, unit in units:
                coordinates = range(unit * unit_width, (unit + 1) * unit_width)
                coordinates_by_layer[layer % self._info.n_layers].update(coordinates)
            reference: tuple[TokenizedPrompt, ...] = ()
            if spec.fill != "zero":
                reference = self._texts.get_reference(spec.reference, f"{edit.path}.reference")
            for layer in sorted(coordinates_by_layer):
                yield LoweredEdit(
                    edit.path,
                    OpParameters(SET),
                    SiteSelection(site),
                    (layer,),
                    hook_indices=[get_hook_index(site, layer)],
                    selector=as_selector(spec.positions),
                    vector=LesionFill(spec.fill, reference, not spec.reference),
                    unit_set=self.index_sets.intern(tuple(sorted(coordinates_by_layer[layer]))),
                )


def _get_sized_parameters(
    opcode: int, spec: SizedEdit, *, relative: bool = False, clamp: bool = False
) -> OpParameters:
    # A clamped swap's strength also sets its direction, which rescaling to a match would not undo.
    strength = float(np.sign(spec.strength)) if spec.match else spec.strength
    return OpParameters(opcode, strength, relative, spec.cap or np.inf, clamp)
