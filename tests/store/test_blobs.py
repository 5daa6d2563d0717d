"""The blob store, on a local disk and on another fsspec filesystem."""

import pyarrow as pa
import pytest

from stereotax.io.frames import read_parquet
from stereotax_store.blobs.artifacts import ArtifactFiles
from stereotax_store.blobs.blob_store import BlobStore
from stereotax_store.blobs.job_files import JobFiles
from stereotax_store.records import JobRecord
from stereotax_worker.tensor_ops.resumable import run_to_completion


@pytest.fixture(params=["{}/odd [name]", "memory://{}"])
def blobs(request, tmp_path):
    return BlobStore(request.param.format(tmp_path), durable=True)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(blobs):
    blobs.write("a/file", b"old")
    with pytest.raises(OSError, match="full"), blobs.create("a/file") as file:
        file.write(b"half")
        raise OSError("the disk is full")
    assert (blobs.read("a/file"), blobs.list_names("a")) == (b"old", ["file"])


def test_work_items_round_trip_until_they_are_deleted(blobs):
    files, items = JobFiles(blobs, "job"), [b"one", b"", b"three"]
    files.write_work("attempt", "parts", items)
    assert list(files.read_work("attempt", "parts")) == items
    files.delete_work_files()
    with pytest.raises(FileNotFoundError):
        list(files.read_work("attempt", "parts"))


def test_a_repeated_table_name_appends_rows(blobs):
    files = JobFiles(blobs, "job")
    items = [(name, pa.table({"x": [x]})) for x, name in enumerate("aAa")]
    names = run_to_completion(files.write_tables("attempt", items))
    record = JobRecord.model_construct(state="done", tables=list(names), finished_by="attempt")
    rows = {name: read_parquet(files.read_table(record, name))["x"].to_pylist() for name in names}
    assert rows == {"a": [0, 2], "A": [1]}


def test_only_its_owner_can_open_an_artifact(blobs):
    artifact = ArtifactFiles(blobs, "ann").put(b"data")
    assert ArtifactFiles(blobs, "ann").open(artifact).read() == b"data"
    assert ArtifactFiles(blobs, "bob").open(artifact) is None
    assert ArtifactFiles(blobs, "bob").open(f"../ann/{artifact}") is None
