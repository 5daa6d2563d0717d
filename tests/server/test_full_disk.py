"""A service whose files and Redis share a small disk, which another process fills."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from redis import RedisError

import stereotax as sx
from stereotax_store.blobs.blob_store import MIN_FREE_BYTES
from tests.server.harness import TIMEOUT_SECONDS, Service, wait_until
from tests.server.specs import SLOW_FLOPS, make_small_spec, make_sweep_spec


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    """A tmpfs in the mount namespace of a child process, so that no mount is left behind."""
    mount_point = tmp_path_factory.mktemp("disk")
    script = f'mount -t tmpfs -o size={MIN_FREE_BYTES + 2**24} tmpfs "$0" && echo mounted && read _'
    if not shutil.which("unshare"):
        pytest.skip("needs unshare to mount a small disk")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, mount_point], **pipes) as process:
        if not process.stdout.readline():
            pytest.skip("this account may not mount a tmpfs")
        yield Path(f"/proc/{process.pid}/root{mount_point}")


@pytest.fixture(scope="module")
def service(needs_redis, disk, model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "service").symlink_to(disk)
    with Service(home, model, flops=SLOW_FLOPS) as service:
        yield service


def fill_disk(disk, remaining_bytes):
    filler_path = disk / "filler"
    with filler_path.open("wb") as file:
        while (free_bytes := shutil.disk_usage(disk).free) > remaining_bytes:
            with suppress(OSError):  # Redis has just taken some of it
                os.posix_fallocate(
                    file.fileno(), filler_path.stat().st_size, free_bytes - remaining_bytes
                )
    return filler_path


def test_a_full_disk_fails_the_job_clearly_and_still_allows_deletes(service, disk, model):
    with service.connect_lab() as lab:
        kept_result, deleted_result = (
            lab.run(make_small_spec(model)),
            lab.run(make_small_spec(model)),
        )
        with service.inject_fault("hang") as wait_for_fault:
            job = lab.submit(make_sweep_spec(model))
            wait_for_fault()
            filler_path = fill_disk(disk, remaining_bytes=MIN_FREE_BYTES // 2)
        with pytest.raises(sx.JobFailed, match="disk is full"):
            job.wait(TIMEOUT_SECONDS)
        with service.create_http_client() as http:
            assert "disk is full" in http.post("/jobs", json=make_small_spec(model)).text
        wait_until(lambda: service.list_job_files(job.id) == ["spec.json"])
        pd.testing.assert_frame_equal(lab.job(kept_result.id).wait()["loss"], kept_result["loss"])
        lab.job(deleted_result.id).delete()
        filler_path.unlink()
        assert len(lab.run(make_sweep_spec(model))["loss"]) == 240


def test_a_disk_too_full_for_redis_corrupts_nothing(service, disk, model):
    with service.connect_lab() as lab:
        kept_result = lab.run(make_small_spec(model))
        filler_path = fill_disk(disk, remaining_bytes=0)
        with pytest.raises(RedisError):  # it stops rather than acknowledge what it cannot persist
            service.store.redis.set("padding", bytes(2**16))
        filler_path.unlink()
        pd.testing.assert_frame_equal(
            lab.job(kept_result.id).wait(TIMEOUT_SECONDS)["loss"], kept_result["loss"]
        )
        pd.testing.assert_frame_equal(lab.run(make_small_spec(model))["loss"], kept_result["loss"])
