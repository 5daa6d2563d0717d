"""Prints docs/reference.md, from the JSON schemas of the requests."""

import json

from pydantic.json_schema import models_json_schema

from scripts.api_reference import render_api_reference
from stereotax_schemas.job_kinds import JOB_KINDS

INTRODUCTION = """# Reference

`scripts/spec-reference` generates this page from the code. The specs' fields come first, and then
the [table columns](#table-columns), [Python API](#python-api), [errors](#errors),
[commands](#commands), [study options](#study-options), [HTTP routes](#http-routes) and
[records](#records).

[Experiments](experiments.md) and [measures](measures.md) say how they work together. In Python, a
spec is `sx.NAME(...)` or a dict; in a dict, `kind` says which it is.
"""
BOUND_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
TYPE_NAMES = {"string": "text", "boolean": "true or false"}


def format_type(schema):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name == "JsonValue":
            return "any JSON value"
        return f"[{name}](#{name.lower()})"
    if schema.get("discriminator") and "Values" in json.dumps(schema["discriminator"]):
        return "a [vector](experiments.md#vectors)"
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " / ".join(
            dict.fromkeys(format_type(choice) for choice in choices if choice.get("type") != "null")
        )
    if "const" in schema or "enum" in schema:
        return " / ".join(
            f"`{json.dumps(value)}`" for value in schema.get("enum", [schema.get("const")])
        )
    if "prefixItems" in schema:
        return f"[{', '.join(map(format_type, schema['prefixItems']))}]"
    if schema["type"] == "array":
        return f"list of {format_item_type(schema['items'])}"
    if schema["type"] == "object":
        return f"map to {format_item_type(schema['additionalProperties'])}"
    bounds = [
        f"{sign} {schema[key]:g}"
        for key, sign in BOUND_SIGNS.items()
        if abs(schema.get(key, 1e18)) < 1e18
    ]
    return " ".join([TYPE_NAMES.get(schema["type"], schema["type"]), *bounds])


def format_item_type(schema):
    text = format_type(schema)
    return f"({text})" if " / " in text else text


def format_field_type(schema):
    text = format_type(schema)
    if "[SpanToken]" in text:
        return "[positions](experiments.md#selectors)"
    return "[layers](experiments.md#selectors)" if '`"workspace"`' in text else text


def render_spec(name, schema):
    lines = [f"## {name}", "", schema.get("description", ""), ""]
    lines += ["| Field | Takes | Default | |", "|---|---|---|---|"]
    required = schema.get("required", [])
    fields = sorted(
        schema["properties"].items(), key=lambda item: (item[0] != "kind", item[0] not in required)
    )
    for field, field_schema in fields:
        default = (
            ""
            if field_schema.get("default") is None
            else f"`{json.dumps(field_schema['default'])}`"
        )
        cells = [
            f"`{field}`",
            format_field_type(field_schema),
            "required" if field in required else default,
        ]
        cells.append(" ".join(field_schema.get("description", "").split()))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines).replace("\n\n\n", "\n") + "\n"


def render_reference():
    request_types = [(kind.request_type, "validation") for kind in JOB_KINDS.values()]
    _, document = models_json_schema(request_types)
    schemas = document["$defs"]
    del schemas["JsonValue"]
    index = ", ".join(f"[{name}](#{name.lower()})" for name in schemas)
    sections = [render_spec(name, schema) for name, schema in schemas.items()]
    return "\n".join([INTRODUCTION, index + "\n", *sections, render_api_reference(schemas)])


if __name__ == "__main__":
    print(render_reference(), end="")
