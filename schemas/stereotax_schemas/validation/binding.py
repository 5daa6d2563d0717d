"""Binds vector specs: replaces names and vars with their values, giving a graph of `VectorNode`.

Equal vectors become one node, so the worker computes each once. A vector is first bound without a
prompt. Only if that fails, because it uses a var, `"self"` or a draw per prompt, is it bound for
each prompt.

A node's `seed_path` is its location within the named vector that contains it, such as `v/0/like`.
It is the default seed of a random draw, so its spelling must not change.
"""

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.edits import Ablate, ComposedPatch, Steer, Swap
from stereotax_schemas.specs.experiment import Condition, Experiment, Prompt
from stereotax_schemas.specs.prompts import Passage
from stereotax_schemas.specs.selectors import STREAM_SITES, Site
from stereotax_schemas.specs.sentences import SentenceCondition, SentenceExperiment
from stereotax_schemas.specs.vectors import (
    Activation,
    AnyVector,
    Exact,
    Project,
    Random,
    Sum,
    TokenDirection,
    Values,
    Var,
    Vector,
    VectorList,
    VectorSpec,
)
from stereotax_schemas.validation.sites import SiteSelection, find_layer_indices

TokenSpec = str | int | Exact
"""A word, a token id, or a token as written."""

_Result = TypeVar("_Result")

_BOUND_FIELDS = {
    *("terms", "vector", "onto", "like", "within", "prompts", "token"),
    *("vectors", "source", "target"),
}
"""The fields that may hold names or vars. A node stores their bound values."""


class Basis(VectorSpec):
    """An ablation's vectors. Evaluates to an orthonormal basis of their span."""

    vectors: VectorList


class SwapVectors(VectorSpec):
    """A swap's vectors. Evaluates to its read and write directions and a basis of their plane."""

    source: Vector
    target: Vector
    mode: Literal["coordinates", "transfer"]
    matched: bool


def get_edit_vector(edit: Steer | ComposedPatch | Ablate | Swap) -> Vector | Basis | SwapVectors:
    """An edit with several vectors gives one spec that holds them, so that they bind together."""
    if isinstance(edit, Ablate):
        return Basis.model_construct(vectors=edit.vectors)
    if isinstance(edit, Swap):
        return SwapVectors.model_construct(
            source=edit.source, target=edit.target, mode=edit.mode, matched=bool(edit.match)
        )
    return edit.vector


@dataclass(eq=False)
class VectorNode:
    """A vector without names or vars. Nodes compare by identity."""

    spec: AnyVector | Basis | SwapVectors
    path: str
    """Its field path in the request, for error messages."""
    inputs: list["VectorNode"] = field(default_factory=list)
    """A sum's terms, the vector to project, or a draw's `like`."""
    basis: list["VectorNode"] = field(default_factory=list)
    """The vectors of `onto`, `within`, a `Basis` or `SwapVectors`."""
    donors: list[tuple[Passage, str]] = field(default_factory=list)
    """An activation's prompts, each with its path."""
    condition: int | None = None
    """The index of the condition that `donors` run under."""
    token: TokenSpec = 0
    seed: int = 0
    prompt_id: str = ""
    """Set for a draw per prompt or per position."""

    # The fields below also cover the node's descendants.
    is_per_position: bool = False
    """Whether the value differs between the positions of an edit."""
    height: int = 1
    lenses: dict[str, str] = field(default_factory=dict)
    """The path of each lens artifact that is needed at the layer of use."""
    conditions: dict[int, str] = field(default_factory=dict)
    """The path of each condition index that a donor runs under."""
    missing_site_path: str = ""
    """The path of an activation that has no `site`, if there is one."""
    structure_id: int = 0
    """Equal for vectors that differ only in donors, tokens, weights and seeds."""


class SumTerm(NamedTuple):
    weight: float
    vector: Any
    path: str
    seed_path: str


