"""A saved result: `job.json`, `provenance.json`, `tables/` and `artifacts/`."""

import json
from collections.abc import Callable, Iterable, Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from shutil import copyfileobj
from typing import IO, Any, NamedTuple

from pydantic_core import to_json

from stereotax.io.files import open_atomic
from stereotax_schemas.errors import InvalidSpec, NotFound, suggest_name
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.records.jobs import JobStatus
from stereotax_schemas.table_formats import MEDIA_TYPES, TableFormat, convert_table
from stereotax_schemas.version import FORMAT, check_format


class ResultData(NamedTuple):
    status: JobStatus
    spec: bytes
    tables: dict[str, bytes]
    open_artifact: Callable[[str], IO[bytes]]


def write_result(
    directory: Path,
    result: ResultData,
    provenance: Mapping[str, Any],
    artifacts: Iterable[str],
    format: TableFormat,
) -> None:
    """`job.json` is written last, so that an interrupted save does not load as a result."""
    if format not in MEDIA_TYPES:
        raise InvalidSpec(f'format: "{format}" is unknown; {suggest_name(format, MEDIA_TYPES)}')
    previous_files = _list_previous_files(directory)
    for artifact in artifacts:
        path = _get_artifact_path(directory, artifact)
        with result.open_artifact(artifact) as source:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(path) as file:  # `path` may be the source
                copyfileobj(source, file)
    for path in previous_files:
        path.unlink(missing_ok=True)
    (directory / "tables").mkdir(parents=True, exist_ok=True)
    for name, parquet in result.tables.items():
        for table_format in MEDIA_TYPES.keys() & {"parquet", format}:
            with _get_table_path(directory, name, table_format).open("wb") as file:
                file.writelines(convert_table(parquet, table_format))
    # json.dumps indents in Python, which takes seconds for a large spec.
    (directory / "provenance.json").write_bytes(
        to_json(provenance, indent=2, ensure_ascii=True) + b"\n"
    )
    job = result.status.model_dump(mode="json", include=set(JobStatus.model_fields))
    digests = {name: sha256(parquet).hexdigest() for name, parquet in result.tables.items()}
    record = {"format": FORMAT, **job, "sha256": digests}
    (directory / "job.json").write_text(json.dumps(record, indent=2) + "\n")


@pause_gc()
def read_result(directory: Path) -> ResultData:
    try:
        record = json.loads((directory / "job.json").read_bytes())
        check_format(record["format"], f"the result in {directory}")
        status = JobStatus.model_validate(record)
        spec = json.loads((directory / "provenance.json").read_bytes())["spec"]
        tables = {
            name: _verify_digest(_get_table_path(directory, name, "parquet"), digest).read_bytes()
            for name, digest in record["sha256"].items()
        }
    except OSError as error:
        raise InvalidSpec(
            f"{error.filename}: {error.strerror}; give a directory that result.save wrote"
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidSpec(
            f"{directory}: its job.json or provenance.json is corrupt ({error!r:.200}); save again"
        ) from None

    def open_artifact(artifact: str) -> IO[bytes]:
        try:
            return _verify_digest(_get_artifact_path(directory, artifact), artifact).open("rb")
        except FileNotFoundError:
            raise NotFound(f"{directory} was saved without the arrays of {artifact}") from None

    return ResultData(status, json.dumps(spec).encode(), tables, open_artifact)


def _verify_digest(path: Path, digest: str) -> Path:
    with path.open("rb") as file:
        if file_digest(file, "sha256").hexdigest() != digest:
            raise InvalidSpec(f"{path}: its SHA-256 differs from the job's; save the result again")
    return path


def _list_previous_files(directory: Path) -> list[Path]:
    """The files of a previous save, to delete. Raises if `job.json` is not a saved result's."""
    record = directory / "job.json"
    try:
        names = JobStatus.model_validate_json(record.read_bytes()).tables
    except FileNotFoundError:
        return []
    except ValueError:
        raise InvalidSpec(
            f"{record}: it is not a saved result's; choose another directory"
        ) from None
    return [
        record,
        *(
            _get_table_path(directory, name, table_format)
            for name in names
            for table_format in MEDIA_TYPES
        ),
    ]


def _get_table_path(directory: Path, name: str, format: str) -> Path:
    return directory / "tables" / Path(f"{name}.{format}").name


def _get_artifact_path(directory: Path, artifact: str) -> Path:
    return directory / "artifacts" / Path(f"{artifact}.safetensors").name
