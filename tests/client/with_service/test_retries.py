"""The client retries across restarts, sends few requests, and stops at its timeout."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import stereotax as sx
from stereotax.progress import open_progress_reporter
from tests.server.harness import TIMEOUT_SECONDS, Service, find_free_port
from tests.server.service_user import VECTORS
from tests.server.specs import make_small_spec


@pytest.fixture
def sent_requests(monkeypatch):
    """The method and path of each request that is sent during the test."""
    requests, send = [], httpx.Client.send

    def record_and_send(client, request, **options):
        requests.append((request.method, request.url.path))
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", record_and_send)
    return requests


def test_waits_submits_and_downloads_survive_a_kill_of_any_process(needs_redis, home, model):
    with Service(home, model) as service, sx.connect() as lab, ThreadPoolExecutor(3) as pool:
        artifact = lab.upload(VECTORS)
        for process_name in ("server", "redis", "all"):
            job_count = len(lab.jobs())
            with service.pause_worker():
                wait_future = pool.submit(
                    lab.submit(make_small_spec(model)).wait, TIMEOUT_SECONDS, False
                )
                service.kill(process_name)
                run_future = pool.submit(lab.run, make_small_spec(model), False)
                download_future = pool.submit(lab.download, artifact)
            if process_name == "all":
                service.start()  # on another port
            assert len(wait_future.result()["loss"]) == len(run_future.result()["loss"]) == 1
            np.testing.assert_array_equal(download_future.result()["v"], VECTORS["v"])
            assert len(lab.jobs()) == job_count + 2


def test_a_lost_response_neither_duplicates_a_job_nor_fails_a_delete(remote, model, monkeypatch):
    send, dropped_methods = httpx.Client.send, []

    def drop_first_response(client, request, **options):
        response = send(client, request, **options)
        if request.method != "GET" and request.method not in dropped_methods:
            dropped_methods.append(request.method)
            raise httpx.ReadError("the response was lost")
        return response

    monkeypatch.setattr(httpx.Client, "send", drop_first_response)
    job = remote.submit(make_small_spec(model))
    assert [status.id for status in remote.jobs()] == [job.id]
    job.delete()
    assert (remote.jobs(), dropped_methods) == ([], ["POST", "DELETE"])


def test_a_service_that_was_never_reached_is_tried_once(sent_requests):
    with pytest.raises(sx.Unavailable, match="cannot reach"):
        sx.connect(f"http://127.0.0.1:{find_free_port()}", "token").jobs()
    assert sent_requests.count(("GET", "/v1/jobs")) == 1


def test_retries_stop_at_retry_seconds_or_the_timeout_of_wait(service, remote, model, monkeypatch):
    short_retry_lab = sx.connect(
        service.address.url, service.create_user_token(), retry_seconds=0.2
    )
    job, attempts = remote.submit(make_small_spec(model)), []

    def send_bad_gateway(client, request, **options):
        attempts.append(request)
        return httpx.Response(502, text="Bad Gateway")

    monkeypatch.setattr(httpx.Client, "send", send_bad_gateway)
    for call in (short_retry_lab.jobs, lambda: job.wait(timeout=0.2)):
        attempts.clear()
        with pytest.raises(sx.Unavailable, match="HTTP 502"):
            call()
        assert 2 <= len(attempts) <= 6


def test_a_small_result_is_inlined_in_the_wait_and_a_large_one_is_fetched(
    remote, model, sent_requests
):
    remote.run(make_small_spec(model))
    assert {path.rpartition("/")[2] for _, path in sent_requests} == {"jobs", "result"}
    prompts = [{"text": "A cat", "labels": {"note": "x" * 2**14}}] * 2**6
    large_result = remote.run(make_small_spec(model) | {"prompts": prompts})
    assert ("GET", f"/v1/jobs/{large_result.id}/tables/loss") in sent_requests
    assert large_result["loss"]["note"].str.len().sum() == 2**20


def test_the_progress_bar_shows_the_time_left(remote, model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    status = remote.submit(make_small_spec(model)).status()
    with open_progress_reporter(True) as on_progress:
        on_progress(status.model_copy(update={"cells": 9, "seconds_left": 89.5}))
    assert "01:30 left" in capsys.readouterr().err
