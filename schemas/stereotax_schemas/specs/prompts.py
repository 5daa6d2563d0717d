"""Prompts: what the model reads, with the names that selectors and measures refer to."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    StrictInt,
    Tag,
    field_validator,
    model_validator,
)

from stereotax_schemas import limits
from stereotax_schemas.specs.base import (
    Int,
    Name,
    Spec,
    get_type_tag,
    has_field,
    load_json,
    make_discriminator,
    to_python,
)
from stereotax_schemas.specs.selectors import POSITION_KEYWORDS


def _reject_text_items(value: Any) -> Any:
    """pydantic would read the answer `["42"]` as the token id 42."""
    value = to_python(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | bool):
        raise ValueError(
            f"a list holds token ids, not {value[0]!r:.60}; give integers, or text without brackets"
        )
    return value


TokenIds = Annotated[list[int], Field(min_length=1), BeforeValidator(_reject_text_items)]
Text = Annotated[str, Field(min_length=1)]


def _get_label_tag(value: Any) -> str:
    return (
        "<none>"
        if value is None
        else "<float>"
        if isinstance(value, float)
        else get_type_tag(value)
    )


Label = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[bool, Tag("<bool>")]
    | Annotated[StrictInt, Field(ge=-(2**63), lt=2**63), Tag("<int>")]
    | Annotated[float, Tag("<float>")]
    | Annotated[None, Tag("<none>")],
    make_discriminator("text, a number, true, false or null", _get_label_tag),
    BeforeValidator(to_python),
]


def _check_label_length(labels: dict[str, Any]) -> dict[str, Any]:
    if sum(len(name) + len(str(value)) for name, value in labels.items()) > limits.LABEL_CHARACTERS:
        raise ValueError(
            f"together they pass the limit of {limits.LABEL_CHARACTERS:,} characters; they are "
            "repeated in every row, so keep long text out and join it to the result afterwards"
        )
    return labels


Labels = Annotated[dict[str, Label], AfterValidator(_check_label_length)]

Excerpt = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[tuple[Int, Int], Tag("<list>")],
    make_discriminator("a substring or a [start, stop] range of characters"),
]


JsonObject = dict[str, JsonValue]


class FunctionCall(Spec):
    """The tool that a call runs, and its arguments."""

    name: Text
    arguments: Annotated[
        JsonObject, BeforeValidator(lambda v: load_json(v) if isinstance(v, str) else v)
    ] = Field(default_factory=dict)
    """An object, or its JSON text."""


class ToolCall(Spec):
    """An assistant's call of a tool, in the format of transformers and the OpenAI API."""

    type: Literal["function"] = "function"
    function: FunctionCall
    id: Text | None = None
    """Some templates need it, and the same `tool_call_id` on the result."""


class Message(Spec):
    """One turn of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    """Required, unless the message has `tool_calls`."""
    tool_calls: list[ToolCall] | None = None
    """An assistant's calls. Their results follow as `tool` messages."""
    tool_call_id: Text | None = None
    """The `id` of the call that a `tool` message answers."""
    name: Text | None = None
    """The tool that a `tool` message comes from."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_api_fields(cls, fields: Any) -> Any:
        """APIs write null for a call's content, and an empty list for no calls."""
        if not isinstance(fields, dict) or "tool_calls" not in fields:
            return fields
        if not fields["tool_calls"]:
            return fields | {"tool_calls": None}
        return fields | {"content": ""} if fields.get("content") is None else fields

    @model_validator(mode="after")
    def _check_role_fields(self) -> Self:
        if "content" not in self.model_fields_set:
            raise ValueError("content is required, unless the message has tool_calls")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f'tool_calls needs the role "assistant", not "{self.role}"')
        if (self.tool_call_id or self.name) and self.role != "tool":
            raise ValueError(f'tool_call_id and name need the role "tool", not "{self.role}"')
        return self


class MessageSpan(Spec):
    """One message of a chat, or a part of it."""

    message: Int
    """Its index; negative from the end."""
    text: Excerpt | None = None
    """A substring or a character range of its content. Leave it out for all of it."""


class TokenSpan(Spec):
    """A span given in tokens."""

    tokens: tuple[Int, Int]
    """`[start, stop]`, stop excluded."""


def _get_span_tag(value: Any) -> str:
    if get_type_tag(value) != "<object>":
        return "<excerpt>"
    return "<tokens>" if has_field(value, "tokens") else "<message>"


Span = Annotated[
    Annotated[Excerpt, Tag("<excerpt>")]
    | Annotated[MessageSpan, Tag("<message>")]
    | Annotated[TokenSpan, Tag("<tokens>")],
    make_discriminator("a span", _get_span_tag),
]

Answer = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[TokenIds, Tag("<list>")],
    make_discriminator("text (put a number in quotes) or a list of token ids"),
]


class Passage(Spec):
    """A prompt that is not a cell, such as a donor. Give `text`, `messages` or `token_ids`."""

    text: Text | None = None
    """Encoded as the model's tokenizer does by default."""
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    """Rendered by the chat template. A final assistant message is continued as written."""
    token_ids: TokenIds | None = None
    id: Name | None = None
    """Names the prompt in tables and in other specs. Defaults to its index."""
    bos: Literal["auto", "always", "never"] = "auto"
    """Whether to put a beginning-of-text token first. There is never a second one."""
    thinking: bool = False
    """Lets a chat template open a thinking block."""
    tools: list[JsonObject] | None = None
    """JSON schemas of the tools that the chat template offers to the model."""
    template_kwargs: JsonObject | None = None
    """Further variables of the chat template, such as `date_string` or `reasoning_effort`."""
    spans: dict[str, Span] = Field(default_factory=dict)
    """Named ranges of the prompt, for use as positions."""
    answers: dict[Name, Answer] = Field(default_factory=dict)
    """Named continuations to score. Each is joined as in running text, or as the template does."""
    join: Literal["auto", "exact"] = "auto"
    """`exact` takes every answer as written."""
    labels: Labels = Field(default_factory=dict)
    """Extra columns for this prompt's rows."""

    @model_validator(mode="after")
    def _check_content_fields(self) -> Self:
        fields = self.__dict__  # faster than attribute access, and this runs for each prompt
        messages = fields["messages"]
        if (fields["text"] is None) + (messages is None) + (fields["token_ids"] is None) != 2:
            raise ValueError("give exactly one of text, messages and token_ids")
        if messages is None:
            if fields["thinking"] or fields["tools"] or fields["template_kwargs"]:
                name = next(filter(fields.get, ("thinking", "tools", "template_kwargs")))
                raise ValueError(f"{name} applies only to messages; remove it")
        elif messages[-1].tool_calls:
            raise ValueError(
                "the last message has tool_calls, so it cannot be continued; add a tool message "
                "with the result, or write the start of the call as its content"
            )
        elif self.thinking and not (self.template_kwargs or {}).get("enable_thinking", True):
            raise ValueError("thinking contradicts template_kwargs.enable_thinking; remove one")
        return self

    @field_validator("spans")
    @classmethod
    def _check_span_names(cls, spans: dict[str, Span]) -> dict[str, Span]:
        for name in POSITION_KEYWORDS:
            if name in spans:
                raise ValueError(f'"{name}" is a built-in position; give the span another name')
        return spans
