"""The experiment: prompts × conditions, and what to measure in each cell."""

import re
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, Tag, field_validator

from stereotax_schemas import limits
from stereotax_schemas.specs.base import (
    Name,
    Seed,
    Spec,
    get_list_tag,
    get_type_tag,
    has_field,
    make_discriminator,
    to_python,
)
from stereotax_schemas.specs.edits import Edit
from stereotax_schemas.specs.measures import Measure
from stereotax_schemas.specs.prompts import Labels, Passage, Text
from stereotax_schemas.specs.vectors import DonorPassage, Exact, VectorObject, get_reference_tag


def _get_var_tag(value: Any) -> str:
    if (tag := get_type_tag(value)) != "<object>":
        return tag
    return "<vector>" if has_field(value, "kind") else get_reference_tag(value)


VarItem = Annotated[
    Annotated[Text, Tag("<text>")]
    | Annotated[int, Tag("<int>")]
    | Annotated[Exact, Tag("<exact>")]
    | Annotated[VectorObject, Tag("<vector>")]
    | Annotated[DonorPassage, Tag("<object>")],
    make_discriminator("a prompt or its id, a vector or its name, or a token", _get_var_tag),
]

VarValue = Annotated[
    Annotated[VarItem, Tag("<one>")]
    | Annotated[list[VarItem], Field(min_length=1), BeforeValidator(to_python), Tag("<list>")],
    make_discriminator("a value", get_list_tag),
]


class Prompt(Passage):
    """What the model reads. Give `text`, `messages` or `token_ids`."""

    vars: dict[str, VarValue] = Field(default_factory=dict)
    """This prompt's values for `{"var": name}`. A list stands for several items of a list."""


def _convert_to_prompt(value: Any) -> Any:
    if type(value) is Passage:
        return dict(value)
    return {"text": value} if isinstance(value, str) else value


PromptOrText = Annotated[
    Prompt, BeforeValidator(_convert_to_prompt, json_schema_input_type=Prompt | str)
]


class Condition(Spec):
    """A set of edits, applied together."""

    name: Name
    edits: list[Edit] = Field(default_factory=list)
    """Edits at one site apply in the order listed."""
    prompts: Annotated[list[Name], Field(min_length=1), BeforeValidator(to_python)] | None = None
    """Ids of the prompts it applies to. Defaults to all."""
    labels: Labels = Field(default_factory=dict)
    """Extra columns for this condition's rows."""


def normalize_model_name(name: str) -> str:
    """Remove trailing slashes, from each half of `ENCODER+DECODER` too.

    A leading `./` stays: without it, a missing directory would be looked up on the hub.
    """
    return re.sub(r"(?<=[^/+])/+(?=\+|$)", "", name)


class Request(Spec):
    """The base class of every job's request."""

    model: Annotated[
        Text,
        BeforeValidator(lambda value: str(value) if isinstance(value, PurePath) else value),
        AfterValidator(normalize_model_name),
    ]
    """A served model's name; in process, any hub name or directory."""


class Tokenize(Request):
    """A request for the tokens of some prompts."""

    prompts: Annotated[list[PromptOrText], Field(min_length=1), BeforeValidator(to_python)]
    """A bare string is a `text` prompt."""

    @field_validator("prompts", mode="before")
    @classmethod
    def _check_prompt_count(cls, prompts: Any) -> Any:
        if get_type_tag(prompts) == "<list>" and len(prompts) > limits.CELLS:
            raise ValueError(
                f"{len(prompts):,} are past the limit of {limits.CELLS:,} prompts; split the job"
            )
        return prompts

    def get_prompt_ids(self) -> list[str]:
        return [prompt.id or str(index) for index, prompt in enumerate(self.prompts)]


class Experiment(Tokenize):
    """Each prompt under each condition is a cell, and each measure reads every cell."""

    vectors: dict[str, VectorObject] = Field(default_factory=dict)
    """Vectors that edits, measures and other vectors refer to by name."""
    conditions: Annotated[list[Condition], Field(min_length=1)] = Field(
        default_factory=lambda: [Condition(name="clean")]
    )
    measures: Annotated[list[Measure], Field(min_length=1)]
    seed: Seed = 0
    """Seeds every random draw. Results do not depend on batching."""
