"""The limits for each user, and the bytes that each has stored.

`scheduler.lua` counts the bytes of specs and tables, and `set_artifact_size` those of artifacts.
"""

from typing import Any

from pydantic import Field

from stereotax_schemas.errors import OverQuota
from stereotax_schemas.limits import format_size
from stereotax_schemas.records.users import OWNER, Limits
from stereotax_store.records import Record
from stereotax_store.redis import keys
from stereotax_store.redis.store import Store

_SET_ARTIFACT_SIZE_SCRIPT = """
local owner, artifact_id, size = ARGV[1], ARGV[2], ARGV[3]
local previous_size = redis.call("HGET", KEYS[1], artifact_id) or 0
redis.call("HINCRBY", KEYS[2], owner, string.format("%d", size - previous_size))
if size == "0" then return redis.call("HDEL", KEYS[1], artifact_id) end
return redis.call("HSET", KEYS[1], artifact_id, size)
"""


class LimitOverrides(Record):
    """The limits that an admin has set. The others follow the release's defaults."""

    owner: str = OWNER
    limits: dict[str, Any] = Field(default_factory=dict)


def load_limits(store: Store) -> Limits:
    return Limits.parse(_load_overrides(store.redis))


def update_limits(store: Store, changes: Limits) -> None:
    """Change only the fields that are set in `changes`."""

    def update(pipeline: Any) -> None:
        limits = _load_overrides(pipeline) | changes.model_dump(exclude_unset=True)
        pipeline.multi()
        pipeline.set(keys.LIMITS, LimitOverrides(limits=limits).model_dump_json())

    store.redis.transaction(update, keys.LIMITS)


def _load_overrides(redis: Any) -> dict[str, Any]:
    return LimitOverrides.model_validate_json(redis.get(keys.LIMITS) or "{}").limits


def get_stored_bytes(store: Store, owner: str) -> int:
    return int(store.redis.hget(keys.STORED_BYTES, owner) or 0)


def get_total_stored_bytes(store: Store) -> int:
    return sum(map(int, store.redis.hvals(keys.STORED_BYTES)))


def check_storage_quota(store: Store, owner: str, added_bytes: int) -> None:
    """Raise `OverQuota` if `added_bytes` would take `owner` over the storage limit."""
    stored_bytes, limit = get_stored_bytes(store, owner), load_limits(store).stored_bytes
    if stored_bytes + added_bytes > limit:
        raise OverQuota(
            f"{format_size(added_bytes)} more would take your {format_size(stored_bytes)} of "
            f"storage over its limit of {format_size(limit)}; delete jobs or artifacts, or ask an "
            "admin to raise it"
        )


def has_artifact_of_size(store: Store, owner: str, size: int) -> bool:
    return b"%d" % size in store.redis.hvals(keys.ARTIFACT_SIZES.format(owner=owner))


def is_artifact_counted(store: Store, owner: str, artifact_id: str) -> bool:
    return bool(store.redis.hexists(keys.ARTIFACT_SIZES.format(owner=owner), artifact_id))


def set_artifact_size(store: Store, owner: str, artifact_id: str, size: int) -> None:
    """Count the artifact in the owner's storage, idempotently. A `size` of 0 removes it."""
    script_keys = keys.ARTIFACT_SIZES.format(owner=owner), keys.STORED_BYTES
    store.redis.eval(_SET_ARTIFACT_SIZE_SCRIPT, 2, *script_keys, owner, artifact_id, size)
