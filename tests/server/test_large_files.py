"""Captures, uploads and downloads are streamed, reserve their space, and leave nothing behind."""

import os
import socket
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import stereotax as sx
from stereotax_server.submission import accept_job
from stereotax_store.redis import cleanup
from stereotax_store.redis.artifacts import ServiceArtifacts
from stereotax_store.redis.jobs import JobRepository
from tests.server.harness import PROCESS_COMMANDS, TIMEOUT_SECONDS, Service, wait_until
from tests.server.service_user import VECTORS, make_stored_vector_spec
from tests.server.specs import make_small_spec, make_steered_spec
from tests.tiny import WIDTH
from tests.worker.lens_files import make_lens_arrays, upload_lens

MIB = 2**20


def read_memory(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


@contextmanager
def assert_peak_allocation_below(byte_count):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < byte_count
    finally:
        tracemalloc.stop()


@contextmanager
def start_upload(service, token, data, sent_bytes):
    """A connection that has sent only the first `sent_bytes` of `data`."""
    host, port = service.address.url.removeprefix("http://").split(":")
    request_head = (
        f"POST /v1/artifacts HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {token}\r\n"
    )
    with socket.create_connection((host, int(port)), TIMEOUT_SECONDS) as connection:
        connection.sendall(f"{request_head}Content-Length: {len(data)}\r\n\r\n".encode())
        connection.sendall(data[:sent_bytes])
        yield connection


def list_partial_files(service):
    return list((service.state_directory / "files" / "artifacts").rglob("*.draft"))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_no_process_holds_a_large_capture_or_upload(needs_redis, home, local, model, tmp_path):
    prompts = [{"token_ids": [index % 200, index // 200]} for index in range(4200)]
    capture = {"kind": "capture", "site": "neurons", "positions": "all", "reduce": "gram"}
    spec = make_small_spec(model, prompts=prompts, measures=[capture])
    with Service(home, model, "--memory-budget=32MiB") as service, service.connect_lab() as lab:
        lab.run(spec | {"prompts": prompts[:200]}).array()
        pids = [service.find_child(PROCESS_COMMANDS[part]) for part in ("worker", "server")]
        peaks_before = [read_memory(pid, "VmHWM") for pid in pids]
        result = lab.run(spec)
        (artifact,) = result["capture"]["artifact"].unique()
        size = lab.artifacts()[0].stored_bytes
        assert size > 140 * MIB
        with assert_peak_allocation_below(size / 3):
            result.save(tmp_path / "saved")
            lab.delete_artifact(artifact)
            assert lab.upload(tmp_path / f"saved/artifacts/{artifact}.safetensors") == artifact
            last_states = result.array(result["capture"].tail(4))
        for pid, peak_before in zip(pids, peaks_before, strict=True):
            assert read_memory(pid, "VmHWM") - peak_before < size / 2
    expected = local.run(spec | {"prompts": prompts[-1:]}).array()
    np.testing.assert_allclose(last_states, expected, atol=1e-4, rtol=1e-4)


def test_a_lens_file_is_not_read_whole(local, model):
    lens = upload_lens(local.upload, make_lens_arrays([0]) | {"unused": np.zeros(8 * MIB)})
    local.run(make_small_spec(model))
    with assert_peak_allocation_below(32 * MIB):
        result = local.run(
            make_small_spec(model, measures=[sx.LensReadout(lens=lens, layers=0, top_k=1)])
        )
    assert len(result["lens"]) == 1


def test_an_upload_has_the_bytes_that_the_library_writes(lab, tmp_path):
    arrays = {
        "é": np.arange(6.0).reshape(2, 3).T,
        "a": np.ones(3, "f2"),
        "b": np.ones((0, 2), "f4"),
    }
    downloaded = lab.download(lab.upload(arrays), to=tmp_path / "copy.safetensors")
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    assert (tmp_path / "copy.safetensors").read_bytes() == safetensors.numpy.save(contiguous)
    np.testing.assert_equal(downloaded, arrays)


def test_a_capture_with_many_tensors_has_several_artifacts(local, model, monkeypatch):
    spec = make_small_spec(model, prompts=["a b c", "d e"], measures=[sx.Capture(positions="all")])
    expected = local.run(spec)
    module = "stereotax_worker.jobs.experiment.capture_store"
    monkeypatch.setattr(f"{module}._MAX_ARTIFACT_TENSORS", 2)
    monkeypatch.setattr(f"{module}._PARTITION_ROWS", 3)
    result = local.run(spec)
    assert result["capture"]["artifact"].nunique() > 2
    assert (
        result["capture"]
        .drop(columns="artifact")
        .equals(expected["capture"].drop(columns="artifact"))
    )
    np.testing.assert_array_equal(result.array(), expected.array())


@pytest.mark.parametrize("corrupt", [lambda data: data[:-1], lambda data: data + b"\0"])
def test_a_file_of_another_size_than_its_header_lists_is_refused(service, http, corrupt):
    response = http.post("/artifacts", content=corrupt(safetensors.numpy.save(VECTORS)))
    assert (response.status_code, "that its header lists" in response.text) == (422, True)
    assert http.get("/artifacts").json() == list_partial_files(service) == []


def test_a_range_of_an_artifact_can_be_downloaded(http):
    data = safetensors.numpy.save(VECTORS)
    path = f"/artifacts/{http.post('/artifacts', content=data).json()['id']}"
    for byte_range, expected in {"3-9": data[3:10], "100-": data[100:], "9-999": data[9:]}.items():
        response = http.get(path, headers={"Range": f"bytes={byte_range}"})
        assert (response.status_code, response.content) == (206, expected)
    assert http.get(path, headers={"Range": "bytes=9-3"}).content == data


def test_an_admin_sets_the_limits_of_uploads_and_captures(create_user, model):
    admin, user = create_user(admin=True), create_user()
    assert "32 GiB for each artifact" in admin.run_cli("limits")
    admin.run_cli("limits", "--upload", "1MiB", "--capture", "1KiB")
    for size in (2 * MIB, 20 * MIB):
        with pytest.raises(sx.TooLarge, match="exceeds the limit of 1 MiB"):
            user.lab.upload({"v": np.zeros(size // 8)})
    with pytest.raises(sx.InvalidSpec, match="captures would exceed the limit of 1 KiB"):
        user.lab.run(make_small_spec(model, measures=[sx.Capture(positions="all")]))


def test_an_upload_reserves_its_space_before_it_is_written(service, create_user):
    admin, user = create_user(admin=True), create_user()
    admin.run_cli("limits", "--storage", "10MiB", "--upload", "1TiB")
    data = safetensors.numpy.save({"v": np.zeros(6 * MIB // 8)})
    with start_upload(service, user.token, data, 2 * MIB):
        wait_until(lambda: list_partial_files(service))
        with pytest.raises(sx.OverQuota):
            user.lab.upload({"v": np.ones(6 * MIB // 8)})
    wait_until(
        lambda: not list_partial_files(service) and not service.store.redis.hlen("sx:reservations")
    )
    user.lab.upload({"v": np.ones(6 * MIB // 8)})

    admin.run_cli("limits", "--storage", "2TiB")
    size = service.store.blobs.get_free_bytes()
    if size < 2**40:
        response = user.http.post("/artifacts/check", params={"size": size})
        assert (response.status_code, "is available" in response.text) == (507, True)


def test_cleanup_deletes_what_a_killed_server_leaves_behind(service, create_user, model):
    user, store = create_user(), service.store
    data = safetensors.numpy.save({"v": np.zeros(MIB)})
    kept_job = user.lab.run(make_small_spec(model)).id
    with start_upload(service, user.token, data, 2 * MIB):
        (partial_file,) = wait_until(lambda: list_partial_files(service))
        service.kill("server")
    JobRepository(store).get_files("unrecorded").write_spec(b"{}")
    spec = service.state_directory / "files/jobs/unrecorded/spec.json"
    cleanup.delete_orphaned_files(store)
    assert partial_file.exists() and spec.exists()  # their writers could still be alive
    for path in (partial_file, spec):
        os.utime(path, (0, 0))
    cleanup.delete_orphaned_files(store)
    assert not partial_file.exists() and not spec.parent.exists()
    assert len(user.lab.job(kept_job).wait(TIMEOUT_SECONDS)["loss"]) == 1
    store.redis.delete("sx:reservations")

    body = sx.Experiment.parse(make_small_spec(model)).model_dump_json().encode()
    run_job = accept_job(store, user.name, "experiment", body, is_temporary=True).id
    store.redis.zadd("sx:temporary:jobs", {run_job: 0}, xx=True)
    wait_until(lambda: [job.id for job in user.lab.jobs()] == [kept_job])


def test_a_temporary_artifact_lasts_while_a_job_refers_to_it(
    service, create_user, model, monkeypatch
):
    user, store = create_user(), service.store
    monkeypatch.setattr("stereotax.backends.remote._LARGE_SPEC_BYTES", 0)
    permanent = user.lab.upload(VECTORS)
    assert user.lab.upload(VECTORS, temporary=True) == permanent
    unused = user.lab.upload({"v": np.zeros(WIDTH)}, temporary=True)
    used = user.lab.upload({"v": np.full(WIDTH, 2.0)}, temporary=True)
    specs = (
        make_stored_vector_spec(model, used),
        make_steered_spec(model, {"kind": "values", "values": [0.5] * WIDTH}),
    )
    jobs = [user.lab.run(spec).id for spec in specs]
    assert len(user.lab.artifacts()) == 4

    key = f"sx:temporary:artifacts:{user.name}"
    store.redis.zadd(key, dict.fromkeys(store.redis.zrange(key, 0, -1), 0))
    wait_until(lambda: not ServiceArtifacts(store, user.name).has(unused))
    assert len(user.lab.artifacts()) == 3
    for job in jobs:
        user.lab.job(job).delete()
    wait_until(lambda: [each.id for each in user.lab.artifacts()] == [permanent])
    assert user.get_stored_bytes() == user.lab.artifacts()[0].stored_bytes


def test_unsharing_a_capture_names_the_shared_job_that_created_it(create_user, model):
    owner, reader = create_user(), create_user()
    result = owner.lab.run(make_small_spec(model, measures=[sx.Capture()]))
    artifact, job = result["capture"]["artifact"][0], owner.lab.job(result.id)
    job.share(reader.name)
    owner.lab.share(artifact, reader.name)
    with pytest.raises(sx.Conflict, match=f"job {job.id}, which you share"):
        owner.lab.unshare(artifact, reader.name)
    job.unshare(reader.name)
    owner.lab.unshare(artifact, reader.name)
    with pytest.raises(sx.NotFound):
        reader.lab.download(artifact)
