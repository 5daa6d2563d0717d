"""`Findings`: the sentences, numbers, tables and figures that a study's `score` produces."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from stereotax_schemas.errors import InvalidSpec

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = Mapping[str, pd.DataFrame]
"""A study's raw tables, by name."""
Settings = Mapping[str, Any]
"""A study's recorded settings, after a JSON round trip."""
Score = Callable[[Rows, Settings], "Findings"]


class Figures(Mapping[str, "Figure"]):
    """Figures by name, each drawn on first access."""

    def __init__(self) -> None:
        self.draw_functions: dict[str, Callable[[], Figure]] = {}
        self.captions: dict[str, str] = {}
        self._drawn: dict[str, Figure] = {}

    def __getitem__(self, name: str) -> "Figure":
        if name not in self._drawn:
            self._drawn[name] = self.draw_functions[name]()
        return self._drawn[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.draw_functions)

    def __len__(self) -> int:
        return len(self.draw_functions)

    def __repr__(self) -> str:
        return f"<Figures {', '.join(self)}>"


class Findings:
    """The output of a study's `score`. The report lists items in the order they were added."""

    def __init__(self) -> None:
        self.sentences: list[str] = []
        self.warnings: list[str] = []
        self.uninterpretable: list[str] = []
        """The reasons why the study is not interpretable."""
        self.numbers: dict[str, Any] = {}
        self.tables: dict[str, pd.DataFrame] = {}
        self.captions: dict[str, str] = {}
        self.figures = Figures()

    def say(self, sentence: str) -> None:
        """Add a finding, as a sentence with its numbers."""
        self.sentences.append(sentence)

    def warn(self, sentence: str) -> None:
        """Add a warning that limits the findings."""
        self.warnings.append(sentence)

    def invalidate(self, sentence: str) -> None:
        """Mark the study as not interpretable. The reason is shown above the findings."""
        self.uninterpretable.append(sentence)

    def check_clean(self, correct: Iterable[Any], task: str, least: float = 0.5) -> bool:
        """Return whether the unedited model's accuracy is at least `least`; if not, `invalidate`.

        `correct` has a boolean for each item, and `task` names the items, in the plural.
        """
        outcomes = [bool(pd.notna(outcome) and outcome) for outcome in correct]
        if not outcomes:
            self.invalidate(f"No {task} could be scored on this model.")
        elif sum(outcomes) / len(outcomes) < least:
            self.invalidate(
                f"The unedited model gets only {sum(outcomes)} of {len(outcomes)} {task} right, "
                f"and {least:.0%} are needed: it fails too often for results on them to mean "
                "anything."
            )
        else:
            return True
        return False

    def number(self, **numbers: Any) -> None:
        """Add headline numbers, which go into `summary.json`."""
        _check_unique_names(numbers, self.numbers)
        self.numbers |= numbers

    def table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        """Add a summary table. A named index becomes columns."""
        _check_unique_names([name], self.tables)
        table = table.reset_index(drop=all(level is None for level in table.index.names))
        self.tables[name] = table.rename(columns=str).rename_axis(columns=None)
        self.captions[name] = caption

    def figure(self, name: str, draw: Callable[[], "Figure"], caption: str) -> None:
        """Add a figure. `draw` is called later, so in a loop bind it with `functools.partial`."""
        _check_unique_names([name], self.figures.draw_functions)
        self.figures.draw_functions[name], self.figures.captions[name] = draw, caption


def _check_unique_names(names: Iterable[str], existing: Mapping[str, object]) -> None:
    if duplicates := existing.keys() & set(names):
        raise InvalidSpec(f'findings: "{min(duplicates)}" is given twice; use another name')
