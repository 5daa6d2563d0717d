"""A timer, tables in Markdown, and a log of failures."""

import sys
import time
import traceback
from contextlib import contextmanager


def time_call(function):
    """The seconds that `function` takes, and its return value."""
    start = time.perf_counter()
    value = function()
    return time.perf_counter() - start, value


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*columns, caption=""):
    print(f"\n{caption}\n" if caption else "")
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


class FailureLog:
    """Lets a benchmark continue after a failure, and exit with a non-zero status at its end."""

    def __init__(self):
        self.messages = []

    def add(self, message):
        self.messages.append(message)
        print(f"FAILED: {message}", file=sys.stderr, flush=True)

    @contextmanager
    def catch_errors(self, label):
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            self.add(f"{label}: {type(error).__name__}: {first_line:.300}")

    def exit_if_failed(self):
        if self.messages:
            raise SystemExit("\n".join(["Failures:", *self.messages]))
