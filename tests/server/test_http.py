"""The HTTP API, without the Python client."""

import csv
import io
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import stereotax as sx
from stereotax_schemas import limits
from stereotax_schemas.examples import TITLES, load_example
from tests.server.specs import make_full_spec, make_small_spec, make_steered_spec
from tests.tiny import WIDTH


def run_job(http, spec):
    """Wait until the job is done, and return its URL path."""
    accepted = http.post("/jobs", json=spec)
    assert accepted.status_code == 202, accepted.text
    path = f"/jobs/{accepted.json()['id']}"
    status = http.get(path, params={"wait": 100}).json()
    assert status["state"] == "done", status
    return path


def parse_error(response):
    error = response.json()["error"]
    return response.status_code, error["type"], error["message"]


def test_every_route_needs_a_token_except_health_and_docs(service):
    with httpx.Client(base_url=service.address.url, trust_env=False) as anonymous_client:
        paths = anonymous_client.get("/openapi.json").json()["paths"]
        del paths["/healthz"]
        assert len(paths) >= 17
        for path, methods in paths.items():
            for method in methods:
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    response = anonymous_client.request(
                        method, re.sub("{.*?}", "x", path), headers=headers
                    )
                    assert parse_error(response)[:2] == (401, "Unauthorized")
        assert anonymous_client.get("/healthz").json()["status"] == "ok"
        assert anonymous_client.get("/docs").status_code == 200


def test_openapi_has_each_core_example_and_every_schema_it_refers_to(service, http):
    response = http.get(f"{service.address.url}/openapi.json")
    description = response.json()
    body = description["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
    assert {name: example["value"] for name, example in body["examples"].items()} == {
        name: load_example(name) for name in TITLES
    }
    referenced_schemas = set(re.findall('"#/components/schemas/(.*?)"', response.text))
    assert (
        {"Experiment", "Steer"} <= referenced_schemas <= set(description["components"]["schemas"])
    )


def test_a_table_is_the_same_in_every_format(http, model):
    path = run_job(http, make_full_spec(model))
    rows = http.get(f"{path}/tables/answers").json()
    parquet, text = (
        io.BytesIO(http.get(f"{path}/tables/answers", params={"format": name}).content)
        for name in ("parquet", "csv")
    )
    columns = ["prompt", "condition", "near", "answer", "logprob", "rank"]
    assert len(rows) == 2 * 5 * 2
    for table in (pd.read_parquet(parquet), pd.read_csv(text)):
        pd.testing.assert_frame_equal(
            table[columns], pd.DataFrame(rows)[columns], check_dtype=False
        )
    assert http.get(f"{path}/tables/prompts").json()[0]["spans"] == {"entity": [4]}
    assert 'did you mean "answers"' in parse_error(http.get(f"{path}/tables/answer"))[2]
    assert parse_error(http.get(f"{path}/tables/answers?format=xml"))[:2] == (422, "InvalidSpec")


def test_csv_escapes_spreadsheet_formulas(http, model):
    labels = {"=name": "@SUM(A1)", "spaced": " +1", "quoted": "'tis", "number": -2}
    path = run_job(http, make_small_spec(model, {"text": "The cat", "labels": labels}))
    (row,) = csv.DictReader(io.StringIO(http.get(f"{path}/tables/prompts?format=csv").text))
    cells = [row[name] for name in ("'=name", "spaced", "quoted", "number")]
    assert cells == ["'@SUM(A1)", "' +1", "''tis", "-2"]


def test_a_readout_has_only_the_requested_rows(http, model):
    path = run_job(
        http, make_small_spec(model, measures=[{"kind": "lens", "layers": [1, 2], "top_k": 3}])
    )
    response = http.get(f"{path}/tables/lens")
    assert len(response.json()) == 2 * 3
    assert len(response.content) < 2000


@pytest.mark.parametrize("edit", [{"strenght": 2}, {"layers": 4}, {"vector": "absent"}])
def test_a_422_has_the_message_of_the_local_lab(http, local, model, edit):
    spec = make_steered_spec(model, **{"vector": {"kind": "random"}, **edit})
    with pytest.raises(sx.InvalidSpec) as error:
        local.run(spec)
    assert parse_error(http.post("/jobs", json=spec)) == (422, "InvalidSpec", str(error.value))


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"seed": NaN}', b"[" * 10_000])
def test_a_malformed_body_gets_422(http, body):
    assert parse_error(http.post("/jobs", content=body))[:2] == (422, "InvalidSpec")


