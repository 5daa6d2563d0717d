"""The artifacts that one user of the service may use: their own, and those shared with them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from stereotax_schemas.errors import Conflict, Forbidden, NotFound
from stereotax_schemas.records.artifacts import ArtifactInfo
from stereotax_schemas.records.lenses import ListedLens
from stereotax_schemas.records.users import Limits
from stereotax_store.blobs.artifacts import (
    ArtifactFiles,
    ArtifactWriter,
    list_lenses_among,
    make_artifact_not_found_error,
)
from stereotax_store.blobs.job_files import JobFiles
from stereotax_store.records import JobRecord
from stereotax_store.redis import quotas
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.reservations import Reservations
from stereotax_store.redis.shares import ShareRepository
from stereotax_store.redis.store import Store
from stereotax_store.redis.temporary import TemporaryArtifacts


class ServiceArtifacts(ArtifactFiles):
    def __init__(self, store: Store, user: str, job_id: str | None = None) -> None:
        """`job_id` is the job that creates artifacts through this object, if any."""
        super().__init__(store.blobs, user)
        self._store, self._job_id = store, job_id
        self._shares = ShareRepository(store, "artifact")
        self._temporary = TemporaryArtifacts(store, user)

    def open(self, artifact_id: str) -> IO[bytes] | None:
        files = (source.open(artifact_id) for source in self._iter_sources(artifact_id))
        return next(filter(None, files), None)

    def has(self, artifact_id: str) -> bool:
        return any(source.has(artifact_id) for source in self._iter_sources(artifact_id))

    def list_infos(self) -> list[ArtifactInfo]:
        """The user's own, then those shared with them directly, not through a job."""
        infos, readers = super().list_infos(), self._shares.list_readers(self.owner)
        for info in infos:
            info.shared_with = readers[info.id]
        for share in self._shares.list_received(self.owner):
            if shared_info := ArtifactFiles(self.blobs, share.owner).find_info(share.id):
                infos.append(shared_info)
        return infos

    def list_shared_lenses(self) -> list[ListedLens]:
        """Return the lenses that are shared directly, and those that shared jobs fitted."""
        artifacts = {(share.owner, share.id) for share in self._shares.list_received(self.owner)}
        for record in JobRepository(self._store).list_shared(self.owner):
            if record.state == "done" and record.kind == "lens_fit":
                lens_ids = _read_output_artifact_ids(self._store, record.id)
                artifacts.update((record.owner, lens_id) for lens_id in lens_ids)
        return list_lenses_among(self.blobs, artifacts)

    def delete(self, artifact_id: str) -> None:
        self._check_ownership(artifact_id)
        # The file goes last, so that after a crash it is still listed and can be deleted again.
        self._shares.remove_all(self.owner, artifact_id)
        quotas.set_artifact_size(self._store, self.owner, artifact_id, 0)
        super().delete(artifact_id)
        self._temporary.discard(artifact_id)

    def share(self, artifact_id: str, user: str) -> None:
        self._check_ownership(artifact_id)
        self._shares.add(self.owner, artifact_id, user)
        self._temporary.discard(artifact_id)

    def unshare(self, artifact_id: str, user: str) -> None:
        """Raises `Conflict` if a shared job would still give `user` access to the artifact."""
        self._check_ownership(artifact_id)
        for record in self._iter_shared_source_jobs(artifact_id, user):
            if record.owner == self.owner:
                raise Conflict(
                    f"artifact {artifact_id} was created by job {record.id}, which you share with "
                    f'"{user}"; unshare that job first'
                )
        self._shares.remove(self.owner, artifact_id, user)

    @contextmanager
    def create(self, size: int, lifetime: float | None = None) -> Iterator[ArtifactWriter]:
        store, owner = self._store, self.owner
        reservations = Reservations(store, owner, self._job_id)
        with reservations.reserve_file(size, self._is_certainly_new(size)) as renew:
            with super().create(size) as writer:
                writer.report_progress = renew
                yield writer
                artifact_id = writer.artifact_id
                if is_new := not quotas.is_artifact_counted(store, owner, artifact_id):
                    reserved_bytes = reservations.get_other_capture_bytes()
                    quotas.check_storage_quota(store, owner, size + reserved_bytes)
                if lifetime is None:
                    self._temporary.discard(artifact_id)
                elif is_new or artifact_id in self._temporary:
                    self._temporary.add(artifact_id, lifetime)
            quotas.set_artifact_size(store, owner, artifact_id, size)

    def check_upload(self, size: int) -> None:
        """Raise the error that an upload of `size` bytes would get."""
        self.check_upload_size(size)
        reservations = Reservations(self._store, self.owner, job_id=None)
        with reservations.reserve_file(size, self._is_certainly_new(size)):
            pass

    def get_limits(self) -> Limits:
        return quotas.load_limits(self._store)

    def check_capture_size(self, size: int) -> None:
        super().check_capture_size(size)
        quotas.check_storage_quota(self._store, self.owner, size)

    def reserve_captures(self, size: int) -> None:
        super().reserve_captures(size)
        Reservations(self._store, self.owner, self._job_id).reserve_captures(size)

    def _is_certainly_new(self, size: int) -> bool:
        """A duplicate takes no quota, but is recognised only by its id, once it is written."""
        return not quotas.has_artifact_of_size(self._store, self.owner, size)

    def _check_ownership(self, artifact_id: str) -> None:
        if self.find_info(artifact_id):
            return
        if self.has(artifact_id):
            raise Forbidden(f"artifact {artifact_id} is shared with you only to read and use")
        raise make_artifact_not_found_error(artifact_id)

    def _iter_shared_source_jobs(self, artifact_id: str, user: str) -> Iterator[JobRecord]:
        """The jobs that are shared with `user` and created the artifact."""
        for record in JobRepository(self._store).list_shared(user):
            is_done = record.state == "done"
            if is_done and artifact_id in _read_output_artifact_ids(self._store, record.id):
                yield record

    def _iter_sources(self, artifact_id: str) -> Iterator[ArtifactFiles]:
        """The files of every owner from whom the user may read this artifact."""
        yield ArtifactFiles(self.blobs, self.owner)
        for share in self._shares.list_received(self.owner):
            if share.id == artifact_id:
                yield ArtifactFiles(self.blobs, share.owner)
        for record in self._iter_shared_source_jobs(artifact_id, self.owner):
            yield ArtifactFiles(self.blobs, record.owner)


@lru_cache(maxsize=4096)
def _read_output_artifact_ids(store: Store, job_id: str) -> frozenset[str]:
    """The job must be done, so that the result can be cached."""
    jobs, artifact_ids = JobRepository(store), set()
    files, record = jobs.get_files(job_id), jobs.find(job_id)
    if record is None:
        return frozenset()
    with suppress(FileNotFoundError, NotFound):  # the job is being deleted
        for name in _list_artifact_tables(record, files):
            table = pa.BufferReader(files.read_table(record, name))
            column = pq.ParquetFile(table).read(["artifact"])["artifact"]
            artifact_ids.update(column.unique().to_pylist())
    return frozenset(artifact_ids)


def _list_artifact_tables(record: JobRecord, files: JobFiles) -> list[str]:
    """The tables whose column `artifact` the worker wrote. In others it may be a user's label."""
    if record.kind == "lens_fit":
        return ["lens"]
    measures = json.loads(files.read_spec()).get("measures", [])
    return [measure["name"] or "capture" for measure in measures if measure["kind"] == "capture"]
