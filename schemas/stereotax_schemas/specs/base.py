"""The base class of all specs, and the field types and validators that they share."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, ValidationError

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.specs.error_messages import convert_validation_error

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


_TYPE_TAGS = {
    str: "<text>",
    bool: "<bool>",
    int: "<int>",
    dict: "<object>",
    list: "<list>",
    tuple: "<list>",
    float: "<other>",
    type(None): "<other>",
}
"""A fast path, since `isinstance` is slow for an abstract class."""


class _SpecMeta(ModelMetaclass):
    # Overriding __init__ instead would make pydantic call it for nested specs and lose their path.
    def __call__(cls, *args: Any, **fields: Any) -> Any:
        try:
            return super().__call__(*args, **fields)
        except ValidationError as error:
            raise convert_validation_error(error, fields, cast("type[Spec]", cls)) from None


class Spec(BaseModel, metaclass=_SpecMeta):
    """A part of a request. Unknown fields and non-finite numbers raise `InvalidSpec`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_max_length=limits.TEXT_CHARACTERS,
        use_attribute_docstrings=True,
    )

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate a dict, or raise `InvalidSpec`."""
        if isinstance(data, cls):  # its lists may have been mutated since it was validated
            data = vars(data)  # `dict` would take a field named `keys` for a mapping's method
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise convert_validation_error(error, data, cls) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Unlike pydantic's own, this validates the changed fields."""
        copy = super().model_copy(deep=deep)
        return self.parse({**vars(copy), **update}) if update else copy

    @classmethod
    @pause_gc()
    def parse_json(cls, text: bytes | str) -> Self:
        """Validate JSON text, or raise `InvalidSpec`."""
        try:
            data = load_json(text)
        except (ValueError, RecursionError) as error:
            raise InvalidSpec(f"spec: not valid JSON: {error}") from None
        return cls.parse(data)


def load_json(text: bytes | str) -> Any:
    """As `json.loads`, but a duplicate key raises `ValueError`."""
    return json.loads(text, object_pairs_hook=build_unique_dict)


def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key_counts = Counter(key for key, _ in pairs)
        raise ValueError(describe_duplicate_key(key_counts.most_common(1)[0][0]))
    return fields


def describe_duplicate_key(key: object) -> str:
    return f'the key "{key}" is given twice; keep one'


def get_type_tag(value: object) -> str:
    """The union tag of the JSON type that corresponds to a Python, NumPy or torch `value`."""
    if tag := _TYPE_TAGS.get(type(value)):
        return tag
    if isinstance(value, dict | BaseModel):
        return "<object>"
    if isinstance(value, str):
        return "<text>"
    if isinstance(value, Integral):
        return "<int>"
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        return "<list>"
    return "<other>"


def get_list_tag(value: object) -> str:
    """For a union of an item and a list of items."""
    return "<list>" if get_type_tag(value) == "<list>" else "<one>"


def has_field(value: object, name: str) -> bool:
    if get_type_tag(value) != "<object>":
        return False
    return name in (value if isinstance(value, dict) else vars(value))


def make_discriminator(
    expected: str, get_tag: Callable[[Any], str] = get_type_tag
) -> Discriminator:
    """Select a union's member by tag, so that an invalid value gives one error, not several.

    Tags are in angle brackets, by which error messages recognize them and omit them from paths.
    """
    return Discriminator(get_tag, custom_error_type="union_type", custom_error_message=expected)


def to_python(value: Any) -> Any:
    """NumPy and torch values as plain lists and numbers."""
    if hasattr(value, "columns"):  # iterating over it would give its column names
        raise InvalidSpec(
            "a DataFrame is not a list; for prompts, pass sx.read_prompts(table), for texts one "
            "column, and for numbers table.to_numpy()"
        )
    return value.tolist() if hasattr(value, "tolist") else value


def to_list(value: Any) -> Any:
    """Wrap a single item in a list."""
    return to_python(value) if get_type_tag(value) == "<list>" else [value]


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a number")
    return value


def _convert_int_to_str(value: Any) -> Any:
    return str(value) if type(value) is not str and get_type_tag(value) == "<int>" else value


Int = Annotated[int, BeforeValidator(_reject_bool)]
Seed = Annotated[Int, Field(ge=0, lt=2**63)]
Name = Annotated[
    str,
    Field(min_length=1, max_length=limits.LABEL_CHARACTERS),
    BeforeValidator(_convert_int_to_str),
]
