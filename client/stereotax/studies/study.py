"""`Study`: the raw tables of a finished run, and the findings scored from them."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from stereotax.io.frames import read_parquet, to_frame
from stereotax.studies import report, storage
from stereotax.studies.catalogue import CATALOGUE, StudyEntry
from stereotax.studies.findings import Figures, Findings, Score
from stereotax.studies.storage import Directory, StudyRecord, to_json_value
from stereotax_schemas.errors import InvalidSpec


class Study:
    """A finished study. It is scored lazily from its Parquet bytes, so a reloaded one is equal."""

    def __init__(self, record: StudyRecord, rows: Mapping[str, bytes], score: Score) -> None:
        self.name = record.study
        self.settings = record.settings
        self.record = record
        self._parquet = rows
        self._score = score

    @cached_property
    def rows(self) -> dict[str, pd.DataFrame]:
        """The raw tables."""
        return self._read_tables()

    @cached_property
    def findings(self) -> Findings:
        return self._score(self._read_tables(), deepcopy(self.settings))

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The summary tables."""
        return self.findings.tables

    @property
    def figures(self) -> Figures:
        """Matplotlib figures, by name."""
        return self.findings.figures

    @property
    def warnings(self) -> list[str]:
        quick_warning = "This was a quick run, too small to draw conclusions from."
        return [quick_warning] * self.settings["quick"] + self.findings.warnings

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        findings = self.findings
        tables = {
            name: {"caption": findings.captions[name], "rows": table.to_dict("records")}
            for name, table in findings.tables.items()
        }
        summary = {
            "study": self.name,
            "interpretable": not findings.uninterpretable,
            "uninterpretable": findings.uninterpretable,
            "warnings": self.warnings,
            "findings": findings.sentences,
            "numbers": findings.numbers,
            "tables": tables,
            **self.record.model_dump(mode="json", exclude={"study", "scored_by", "rows"}),
        }
        return dict(to_json_value(summary))

    @cached_property
    def section(self) -> report.Section:
        """The study's section of a report. Building it scores the study and draws its figures."""
        entry = _find_builtin_entry(self.record)
        return report.build_section(self.summary, self.figures, entry.description if entry else "")

    def save(self, output_directory: Directory) -> None:
        """Write the raw tables, `summary.json` and `report.html`, replacing any previous study.

        The raw tables are written first, so they survive a failure in scoring.
        """
        self.save_rows(output_directory)
        self.save_findings(output_directory)

    def save_rows(self, output_directory: Directory) -> None:
        """Write only `study.json` and the raw tables, which are all that `load` needs."""
        storage.write_rows(
            storage.prepare_output_directory(output_directory, storage.STUDY_FILE),
            self.record,
            self._parquet,
        )

    def save_findings(self, output_directory: Directory) -> None:
        """Write only `summary.json` and `report.html`, into the directory of the raw tables."""
        storage.write_json(Path(output_directory, storage.SUMMARY_FILE).expanduser(), self.summary)
        page = report.render_page(self.name, self.settings["model"]["name"], [self.section])
        storage.write_text(Path(output_directory, storage.REPORT_FILE).expanduser(), page)

    def __repr__(self) -> str:
        lines = [
            f"Study {self.name} on {self.settings['model']['name']}",
            *(f"NOT INTERPRETABLE: {reason}" for reason in self.findings.uninterpretable),
            *(f"Warning: {warning}" for warning in self.warnings),
            *(f"- {sentence}" for sentence in self.findings.sentences),
        ]
        if floor := self.settings.get("floor"):
            lines.append(f"Rounding floor: {floor['logprob']:.2g} nats.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return report.render_fragment([self.section])

    def _read_tables(self) -> dict[str, pd.DataFrame]:
        frames = {}
        for name, parquet in self._parquet.items():
            try:
                frames[name] = to_frame(read_parquet(parquet))
            except pa.ArrowException as error:
                raise InvalidSpec(f"folder: rows/{name}.parquet is corrupt: {error}") from None
        return frames


def load(folder: Directory, score: Score | None = None) -> Study:
    """Load a saved study and rescore it, without a model. A custom study needs its `score`."""
    record, rows = storage.read_rows(Path(folder).expanduser())
    if score is None:
        entry = _find_builtin_entry(record)
        score = import_module(entry.module).score if entry else None
        if score is None or score.__module__ != record.scored_by:
            raise InvalidSpec(
                f'score: "{record.study}" was scored by {record.scored_by}, which is not a '
                "built-in study; give its function, as in stereotax.studies.load(folder, score)"
            )
    return Study(record, rows, score)


def _find_builtin_entry(record: StudyRecord) -> StudyEntry | None:
    """Return the catalogue's entry, or None for a user's copy, even one that kept the name."""
    return CATALOGUE.get(record.study) if record.scored_by.startswith(f"{__package__}.") else None
