"""Jobs and artifacts with an expiry time, after which `cleanup` deletes them."""

import re
from collections.abc import Iterator

from stereotax_store.redis import keys
from stereotax_store.redis.store import Store

_ARTIFACT_ID_PATTERN = re.compile(rb'"([0-9a-f]{64})"')


def mark_temporary_job(store: Store, job_id: str, lifetime: float) -> None:
    store.redis.zadd(keys.TEMPORARY_JOBS, {job_id: store.get_time() + lifetime})


def pop_expired_jobs(store: Store) -> list[str]:
    expired_range = keys.TEMPORARY_JOBS, "-inf", store.get_time()
    with store.redis.pipeline() as pipeline:
        pipeline.zrangebyscore(*expired_range).zremrangebyscore(*expired_range)
        return [job_id.decode() for job_id in pipeline.execute()[0]]


class TemporaryArtifacts:
    """One owner's artifacts that are deleted once they have expired and no job refers to them."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._redis = store, store.redis
        self._owner, self._key = owner, keys.TEMPORARY_ARTIFACTS.format(owner=owner)

    def __contains__(self, artifact_id: str) -> bool:
        return self._redis.zscore(self._key, artifact_id) is not None

    def add(self, artifact_id: str, lifetime: float) -> None:
        self._redis.zadd(self._key, {artifact_id: self._store.get_time() + lifetime}, gt=True)

    def discard(self, artifact_id: str) -> None:
        """The artifact has become permanent, or has been deleted."""
        if self._redis.zrem(self._key, artifact_id):
            self._redis.delete(self._get_references_key(artifact_id))

    def add_references(self, job_id: str, spec: bytes) -> None:
        if artifact_ids := set(self._redis.zrange(self._key, 0, -1)):
            for artifact_id in artifact_ids.intersection(_ARTIFACT_ID_PATTERN.findall(spec)):
                self._redis.sadd(self._get_references_key(artifact_id.decode()), job_id)

    def iter_unused(self) -> Iterator[str]:
        """Each is checked as it is yielded, since it may have been uploaded again meanwhile."""
        now = self._store.get_time()
        for artifact_id in map(bytes.decode, self._redis.zrangebyscore(self._key, "-inf", now)):
            if not self._is_referenced(artifact_id):
                expiry_time = self._redis.zscore(self._key, artifact_id)
                if expiry_time is not None and expiry_time <= now:
                    yield artifact_id

    def _is_referenced(self, artifact_id: str) -> bool:
        job_ids = map(bytes.decode, self._redis.sscan_iter(self._get_references_key(artifact_id)))
        return any(self._redis.exists(keys.JOB.format(job_id=job_id)) for job_id in job_ids)

    def _get_references_key(self, artifact_id: str) -> str:
        return keys.ARTIFACT_REFERENCES.format(owner=self._owner, artifact_id=artifact_id)
