"""The OpenAPI description of the bodies that routes parse or serialize without FastAPI."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from stereotax_schemas.job_kinds import JOB_KINDS
from stereotax_schemas.records.jobs import ErrorBody
from stereotax_schemas.table_formats import MEDIA_TYPES

_REF_TEMPLATE = "#/components/schemas/{model}"

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody},
    503: {"model": ErrorBody},
}
BINARY_BODY = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}
TABLE_RESPONSE = {
    "description": "The table",
    "content": {media: {} for media in MEDIA_TYPES.values()},
}


def describe_spec_body(kind: str, examples: dict[str, tuple[str, Any]]) -> dict[str, Any]:
    """`examples` holds a title and a spec under each name."""
    content = {
        "schema": {"$ref": _REF_TEMPLATE.format(model=JOB_KINDS[kind].request_type.__name__)},
        "examples": {
            name: {"summary": title, "value": spec} for name, (title, spec) in examples.items()
        },
    }
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def describe_json_body(model: type[BaseModel]) -> dict[str, Any]:
    """`model` must have no nested models."""
    content = {"application/json": {"schema": model.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


def add_spec_schemas(app: FastAPI) -> None:
    """Add the schemas that `describe_spec_body` refers to."""
    generate_base_document = app.openapi

    def generate_document() -> dict[str, Any]:
        document = generate_base_document()
        _, schemas = models_json_schema(
            [(kind.request_type, "validation") for kind in JOB_KINDS.values()],
            ref_template=_REF_TEMPLATE,
        )
        document["components"]["schemas"].update(schemas["$defs"])
        return document

    app.openapi = generate_document  # type: ignore[method-assign]
