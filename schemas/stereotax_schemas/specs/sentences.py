"""An experiment on a sentence model: embed each prompt, add each condition's offset, measure."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, Tag

from stereotax_schemas import limits
from stereotax_schemas.specs.base import Int, Name, Seed, Spec, make_discriminator, to_list
from stereotax_schemas.specs.experiment import Tokenize
from stereotax_schemas.specs.measures import Capture, MeasureSpec
from stereotax_schemas.specs.prompts import Labels, Text
from stereotax_schemas.specs.vectors import Var, Vector, VectorObject, get_reference_tag

Candidate = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[Var, Tag("<var>")],
    make_discriminator('a text or {"var": …}', get_reference_tag),
]


class SentenceCondition(Spec):
    """An offset to add to the embeddings."""

    name: Name
    offset: Vector | None = None
    """Left out, the embeddings stay as they are."""
    strength: float = 1.0
    """Multiplier on the offset; zero changes nothing."""
    prompts: Annotated[list[Name], Field(min_length=1)] | None = None
    """Ids of the prompts it applies to. Defaults to all."""
    labels: Labels = Field(default_factory=dict)
    """Extra columns for this condition's rows."""


class Similarity(MeasureSpec):
    """Ranks candidate texts by the cosine between their embeddings and the cell's."""

    kind: Literal["similarity"] = "similarity"
    candidates: Annotated[list[Candidate], Field(min_length=1), BeforeValidator(to_list)]
    """Texts, and vars that hold a prompt's own. A text that is given twice counts once."""
    top_k: Annotated[Int, Field(ge=1)] | None = None
    """Keeps this many of the nearest candidates. Left out, each candidate has a row."""


class Decode(MeasureSpec):
    """Turns the cell's embedding into text, without sampling."""

    kind: Literal["decode"] = "decode"
    max_new_tokens: Annotated[Int, Field(ge=1, le=limits.NEW_TOKENS)] = 48
    beams: Annotated[Int, Field(ge=1, le=32)] = 1
    """One is greedy."""
    language: Name | None = None
    """The language to write in. Defaults to that of the prompts."""


SentenceMeasure = Annotated[Capture | Similarity | Decode, Field(discriminator="kind")]


class SentenceExperiment(Tokenize):
    """Each prompt's embedding under each condition is a cell, and each measure reads every cell."""

    kind: Literal["sentences"] = "sentences"
    """Distinguishes it from an experiment on a language model, in a dict or a file."""
    vectors: dict[str, VectorObject] = Field(default_factory=dict)
    """By name. An `activation` is the mean embedding of its prompts."""
    conditions: Annotated[list[SentenceCondition], Field(min_length=1)] = Field(
        default_factory=lambda: [SentenceCondition(name="clean")]
    )
    measures: Annotated[list[SentenceMeasure], Field(min_length=1)] = Field(
        default_factory=lambda: list[SentenceMeasure]([Capture()])
    )
    normalize: bool = False
    """Scales every text's embedding to unit length, before any mean or offset."""
    language: Name | None = None
    """The texts' language token, for a model that takes one. Defaults to `eng_Latn` there."""
    seed: Seed = 0
    """Seeds every random draw."""
