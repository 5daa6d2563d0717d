"""The arguments of every command. Importing this loads no heavy dependency.

Each command sets `handler`, the `module:function` in this package that runs it, and `extra`, the
extra to install if importing that module fails.
"""

import os
import re
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from stereotax_schemas import limits
from stereotax_schemas.limits import parse_size
from stereotax_schemas.records.models import BANDS
from stereotax_schemas.specs.lens_fit import LensFit
from stereotax_schemas.version import VERSION

_MAX_TIMEOUT_SECONDS = 86_400
_COMPILE_VALUES = {"auto": "auto", "true": True, "false": False}
_MODEL_HELP = "a hub name, NAME@REVISION or a directory"
_OWN_REDIS = "that of the service you run here"


def parse_arguments(argv: Sequence[str]) -> Namespace:
    return create_parser().parse_args(_expand_bare_compile(argv))


def create_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="stereotax", description="Interventions on language models.")
    parser.add_argument("--version", action="version", version=f"stereotax {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, handler: str, text: str, extra: str = "all", add_help: bool = True
    ) -> ArgumentParser:
        command = commands.add_parser(
            name, help=text, description=text, allow_abbrev=False, add_help=add_help
        )
        command.set_defaults(handler=handler, extra=extra, quiet=False)
        return command

    text = "start Redis, the server and a worker for each model"
    _add_serve_options(add_command("serve", "serve:run_service", text))

    server = add_command("server", "server:start_server", "start only the HTTP server", "server")
    server.add_argument("--listener", type=int, help=SUPPRESS)  # a socket inherited from `serve`
    _add_address_options(server)
    _add_store_options(server, "required")

    worker = add_command("worker", "worker:start_worker", "start only a worker", "worker")
    worker.add_argument("--model", required=True, help=_MODEL_HELP)
    worker.add_argument("--quiet", action="store_true", help="log warnings only")
    _add_store_options(worker, _OWN_REDIS)
    _add_hang_timeout_option(worker)
    _add_engine_options(worker)

    text = "run an experiment from a JSON or YAML file and print its tables"
    _add_run_options(add_command("run", "run:run_spec_file", text))

    text = "fit, load, save, merge or list lenses, or create their controls"
    _add_lens_options(add_command("lens", "lens:manage_lenses", text))

    text = "run a study and write its rows, summary and report"
    _add_study_options(add_command("study", "study:run_study_command", text, add_help=False))

    text = "list jobs, with their progress, or cancel some"
    _add_jobs_options(add_command("jobs", "admin:manage_jobs", text))

    text = "add, list or revoke a service's users"
    _add_users_options(add_command("users", "admin:manage_users", text))

    text = "show the limits for each user, or as an admin change them"
    _add_limits_options(add_command("limits", "admin:manage_limits", text))

    text = "check the installation, the devices, Redis, the store and the service"
    doctor = add_command("doctor", "doctor:run_checks", text)
    doctor.add_argument(
        "--worker", action="store_true", help="only check that a worker on this host is alive"
    )
    _add_store_options(doctor, _OWN_REDIS)

    text = "run the five core specs through the service on a small model"
    _add_engine_options(add_command("demo", "demo:run_demo", text))
    return parser


# The options of single commands.


def _add_serve_options(parser: ArgumentParser) -> None:
    add_placement = partial(parser.add_argument, action=_PlacementAction, dest="models")
    add_placement("--model", required=True, metavar="MODEL", help=f"{_MODEL_HELP}; repeatable")
    add_placement(
        "--on",
        nargs="+",
        metavar="DEVICE",
        help="start a worker of the preceding --model on each of these (default: one, on --device)",
    )
    _add_address_options(parser)
    _add_store_options(parser, "a private one")
    _add_hang_timeout_option(parser)
    _add_engine_options(parser)


