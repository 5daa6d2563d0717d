"""Quota and disk space that are reserved before they are used, so that no other writer takes them.

An upload reserves its size while it is written. A job reserves the size of its captures when it is
prepared, and keeps that reservation until it has stored them or has ended.
"""

import errno
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from uuid import uuid4

from stereotax_schemas.limits import format_size
from stereotax_store.blobs.blob_store import MIN_FREE_BYTES
from stereotax_store.redis import keys
from stereotax_store.redis.quotas import check_storage_quota
from stereotax_store.redis.store import Store

_TTL_SECONDS = 120
_RENEWAL_INTERVAL_SECONDS = 2
_MAX_HEADROOM_BYTES = 2**30
_CAPTURE_COPY_COUNT = 3
"""On the disk at once: the partial results, a scratch file and the artifact."""


class _Reservation(NamedTuple):
    owner: str
    quota_bytes: int
    disk_bytes: int
    expiry_time: float | None
    """In Redis time, for a writer that may die. None if it lasts until its job ends."""


class Reservations:
    """The storage reservations of one owner's upload, or of the job `job_id`.

    A job's reservation replaces its previous one, such as that of a worker that was killed.
    """

    def __init__(self, store: Store, owner: str, job_id: str | None) -> None:
        self._store, self._owner = store, owner
        self._id = job_id or uuid4().hex

    def reserve_captures(self, size: int) -> None:
        """Raises `OverQuota`, or `OSError` if the disk is too full."""
        self._acquire(_Reservation(self._owner, size, _CAPTURE_COPY_COUNT * size, None), True)

    @contextmanager
    def reserve_file(self, size: int, check_quota: bool) -> Iterator[Callable[[int], None]]:
        """Raises as `reserve_captures` does. Yields a callback for the bytes written so far.

        A file of captures is deducted from its job's reservation, and is not checked again.
        """
        encoded = self._store.redis.hget(keys.RESERVATIONS, self._id)
        if encoded and (existing := _Reservation(*json.loads(encoded))).expiry_time is None:
            yield lambda _: None
            remaining = max(existing.quota_bytes - size, 0)
            self._save(existing._replace(quota_bytes=remaining, disk_bytes=remaining))
            return
        next_renewal_time = time.monotonic() + _RENEWAL_INTERVAL_SECONDS

        def create_reservation(written_bytes: int) -> _Reservation:
            expiry_time = self._store.get_time() + _TTL_SECONDS
            return _Reservation(self._owner, size, size - written_bytes, expiry_time)

        def renew(written_bytes: int) -> None:
            nonlocal next_renewal_time
            if time.monotonic() >= next_renewal_time:
                self._save(create_reservation(written_bytes))
                next_renewal_time = time.monotonic() + _RENEWAL_INTERVAL_SECONDS

        self._acquire(create_reservation(0), check_quota)
        try:
            yield renew
        finally:
            self._release()

    def get_other_capture_bytes(self) -> int:
        """Return the quota that the owner's other jobs have reserved for captures."""
        return sum(
            other.quota_bytes
            for other in self._load_others()
            if other.owner == self._owner and other.expiry_time is None
        )

    def _acquire(self, reservation: _Reservation, check_quota: bool) -> None:
        self._save(reservation)  # before the checks, so that two writers cannot both pass them
        try:
            others = self._load_others()
            if check_quota:
                reserved_bytes = sum(r.quota_bytes for r in others if r.owner == self._owner)
                added_bytes = reservation.quota_bytes + reserved_bytes
                check_storage_quota(self._store, self._owner, added_bytes)
            self._check_disk_space(reservation.disk_bytes, sum(r.disk_bytes for r in others))
        except BaseException:
            self._release()
            raise

    def _check_disk_space(self, size: int, reserved_bytes: int) -> None:
        """A large file must also leave headroom for the jobs that run meanwhile."""
        if (free_bytes := self._store.blobs.get_free_bytes()) is None:
            return
        available = max(free_bytes - reserved_bytes - MIN_FREE_BYTES, 0)
        required = size + min(size, _MAX_HEADROOM_BYTES)
        if required > available:
            raise OSError(
                errno.ENOSPC,
                f"this needs {format_size(required)}, and {format_size(available)} is available",
            )

    def _save(self, reservation: _Reservation) -> None:
        self._store.redis.hset(keys.RESERVATIONS, self._id, json.dumps(reservation))

    def _release(self) -> None:
        self._store.redis.hdel(keys.RESERVATIONS, self._id)

    def _load_others(self) -> list[_Reservation]:
        """Also deletes those that have expired, or whose job has ended."""
        redis, now, reservations = self._store.redis, self._store.get_time(), []
        for id, value in redis.hgetall(keys.RESERVATIONS).items():
            reservation = _Reservation(*json.loads(value))
            if reservation.expiry_time is None:
                is_valid = redis.sismember(keys.UNFINISHED_JOBS.format(owner=reservation.owner), id)
            else:
                is_valid = reservation.expiry_time >= now
            if not is_valid:
                redis.hdel(keys.RESERVATIONS, id)
            elif id.decode() != self._id:
                reservations.append(reservation)
        return reservations
