"""The routes that the web page adds to the API."""

from stereotax_store.records import JobRecord, Slice
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.scheduler import Scheduler
from stereotax_store.redis.workers import WorkerRegistry
from tests.server.specs import make_small_spec
from tests.server.test_http import parse_error, run_job


def test_run_returns_the_tables_and_stores_nothing_however_it_ends(http, model, service):
    tables = http.post("/run", json=make_small_spec(model)).json()
    assert parse_error(http.post("/run", json=make_small_spec(model, "7" * 300)))[:2] == (
        422,
        "InvalidSpec",
    )
    padded = make_small_spec(model, {"text": "The cat", "vars": {"unused": "a" * 3_000_000}})
    padded["prompts"] *= 2
    status, _, message = parse_error(http.post("/run", json=padded))
    assert (status, "4 MiB" in message) == (413, True)
    assert (http.get("/jobs").json(), http.get("/me").json()["stored_bytes"]) == ([], 0)
    path = run_job(http, make_small_spec(model))
    assert tables == {n: http.get(f"{path}/tables/{n}").json() for n in ("prompts", "loss")}


def test_rows_are_a_slice_of_the_table_also_across_batches(http, model, service):
    measures = [{"kind": "lens", "positions": "all", "top_k": 300}]
    path = run_job(http, make_small_spec(model, {"token_ids": [5] * 56}, measures=measures))
    rows = f"{path}/tables/lens/rows"
    for offset, length in [(0, 4), (2**16 - 2, 4), (67_199, 1), (70_000, 0)]:
        page = http.get(rows, params={"offset": offset, "limit": 4}).json()
        cells = [dict(zip(page["columns"], row, strict=True)) for row in page["rows"]]
        row_indices = [
            (cell["layer"] * 56 + cell["position"]) * 300 + cell["rank"] - 1 for cell in cells
        ]
        assert (page["total"], row_indices) == (67_200, list(range(offset, offset + length)))
    with service.create_http_client(service.create_user_token()) as other:
        assert parse_error(other.get(rows))[:2] == (404, "NotFound")


def test_the_queue_counts_jobs_at_every_step_and_names_no_user(http, model, service):
    store = service.store
    info = WorkerRegistry(store).get_model_info(model).model_copy(update={"name": "unserved"})
    jobs = [
        JobRepository(store).submit(JobRecord.create("other", "experiment", info), b"{}")
        for _ in "abc"
    ]
    scheduler = Scheduler(store, "unserved", lease_seconds=600)
    scheduler.lease_next_task()
    scheduler.commit_prepare(scheduler.lease_next_task(), {}, [Slice(1, 1.0)] * 2, info)
    served, unserved = http.get("/queue").json()
    assert unserved == {"model": "unserved", "workers": [], "running": 2, "queued": 1}
    assert served["workers"] == [{"device": "cpu", "dtype": "float32", "kernels": info.kernels}]
    for job in jobs:
        JobRepository(store).delete("other", job.id)
    assert [queue["model"] for queue in http.get("/queue").json()] == [model]


def test_only_the_pages_own_files_are_served(http, service):
    for name, status in [("main.js", 200), ("absent.js", 404), ("..%2Fapp.py", 404)]:
        assert http.get(f"{service.address.url}/page/{name}").status_code == status