def _add_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("spec", type=Path, metavar="SPEC")
    parser.add_argument("--model", help="override the spec's model")
    parser.add_argument("--prompts", metavar="FILE", help="override the spec's prompts")
    _add_column_option(parser, "--prompts")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also save tables and provenance")
    parser.add_argument(
        "--format",
        choices=("parquet", "csv", "json"),
        default="parquet",
        help="of the saved tables (default: %(default)s)",
    )
    _add_lab_options(parser)


def _add_lens_options(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add_action(name: str, text: str) -> ArgumentParser:
        action = actions.add_parser(name, help=text, description=text, allow_abbrev=False)
        _add_lab_options(action)
        return action

    model_help = "a served model; with --local, a hub name or a directory"

    fit = add_action("fit", "fit a Jacobian lens and print its artifact id")
    fit.add_argument("--model", required=True, help=model_help)
    fit.add_argument(
        "--texts", type=Path, metavar="FILE", help="general prose (default: the built-in passages)"
    )
    _add_column_option(fit, "--texts")
    fit.add_argument(
        "--prompts", type=_parse_positive_int, metavar="N", help="use only the first N texts"
    )
    fit.add_argument(
        "--layers",
        type=_parse_layers,
        default="all",
        help=f"such as 4,8-12, or one of {', '.join(BANDS)} (default: %(default)s)",
    )
    for field, text in {
        "max_tokens": "truncate each text to N tokens",
        "skip_first": "skip the first N positions",
    }.items():
        fit.add_argument(
            f"--{field.replace('_', '-')}",
            type=int,
            default=LensFit.model_fields[field].default,
            metavar="N",
            help=f"{text} (default: %(default)s)",
        )
    fit.add_argument(
        "--bos",
        choices=("auto", "always", "never"),
        default="auto",
        help="whether each text starts with a BOS token (default: auto, as the tokenizer does)",
    )

    load = add_action("load", "store a lens from a file, a directory or the hub, and print its id")
    load.add_argument("source", metavar="SOURCE")
    load.add_argument("--model", required=True, help=model_help)
    load.add_argument("--filename", help="within the repository (default: found from the model)")
    load.add_argument("--revision", help="of the repository")

    save = add_action("save", "write a lens as .pt (the published format) or .safetensors")
    save.add_argument("lens", metavar="ID")
    save.add_argument("file", type=Path, metavar="FILE")

    merge = add_action(
        "merge", "average fits, weighted by their prompts, and print the artifact id"
    )
    merge.add_argument("lenses", nargs="+", metavar="ID")

    control = add_action("control", "create a control lens and print its artifact id")
    control.add_argument("control", choices=("random", "permuted"))
    control.add_argument("lens", metavar="ID")
    control.add_argument("--seed", type=int, default=0, help="default: %(default)s")

    list_action = add_action("list", "list your lenses, newest first")
    list_action.add_argument("--model", help="only those of this model")
    list_action.add_argument(
        "--shared", action="store_true", help="those that others share with you"
    )


def _add_study_options(parser: ArgumentParser) -> None:
    text = "show this help; after NAME, also the options that the study takes through --set"
    parser.add_argument("-h", "--help", action=_StudyHelpAction, nargs=0, help=text)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("name", nargs="?", metavar="NAME", help='a study, or "all" for the programme')
    mode.add_argument("--list", action="store_true", help="name the studies")
    mode.add_argument(
        "--rescore", type=Path, metavar="DIR", help="score a saved study again, without a model"
    )
    parser.add_argument("--model", help=_MODEL_HELP)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the raw rows, summary.json and report.html"
    )
    parser.add_argument("--data", metavar="FILE", help="your own stimuli (default: built-in ones)")
    _add_column_option(parser, "--data")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    parser.add_argument(
        "--published", action="store_true", help="use the settings of the published studies"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="fixes every draw (default: 0)")
    parser.add_argument(
        "--lens", help="a lens's file or artifact id (default: fit one, and keep it for next time)"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="another option of the study's function, such as doses=[0.5,1]; repeatable",
    )
    _add_lab_options(parser)


