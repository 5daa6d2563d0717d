"""A job that release 0.1.0 left unfinished is prepared again, and gives each row exactly once."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.scheduler import Lease
from tests.server.specs import SLOW_FLOPS, make_sweep_spec

SLICE_COUNT = 3
CELLS_PER_SLICE = 80


def serialize_as_released(**items):
    """Format 1: a line of JSON, then each item as an Arrow stream or a `.npy` array."""
    is_table = {name: isinstance(item, pa.Table) for name, item in items.items()}
    file = io.BytesIO()
    file.write(json.dumps({"format": 1, "items": is_table}).encode() + b"\n")
    for name, item in items.items():
        if is_table[name]:
            with pa.ipc.new_stream(file, item.schema) as writer:
                writer.write_table(item)
        else:
            np.save(file, item)
    return file.getvalue()


def store_released_job(worker, model, completed_count):
    """Write the Redis keys and work files of a prepared job, as that release did."""
    job = worker.submit(make_sweep_spec(model))
    redis, key, files = (
        worker.store.redis,
        f"sx:job:{job}",
        JobRepository(worker.store).get_files(job),
    )
    info = worker.model.info.model_dump(exclude={"compiled", "compile_fallbacks"})
    fields = {
        "version": "0.1.0",
        "model_info": info,
        "state": "running",
        "started": 1e9,
        "prepared": 1e9,
        "prepared_by": "old",
        "cells": SLICE_COUNT * CELLS_PER_SLICE,
        "cells_done": completed_count * CELLS_PER_SLICE,
        "forecast": SLICE_COUNT,
        "forecast_done": completed_count,
    }
    redis.hset(key, mapping={name: json.dumps(value) for name, value in fields.items()})
    redis.zrem(f"sx:queued:{model}", job)
    redis.delete(f"{key}:todo")
    redis.rpush(f"{key}:todo", *range(completed_count, SLICE_COUNT) or ["finish"])

    wrong_rows = pa.table({"prompt": [0], "condition": [0], "nll": [-1.0]})
    files.write_work("old", "notes", [serialize_as_released(prompts=pa.table({"prompt": ["0"]}))])
    for index in range(SLICE_COUNT):
        redis.rpush(f"{key}:slices", json.dumps({"cells": CELLS_PER_SLICE, "seconds": 1}))
        files.write_work("old", f"chunks-{index}", [serialize_as_released(cells=np.arange(3))])
        if index < completed_count:
            redis.hset(f"{key}:run_by", index, "old")
            files.write_work("old", f"parts-{index}", [serialize_as_released(loss=wrong_rows)])
    return job


def assert_completed(worker, job, expected):
    record = worker.get_record(job)
    assert (record.state, record.cells, record.cells_done) == ("done", 240, 240), record.error
    pd.testing.assert_frame_equal(worker.read_table(job), expected, atol=1e-4)
    assert not worker.store.blobs.exists(f"jobs/{job}/work")
    assert worker.store.redis.keys(f"sx:job:{job}:*") == []


@pytest.mark.parametrize("is_sliced_again", [False, True])
@pytest.mark.parametrize("completed_count", [0, 1, SLICE_COUNT])
def test_a_job_in_the_released_format_completes(
    worker, model, local, completed_count, is_sliced_again
):
    job = store_released_job(worker, model, completed_count)
    if is_sliced_again:
        worker.set_flops(SLOW_FLOPS)
    worker.run_next_task()
    status = worker.get_record(job).to_status()
    assert (status.state, status.cells, status.cells_done) == ("running", None, 0)
    worker.run_until_idle()
    assert_completed(worker, job, local.run(make_sweep_spec(model))["loss"])


def test_a_slice_that_was_leased_before_the_restart_is_not_counted(worker, model, local):
    job = store_released_job(worker, model, completed_count=0)
    old_lease = worker.scheduler.lease_next_task()
    worker.set_flops(SLOW_FLOPS)
    worker.run_next_task()  # meets the old format
    worker.run_next_task()  # prepares the job again
    assert not worker.scheduler.commit_slice(old_lease, {}, worker.model.info)
    assert not worker.scheduler.restart_job(Lease(job, "1", "other"), {})
    worker.run_until_idle()
    assert_completed(worker, job, local.run(make_sweep_spec(model))["loss"])


def test_a_job_that_an_earlier_minor_release_accepted_runs(worker, model, local):
    job = worker.submit(make_sweep_spec(model))
    worker.store.redis.hset(f"sx:job:{job}", "version", '"0.0.9"')
    worker.run_until_idle()
    assert_completed(worker, job, local.run(make_sweep_spec(model))["loss"])
