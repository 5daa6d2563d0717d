"""`programme`: runs every language-model study, with one combined report."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

from pydantic import BaseModel

from stereotax.lab import Lab
from stereotax.studies import report, storage
from stereotax.studies.bench import Bench, NotApplicable
from stereotax.studies.catalogue import LANGUAGE_STUDIES, find_study
from stereotax.studies.lens_loading import LensLike, check_lens_file
from stereotax.studies.options import Common
from stereotax.studies.storage import Directory, FileName
from stereotax.studies.study import Study, load
from stereotax_schemas.errors import StereotaxError
from stereotax_schemas.records.jobs import Failure
from stereotax_schemas.specs.base import to_list

_log = logging.getLogger(__name__)


class _ProgrammeIndex(BaseModel):
    model: str
    studies: list[FileName]
    """The studies whose raw tables are saved, including any whose scoring failed."""
    failed: dict[str, str]
    skipped: dict[str, str]


class Programme(Mapping[str, Study]):
    """The studies that ran and were scored, by name."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.failed: dict[str, str] = {}
        """The error message of each study that failed."""
        self.skipped: dict[str, str] = {}
        """The reason why each skipped study does not apply to the model."""
        self._studies: dict[str, Study] = {}

    def __getitem__(self, name: str) -> Study:
        return self._studies[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._studies if name not in self.failed)

    def __len__(self) -> int:
        return len(self._studies.keys() - self.failed.keys())

    def __repr__(self) -> str:
        missing = (f"Study {name} {reason}" for name, reason in self._describe_missing().items())
        return "\n\n".join([*map(repr, self.values()), *missing])

    def _repr_html_(self) -> str:
        return report.render_fragment(
            [study.section for study in self.values()], self._describe_missing()
        )

    @classmethod
    def load(cls, folder: Directory) -> Self:
        """Load a saved programme and rescore it, without a model."""
        path = Path(folder).expanduser()
        index = storage.read_index(path / storage.PROGRAMME_FILE, _ProgrammeIndex)
        loaded = cls(index.model)
        loaded.skipped = index.skipped
        loaded.failed = {
            name: reason for name, reason in index.failed.items() if name not in index.studies
        }
        for name in index.studies:
            loaded._add_study(name, load(path / name))
        return loaded

    def save(self, output_directory: Directory) -> None:
        """Write each study to its own subdirectory, with a combined summary and report."""
        path = storage.prepare_output_directory(output_directory, storage.PROGRAMME_FILE)
        for name in self._studies:
            self._save_study(path, name)
        self._save_overview(path)

    def save_findings(self, output_directory: Directory) -> None:
        """Write only the summaries and reports, into the directory that holds the raw tables."""
        for name, study in self.items():
            study.save_findings(Path(output_directory, name))
        self._save_overview(Path(output_directory).expanduser())

    def _add_study(self, name: str, study: Study) -> None:
        self._studies[name] = study
        try:
            study.section  # noqa: B018  (scores and draws it)
        except Exception as error:
            self._record_failure(name, error)

    def _record_failure(self, name: str, error: Exception) -> None:
        self.failed[name] = Failure.from_exception(error).message
        _log.error("%s failed: %s", name, error, exc_info=not isinstance(error, StereotaxError))

    def _save_study(self, directory: Path, name: str) -> None:
        if name in self.failed:
            self._studies[name].save_rows(directory / name)
        else:
            self._studies[name].save(directory / name)

    def _save_overview(self, directory: Path) -> None:
        outcome: dict[str, Any] = {
            "model": self.model,
            "failed": self.failed,
            "skipped": self.skipped,
        }
        storage.write_json(
            directory / storage.PROGRAMME_FILE,
            _ProgrammeIndex(studies=list(self._studies), **outcome),
        )
        summaries = {name: study.summary for name, study in self.items()}
        storage.write_json(directory / storage.SUMMARY_FILE, outcome | {"studies": summaries})
        sections = [study.section for study in self.values()]
        page = report.render_page("Study programme", self.model, sections, self._describe_missing())
        storage.write_text(directory / storage.REPORT_FILE, page)

    def _describe_missing(self) -> dict[str, str]:
        return {
            **{name: f"failed: {reason}" for name, reason in self.failed.items()},
            **{name: f"does not apply: {reason}" for name, reason in self.skipped.items()},
        }


def programme(
    lab: Lab,
    model: str,
    out: Directory | None = None,
    *,
    only: str | Sequence[str] = LANGUAGE_STUDIES,
    lens: LensLike | None = None,
    **common: Unpack[Common],
) -> Programme:
    """Run every language-model study, or `only` those named, on its built-in data.

    With `out`, each study is saved when it finishes. A failure is recorded and the rest continue.
    """
    entries = list(dict.fromkeys(map(find_study, to_list(only))))
    directory = (
        None if out is None else storage.prepare_output_directory(out, storage.PROGRAMME_FILE)
    )
    for entry in entries:
        if directory and (directory / entry.name).exists():
            storage.prepare_output_directory(directory / entry.name, storage.STUDY_FILE)
    check_lens_file(lens)
    bench = Bench("all", lab, model, **common)  # rejects an invalid option, model or lens once
    lens_option = {} if lens is None else {"lens": bench.lens(lens)}
    completed = Programme(bench.info.name)
    for study_number, entry in enumerate(entries, 1):
        _log.info("%s (%d of %d)", entry.name, study_number, len(entries))
        try:
            options = lens_option if "lens" in entry.get_options() else {}
            study = entry.load_function()(lab, model, **options, **common)
        except NotApplicable as error:
            completed.skipped[entry.name] = str(error)
        except Exception as error:
            completed._record_failure(entry.name, error)
        else:
            completed._add_study(entry.name, study)
            if directory:
                completed._save_study(directory, entry.name)
        if directory:
            completed._save_overview(directory)
    return completed