def _add_users_options(parser: ArgumentParser) -> None:
    _add_url_option(parser)
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    add = actions.add_parser("add", help="add a user and print their token")
    add.add_argument("name", metavar="NAME")
    add.add_argument("--admin", action="store_true", help="may manage users, limits and the queue")
    add.add_argument("--renew", action="store_true", help="a new token for a user who exists")
    revoke = actions.add_parser("revoke", help="end a user's access, and keep what they stored")
    revoke.add_argument("name", metavar="NAME")
    for action in (add, revoke, actions.add_parser("list", help="list the users")):
        _add_url_option(action, SUPPRESS)


def _add_jobs_options(parser: ArgumentParser) -> None:
    _add_url_option(parser)
    parser.set_defaults(whose="mine")
    add_filter = partial(
        parser.add_mutually_exclusive_group().add_argument, dest="whose", action="store_const"
    )
    add_filter("--shared", const="shared", help="the jobs that others share with you")
    add_filter("--all", const="all", help="everyone's unfinished jobs, oldest first (for admins)")
    parser.add_argument("--limit", type=int, default=100, help="default: %(default)s")
    cancel = parser.add_subparsers(dest="action", metavar="ACTION").add_parser(
        "cancel", help="stop jobs of yours, or as an admin anyone's"
    )
    cancel.add_argument("ids", nargs="+", metavar="ID")
    _add_url_option(cancel, SUPPRESS)


def _add_limits_options(parser: ArgumentParser) -> None:
    _add_url_option(parser)
    add_limit = partial(parser.add_argument, default=SUPPRESS)
    add_limit(
        "--jobs", dest="unfinished_jobs", type=int, metavar="N", help="unfinished, for each user"
    )
    add_limit(
        "--storage", dest="stored_bytes", type=parse_size, metavar="SIZE", help="such as 200GiB"
    )
    add_limit(
        "--upload", dest="artifact_bytes", type=parse_size, metavar="SIZE", help="of one artifact"
    )
    add_limit("--capture", dest="capture_bytes", type=parse_size, metavar="SIZE", help="of one job")
    add_limit(
        "--retention",
        dest="retention_days",
        type=_parse_days,
        metavar="DAYS",
        help='delete every job this long after it ended, or "off"',
    )


# Options that several commands share.


def _add_lab_options(parser: ArgumentParser) -> None:
    """`--url` or `--local`, and the engine's options, which require `--local`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--url", help="the service (default: STEREOTAX_URL, else the one that you run here)"
    )
    group.add_argument("--local", action="store_true", help="compute in this process")
    _add_engine_options(parser)


def _add_engine_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("how the model runs")
    group.add_argument("--device", help="cpu, mps, cuda or cuda:N (default: the best available)")
    group.add_argument(
        "--dtype",
        help="float32, bfloat16 or float16 (default: float32 on the CPU, else the checkpoint's "
        "unless it rounds too much)",
    )
    group.add_argument(
        "--memory-budget",
        type=parse_size,
        metavar="SIZE",
        help="working memory beside the weights, such as 8GiB (default: a share of what is free)",
    )
    group.add_argument("--kernels", help="auto, torch or onednn (default: auto)")
    group.add_argument(
        "--compile",
        type=_parse_compile,
        metavar="[auto|true|false]",
        help="run compiled code; alone it means true (default: auto, which compiles on CUDA)",
    )


def _add_store_options(parser: ArgumentParser, redis_default: str) -> None:
    parser.add_argument(
        "--redis",
        metavar="URL",
        default=os.environ.get("STEREOTAX_REDIS"),
        help=f"default: STEREOTAX_REDIS, else {redis_default}",
    )
    parser.add_argument(
        "--store",
        metavar="URL",
        default=os.environ.get("STEREOTAX_STORE"),
        help="directory or fsspec URL for results and artifacts "
        "(default: STEREOTAX_STORE, else under STEREOTAX_HOME)",
    )


def _add_hang_timeout_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--hang-timeout",
        type=_parse_timeout,
        default=limits.HANG_SECONDS,
        metavar="SECONDS",
        help="replace a worker that is idle in a task for this long, or computes for four times "
        "as long without progress (default: %(default)g)",
    )


def _add_column_option(parser: ArgumentParser, file_option: str) -> None:
    parser.add_argument(
        "--column",
        action=_ColumnAction,
        dest="columns",
        metavar="OLD=NEW",
        help=f"rename a column of {file_option}, as in question=text; OLD may be a path such as "
        "target.str, and an empty NEW drops it; repeatable",
    )


def _add_address_options(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument(
        "--port", type=int, default=8470, help="0 takes any free one (default: %(default)s)"
    )


def _add_url_option(parser: ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--url", default=default, help="the service (default: STEREOTAX_URL, else your own)"
    )


# Parsing of values.


class _PlacementAction(Action):
    """Collects `--model A --on X Y --model B` into `models`, as `{A: [X, Y], B: []}`."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None
    ) -> None:
        namespace.models = models = namespace.models or {}
        if option == "--model":
            models[value] = models.pop(value, [])
        elif models:
            models[next(reversed(models))] += value
        else:
            parser.error("--on: put it after the --model that it applies to")


