"""The lab: the same methods, tables and errors wherever its jobs are computed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd

from stereotax.backends.interface import TEMPORARY_SECONDS, Backend
from stereotax.io.array_export import Destination, export_artifact
from stereotax.io.arrays import to_safetensors
from stereotax.io.frames import read_parquet, to_frame
from stereotax.io.vector_files import read_vector_file
from stereotax.job import Job, fetch_result
from stereotax.lenses.lens import Lens
from stereotax.lenses.loading import load_lens
from stereotax.notebook import PromptTable
from stereotax.progress import open_progress_reporter
from stereotax.result import Result
from stereotax_data.passages import read_reference_passages
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.job_kinds import parse_request
from stereotax_schemas.limits import LISTED_JOBS
from stereotax_schemas.records.artifacts import ArtifactInfo
from stereotax_schemas.records.jobs import JobStatus
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.base import to_list
from stereotax_schemas.specs.experiment import Prompt, Request, Tokenize
from stereotax_schemas.specs.lens_fit import LensFit
from stereotax_schemas.specs.selectors import Layers

PromptLike = str | Prompt | Mapping[str, Any]


class Lab:
    """Runs experiments. Get one from `stereotax.connect()` or `stereotax.local()`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __repr__(self) -> str:
        return f"<Lab {self._backend!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, request: Request | Mapping[str, Any], progress: bool = True) -> Result:
        """Run an experiment or another job, and wait for its tables. An interrupt cancels it."""
        parsed = parse_request(request)
        with open_progress_reporter(progress) as on_progress:
            status = self._backend.run_job(parsed, on_progress)
        return fetch_result(self._backend, status)

    def submit(self, request: Request | Mapping[str, Any]) -> Job:
        """Start a job without waiting for it."""
        return Job(self._backend, self._backend.submit_job(parse_request(request)).id)

    def job(self, id: str) -> Job:
        """A job that was submitted earlier, by any process, or that is shared with you."""
        return Job(self._backend, self._backend.get_status(id).id)

    def jobs(self, limit: int = 100, offset: int = 0, shared: bool = False) -> list[JobStatus]:
        """Your jobs, or with `shared` those that others share with you, newest first."""
        if not 1 <= limit <= LISTED_JOBS or offset < 0:
            raise InvalidSpec(f"limit: give 1 to {LISTED_JOBS:,}, and an offset of 0 or more")
        return self._backend.list_jobs(limit, offset, shared)

    def models(self) -> list[ModelInfo]:
        """The models that are served, or in process those loaded so far, with their shapes."""
        return self._backend.list_models()

    def model(self, name: str | os.PathLike[str]) -> ModelInfo:
        """A served model's identity and shape. In process, this loads it."""
        return self._backend.get_model(Request.parse({"model": name}).model)

    def tokenize(self, model: str, prompts: PromptLike | Sequence[PromptLike]) -> pd.DataFrame:
        """How the model splits these prompts, their spans and their answers."""
        request = Tokenize.parse({"model": model, "prompts": to_list(prompts)})
        return PromptTable(to_frame(read_parquet(self._backend.tokenize(request))))

    def fit_lens(
        self,
        model: str,
        texts: Sequence[str] | None = None,
        layers: Layers = "all",
        max_tokens: int = 128,
        skip_first: int = 16,
        progress: bool = True,
        bos: Literal["auto", "always", "never"] = "auto",
    ) -> Lens:
        """Fit a Jacobian lens on general prose, by default the built-in passages."""
        fit = LensFit(
            model=model,
            texts=to_list(read_reference_passages() if texts is None else texts),
            layers=layers,
            max_tokens=max_tokens,
            skip_first=skip_first,
            bos=bos,
        )
        return self.lens(self.run(fit, progress))

    def load_lens(
        self,
        source: str | os.PathLike[str],
        model: str,
        filename: str | None = None,
        revision: str | None = None,
    ) -> Lens:
        """Store a lens of `model` from a file, a tuned lens's directory, or a hub repository.

        `filename` and `revision` are those within the repository.
        """
        return load_lens(self._backend, source, self.model(model), filename, revision)

    def lens(self, lens: str | Result | Lens) -> Lens:
        """The lens with this artifact id, or the one that a fit made."""
        if isinstance(lens, Result):
            if lens.kind != "lens_fit":
                raise InvalidSpec(f"lens: job {lens.id} is not a lens fit")
            lens = str(lens["lens"]["artifact"].iloc[0])
        artifact = lens.artifact if isinstance(lens, Lens) else lens
        if not isinstance(artifact, str):
            raise InvalidSpec(f"lens: expected an artifact id or a fit's result, not {lens!r:.60}")
        return Lens(self._backend, artifact, self._backend.get_lens_info(artifact))

    def lenses(self, model: str | None = None, shared: bool = False) -> list[Lens]:
        """Your lenses, or with `shared` those shared with you, newest first.

        With `model`, only those fitted on it or loaded for it, at its present revision.
        """
        info = None if model is None else self.model(model)
        return [
            Lens(self._backend, lens.artifact, lens.info)
            for lens in self._backend.list_lenses(shared)
            if info is None or info.has_revision(lens.info.revision)
        ]

    def upload(
        self,
        tensors: Mapping[str, Any] | str | os.PathLike[str],
        layers: Mapping[str, Sequence[int]] | None = None,
        temporary: bool = False,
    ) -> str:
        """Store named arrays or a file, and return the id for `Stored` vectors.

        A file is `.npy`, `.npz`, `.pt`, `.gguf` or safetensors; an unnamed array takes its stem. A
        `[n, width]` array has a row for each of the model's layers, unless `layers` lists under
        the array's name the layer of each row. A single row serves every layer.

        A service deletes a `temporary` artifact after a day, once no job references it.
        """
        if isinstance(tensors, Mapping):
            content = to_safetensors(tensors, layers or {})
        elif isinstance(tensors, str | os.PathLike):
            content = read_vector_file(Path(tensors).expanduser(), layers or {})
        else:
            raise InvalidSpec('tensors: expected named arrays, such as {"v": array}, or a path')
        return self._backend.upload_artifact(content, TEMPORARY_SECONDS if temporary else None)

    def download(self, artifact: str, to: Destination = "numpy") -> dict[str, Any]:
        """The arrays of an uploaded or captured artifact. bfloat16 is read as float32.

        `to` is `"numpy"`, `"torch"`, or a `.npy` or `.safetensors` file to write as well.
        """
        with self._backend.open_artifact(artifact) as file:
            return export_artifact(file, to)

    def artifacts(self) -> list[ArtifactInfo]:
        """Your artifacts, newest first, and then those that are shared with you."""
        return self._backend.list_artifacts()

    def delete_artifact(self, artifact: str) -> None:
        """Remove one of yours, for those you shared it with too."""
        self._backend.delete_artifact(artifact)

    def share(self, artifact: str, user: str) -> None:
        """Let another user of the service download an artifact and use it in their specs."""
        self._backend.set_shared("artifacts", artifact, user, True)

    def unshare(self, artifact: str, user: str) -> None:
        self._backend.set_shared("artifacts", artifact, user, False)

    def close(self) -> None:
        """Close the connection; in process, wait for submitted jobs and unload the models."""
        self._backend.close()
