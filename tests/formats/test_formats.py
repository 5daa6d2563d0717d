"""What each released format's users stored opens intact. `write_archive.py` wrote the archives."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stereotax as sx
from stereotax_server.launcher.redis_process import find_redis_executable
from stereotax_store.redis.store import RedisNotInstalled
from tests.formats.write_archive import MODEL
from tests.server.harness import TIMEOUT_SECONDS, Service
from tests.server.specs import make_small_spec, make_steered_spec

ARCHIVES = sorted(Path(__file__).parent.glob("format-*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def ids(request, tmp_path, monkeypatch):
    """Extracts an archive into the working directory, and returns the ids of its contents."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEREOTAX_HOME", str(tmp_path / "home"))
    return json.loads(Path("expected/ids.json").read_text())


def assert_table_equals(table, name):
    expected = pd.DataFrame(json.loads(Path(f"expected/{name}.json").read_text()))
    actual = pd.DataFrame(json.loads(table.to_json(orient="records")))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4, check_dtype=False)


def assert_result_is_intact(result, name):
    table_names = [path.stem.partition("-")[2] for path in Path("expected").glob(f"{name}-*")]
    assert sorted(result) == sorted(table_names)
    for table in result:
        assert_table_equals(result[table], f"{name}-{table}")
    np.testing.assert_array_equal(result.array(), np.load(f"expected/{name}.npz")["states"])


def assert_lab_is_intact(lab, ids, name):
    assert_result_is_intact(lab.job(ids["job"]).wait(TIMEOUT_SECONDS), name)
    (lens,) = lab.lenses(MODEL)
    assert lens.artifact == ids["lens"]
    np.testing.assert_array_equal(lens.matrices()[0], np.load(f"expected/{name}.npz")["matrix"])
    readout = lab.run(
        make_small_spec(MODEL, measures=[sx.LensReadout(lens=lens.artifact, layers=0)])
    )
    assert len(readout["lens"]) > 0
    vector = lab.download(ids["vector"])["v"]
    np.testing.assert_array_equal(vector, np.arange(len(vector)))
    stored = lab.run(make_steered_spec(MODEL, sx.Stored(artifact=ids["vector"], key="v")))
    given = lab.run(make_steered_spec(MODEL, sx.Values(values=vector)))
    pd.testing.assert_frame_equal(stored["loss"], given["loss"])


def test_a_local_home_and_a_lens_file_open(ids):
    with sx.local(device="cpu") as lab:
        assert_lab_is_intact(lab, ids["local"], "local")
        matrix = lab.load_lens("lens.safetensors", MODEL).matrices()[0]
    np.testing.assert_array_equal(matrix, np.load("expected/local.npz")["matrix"])


def test_a_saved_result_and_a_study_open(ids):
    assert_result_is_intact(sx.load_result("result"), "local")
    study = sx.studies.load("study")
    for path in Path("study/rows").glob("*.parquet"):
        assert len(study.rows[path.stem]) == len(pd.read_parquet(path)) > 0
    assert study.summary["findings"]
    study.save("study-again")


def test_a_service_opens_and_its_unfinished_jobs_complete(ids):
    try:
        find_redis_executable()
    except RedisNotInstalled as error:
        pytest.skip(str(error))
    ids = ids["service"]
    with Service(Path("home").resolve(), MODEL) as service:
        with service.connect_lab(ids["tokens"]["owning"]) as lab:
            for name in ("started_job", "queued_job"):
                assert_table_equals(lab.job(ids[name]).wait(TIMEOUT_SECONDS)["loss"], name)
            assert_lab_is_intact(lab, ids, "service")
        with service.connect_lab(ids["tokens"]["reading"]) as lab:
            assert_result_is_intact(lab.job(ids["job"]).wait(TIMEOUT_SECONDS), "service")
