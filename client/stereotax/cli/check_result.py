"""One line of `stereotax doctor`."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from stereotax_schemas.records.models import ModelInfo


class CheckResult(NamedTuple):
    status: Literal["ok", "warn", "FAIL"]
    subject: str
    text: str
    """For a warning or a failure, it includes the fix."""

    def __str__(self) -> str:
        return f"{self.status:5} {self.subject:10}{self.text}"


def report_compilation(info: ModelInfo) -> Iterator[CheckResult]:
    yield CheckResult("ok", "compile", f"{info.name} runs {info.describe_execution()}")
    for fallback in info.describe_fallbacks():
        yield CheckResult("warn", "compile", f"{info.name} on {info.device}: {fallback}")
