"""Edits: what a condition does to the model."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stereotax_schemas.specs.base import Int, Name, Spec, to_list, to_python
from stereotax_schemas.specs.prompts import Text
from stereotax_schemas.specs.selectors import HEAD_SITES, Indices, Layers, Positions, Site
from stereotax_schemas.specs.vectors import Vector, VectorList

_DEFAULT_QUERIES: Positions = ["last", "generated"]

Units = Annotated[list[tuple[Int, Int]], BeforeValidator(to_python)]


class Match(Spec):
    """Another condition's edit, whose change in the same prompt, layer and position sets a size."""

    condition: Name
    edit: Annotated[Int, Field(ge=0)] = 0
    """Its index in that condition."""


class StateEdit(Spec):
    """An edit of the activation at a site."""

    layers: Layers | None = None
    """Required, except at the site `embed`. Layer l is block l."""
    site: Site = "resid"
    heads: Indices | None = None
    """At `heads`, `q`, `k` or `v`, narrows the edit, its vectors and its norms to these heads."""

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if self.layers is None and self.site != "embed":
            raise ValueError('layers is required: an index, a list, "all" or a band')
        if self.heads is not None and self.site not in HEAD_SITES:
            raise ValueError(f'heads needs site "heads", "q", "k" or "v", not "{self.site}"')
        return self


class SizedEdit(StateEdit):
    """An edit whose change can be scaled."""

    positions: Positions = "all"
    strength: float = 1.0
    """Multiplier on the change; zero changes nothing."""
    cap: Annotated[float, Field(gt=0)] | None = None
    """Limits the norm of the change to this fraction of the state's norm."""
    match: Match | None = None
    """Gives the change that edit's realised norm. Of `strength`, only the sign then counts."""


class Steer(SizedEdit):
    """Adds a vector to the state."""

    kind: Literal["steer"] = "steer"
    vector: Vector
    scale: Literal["raw", "unit", "relative"] = "raw"
    """Uses the vector as it is, at length 1, or at the length of the state it is added to."""


class ComposedPatch(StateEdit):
    """Replaces the state with a vector."""

    kind: Literal["patch"] = "patch"
    vector: Vector
    positions: Positions = "last"


class Ablate(StateEdit):
    """Projects the span of some vectors out of the state."""

    kind: Literal["ablate"] = "ablate"
    vectors: VectorList
    positions: Positions = "all"


class Swap(SizedEdit):
    """Gives the target direction what the state has of the source direction."""

    kind: Literal["swap"] = "swap"
    source: Vector
    target: Vector
    mode: Literal["coordinates", "transfer"] = "coordinates"
    """Exchanges the state's two coordinates, or moves its projection on the source."""
    clamp: bool | None = None
    """Swaps what the unedited model has there, so that a later layer cannot swap it back.

    Left out, it is on for `coordinates` over several layers.
    """


class LesionSet(Spec):
    """Sets heads and neurons to fixed values. An empty set changes nothing."""

    kind: Literal["lesion"] = "lesion"
    heads: Units = Field(default_factory=list)
    """`[layer, head]` pairs: slices of the attention output projection's input."""
    neurons: Units = Field(default_factory=list)
    """`[layer, neuron]` pairs: coordinates of the MLP down projection's input."""
    fill: Literal["mean", "zero", "resample"] = "mean"
    """The units' mean over the reference, zero, or their values at a drawn reference token."""
    reference: Annotated[list[Text], Field(min_length=1), BeforeValidator(to_list)] | None = None
    """Texts for `mean` and `resample`. Defaults to the first 24 built-in passages."""
    positions: Positions = "all"


class KnockoutWindow(Spec):
    """Masks attention from some positions to others, before the softmax."""

    kind: Literal["knockout"] = "knockout"
    layers: Layers
    keys: Positions
    """The key positions to mask."""
    queries: Positions = Field(default=_DEFAULT_QUERIES)
    """The query positions that cannot attend to `keys`."""
    heads: Indices | None = None
    """Query heads. Defaults to all."""


AnyEdit = Steer | ComposedPatch | LesionSet | KnockoutWindow | Ablate | Swap
Edit = Annotated[AnyEdit, Field(discriminator="kind")]
