"""Deletes expired jobs and artifacts, and orphaned files such as those of a killed process."""

from contextlib import suppress
from datetime import UTC, datetime

from stereotax_schemas.errors import Forbidden, NotFound
from stereotax_store.blobs.artifacts import ArtifactFiles
from stereotax_store.blobs.blob_store import PARTIAL_FILE_SUFFIX, BlobStore
from stereotax_store.redis.artifacts import ServiceArtifacts
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.store import Store
from stereotax_store.redis.temporary import TemporaryArtifacts, pop_expired_jobs
from stereotax_store.redis.users import UserRepository

ORPHAN_AGE_SECONDS = 600
"""An unreferenced file is an orphan once it has not been modified for this long."""


def delete_expired(store: Store) -> None:
    """Expired temporary jobs, and expired temporary artifacts that no job refers to."""
    jobs = JobRepository(store)
    for job_id in pop_expired_jobs(store):
        if record := jobs.find(job_id):
            with suppress(NotFound):
                jobs.delete(record.owner, job_id)
    for owner in UserRepository(store).list_names():
        temporary_artifacts = TemporaryArtifacts(store, owner)
        for artifact_id in temporary_artifacts.iter_unused():
            with suppress(NotFound, Forbidden):  # the owner has no such file
                ServiceArtifacts(store, owner).delete(artifact_id)
            temporary_artifacts.discard(artifact_id)


def delete_orphaned_files(store: Store) -> None:
    """Partial artifacts, the files of jobs without a record, and ended jobs' work files."""
    blobs, jobs = store.blobs, JobRepository(store)
    for owner in UserRepository(store).list_names():
        directory = ArtifactFiles(blobs, owner).directory
        for name in blobs.list_names(directory):
            if name.endswith(PARTIAL_FILE_SUFFIX) and _is_stale(blobs, f"{directory}/{name}"):
                blobs.remove(f"{directory}/{name}")
    # After a start with the wrong Redis, no job has a record.
    has_all_records = not blobs.has_other_markers()
    for job_id in filter(str.isalnum, blobs.list_names("jobs")):
        if jobs.find(job_id) or (has_all_records and _is_job_stale(blobs, f"jobs/{job_id}")):
            jobs.delete_unused_files(job_id)


def _is_job_stale(blobs: BlobStore, directory: str) -> bool:
    """A job's directory and spec are written just before its record."""
    if not (names := blobs.list_names(directory)):
        return _is_stale(blobs, directory)
    return all(_is_stale(blobs, f"{directory}/{name}") for name in names if "." in name)


def _is_stale(blobs: BlobStore, path: str) -> bool:
    with suppress(FileNotFoundError):
        _, modification_time = blobs.stat(path)
        return (datetime.now(UTC) - modification_time).total_seconds() > ORPHAN_AGE_SECONDS
    return False
