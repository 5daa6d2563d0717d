"""Writes what users store, with the release in which it runs, for `test_formats.py` to open.

    python -m tests.formats.write_archive tests/formats/format-N.tar.xz

Every path in the archive is relative. `expected/` has what that release read or computed.
"""

import json
import os
import sys
import tarfile
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import stereotax as sx
from stereotax_schemas.records.users import NewUser
from stereotax_store.redis.users import UserRepository
from tests.server.harness import Service
from tests.server.specs import SLOW_FLOPS, make_full_spec, make_small_spec, make_sweep_spec
from tests.tiny import WIDTH, save_tiny_model

MODEL = "model/"
LENS_TEXTS = ["The cat sat on the mat in Rome and the dog ran to the river " * 3]


def store_finished_work(lab, name):
    result = lab.run(make_full_spec(MODEL), progress=False)
    lens = lab.fit_lens(MODEL, LENS_TEXTS, max_tokens=24, progress=False)
    for table in result:
        result[table].to_json(f"expected/{name}-{table}.json", orient="records")
    np.savez(f"expected/{name}.npz", states=result.array(), matrix=lens.matrices()[0])
    vector = lab.upload({"v": np.arange(WIDTH, dtype=np.float32)})
    return result, lens, {"job": result.id, "lens": lens.artifact, "vector": vector}


def store_service(service):
    tokens = {
        name: UserRepository(service.store).add(NewUser(name=name))
        for name in ("owning", "reading")
    }
    with service.connect_lab(tokens["owning"]) as lab:
        result, _, ids = store_finished_work(lab, "service")
        lab.job(result.id).share("reading")
        with service.inject_fault("hang") as wait_for_fault:
            ids["started_job"] = lab.submit(make_sweep_spec(MODEL)).id
            wait_for_fault()
            ids["queued_job"] = lab.submit(make_small_spec(MODEL)).id
            with service.pause_worker():
                redis = service.store.redis
                redis.delete("sx:models", *redis.keys("rq:*"))  # they name this host
                redis.bgrewriteaof()
                while redis.info("persistence")["aof_rewrite_in_progress"]:
                    time.sleep(0.1)
                service.kill("all")
    return ids | {"tokens": tokens}


def write_files():
    save_tiny_model("llama", Path(MODEL))
    Path(MODEL, "trainer_state.json").write_text("{}")
    Path("expected").mkdir()
    with sx.local(device="cpu") as lab:
        result, lens, local_ids = store_finished_work(lab, "local")
        result.save("result")
        lens.save("lens.safetensors")
        sx.studies.knockout(lab, MODEL, quick=True).save("study")
        for name, spec in {
            "started_job": make_sweep_spec(MODEL),
            "queued_job": make_small_spec(MODEL),
        }.items():
            lab.run(spec, progress=False)["loss"].to_json(f"expected/{name}.json", orient="records")
    service = Service(Path("home"), MODEL, flops=SLOW_FLOPS)
    service.start()
    ids = {"local": local_ids, "service": store_service(service)}
    Path("expected/ids.json").write_text(json.dumps(ids, indent=2))
    for pattern in ("serve.log", "fault*", "service/address.json", "service/redis/redis.log"):
        for path in Path("home").glob(pattern):
            path.unlink()


def main():
    archive = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ["STEREOTAX_HOME"] = "home"
        write_files()
        with tarfile.open(archive, "w:xz") as file:
            file.add(".")


if __name__ == "__main__":
    main()