def get_source_layers(node: VectorNode, layers: Sequence[int], info: ModelInfo) -> tuple[int, ...]:
    """For each of `layers`, the layer at which `node` is evaluated, according to `from_layer`."""
    from_layer, path = node.spec.from_layer, f"{node.path}.from_layer"
    if from_layer is None:
        return tuple(layers)
    if isinstance(from_layer, int):
        return (info.resolve_layer(from_layer, path),) * len(layers)
    sources, indices = list(from_layer.values()), find_layer_indices(from_layer, layers, info, path)
    return tuple(info.resolve_layer(sources[index], path) for index in indices)


class _PromptRequired(Exception):
    """A vector that depends on the prompt was bound with `prompt_index=None`."""


class VectorBinder:
    """Binds the vectors and tokens of one experiment."""

    def __init__(self, experiment: Experiment | SentenceExperiment, info: ModelInfo) -> None:
        self._experiment, self._info = experiment, info
        conditions: Sequence[Condition | SentenceCondition] = experiment.conditions
        self._condition_indices = {each.name: index for index, each in enumerate(conditions)}
        self._node_cache: dict[tuple[int, str, Hashable], VectorNode | None] = {}
        """By the spec's `id`, its seed path and its prompt key. None if it requires a prompt."""
        self._spec_json: dict[int, tuple[VectorSpec, str]] = {}
        """By `id`: the spec, kept alive so that its `id` is not reused, and its other fields."""
        self._interned_nodes: dict[Hashable, VectorNode] = {}
        self._structure_ids: dict[Hashable, int] = {}
        self._checked_uses: set[tuple[int, SiteSelection, tuple[int, ...]]] = set()
        self._path_stack: list[str] = []

    @cached_property
    def prompt_ids(self) -> list[str]:
        return self._experiment.get_prompt_ids()

    @cached_property
    def _prompt_indices(self) -> dict[str, int]:
        return {prompt_id: index for index, prompt_id in enumerate(self.prompt_ids)}

    def bind(
        self, vector: Any, path: str, prompt_index: int | None, seed_path: str = ""
    ) -> VectorNode:
        """`vector` is a spec, the name of one, or a var."""
        if isinstance(vector, Var):
            vector, path = self._get_var(vector, path, prompt_index)
        vector, path, seed_path = self._resolve_name(vector, path, seed_path)
        if not isinstance(vector, VectorSpec):
            raise InvalidSpec(f"{path}: expected a vector or its name, not {vector!r:.60}")
        if id(vector) not in self._spec_json:
            self._spec_json[id(vector)] = vector, vector.model_dump_json(exclude=_BOUND_FIELDS)

        for index in (None, prompt_index):
            key = (id(vector), seed_path, self._get_prompt_key(vector, index))
            if key not in self._node_cache:
                self._node_cache[key] = self._create_node(vector, path, seed_path, index)
            if node := self._node_cache[key]:
                return node
        raise _PromptRequired

    def bind_shared(self, vector: Any, path: str, seed_path: str = "") -> VectorNode | None:
        """None if `vector` depends on the prompt."""
        try:
            return self.bind(vector, path, None, seed_path)
        except _PromptRequired:
            return None

    def map_prompts(
        self, bind: Callable[[int | None], _Result], prompt_indices: Sequence[int]
    ) -> dict[int, _Result]:
        """Call `bind` for each prompt, or once for all if its result does not depend on one."""
        try:
            return dict.fromkeys(prompt_indices, bind(None))
        except _PromptRequired:
            return {index: bind(index) for index in prompt_indices}

    def bind_tokens(
        self, tokens: Sequence[Any], path: str, prompt_index: int | None
    ) -> list[tuple[TokenSpec, str]]:
        """Each token with its path."""
        bound_tokens = list(self.expand_vars(tokens, path, prompt_index))
        for token, token_path in bound_tokens:
            if not isinstance(token, TokenSpec):
                raise InvalidSpec(f"{token_path}: expected a word or a token id, not {token!r:.60}")
            if isinstance(token, int):
                self._info.check_token_ids([token], token_path)
        return bound_tokens

    def bind_probe_vectors(
        self, vectors: Sequence[Any], path: str, prompt_index: int | None
    ) -> list[tuple[str, VectorNode]]:
        """Each vector with its label: its name, its var's name, or else its index."""
        nodes = []
        for index, vector in enumerate(vectors):
            item_path, seed_path = f"{path}[{index}]", f"/probe/{index}"
            label = vector if isinstance(vector, str) else str(index)
            if isinstance(vector, Var):
                label = vector.var
                vector, item_path = self._get_var(vector, item_path, prompt_index)
            if isinstance(vector, list):
                for j, item in enumerate(vector):
                    node = self.bind(item, f"{item_path}[{j}]", prompt_index, f"{seed_path}/{j}")
                    nodes.append((f"{label}[{j}]", node))
            else:
                nodes.append((label, self.bind(vector, item_path, prompt_index, seed_path)))
        return nodes

    def expand_vars(
        self, items: Sequence[Any], path: str, prompt_index: int | None
    ) -> Iterator[tuple[Any, str]]:
        """The items with their paths. A var is replaced by its value, or by its list's items."""
        for index, item in enumerate(items):
            item_path = path if path.endswith(".token") else f"{path}[{index}]"
            if isinstance(item, Var):
                item, item_path = self._get_var(item, item_path, prompt_index)
            if isinstance(item, list):
                yield from ((value, f"{item_path}[{j}]") for j, value in enumerate(item))
            else:
                yield item, item_path

    def get_sum_terms(self, vector: Any, path: str, seed_path: str) -> list[SumTerm]:
        """Empty unless `vector` is a sum without `from_layer`."""
        spec, path, seed_path = self._resolve_name(vector, path, seed_path)
        is_plain_sum = isinstance(spec, Sum) and spec.from_layer is None
        return _list_terms(spec, path, seed_path) if is_plain_sum else []

    def get_donors(self) -> list[Passage]:
        """The donors of all nodes so far, once for each condition that they run under."""
        donors = {
            (id(donor), node.condition): donor
            for node in self._interned_nodes.values()
            for donor, _ in node.donors
        }
        return list(donors.values())

    def get_condition_index(self, name: str, path: str) -> int:
        if name not in self._condition_indices:
            hint = suggest_name(name, self._condition_indices)
            raise InvalidSpec(f'{path}: no condition is named "{name}"; {hint}')
        return self._condition_indices[name]

    def get_prompt_index(self, prompt_id: str, path: str) -> int:
        if prompt_id not in self._prompt_indices:
            hint = suggest_name(prompt_id, self.prompt_ids)
            raise InvalidSpec(f'{path}: no prompt has the id "{prompt_id}"; {hint}')
        return self._prompt_indices[prompt_id]

    def check_use(
        self, node: VectorNode, selection: SiteSelection, layers: tuple[int, ...]
    ) -> None:
        """Raise `InvalidSpec` unless `node` has a value of the site's width at each of `layers`."""
        if (node.structure_id, selection, layers) in self._checked_uses:
            return
        self._checked_uses.add((node.structure_id, selection, layers))
        spec, info = node.spec, self._info
        layers = get_source_layers(node, layers, info)
        if isinstance(spec, Values):
            path, values = f"{node.path}.values", spec.values
            if isinstance(values, dict):
                find_layer_indices(values, layers, info, path)
            for row in values.values() if isinstance(values, dict) else [values]:
                selection.check_width(len(row), info, path)
        elif isinstance(spec, TokenDirection) and selection.site not in STREAM_SITES:
            raise InvalidSpec(
                f"{node.path}: a token's direction lies in the residual stream, not at the site "
                f'"{selection.site}"; use "resid", "embed", "attn_out" or "mlp_out"'
            )
        elif isinstance(spec, Activation):
            _check_activation_site(spec, node.path, selection.site, layers, info)
        for child in node.inputs + node.basis:
            self.check_use(child, selection, layers)

    def _get_prompt_key(self, vector: VectorSpec, prompt_index: int | None) -> Hashable:
        """Equal for prompts whose vars give an activation the same ids, as in a row of a grid."""
        if prompt_index is None or not isinstance(vector, Activation):
            return prompt_index
        prompt_vars = self._experiment.prompts[prompt_index].vars
        donors: list[Any] = []
        for item in vector.prompts:
            value = prompt_vars.get(item.var) if isinstance(item, Var) else item
            donors += value if isinstance(value, list) else [value]
        are_ids = {str, int}.issuperset(map(type, donors)) and "self" not in donors
        return tuple(donors) if are_ids else prompt_index

    def _resolve_name(self, vector: Any, path: str, seed_path: str) -> tuple[Any, str, str]:
        """A named vector has its own path and seed path. Anything else is returned unchanged."""
        if not isinstance(vector, str):
            return vector, path, seed_path
        if vector not in (named_vectors := self._experiment.vectors):
            hint = suggest_name(vector, named_vectors)
            raise InvalidSpec(f'{path}: no vector is named "{vector}"; {hint}')
        return named_vectors[vector], f"vectors.{vector}", vector

    def _create_node(
        self, spec: Any, path: str, seed_path: str, prompt_index: int | None
    ) -> VectorNode | None:
        """The interned node, or None if `spec` requires a prompt and `prompt_index` is None."""
        stack = self._path_stack
        if path in stack:
            cycle = " → ".join([*stack[stack.index(path) :], path])
            raise InvalidSpec(f"{path}: vectors form a cycle ({cycle}); remove one reference")
        stack.append(path)
        try:
            node = VectorNode(spec, path)
            if len(stack) <= limits.VECTOR_NESTING:
                self._bind_fields(node, seed_path, prompt_index)
            children = node.inputs + node.basis
            for child in children:
                node.is_per_position |= child.is_per_position
                node.height = max(node.height, child.height + 1)
                node.lenses |= child.lenses
                node.conditions |= child.conditions
                node.missing_site_path = node.missing_site_path or child.missing_site_path
            if spec.from_layer is not None:
                node.lenses = {}
            if max(node.height, len(stack)) > limits.VECTOR_NESTING:
                raise InvalidSpec(
                    f"{stack[0]}: vectors nest more than {limits.VECTOR_NESTING} deep; "
                    "put the terms in one sum",
                    exceeds_limit=True,
                )
            _, spec_json = self._spec_json[id(spec)]
            structure = (spec_json, len(node.inputs), *[child.structure_id for child in children])
            node.structure_id = self._structure_ids.setdefault(structure, len(self._structure_ids))
            return self._interned_nodes.setdefault(_get_intern_key(node), node)
        except _PromptRequired:
            return None
        finally:
            stack.pop()

    def _bind_fields(self, node: VectorNode, seed_path: str, prompt_index: int | None) -> None:
        spec, path = node.spec, node.path

        def bind_field(name: str, field_seed_path: str) -> VectorNode:
            return self.bind(getattr(spec, name), f"{path}.{name}", prompt_index, field_seed_path)

        def bind_basis(name: str) -> list[VectorNode]:
            items = self.expand_vars(getattr(spec, name) or [], f"{path}.{name}", prompt_index)
            return [
                self.bind(vector, item_path, prompt_index, f"{seed_path}/span/{index}")
                for index, (vector, item_path) in enumerate(items)
            ]

        match spec:
            case Activation():
                donors = self.expand_vars(spec.prompts, f"{path}.prompts", prompt_index)
                node.donors = [self._resolve_donor(*donor, prompt_index) for donor in donors]
                node.is_per_position = spec.position is None
                node.missing_site_path = "" if spec.site else path
                if spec.condition is not None:
                    node.condition = self.get_condition_index(spec.condition, f"{path}.condition")
                    node.conditions = {node.condition: f"{path}.condition"}
            case TokenDirection():
                tokens = self.bind_tokens([spec.token], f"{path}.token", prompt_index)
                if len(tokens) > 1:
                    raise InvalidSpec(f"{path}.token: its var holds a list; give one token")
                node.token = tokens[0][0]
                node.lenses = {} if spec.lens == "logit" else {spec.lens: f"{path}.lens"}
            case Random():
                node.seed = zlib.crc32(seed_path.encode()) if spec.seed is None else spec.seed
                if spec.per != "layer":
                    node.prompt_id = self.prompt_ids[_require_prompt(prompt_index)]
                node.is_per_position = spec.per == "position"
                if spec.like is not None:
                    node.inputs = [bind_field("like", f"{seed_path}/like")]
                node.basis = bind_basis("within")
            case Project():
                node.inputs = [bind_field("vector", f"{seed_path}/vector")]
                node.basis = bind_basis("onto")
            case Sum():
                node.inputs = [
                    self.bind(term.vector, term.path, prompt_index, term.seed_path)
                    for term in _list_terms(spec, path, seed_path)
                ]
            case Basis():
                node.basis = bind_basis("vectors")
            case SwapVectors():
                node.basis = [bind_field("source", "/source"), bind_field("target", "/target")]

    def _resolve_donor(
        self, donor: Any, path: str, prompt_index: int | None
    ) -> tuple[Passage, str]:
        if isinstance(donor, (str, int)):
            if donor == "self":
                index = _require_prompt(prompt_index)
            else:
                index = self.get_prompt_index(str(donor), path)
            return self._experiment.prompts[index], f"prompts[{index}]"
        if not isinstance(donor, Passage):
            raise InvalidSpec(f"{path}: expected a prompt or its id, not {donor!r:.60}")
        return donor, path

    def _get_var(self, var: Var, path: str, prompt_index: int | None) -> tuple[Any, str]:
        """The prompt's value for `var`, and that value's path."""
        index = _require_prompt(prompt_index)
        prompt_vars = self._experiment.prompts[index].vars
        if var.var not in prompt_vars:
            raise InvalidSpec(
                f'{path}: prompt "{self.prompt_ids[index]}" has no var "{var.var}"; add it to '
                f"prompts[{index}].vars, or list the condition's prompts"
            )
        return prompt_vars[var.var], f"prompts[{index}].vars.{var.var}"


