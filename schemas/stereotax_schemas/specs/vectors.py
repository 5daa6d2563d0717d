"""Vectors: one value for each layer of the edit or measure that uses them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, Tag, model_validator

from stereotax_schemas.specs.base import (
    Int,
    Name,
    Seed,
    Spec,
    get_type_tag,
    has_field,
    make_discriminator,
    to_list,
    to_python,
)
from stereotax_schemas.specs.prompts import Passage, Text
from stereotax_schemas.specs.selectors import Positions, Site

_ARTIFACT_ID_PATTERN = "[0-9a-f]{64}"

ArtifactId = Annotated[str, Field(pattern=f"^{_ARTIFACT_ID_PATTERN}$")]


def _check_lens_name(name: str) -> str:
    if name != "logit" and not re.fullmatch(_ARTIFACT_ID_PATTERN, name):
        raise ValueError(
            f'expected "logit" or the id of a lens that you fitted or loaded, not {name!r:.80}'
        )
    return name


LensName = Annotated[
    str,
    AfterValidator(_check_lens_name),
    BeforeValidator(lambda lens: getattr(lens, "artifact", lens)),
]


class Var(Spec):
    """Stands for each prompt's own entry of `vars`, wherever a prompt id, vector or token goes."""

    var: str


class Exact(Spec):
    """A token as written, with no space put before it."""

    exact: Text


def get_reference_tag(value: Any) -> str:
    if has_field(value, "var"):
        return "<var>"
    return "<exact>" if has_field(value, "exact") else get_type_tag(value)


def _drop_vars(value: Any) -> Any:
    """A cell's prompt may be reused as a donor, which has no `vars` field."""
    return {k: v for k, v in value.items() if k != "vars"} if isinstance(value, dict) else value


def _squeeze_to_row(value: Any) -> Any:
    value = to_python(value)
    while isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # a batch of one, such as [1, width]
    if isinstance(value, list) and value and isinstance(value[0], list):
        raise ValueError("expected one list of numbers; for a row per layer, give {layer: list}")
    return value


DonorPassage = Annotated[Passage, BeforeValidator(_drop_vars)]


Token = Annotated[
    Annotated[Text, Tag("<text>")]
    | Annotated[int, Tag("<int>")]
    | Annotated[Exact, Tag("<exact>")]
    | Annotated[Var, Tag("<var>")],
    make_discriminator('a word, a token id, {"exact": …} or {"var": …}', get_reference_tag),
]

Donor = Annotated[
    Annotated[Name, Tag("<text>")]
    | Annotated[DonorPassage, Tag("<object>")]
    | Annotated[Var, Tag("<var>")],
    make_discriminator(
        'a prompt id, a prompt object, "self" or {"var": …}',
        lambda value: "<text>" if get_type_tag(value) == "<int>" else get_reference_tag(value),
    ),
]

Numbers = Annotated[list[float], Field(min_length=1), BeforeValidator(_squeeze_to_row)]


class VectorSpec(Spec):
    from_layer: (
        Annotated[
            Annotated[int, Tag("<int>")] | Annotated[dict[int, Int], Tag("<object>")],
            make_discriminator("a layer, or a map from each edited layer to its source"),
        ]
        | None
    ) = None
    """Takes the value from another layer: one for all, or a map from edited layer to source."""


class Values(VectorSpec):
    """Numbers as given."""

    kind: Literal["values"] = "values"
    values: Annotated[
        Annotated[Numbers, Tag("<list>")]
        | Annotated[dict[int, Numbers], Field(min_length=1), Tag("<object>")],
        make_discriminator("a list of numbers, or a map from layer to such a list"),
    ]
    """One list for every layer, or a list per layer."""


class Stored(VectorSpec):
    """A tensor of an uploaded or captured artifact."""

    kind: Literal["stored"] = "stored"
    artifact: ArtifactId
    key: Name
    """The tensor's name: `[width]` for every layer, or `[layers, width]`."""


class Activation(VectorSpec):
    """The model's own state on some prompts: the mean over positions, then over prompts."""

    kind: Literal["activation"] = "activation"
    prompts: Annotated[list[Donor], Field(min_length=1), BeforeValidator(to_list)]
    """Prompt ids, prompt objects that are not cells, or `"self"` for the cell's own prompt."""
    position: Positions | None = None
    """Left out, the edit's own positions are found on the donor and matched in order."""
    condition: Name | None = None
    """The donors run under this condition's edits. Left out, they run clean."""
    site: Site | None = None
    """Where the donors are read. Defaults to the site of use.

    Required in a steer, ablate or swap at `embed`, `attn_out` or `mlp_out`.
    """


class TokenDirection(VectorSpec):
    """The direction that raises a token's logit under a lens."""

    kind: Literal["token"] = "token"
    token: Token
    lens: LensName = "logit"
    """`"logit"`, or a lens's artifact."""
    gain: bool = True
    """Multiplies the unembedding row by the final norm's gain."""


class Random(VectorSpec):
    """A Gaussian draw. It never depends on the condition."""

    kind: Literal["random"] = "random"
    seed: Seed | None = None
    """Left out, it comes from the vector's name and the draw's path in it, or is 0."""
    like: "Vector | None" = None
    """Scales the draw to this vector's norm."""
    std: Annotated[float, Field(ge=0)] | None = None
    """Standard deviation of each coordinate. With neither this nor `like` it is 1."""
    norm: Literal["layer", "joint"] = "layer"
    """Matches `like` layer by layer, or with one scale for all the edit's layers."""
    per: Literal["layer", "prompt", "position"] = "layer"
    """Draws independently for each layer, also for each prompt, or also for each position."""
    within: "VectorList | None" = None
    """Draws inside the span of these vectors."""

    @model_validator(mode="after")
    def _check_scale_fields(self) -> Self:
        if self.like is not None and self.std is not None:
            raise ValueError("give like or std, not both")
        if self.like is None and self.norm == "joint":
            raise ValueError('norm "joint" needs like, the vector whose norm to match')
        return self


class Project(VectorSpec):
    """The part of a vector inside, or outside, the span of others."""

    kind: Literal["project"] = "project"
    vector: "Vector"
    onto: "VectorList"
    keep: Literal["inside", "rest"] = "inside"


class Term(Spec):
    weight: float = 1.0
    vector: "Vector"


class Sum(VectorSpec):
    """A weighted sum."""

    kind: Literal["sum"] = "sum"
    terms: Annotated[list[Term], Field(min_length=1)]


AnyVector = Values | Stored | Activation | TokenDirection | Random | Project | Sum
VectorObject = Annotated[AnyVector, Field(discriminator="kind")]

Vector = Annotated[
    Annotated[Text, Tag("<text>")]
    | Annotated[Var, Tag("<var>")]
    | Annotated[VectorObject, Tag("<object>")],
    make_discriminator(
        'a vector\'s name, {"var": …} or an object such as {"kind": "values", "values": […]}',
        get_reference_tag,
    ),
]
VectorList = Annotated[list[Vector], Field(min_length=1), BeforeValidator(to_list)]

for _spec in (Random, Project, Term, Sum):
    _spec.model_rebuild()