class _StudyHelpAction(Action):
    """Prints the command's help, then that of the study named before `--help`."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None
    ) -> None:
        from stereotax.studies.catalogue import CATALOGUE

        parser.print_help()
        if entry := CATALOGUE.get((namespace.name or "").replace("_", "-")):
            print(f"\n{entry.format_help()}")
        parser.exit()


class _ColumnAction(Action):
    """Collects `--column OLD=NEW` into the dict `columns`."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None
    ) -> None:
        old_name, equals, new_name = value.rpartition("=")
        namespace.columns = namespace.columns or {}
        if not (equals and old_name):
            parser.error(f'--column: "{value}" is not OLD=NEW; write it as in question=text')
        if old_name in namespace.columns:
            parser.error(f'--column: "{old_name}" is given twice; keep one')
        namespace.columns[old_name] = new_name or None


def _parse_compile(text: str) -> object:
    if text.lower() not in _COMPILE_VALUES:
        raise ArgumentTypeError(f'"{text}" is not supported; choose auto, true or false')
    return _COMPILE_VALUES[text.lower()]


def _expand_bare_compile(argv: Sequence[str]) -> list[str]:
    """Give a bare `--compile` its value. With `nargs="?"` it would consume a following SPEC."""
    return [
        "--compile=true"
        if word == "--compile" and next_word.lower() not in _COMPILE_VALUES
        else word
        for word, next_word in zip(argv, [*argv[1:], ""], strict=False)
    ]


def _parse_timeout(text: str) -> float:
    with suppress(ValueError):
        if 1 <= float(text) <= _MAX_TIMEOUT_SECONDS:
            return float(text)
    raise ArgumentTypeError(f'"{text}" is not a number of seconds from 1 to {_MAX_TIMEOUT_SECONDS}')


def _parse_layers(text: str) -> str | list[int]:
    if text in BANDS:
        return text
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(-?\d{1,4})|(\d{1,4})-(\d{1,4})", part.strip())
        span = range(int(match[1] or match[2]), int(match[1] or match[3]) + 1) if match else []
        if not span:
            raise ArgumentTypeError(
                f"{part!r} is not a layer, an ascending range such as 8-12, or a band on its own "
                f"({', '.join(BANDS)})"
            )
        layers += span
    return layers


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not an integer of 1 or more")
    return int(text)


def _parse_days(text: str) -> float | None:
    try:
        return None if text == "off" else float(text)
    except ValueError:
        raise ArgumentTypeError(f'"{text}" is not a number of days, or "off"') from None
