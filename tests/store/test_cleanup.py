"""Cleanup never deletes a file that may still be in use."""

import os

from stereotax_store.redis import cleanup
from stereotax_store.redis.store import Store
from stereotax_store.redis.temporary import TemporaryArtifacts
from tests.server.specs import make_small_spec


def test_a_start_with_the_wrong_redis_deletes_no_results(worker, model, redis_url, tmp_path):
    job = worker.submit(make_small_spec(model))
    worker.run_until_idle()
    for path in (tmp_path / "files/jobs").rglob("*"):
        os.utime(path, (0, 0))
    worker.store.redis.swapdb(0, 1)
    cleanup.delete_orphaned_files(Store(redis_url, str(tmp_path / "files")))
    worker.store.redis.swapdb(0, 1)
    assert len(worker.read_table(job)) == 1


def test_cleanup_keeps_a_job_that_is_being_submitted_and_foreign_files(store, tmp_path):
    jobs = tmp_path / "files/jobs"
    for name in ("new", "old"):
        (jobs / name).mkdir(parents=True)
    (jobs / ".DS_Store").touch()
    for name in ("old", ".DS_Store"):
        os.utime(jobs / name, (0, 0))
    cleanup.delete_orphaned_files(store)
    assert sorted(path.name for path in jobs.iterdir()) == [".DS_Store", "new"]


def test_an_artifact_that_is_uploaded_again_during_cleanup_is_kept(store):
    temporary = TemporaryArtifacts(store, "ann")
    for artifact in "abc":
        temporary.add(artifact, lifetime=-1)
    unused = temporary.iter_unused()
    assert next(unused) == "a"
    temporary.add("b", lifetime=600)
    temporary.discard("c")
    assert list(unused) == []
