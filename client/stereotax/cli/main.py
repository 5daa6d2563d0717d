"""The entry point of the `stereotax` command."""

import gc
import logging
import signal
import sys
from collections.abc import Sequence
from io import TextIOWrapper
from pkgutil import resolve_name

from stereotax.cli.parser import parse_arguments
from stereotax.lab_factory import require_extra
from stereotax_schemas.errors import StereotaxError
from stereotax_schemas.gc_pause import pause_gc

_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    _configure_logging(logging.WARNING if arguments.quiet else logging.INFO)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # tokens may be outside its encoding
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        with require_extra(arguments.extra), pause_gc():
            handler = resolve_name(f"stereotax.cli.{arguments.handler}")
            if argv is None:  # this is the main program, so exempt its imports from collections
                gc.freeze()
        handler(arguments)
    except StereotaxError as error:
        print(f"stereotax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return 0


def _configure_logging(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%F %T"))
    log = logging.getLogger("stereotax")
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)
