"""`stereotax server` and `stereotax worker`, started separately on the user's own Redis."""

import pandas as pd

import stereotax as sx
from stereotax_server.launcher.address import find_address
from stereotax_server.launcher.supervisor import Supervisor
from stereotax_store.redis.store import Store
from stereotax_store.redis.workers import WorkerRegistry
from tests.server.harness import STEREOTAX, TIMEOUT_SECONDS
from tests.server.specs import make_small_spec


def test_two_workers_share_jobs_and_withdraw_when_stopped(redis_url, home, local, model, tmp_path):
    store_url = str(tmp_path / "files")
    registry = WorkerRegistry(Store(redis_url, store_url))
    store_options = ["--redis", redis_url, "--store", store_url]
    worker = [*STEREOTAX, "worker", "--model", model, "--device=cpu"]
    conditions = sx.sweep(
        lambda dose: sx.Steer(layers=1, vector=sx.Random(), strength=dose / 50), dose=range(100)
    )
    spec = make_small_spec(
        model, prompts=[f"The cat {'sat ' * n}" for n in range(8)], conditions=conditions
    )
    with Supervisor() as supervisor:
        supervisor.start("server", [*STEREOTAX, "server", "--port=0", *store_options])
        workers = [supervisor.start("worker", [*worker, *store_options]) for _ in range(2)]
        supervisor.wait_until(
            lambda: find_address(home / "service") and len(registry.list_alive()) == 2
        )
        with sx.connect() as lab:
            jobs = [lab.submit(spec) for _ in range(3)]
            tables = [job.wait(TIMEOUT_SECONDS)["loss"] for job in jobs]
    for table in tables:
        pd.testing.assert_frame_equal(table, local.run(spec)["loss"], atol=1e-4)
    assert [worker.process.returncode for worker in workers] == [0, 0]
    assert registry.list_workers() == []
    assert registry.get_model_info(model).name == model  # they may only be restarting
