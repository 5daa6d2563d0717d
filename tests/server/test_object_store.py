"""Results and artifacts in a bucket, on an S3 server on loopback."""

import subprocess
import sys

import httpx
import numpy as np
import pandas as pd
import pytest
import s3fs
from botocore.exceptions import EndpointConnectionError

from stereotax_server.launcher.supervisor import Supervisor
from stereotax_store.blobs.blob_store import BlobStore, StoreError
from tests.server.harness import Service, find_free_port, wait_until
from tests.server.specs import SLOW_FLOPS, make_steered_spec, make_sweep_spec
from tests.tiny import WIDTH


@pytest.fixture
def bucket(monkeypatch):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    settings = {"ENDPOINT_URL": url, "ENDPOINT_URL_S3": url, "EC2_METADATA_DISABLED": "true"}
    settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in (settings | {"DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("STEREOTAX_STORE", "s3://lab/stereotax")

    def create_bucket():
        try:
            return httpx.put(f"{url}/lab", trust_env=False).is_success
        except httpx.ConnectError:
            return False

    with Supervisor() as supervisor:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        supervisor.start("S3", command, stderr=subprocess.DEVNULL)
        supervisor.wait_until(create_bucket)
        yield s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)


def test_two_workers_share_jobs_and_artifacts_through_a_bucket(
    needs_redis, bucket, home, local, model
):
    vector = {"v": np.linspace(0, 1, WIDTH, dtype=np.float32)}
    service = Service(home, model, "--on", "cpu", "cpu", flops=SLOW_FLOPS)
    with service, service.connect_lab() as lab:
        artifact = lab.upload(vector)
        assert local.upload(vector) == artifact
        np.testing.assert_array_equal(lab.download(artifact)["v"], vector["v"])
        for spec in (
            make_steered_spec(model, {"kind": "stored", "artifact": artifact, "key": "v"}),
            make_sweep_spec(model),
        ):
            result = lab.run(spec)
            pd.testing.assert_frame_equal(result["loss"], local.run(spec)["loss"], atol=1e-4)
        assert len(service.list_started_slices(result.id)) > 2
        job_directory = f"lab/stereotax/jobs/{result.id}"
        wait_until(lambda: len(bucket.find(job_directory)) == 3)  # the spec and two tables
        lab.job(result.id).delete()
        assert bucket.find(job_directory) == []
    assert not (service.state_directory / "files").exists()


def test_a_lost_connection_in_a_multipart_upload_is_a_store_error(bucket, monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise EndpointConnectionError(endpoint_url="the test's server")

    blobs = BlobStore("s3://lab/stereotax", durable=True)
    monkeypatch.setattr(s3fs.S3File, "_call_s3", raise_connection_error)
    with pytest.raises(StoreError, match="Could not connect"), blobs.create("large") as file:
        file.write(bytes(bucket.default_block_size))