def test_an_error_may_quote_text_that_is_not_unicode(http):
    status, _, message = parse_error(http.post("/jobs", content=rb'{"\ud800": 1, "\ud800": 2}'))
    assert (status, r"\ud800" in message) == (422, True)


def test_only_a_served_model_can_be_named(http, model, tiny_model):
    status, _, message = parse_error(http.post("/jobs", json=make_small_spec(tiny_model("gpt2"))))
    assert (status, "is not served" in message, model in message) == (422, True, True)
    (info,) = http.get("/models").json()
    run_job(http, make_small_spec(f"{model}@{info['revision']}"))


def test_an_oversized_body_is_refused_with_the_limit(http):
    megabytes = [b" " * 2**20] * (limits.SPEC_BYTES // 2**20 + 1)
    for content in (b"".join(megabytes), iter(megabytes)):  # with and without a stated length
        status, kind, message = parse_error(http.post("/jobs", content=content))
        assert (status, kind, "64 MiB" in message) == (413, "TooLarge", True)


def test_a_repeated_idempotency_key_creates_one_job(service, http, model):
    def post(client=http, text="The cat"):
        return client.post(
            "/jobs", json=make_small_spec(model, text), headers={"Idempotency-Key": "k"}
        )

    with ThreadPoolExecutor(8) as pool:
        (job,) = set(pool.map(lambda _: post().json()["id"], range(8)))
    assert [status["id"] for status in http.get("/jobs").json()] == [job]
    assert parse_error(post(text="The dog"))[:2] == (409, "Conflict")
    with service.create_http_client(service.create_user_token()) as other:
        assert post(other).json()["id"] != job
    assert http.delete(f"/jobs/{job}").status_code == 204
    assert post().json()["id"] != job


def test_a_queued_job_shows_its_queue_position_and_has_no_tables(service, http, model):
    with service.pause_worker():
        first, second = (http.post("/jobs", json=make_small_spec(model)).json() for _ in range(2))
        assert (second["state"], second["place"]) == ("queued", first["place"] + 1)
        assert http.get(f"/jobs/{second['id']}?wait=0.05").json()["state"] == "queued"
        assert parse_error(http.get(f"/jobs/{second['id']}/tables/loss"))[:2] == (409, "Conflict")
        assert http.post(f"/jobs/{first['id']}/cancel").json()["state"] == "cancelled"
    assert http.get(f"/jobs/{second['id']}?wait=100").json()["state"] == "done"
    assert http.get(f"/jobs/{first['id']}").json()["started"] is None


def test_users_can_access_only_their_own_jobs_and_artifacts(service, http, model):
    data = safetensors.numpy.save({"v": np.ones(WIDTH, np.float32)})
    artifact = http.post("/artifacts", content=data).json()["id"]
    spec = make_steered_spec(model, {"kind": "stored", "artifact": artifact, "key": "v"})
    path = run_job(http, spec)
    token = service.create_user_token()
    with service.create_http_client(token) as other, service.connect_lab(token) as other_lab:
        assert other.get("/jobs").json() == []
        for method, route in [
            ("GET", path),
            ("GET", f"{path}/spec"),
            ("GET", f"{path}/tables/loss"),
            ("POST", f"{path}/cancel"),
            ("DELETE", path),
            ("GET", f"/artifacts/{artifact}"),
        ]:
            assert parse_error(other.request(method, route))[:2] == (404, "NotFound")
        with pytest.raises(sx.InvalidSpec, match="artifact"):
            other_lab.run(spec)
    assert http.get(f"/artifacts/{artifact}").content == data
    assert len(http.get(f"{path}/tables/loss").json()) == 1


def test_tokenize_returns_rows(http, model):
    (row,) = http.post("/tokenize", json={"model": model, "prompts": ["The cat"]}).json()
    assert row["tokens"] == ["<bos>", "The", " cat"]


def test_the_server_names_both_versions(http):
    status, kind, message = parse_error(http.get("/models", headers={"Stereotax-Version": "9.4.1"}))
    assert (status, kind) == (400, "VersionMismatch")
    assert "9.4.1" in message and sx.__version__ in message


def test_the_client_names_both_versions(remote, monkeypatch):
    monkeypatch.setattr("stereotax_schemas.version.VERSION", "9.4.1")
    with pytest.raises(sx.VersionMismatch, match=f"{sx.__version__}.*9.4.1"):
        remote.models()
