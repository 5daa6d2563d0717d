"""`stereotax study`: list, run or rescore studies."""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from stereotax import studies
from stereotax.cli.options import open_lab
from stereotax.home import find_own_service
from stereotax.studies.catalogue import CATALOGUE, find_study
from stereotax_schemas.errors import InvalidSpec, JobFailed, suggest_name

if TYPE_CHECKING:
    from stereotax.lab import Lab

_RUN_OPTIONS = (
    "model",
    "data",
    "columns",
    "quick",
    "published",
    "seed",
    "lens",
    "set",
    "url",
    "local",
)


def run_study_command(arguments: Namespace) -> None:
    if arguments.list:
        for entry in CATALOGUE.values():
            print(f"{entry.name:14}{entry.description}")
        print(f"{'all':14}Every study of a language model, in one report")
        return
    outcome, directory = _rescore_study(arguments) if arguments.rescore else _run_study(arguments)
    print(f"{outcome!r}\n\nreport: {directory / 'report.html'}")
    if isinstance(outcome, studies.Programme) and outcome.failed:
        raise JobFailed(f"these studies failed: {', '.join(outcome.failed)}")


def _run_study(arguments: Namespace) -> "tuple[studies.Study | studies.Programme, Path]":
    from stereotax.studies import storage

    entry = None if arguments.name == "all" else find_study(arguments.name)
    for required in ("model", "out"):
        if getattr(arguments, required) is None:
            raise InvalidSpec(f"--{required}: is required to run a study")
    all_parameters = signature(studies.programme).parameters
    programme_parameters = {name: all_parameters[name] for name in ("only", "lens")}
    options = _parse_study_options(
        arguments, entry.get_options() if entry else programme_parameters
    )
    directory = storage.prepare_output_directory(
        arguments.out, storage.STUDY_FILE if entry else storage.PROGRAMME_FILE
    )
    with _open_study_lab(arguments) as lab:
        if entry is None:
            return studies.programme(lab, arguments.model, directory, **options), directory
        study = entry.load_function()(lab, arguments.model, **options)
    study.save(directory)
    return study, directory


def _rescore_study(arguments: Namespace) -> "tuple[studies.Study | studies.Programme, Path]":
    from stereotax.studies import storage

    for name in _RUN_OPTIONS:
        if (value := getattr(arguments, name)) is not None and value is not False and value != []:
            raise InvalidSpec(
                f"{_get_flag(name)}: cannot be combined with --rescore, which runs no model"
            )
    directory: Path = arguments.rescore.expanduser()
    is_programme = (directory / storage.PROGRAMME_FILE).exists()
    outcome = studies.Programme.load(directory) if is_programme else studies.load(directory)
    if arguments.out:
        outcome.save(arguments.out)
    else:
        outcome.save_findings(directory)
    return outcome, arguments.out or directory


def _get_flag(option: str) -> str:
    return "--column" if option == "columns" else f"--{option}"


def _open_study_lab(arguments: Namespace) -> "Lab":
    has_service = arguments.url or os.environ.get("STEREOTAX_URL") or find_own_service()
    lab = open_lab(Namespace(**vars(arguments) | {"local": arguments.local or not has_service}))
    print(f"computing {repr(lab).removeprefix('<Lab ').removesuffix('>')}", file=sys.stderr)
    return lab


def _parse_study_options(
    arguments: Namespace, parameters: Mapping[str, Parameter]
) -> dict[str, Any]:
    """The keywords for the study's function, validated against its `parameters`."""
    from stereotax.studies.options import CommonOptions

    common = {name: getattr(arguments, name) for name in ("quick", "published", "seed")}
    options = CommonOptions.parse({k: v for k, v in common.items() if v is not None}).model_dump()
    for name in ("data", "columns", "lens"):
        if (value := getattr(arguments, name)) is not None:
            if name not in parameters:
                raise InvalidSpec(f'{_get_flag(name)}: "{arguments.name}" takes no {name}; omit it')
            options[name] = value
    for setting in arguments.set:
        key, equals, text = setting.partition("=")
        key = key.replace("-", "_")
        if not equals:
            raise InvalidSpec(f'--set: "{setting}" has no value; write KEY=VALUE')
        if key not in parameters:
            hint = f"use --{key}" if key in common else suggest_name(key, parameters)
            raise InvalidSpec(f'--set: "{arguments.name}" has no option "{key}"; {hint}')
        if key in options:
            raise InvalidSpec(f'--set: "{key}" is given twice; keep one')
        options[key] = _parse_value(parameters[key], text)
    return options


def _parse_value(option: Parameter, text: str) -> Any:
    """Parse `text` as JSON if that gives the option's type, and otherwise as a string."""
    adapter = TypeAdapter(option.annotation, config=ConfigDict(arbitrary_types_allowed=True))
    with suppress(ValidationError):
        return adapter.validate_json(text, strict=True)
    try:
        return adapter.validate_python(text, strict=True)
    except ValidationError:
        raise InvalidSpec(
            f'--set: "{text}" does not fit {str(option).replace("collections.abc.", "")}; '
            'write numbers, true, false and lists such as [1,2] or ["a","b"] as in JSON'
        ) from None
