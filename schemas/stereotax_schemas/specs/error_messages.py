"""Converts pydantic's validation errors to messages that give the field's path and the fix."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec, suggest_name

_MAX_REPORTED_ERRORS = 5
_CoreSchema = Mapping[str, Any]


def convert_validation_error(
    error: ValidationError, data: object, root: type[BaseModel]
) -> InvalidSpec:
    details = error.errors(include_url=False)
    # A misspelt field is also reported as a missing one; the misspelling is the cause.
    details.sort(key=lambda detail: detail["type"] != "extra_forbidden")
    lines = [_format_error(detail, data, root) for detail in details[:_MAX_REPORTED_ERRORS]]
    if len(details) > _MAX_REPORTED_ERRORS:
        lines.append(f"and {len(details) - _MAX_REPORTED_ERRORS} more")
    return InvalidSpec("\n".join(lines))


def _format_error(detail: ErrorDetails, data: object, root: type[BaseModel]) -> str:
    path, value = _format_path(detail["loc"], data), detail["input"]
    actual = "an object" if isinstance(value, dict | BaseModel) else f"{value!r:.60}"
    context = detail.get("ctx", {})
    match detail["type"]:
        case "extra_forbidden":
            *parent, name = detail["loc"]
            message = f"unknown field; {suggest_name(str(name), _find_field_names(root, parent))}"
        case "missing":
            message = "this field is required"
        case "union_tag_invalid":
            path += ".kind"
            message = f"unknown kind '{context['tag']:.60}'; choose from {context['expected_tags']}"
        case "union_tag_not_found":
            path, message = f"{path}.kind", "this field is required"
        case "value_error":
            message = str(context["error"])
        case "recursion_loop":
            path, message = path[:80], f"vectors nest more than {limits.VECTOR_NESTING} deep"
        case "union_type":
            message = f"expected {detail['msg']}, not {actual}"
        case _:
            message = f"{detail['msg'][0].lower()}{detail['msg'][1:]} (got {actual})"
    return f"{path.lstrip('.') or root.__name__}: {message}"


def _format_path(location: tuple[int | str, ...], data: Any) -> str:
    """The path as the user wrote it, without union tags."""
    path, is_after_tag = "", False
    for part in location:
        if isinstance(part, str) and part.startswith("<") and part.endswith(">"):
            continue
        if isinstance(data, Mapping) and part == data.get("kind") and not is_after_tag:
            is_after_tag = True
            continue
        path += f"[{part}]" if isinstance(part, int) else f".{part}"
        is_after_tag = False
        try:
            data = data[part]
        except (KeyError, IndexError, TypeError):
            data = None
    return path


def _find_field_names(root: type[BaseModel], location: Sequence[int | str]) -> list[str]:
    """The fields of the model at `location`, an error's `loc`. pydantic omits the model."""
    return next(_walk_schema(root.__pydantic_core_schema__, location, {}), [])


def _walk_schema(
    schema: _CoreSchema, location: Sequence[int | str], definitions: dict[str, _CoreSchema]
) -> Iterator[list[str]]:
    """Follow `location` as validation did: a field, an index, a key or a tag takes one part."""
    definitions |= {each["ref"]: each for each in schema.get("definitions", ())}
    part, rest = next(iter(location), None), location[1:]
    match schema["type"]:
        case "model-fields" if not location:
            yield list(schema["fields"])
            return
        case "model-fields":
            children = [schema["fields"].get(part)]
        case "tagged-union":
            children = [schema["choices"].get(part)]
        case "union":
            children = [each[0] if isinstance(each, tuple) else each for each in schema["choices"]]
        case "list":
            children = [schema.get("items_schema")]
        case "dict":
            children = [schema.get("values_schema")]
        case "definition-ref":
            children, rest = [definitions[schema["schema_ref"]]], location
        case _:  # a model, a field, a default, a nullable or a validator, around one schema
            children, rest = [schema.get("schema")], location
    for child in filter(None, children):
        yield from _walk_schema(child, rest, definitions)
