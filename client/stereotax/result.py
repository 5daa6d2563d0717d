"""`Result`: a finished job's tables, arrays and provenance."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Unpack

import pandas as pd

from stereotax.io.array_export import Destination, export_arrays
from stereotax.io.captures import read_states
from stereotax.io.frames import read_parquet, read_preview, to_frame
from stereotax.io.saved_results import ResultData, read_result, write_result
from stereotax.margins import compute_margins
from stereotax.notebook import PromptTable, render_result
from stereotax_schemas.errors import InvalidSpec, NotFound, suggest_name
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.records.jobs import JobStatus
from stereotax_schemas.table_formats import TableFormat

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from stereotax.plots.options import PlotOptions


_PREVIEW_ROWS = 5
_PROVENANCE_FIELDS = {
    "revision",
    "dtype",
    "device",
    "kernels",
    "compiled",
    "compile_fallbacks",
    "versions",
}


class _TableNotFound(NotFound, KeyError):
    __str__ = NotFound.__str__


class Result(Mapping[str, pd.DataFrame]):
    """DataFrames by name. An experiment has one for each measure, and `prompts`."""

    def __init__(
        self,
        status: JobStatus,
        spec: bytes,
        tables: dict[str, bytes],
        open_artifact: Callable[[str], IO[bytes]],
    ) -> None:
        self.id = status.id
        self.kind = status.kind
        self.model_info = status.model_info
        self._status = status
        self._spec = spec
        self._tables = tables
        self._open_artifact = open_artifact
        self._frames: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._frames:
            frame = to_frame(read_parquet(self._get_parquet(name)))
            self._frames[name] = PromptTable(frame) if name == "prompts" else frame
        return self._frames[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        return f"<Result of job {self.id} on {self._status.model}: {', '.join(self)}>"

    def _repr_html_(self) -> str:
        previews = {name: read_preview(data, _PREVIEW_ROWS) for name, data in self._tables.items()}
        return render_result(self._status, previews)

    @cached_property
    @pause_gc()
    def provenance(self) -> dict[str, Any]:
        """The spec, what computed it, and how long that took. Plain JSON data."""
        status, info = self._status, self._status.model_info
        assert status.started and status.ended
        return {
            "job": self.id,
            "spec": json.loads(self._spec),
            "model": info.name,
            **info.model_dump(mode="json", include=_PROVENANCE_FIELDS),
            "created": status.created.isoformat(),
            "timings": {
                "queued": (status.started - status.created).total_seconds(),
                **status.seconds,
                "total": (status.ended - status.created).total_seconds(),
            },
        }

    def margin(
        self, a: str, b: str, baseline: str | None = None, table: str | None = None
    ) -> pd.DataFrame:
        """Answer `a`'s logit minus answer `b`'s in each cell, at the first token where they differ.

        With a `baseline` condition, adds that condition's margin on the same prompt as
        `baseline_margin`, and the change from it as `delta_margin`. `table` names the `answers`
        measure to read, where there are several.
        """
        answers = self._get_parquet(table or self._get_only_table_name("answers"))
        return compute_margins(read_parquet(answers), a, b, baseline)

    def plot(self, table: str | None = None, **options: "Unpack[PlotOptions]") -> "Figure":
        """The figure that suits a table, by default the first that has one."""
        from stereotax.plots.results import plot_result  # matplotlib is slow to import

        return plot_result(self, table, options)

    @pause_gc()
    def array(self, rows: str | pd.DataFrame | None = None, to: Destination = "numpy") -> Any:
        """Download a capture's states: `[rows, width]`, or `[rows, width, width]` for `gram`.

        `rows` is a capture table's name, or some rows of one. Entry i belongs to row i.
        `to` is `"numpy"`, `"torch"`, or a `.npy` or `.safetensors` file to write as well.
        """
        if not isinstance(rows, pd.DataFrame):
            rows = self[rows or self._get_only_table_name("capture")]
        states = read_states(rows, self._open_artifact)
        return export_arrays({"states": states}, to)["states"]

    def save(
        self, folder: str | os.PathLike[str], format: TableFormat = "parquet", arrays: bool = True
    ) -> None:
        """Write the tables, the provenance and, with `arrays`, the captures, for `load_result`.

        Tables are always kept as Parquet; another `format` adds a copy in that format.
        """
        captures = self._list_table_names("capture") if arrays else []
        artifacts = {artifact for name in captures for artifact in self[name]["artifact"].unique()}
        data = ResultData(self._status, self._spec, self._tables, self._open_artifact)
        try:
            write_result(Path(folder).expanduser(), data, self.provenance, artifacts, format)
        except OSError as error:
            raise InvalidSpec(f"{folder}: cannot write there: {error.strerror}") from None

    def _get_parquet(self, name: str) -> bytes:
        if name not in self._tables:
            raise _TableNotFound(
                f'the result has no table "{name}"; {suggest_name(str(name), self)}'
            )
        return self._tables[name]

    def _list_table_names(self, kind: str) -> list[str]:
        measures = self.provenance["spec"].get("measures", [])
        return [measure.get("name") or kind for measure in measures if measure["kind"] == kind]

    def _get_only_table_name(self, kind: str) -> str:
        """The table of the experiment's one measure of this kind."""
        names = self._list_table_names(kind)
        if not names:
            raise InvalidSpec(f'table: the experiment has no "{kind}" measure; add one')
        if len(names) > 1:
            raise InvalidSpec(f'table: there are several "{kind}" tables; name one of {names}')
        return names[0]


def load_result(folder: str | os.PathLike[str]) -> Result:
    """Load a result that `Result.save` wrote. This needs no lab and no model."""
    return Result(*read_result(Path(folder).expanduser()))