def _check_activation_site(
    spec: Activation, path: str, use_site: Site, source_layers: Sequence[int], info: ModelInfo
) -> None:
    site = spec.site or use_site
    width, use_width = info.get_site_width(site, f"{path}.site"), info.get_site_width(use_site)
    if width != use_width:
        raise InvalidSpec(
            f'{path}.site: "{site}" has width {width}, but the vector is used at "{use_site}", '
            f"which has width {use_width}; choose a site of that width"
        )
    # An explicit "embed" has the same value at every layer of use.
    if site == "embed" and any(source_layers) and (not spec.site or spec.from_layer is not None):
        raise InvalidSpec(
            f'{path}.site: the donors would be read at "embed", which has no layer '
            f'{max(source_layers)}; set site to "resid" for the output of that block, or remove '
            "from_layer"
        )


def _list_terms(spec: Sum, path: str, seed_path: str) -> list[SumTerm]:
    return [
        SumTerm(term.weight, term.vector, f"{path}.terms[{index}].vector", f"{seed_path}/{index}")
        for index, term in enumerate(spec.terms)
    ]


def _get_intern_key(node: VectorNode) -> Hashable:
    """Equal for nodes with equal values."""
    spec = node.spec
    weights = tuple([term.weight for term in spec.terms]) if isinstance(spec, Sum) else ()
    donors = tuple(
        [
            id(donor) if isinstance(donor, Prompt) else donor.model_dump_json()
            for donor, _ in node.donors
        ]
    )
    scalars = node.structure_id, node.token, node.seed, node.prompt_id
    return scalars, weights, donors, tuple(node.inputs), tuple(node.basis)


def _require_prompt(prompt_index: int | None) -> int:
    if prompt_index is None:
        raise _PromptRequired
    return prompt_index
