"""Validates conditions: each edit, and the dependencies between conditions."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import check_index
from stereotax_schemas.specs.edits import (
    AnyEdit,
    ComposedPatch,
    KnockoutWindow,
    LesionSet,
    SizedEdit,
    StateEdit,
)
from stereotax_schemas.specs.experiment import Condition
from stereotax_schemas.validation.binding import get_edit_vector
from stereotax_schemas.validation.context import (
    BoundVector,
    ValidationContext,
    collect_lenses,
    get_representatives,
)
from stereotax_schemas.validation.sites import SiteSelection

ITEMS_PER_YIELD = 1024
_AMBIGUOUS_SITES = ("embed", "attn_out", "mlp_out")
"""They write to the residual stream, so a direction there may be the stream's or the site's own."""


@dataclass
class ValidatedEdit:
    spec: AnyEdit
    path: str
    layers: tuple[int, ...] = ()
    heads: tuple[int, ...] | None = None
    vector: BoundVector | None = None
    match: tuple[int, int] | None = None
    """The condition index and the edit index of the edit whose norm this one takes."""


@dataclass
class ValidatedCondition:
    prompts: Sequence[int]
    """The indices of the prompts that it applies to."""
    edits: list[ValidatedEdit]

    @property
    def has_match(self) -> bool:
        return any(edit.match for edit in self.edits)


def validate_conditions(
    context: ValidationContext,
) -> Generator[None, None, list[ValidatedCondition]]:
    conditions = []
    for index, spec in enumerate(context.experiment.conditions):
        conditions.append(_validate_condition(context, spec, f"conditions[{index}]"))
        if not (index + 1) % ITEMS_PER_YIELD:
            yield
    dependencies: dict[int, dict[int, str]] = {}
    for index, condition in enumerate(conditions):
        if not (index + 1) % ITEMS_PER_YIELD:
            yield
        for edit in condition.edits:
            nodes, used_conditions = get_representatives(edit.vector), {}
            for node in nodes:
                used_conditions.update(node.conditions)
            if edit.match:
                _check_match(context, edit, condition, conditions[edit.match[0]])
                used_conditions[edit.match[0]] = f"{edit.path}.match"
            if isinstance(edit.spec, StateEdit):  # after the match, which may narrow a band
                path = _get_vector_path(edit.spec, edit.path)
                selection = SiteSelection(edit.spec.site, edit.heads)
                context.check_vector_use(nodes, path, selection, edit.layers)
            if used_conditions:
                dependencies.setdefault(index, {}).update(used_conditions)
    _check_dependencies(context, dependencies)
    return conditions


def _validate_condition(
    context: ValidationContext, condition: Condition, path: str
) -> ValidatedCondition:
    prompts: Sequence[int] = range(len(context.prompt_ids))
    if condition.prompts:
        prompt_ids = dict.fromkeys(condition.prompts)
        prompts = tuple(
            context.binder.get_prompt_index(each, f"{path}.prompts") for each in prompt_ids
        )
    edits = [
        _validate_edit(context, edit, f"{path}.edits[{i}]", prompts)
        for i, edit in enumerate(condition.edits)
    ]
    return ValidatedCondition(prompts, edits)


def _validate_edit(
    context: ValidationContext, edit: AnyEdit, path: str, prompts: Sequence[int]
) -> ValidatedEdit:
    info = context.info
    if isinstance(edit, KnockoutWindow):
        context.check_spans(edit.keys, f"{path}.keys", prompts)
        context.check_spans(edit.queries, f"{path}.queries", prompts)
        layers = info.resolve_layers(edit.layers, f"{path}.layers")
        return ValidatedEdit(edit, path, layers, info.resolve_heads(edit.heads, f"{path}.heads"))
    context.check_spans(edit.positions, f"{path}.positions", prompts)
    if isinstance(edit, LesionSet):
        for i, (layer, head) in enumerate(edit.heads):
            info.resolve_layer(layer, f"{path}.heads[{i}]")
            info.get_site_width("heads", f"{path}.heads")
            check_index(head, info.n_heads, "head", f"{path}.heads[{i}]")
        for i, (layer, neuron) in enumerate(edit.neurons):
            info.resolve_layer(layer, f"{path}.neurons[{i}]")
            neuron_count = info.get_site_width("neurons", f"{path}.neurons")
            check_index(neuron, neuron_count, "neuron", f"{path}.neurons[{i}]")
        return ValidatedEdit(edit, path)
    info.get_site_width(edit.site, f"{path}.site")
    vector = context.bind(get_edit_vector(edit), _get_vector_path(edit, path), prompts)
    if edit.site in _AMBIGUOUS_SITES and not isinstance(edit, ComposedPatch):
        _require_activation_sites(edit, vector, path)
    layers = context.resolve_layers(
        edit.layers, f"{path}.layers", edit.site, collect_lenses(get_representatives(vector))
    )
    heads = info.resolve_heads(edit.heads, f"{path}.heads", edit.site)
    validated = ValidatedEdit(edit, path, layers, heads, vector)
    if isinstance(edit, SizedEdit) and edit.match:
        index = context.binder.get_condition_index(edit.match.condition, f"{path}.match.condition")
        validated.match = index, edit.match.edit
    return validated


def _require_activation_sites(edit: StateEdit, vector: BoundVector, path: str) -> None:
    for node in get_representatives(vector):
        if node.missing_site_path:
            raise InvalidSpec(
                f"{node.missing_site_path}.site: it is required, since an activation is ambiguous "
                f'at the site "{edit.site}" of {path}; set it to "resid" for a direction of the '
                f'residual stream, or to "{edit.site}" for the donors\' own state there'
            )


def _get_vector_path(edit: StateEdit, path: str) -> str:
    return f"{path}.vector" if hasattr(edit, "vector") else path


def _check_match(
    context: ValidationContext,
    edit: ValidatedEdit,
    condition: ValidatedCondition,
    matched_condition: ValidatedCondition,
) -> None:
    """The matched edit must cover the prompts and layers of `edit`. The worker checks positions."""
    spec, path = edit.spec, f"{edit.path}.match"
    assert isinstance(spec, SizedEdit) and spec.match
    name = f'condition "{spec.match.condition}"'
    if spec.match.edit >= len(matched_condition.edits):
        raise InvalidSpec(
            f"{path}.edit: {name} has no edit {spec.match.edit}, only "
            f"{len(matched_condition.edits)} counted from 0; name the edit whose size to take"
        )
    if matched_condition.has_match:
        raise InvalidSpec(
            f"{path}.condition: {name} has a match itself; name a condition that has none"
        )
    matched_edit = matched_condition.edits[spec.match.edit]
    if not isinstance(matched_edit.spec, StateEdit) or matched_edit.spec.site != spec.site:
        raise InvalidSpec(
            f"{path}: {matched_edit.path} is not a steer, patch, ablate or swap at the site "
            f'"{spec.site}"; name one that is'
        )
    if isinstance(spec.layers, str) and spec.layers == matched_edit.spec.layers:
        shared_layers = tuple(layer for layer in edit.layers if layer in matched_edit.layers)
        edit.layers = shared_layers if shared_layers or not matched_edit.layers else edit.layers
    missing_layers = set(edit.layers).difference(matched_edit.layers)
    if matched_edit.layers and missing_layers:
        raise InvalidSpec(
            f"{path}: {matched_edit.path} changes nothing at layer {min(missing_layers)}, so has "
            f"no size there; keep to its layers, {list(matched_edit.layers)}"
        )
    if missing_indices := set(condition.prompts).difference(matched_condition.prompts):
        raise InvalidSpec(
            f"{path}.condition: {name} does not apply to prompt "
            f'"{context.prompt_ids[min(missing_indices)]}"; give both conditions the same prompts'
        )


def _check_dependencies(
    context: ValidationContext, dependencies: dict[int, dict[int, str]]
) -> None:
    """`dependencies` maps a condition index to those that it uses, each with its field path."""
    try:
        order = list(TopologicalSorter(dependencies).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        description = " → ".join(context.experiment.conditions[index].name for index in cycle)
        raise InvalidSpec(
            f"{dependencies[cycle[0]][cycle[1]]}: conditions form a cycle ({description}); remove "
            "one reference"
        ) from None
    depths: dict[int, int] = {}
    for index in order:
        depths[index] = 1 + max((depths[used] for used in dependencies.get(index, ())), default=0)
        if depths[index] > limits.CONDITION_NESTING:
            raise InvalidSpec(
                f"conditions[{index}]: it ends a chain of more than {limits.CONDITION_NESTING} "
                "conditions that each depend on the previous one; capture the states, and continue "
                "in another job",
                exceeds_limit=True,
            )
