"""One job's files. Each attempt writes under its own name; the record says which were committed."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from io import BytesIO
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from stereotax_schemas.errors import Conflict, NotFound, suggest_name
from stereotax_store.blobs.blob_store import BlobStore
from stereotax_store.records import JobRecord

_LENGTH_BYTES = 8
_MIN_ROWS_FOR_THREAD = 2**13
_WRITER_THREADS = 2
_WRITE_BATCH_ROWS = 2**14
_MAX_DICTIONARY_BYTES = 2**30
"""Past this, Parquet would write a label again for each of its rows."""


@dataclass(frozen=True)
class JobFiles:
    blobs: BlobStore
    job_id: str

    def get_path(self, name: str) -> str:
        return f"jobs/{self.job_id}/{name}"

    def write_spec(self, spec: bytes) -> None:
        self.blobs.write(self.get_path("spec.json"), spec)

    def read_spec(self) -> bytes:
        return self.blobs.read(self.get_path("spec.json"))

    def exists(self) -> bool:
        return self.blobs.exists(self.get_path("spec.json"))

    def write_work(self, attempt: str, name: str, items: Iterable[bytes]) -> None:
        """Store chunks, partial results or job metadata until the job ends."""
        with self.blobs.create(self.get_path(f"work/{attempt}.{name}")) as file:
            for item in items:
                file.write(len(item).to_bytes(_LENGTH_BYTES))
                file.write(item)

    def read_work(self, attempt: str, name: str) -> Iterator[bytes]:
        file = BytesIO(self.blobs.read(self.get_path(f"work/{attempt}.{name}")))
        while length := file.read(_LENGTH_BYTES):
            yield file.read(int.from_bytes(length))

    def write_tables(
        self, attempt: str, tables: Iterable[tuple[str, pa.Table] | None]
    ) -> Generator[None, None, dict[str, int]]:
        """Store the tables and return each one's size in bytes. A repeated name appends rows.

        Yields once for each item, so that the caller can suspend it. `None` items only yield.
        """
        files: dict[str, BinaryIO] = {}
        writers: dict[str, pq.ParquetWriter] = {}
        pending_writes: dict[str, Future[None]] = {}
        with ExitStack() as open_files:
            with ExitStack() as open_writers, ThreadPoolExecutor(_WRITER_THREADS) as executor:
                for item in tables:
                    yield
                    if item is None:
                        continue
                    name, table = item
                    # One table has one write at a time, and no write waits for a thread.
                    for other_name in list(pending_writes):
                        if other_name == name or len(pending_writes) == _WRITER_THREADS:
                            pending_writes.pop(other_name).result()
                    if name not in files:
                        path = self._get_table_path(attempt, len(files))
                        files[name] = open_files.enter_context(self.blobs.create(path))
                        writer = _open_parquet_writer(files[name], table.schema)
                        writers[name] = open_writers.enter_context(writer)
                    if len(table) < _MIN_ROWS_FOR_THREAD:
                        writers[name].write_table(table)
                    else:  # encoded while the next table is computed
                        pending_writes[name] = executor.submit(writers[name].write_table, table)
                for pending_write in pending_writes.values():
                    pending_write.result()
            return {name: file.tell() for name, file in files.items()}

    def read_table(self, record: JobRecord, name: str) -> bytes:
        """Return the table as a Parquet file."""
        if record.state != "done":
            raise Conflict(f"job {self.job_id} has no tables, since its state is {record.state}")
        if name not in record.tables:
            raise NotFound(
                f'job {self.job_id} has no table "{name:.80}"; {suggest_name(name, record.tables)}'
            )
        return self.blobs.read(self._get_table_path(record.finished_by, record.tables.index(name)))

    def delete_work_files(self) -> None:
        self.blobs.remove(self.get_path("work"))

    def delete_tables(self, except_attempt: str) -> None:
        for name in self.blobs.list_names(self.get_path("tables")):
            if name.partition(".")[0] != except_attempt:
                self.blobs.remove(self.get_path(f"tables/{name}"))

    def delete(self) -> None:
        self.blobs.remove(self.get_path(""))

    def _get_table_path(self, attempt: str, index: int) -> str:
        # By index, since table names may differ only in case, which some filesystems ignore.
        return self.get_path(f"tables/{attempt}.{index}.parquet")


def _open_parquet_writer(file: BinaryIO, schema: pa.Schema) -> pq.ParquetWriter:
    """Statistics, and dictionaries for numbers, would make writing several times slower."""
    leaves = [leaf for field in schema for leaf in _iter_leaf_columns(field.name, field.type)]
    # Without the Arrow schema, a dictionary-encoded column is read back as plain strings.
    return pq.ParquetWriter(
        file,
        schema,
        use_dictionary=[path for path, data_type in leaves if pa.types.is_string(data_type)],
        # Compressing floats saves a quarter of their size, and doubles the time to write and read.
        compression={
            path: "none" if pa.types.is_floating(data_type) else "snappy"
            for path, data_type in leaves
        },
        dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES,
        write_batch_size=_WRITE_BATCH_ROWS,
        write_statistics=False,
        store_schema=False,
    )


def _iter_leaf_columns(path: str, data_type: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """The Parquet path and value type of each column that stores the field at `path`."""
    if pa.types.is_list(data_type):
        yield from _iter_leaf_columns(f"{path}.list.element", data_type.value_type)
    elif pa.types.is_map(data_type):
        yield from _iter_leaf_columns(f"{path}.key_value.key", data_type.key_type)
        yield from _iter_leaf_columns(f"{path}.key_value.value", data_type.item_type)
    else:
        yield path, data_type.value_type if pa.types.is_dictionary(data_type) else data_type
