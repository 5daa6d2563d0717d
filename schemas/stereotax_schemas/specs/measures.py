"""Measures: what is read from each cell. Each gives one table."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stereotax_schemas import limits
from stereotax_schemas.specs.base import Int, Name, Spec, to_list
from stereotax_schemas.specs.prompts import Text
from stereotax_schemas.specs.selectors import Layers, Positions, Site, as_selector
from stereotax_schemas.specs.vectors import LensName, Token, Vector, VectorList

TableName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$")]


class MeasureSpec(Spec):
    kind: str
    name: TableName | None = None
    """The table's name. Defaults to the measure's kind."""

    @property
    def table(self) -> str:
        return self.name or self.kind


class ContinuedMeasure(MeasureSpec):
    continuation: Name | None = None
    """What fills the generated positions: a `generate` measure's name, or an answer's.

    Defaults to `"generate"` if the positions name `"generated"`.
    """

    def get_continuation(self) -> str | None:
        """`continuation`, or its default."""
        positions: Positions = getattr(self, "positions", getattr(self, "queries", "all"))
        return self.continuation or ("generate" if "generated" in as_selector(positions) else None)


class Answers(MeasureSpec):
    """Scores each prompt's answers by teacher forcing."""

    kind: Literal["answers"] = "answers"
    tokens: Literal["all", "first"] = "all"
    """Scores the whole answer, or only its first token that is not just whitespace."""


class StateMeasure(ContinuedMeasure):
    layers: Layers = "all"
    positions: Positions = "last"


class ValueMeasure(StateMeasure):
    vector: Vector | None = None
    """Measured instead of the state."""


class LensMeasure(ValueMeasure):
    lens: LensName = "logit"
    """`"logit"`, or a lens's artifact. A band or `"all"` then holds only its fitted layers."""


class LensReadout(LensMeasure):
    """Reads the residual stream as tokens."""

    kind: Literal["lens"] = "lens"
    top_k: Annotated[Int, Field(ge=0, le=limits.TOP_K)] = 10
    tokens: Annotated[list[Token], BeforeValidator(to_list)] = Field(default_factory=list)
    """Tokens to report whatever their rank."""
    soft_cap: bool = True
    """False leaves out the soft cap of a model that has one, which makes logits linear."""
    control_draw: Annotated[Int, Field(ge=0)] = 0
    """With a random control lens, each number above 0 reads through another draw of the control,
    made by permuting the stored matrices' rows and columns with random signs."""

    @model_validator(mode="after")
    def _check_has_output(self) -> Self:
        if not self.top_k and not self.tokens:
            raise ValueError("top_k is 0 and no tokens are tracked; give one of them")
        return self


class Decompose(LensMeasure):
    """Writes the residual stream as a non-negative sum of a few tokens' directions."""

    kind: Literal["decompose"] = "decompose"
    k: Annotated[Int, Field(ge=1, le=limits.DECOMPOSED_TOKENS)] = 25
    """The maximum number of tokens in the sum."""


class Probe(StateMeasure):
    """The state's inner product and cosine with each of some vectors."""

    kind: Literal["probe"] = "probe"
    site: Site = "resid"
    vectors: VectorList


class Generate(MeasureSpec):
    """Continues the prompt, with every edit applied."""

    kind: Literal["generate"] = "generate"
    max_new_tokens: Annotated[Int, Field(ge=1, le=limits.NEW_TOKENS)] = 16
    temperature: Annotated[float, Field(ge=0)] = 0.0
    """Zero is greedy."""
    top_k: Annotated[Int, Field(ge=1)] | None = None
    """Samples from this many of the likeliest tokens, and their ties. Applied before `top_p`."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples from the likeliest tokens that together hold this much probability."""
    stop: Annotated[list[Text], BeforeValidator(to_list)] = Field(default_factory=list)
    """Strings that end the generation. They are left out of its text."""
    ignore_eos: bool = False
    """Continues past an end-of-text token."""
    samples: Annotated[Int, Field(ge=1, le=limits.SAMPLES)] = 1

    @model_validator(mode="after")
    def _check_sample_count(self) -> Self:
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("greedy samples would all be the same; set a temperature above 0")
        return self


class Loss(MeasureSpec):
    """Mean negative log-likelihood of the prompt's own tokens, from the second on."""

    kind: Literal["loss"] = "loss"


class KL(ContinuedMeasure):
    """KL(clean ‖ edited) of the next token, in nats, over the whole vocabulary."""

    kind: Literal["kl"] = "kl"
    positions: Positions = "last"


class Attention(ContinuedMeasure):
    """Each head's attention weight, summed over keys and averaged over queries."""

    kind: Literal["attention"] = "attention"
    layers: Layers = "all"
    queries: Positions = "last"
    keys: Positions


class EditSize(ContinuedMeasure):
    """The norm of each edit's change, after rounding to the model's dtype."""

    kind: Literal["edit_size"] = "edit_size"


class Capture(ValueMeasure):
    """Stores states in an artifact. The table is an index into it."""

    kind: Literal["capture"] = "capture"
    site: Site = "resid"
    reduce: Annotated[
        Literal["mean", "gram"] | None, BeforeValidator(lambda v: None if v == "none" else v)
    ] = None
    """Keeps the states' mean, or the sum of their outer products, in place of the states."""
    over: Literal["positions", "prompts"] = "positions"
    """Reduces each cell's positions, or those of all a condition's prompts together."""

    @model_validator(mode="after")
    def _check_pooling(self) -> Self:
        if self.over == "prompts" and self.reduce is None:
            raise ValueError('over "prompts" needs reduce "mean" or "gram"')
        return self


AnyMeasure = (
    Answers
    | LensReadout
    | Probe
    | Decompose
    | Generate
    | Loss
    | KL
    | Attention
    | EditSize
    | Capture
)
Measure = Annotated[AnyMeasure, Field(discriminator="kind")]
