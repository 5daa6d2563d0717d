"""The second half of docs/reference.md: tables, the Python API, commands and HTTP routes."""

import argparse
import inspect
from functools import cached_property

import stereotax as sx
from stereotax.cli.parser import create_parser
from stereotax.studies.catalogue import CATALOGUE
from stereotax_data.grids import Grid
from stereotax_schemas.validation.prompts import TABLE_COLUMNS
from stereotax_server.app import create_app


def render_api_reference(spec_names):
    """`spec_names` are the schemas that the first half documents."""
    openapi = create_app(store=None).openapi()
    schemas = openapi["components"]["schemas"]
    excluded_names = {*spec_names, "JsonValue", "HTTPValidationError", "ValidationError"}
    records = {name: schemas[name] for name in sorted(schemas.keys() - excluded_names)}
    paragraphs = [
        *_render_table_columns(),
        *_render_python_api(),
        *_render_errors(),
        "## Commands",
        *_render_commands(create_parser(), described_options=set()),
        *_render_studies(),
        *_render_routes(openapi["paths"]),
        *_render_records(records),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _format_names(names):
    return ", ".join(f"`{name}`" for name in names)


def _format_list(items):
    """A bullet list of (name, description) pairs. A description may be empty."""
    return "\n".join(
        f"- `{name}`: {' '.join(description.split())}" if description else f"- `{name}`"
        for name, description in items
    )


def _render_table_columns():
    yield "## Table columns"
    yield (
        "Every measure's table starts with `prompt`, `condition` and the labels. "
        "[Measures](measures.md) explains the other columns, some of which depend on an option."
    )
    yield _format_list((name, _format_names(columns)) for name, columns in TABLE_COLUMNS.items())


def _format_call(name, function):
    """The call's signature, without `self` and without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _render_python_api():
    yield "## Python API"
    exports = {name: getattr(sx, name) for name in sx.__all__}
    yield _format_list(
        (_format_call(f"sx.{name}", function), function.__doc__)
        for name, function in exports.items()
        if inspect.isfunction(function)
    )
    for cls in (sx.Lab, sx.Job, sx.Result, sx.Lens):
        yield from _render_class(f"sx.{cls.__name__}", cls)
    for module in (sx.stats, sx.plots, sx.studies):
        yield f"### {module.__name__.replace('stereotax', 'sx')}"
        names = [name for name in module.__all__ if inspect.isfunction(getattr(module, name))]
        yield _format_list(
            (_format_call(name, getattr(module, name)), getattr(module, name).__doc__)
            for name in names
        )
    for cls in (sx.studies.Study, sx.studies.Bench, sx.studies.Findings, Grid):
        yield from _render_class(cls.__name__, cls)


def _render_class(heading, cls):
    yield f"### {heading}"
    yield inspect.getdoc(cls)
    yield _format_list(_describe_members(cls))


def _describe_members(cls):
    for name, member in vars(cls).items():
        qualified_name = f"{cls.__name__.lower()}.{name}"
        if name.startswith("_"):
            continue
        if isinstance(member, property | cached_property):
            yield qualified_name, member.__doc__
        elif inspect.isfunction(member):
            yield _format_call(qualified_name, member), member.__doc__


def _render_errors():
    yield "## Errors"
    exports = (getattr(sx, name) for name in sx.__all__)
    yield _format_list(
        (error.__name__, error.__doc__)
        for error in exports
        if inspect.isclass(error) and issubclass(error, sx.StereotaxError)
    )


def _render_commands(parser, described_options):
    """Yields each subcommand's heading, description and options, recursively."""
    for action in parser._actions:
        if not isinstance(action, argparse._SubParsersAction):
            continue
        summaries = {choice.dest: choice.help for choice in action._choices_actions}
        for name, command in action.choices.items():
            yield f"### {parser.prog} {name}"
            summary = command.description or summaries[name]
            yield f"{summary[0].upper()}{summary[1:]}."
            options = list(_describe_options(command))
            yield _format_list(option for option in options if option not in described_options)
            if repeated := [option[0] for option in options if option in described_options]:
                yield f"It takes these as described above: {_format_names(repeated)}."
            described_options.update(option for option in options if option[0].startswith("-"))
            yield from _render_commands(command, described_options)


def _describe_options(parser):
    for action in parser._actions:
        is_structural = isinstance(action, argparse._SubParsersAction | argparse._HelpAction)
        if is_structural or action.help == argparse.SUPPRESS:
            continue
        choices = "|".join(action.choices or ())
        value = "" if action.nargs == 0 else choices or action.metavar or action.dest.upper()
        usage = " ".join([*action.option_strings, value]).strip()
        yield usage, (action.help or "") % vars(action)


def _render_studies():
    yield "## Study options"
    yield (
        "Give these as keywords to `sx.studies.NAME(lab, model, ...)`, or as `--set KEY=VALUE`. "
        "`stereotax study NAME --help` prints them too."
    )
    for entry in CATALOGUE.values():
        yield f"```text\n{entry.format_help()}\n```"


def _render_routes(paths):
    yield "## HTTP routes"
    yield "A server's `/docs` and `/openapi.json` also give each route's body and responses."
    yield _format_list(
        _describe_route(method, path, operation)
        for path, operations in paths.items()
        for method, operation in operations.items()
    )


def _describe_route(method, path, operation):
    parameters = [each["name"] for each in operation.get("parameters", []) if each["in"] != "path"]
    suffix = f" Takes {_format_names(parameters)}." if parameters else ""
    return f"{method.upper()} {path}", operation.get("description", "") + suffix


def _render_records(schemas):
    yield "## Records"
    yield "The client and the HTTP API return these objects."
    for name, schema in schemas.items():
        yield f"### {name}"
        yield schema.get("description")
        fields = schema.get("properties", {})
        yield _format_list((field, fields[field].get("description")) for field in fields)
