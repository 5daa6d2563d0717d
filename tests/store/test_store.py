"""Tokens, the format version and the marker of the blob store."""

import pytest

import stereotax as sx
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.store import Store
from stereotax_store.redis.users import UserRepository
from tests.store.test_scheduler import submit_job


def test_a_new_token_replaces_the_old_and_neither_is_stored(store, tmp_path):
    users = UserRepository(store)
    users.set_token("ann", "first-secret")
    users.set_token("ann", "second-secret")
    assert [users.authenticate(f"{ordinal}-secret") for ordinal in ("first", "second")] == [
        None,
        "ann",
    ]
    aof_contents = b"".join(path.read_bytes() for path in tmp_path.glob("redis/**/*.aof"))
    assert b"ann" in aof_contents and b"secret" not in aof_contents
    with pytest.raises(sx.InvalidSpec, match="name"):
        users.set_token("../ann", "third-secret")


def test_another_format_is_refused_naming_both(store, redis_url, tmp_path):
    job = submit_job(store, "ann")
    store.redis.hset(f"sx:job:{job}", "format", 7)
    with pytest.raises(sx.VersionMismatch, match=r"format 7 .* format 1"):
        JobRepository(store).get_owned("ann", job)
    store.redis.set("sx:format", 7)
    with pytest.raises(sx.VersionMismatch, match=r"format 7 .* format 1"):
        Store(redis_url, str(tmp_path / "files"))


def test_a_process_with_another_blob_store_is_refused(store, redis_url, tmp_path):
    with pytest.raises(sx.Conflict, match="same store"):
        Store(redis_url, str(tmp_path / "elsewhere"))
