"""Streamed jobs: chunks run as they are prepared, and host work overlaps the device's.

The overlap is tested on a simulated device, whose events complete only when the host waits for
them. The tests of real CUDA events are those that run the engine with `--device cuda`.
"""

import gc
import weakref
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest
import torch

import stereotax as sx
from stereotax_store.blobs.blob_store import BlobStore
from stereotax_store.records import JobRecord, Slice
from stereotax_store.redis.jobs import JobRepository
from stereotax_worker.jobs import chunk_queue, stored_job
from stereotax_worker.jobs.driver import Execution, StepTimer
from stereotax_worker.jobs.registry import KINDS
from stereotax_worker.jobs.steps import Chunk, Steps
from stereotax_worker.loader import load_model
from stereotax_worker.service import dispatch
from stereotax_worker.tensor_ops.resumable import run_to_completion
from tests.server.specs import make_small_spec, make_sweep_spec
from tests.server.stepped_worker import on_each_forward_pass

CHUNK_COUNT = 6


class SimulatedSteps:
    """A job of `CHUNK_COUNT` one-byte chunks, which logs the order of host and device work."""

    def __init__(self, is_device_slower):
        self.log = []
        self._is_device_slower = is_device_slower

    def query(self):
        """This object also stands in for every CUDA event."""
        return not self._is_device_slower

    def prepare(self, model, request, artifacts, emit):
        for index in range(CHUNK_COUNT):
            self.log.append(f"prepare {index}")
            emit(Chunk(bytes([index]), cells=10, seconds=0.5, shared_seconds=0.5))
            yield None
        self.log.append("metadata")
        return b"metadata"

    def run(self, model, chunks, artifacts):
        (chunk,) = chunks
        self.log.append(f"launch {chunk[0]}")
        yield self
        self.log.append(f"collect {chunk[0]}")
        return [chunk]

    def finish(self, job_metadata, partial_results, artifacts):
        self.log.append(f"finish {[result[0] for result in partial_results]}")
        yield "table", pa.table({"x": [0]})


def pretend_cuda(model):
    model.info = model.info.model_copy(update={"device": "cuda:0"})


@pytest.fixture
def simulate(model, tmp_path, monkeypatch):
    """Stream a simulated job. Returns its log, and its progress at each yield."""

    def simulate(is_device_slower):
        steps, loaded = SimulatedSteps(is_device_slower), load_model(model, device="cpu")
        pretend_cuda(loaded)
        kind = Steps(steps.prepare, steps.run, steps.finish, lambda _: 10 * CHUNK_COUNT, 2)
        monkeypatch.setitem(KINDS, "simulated", kind)
        record = JobRecord.create("ann", "simulated", loaded.info)
        blobs = BlobStore(str(tmp_path / "files"), durable=False)
        job = stored_job.StoredJob(loaded, blobs, record, None, "attempt", StepTimer())
        with closing(job.open_queue(None)) as queue:
            progress = [
                (record.cells, record.cells_done, record.forecast) for _ in job.stream(queue)
            ]
            run_to_completion(job.run_streamed(queue))
        return steps.log, progress

    return simulate


def test_the_next_chunk_is_launched_before_the_previous_one_is_collected(simulate):
    log, _ = simulate(is_device_slower=False)
    assert ", ".join(log) == (
        "prepare 0, launch 0, prepare 1, launch 1, collect 0, prepare 2, launch 2, collect 1, "
        "prepare 3, launch 3, collect 2, prepare 4, launch 4, collect 3, prepare 5, launch 5, "
        "collect 4, metadata, collect 5, finish [0, 1, 2, 3, 4, 5]"
    )


def test_the_rest_is_prepared_while_the_host_would_wait_for_the_device(simulate, tmp_path):
    log, _ = simulate(is_device_slower=True)
    assert ", ".join(log[:10]) == (
        "prepare 0, launch 0, prepare 1, launch 1, prepare 2, prepare 3, prepare 4, prepare 5, "
        "metadata, collect 0"
    )
    assert not list(tmp_path.glob("files/jobs/*/work"))


def test_buffered_chunks_and_results_are_bounded(simulate, tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_queue, "MAX_BUFFERED_BYTES", 1)
    monkeypatch.setattr(stored_job, "MAX_BUFFERED_BYTES", 3)
    log, _ = simulate(is_device_slower=True)
    assert log.index("prepare 3") < log.index("collect 0") < log.index("prepare 4")
    assert [path.name for path in tmp_path.glob("files/jobs/*/work/*")] == ["attempt.parts-0"]
    assert log[-1] == "finish [0, 1, 2, 3, 4, 5]"


def test_progress_is_known_from_the_first_chunk(simulate):
    _, progress = simulate(is_device_slower=False)
    assert set(progress[1:]) == {(60, cells_done, 3.0) for cells_done in range(0, 60, 10)}


def create_incremental_job(model, tmp_path, monkeypatch, prepare=None):
    """A job on a slow device, whose `finish` logs each partial result that it consumes."""
    steps, loaded = SimulatedSteps(is_device_slower=True), load_model(model, device="cpu")
    pretend_cuda(loaded)

    def finish(job_metadata, partial_results, artifacts):
        for result in partial_results:
            steps.log.append(f"reduce {result[0]}")
            yield None

    kind = Steps(prepare or steps.prepare, steps.run, finish, lambda _: 10 * CHUNK_COUNT, 2, True)
    monkeypatch.setitem(KINDS, "simulated", kind)
    record = JobRecord.create("ann", "simulated", loaded.info)
    blobs = BlobStore(str(tmp_path / "files"), durable=False)
    return stored_job.StoredJob(loaded, blobs, record, None, "attempt", StepTimer()), steps.log


@pytest.mark.parametrize("max_bytes", [1, 100])
def test_results_are_reduced_while_the_last_chunk_runs(max_bytes, model, tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_queue, "MAX_BUFFERED_BYTES", max_bytes)
    monkeypatch.setattr(stored_job, "MAX_BUFFERED_BYTES", max_bytes)
    job, log = create_incremental_job(model, tmp_path, monkeypatch)
    with closing(job.open_queue(None)) as queue:
        run_to_completion(job.run_streamed(queue))
    assert [entry for entry in log if "reduce" in entry] == [f"reduce {i}" for i in range(6)]
    assert log[-3:] == ["reduce 4", "collect 5", "reduce 5"]


def test_a_stream_that_stops_on_a_high_forecast_keeps_its_results(model, tmp_path, monkeypatch):
    def prepare(model, request, artifacts, emit):
        for index, seconds in enumerate([0.1, 0.1, 3, 0.1, 0.1, 0.1]):
            emit(Chunk(bytes([index]), 10, seconds, seconds))
            yield None
        return b"metadata"

    monkeypatch.setattr(chunk_queue, "MAX_BUFFERED_BYTES", 1)
    job, log = create_incremental_job(model, tmp_path, monkeypatch, prepare)
    with closing(job.open_queue(None)) as queue:
        run_to_completion(queue.peek())
        for _ in job.stream(queue, max_seconds=4):
            if "collect 0" in log:  # the exact forecast, 3.5 s, follows while chunk 1 runs
                monkeypatch.setattr(chunk_queue, "MAX_BUFFERED_BYTES", 100)
        slices, completed_count = run_to_completion(job.store_slices(queue))
    assert sum(each.cells for each in slices) == 10 * CHUNK_COUNT
    assert (completed_count, slices[0].cells) == (1, 20)


def test_garbage_is_collected_between_resumptions_and_never_during_one(model):
    class Cycle:
        pass

    def create_garbage():
        for _ in range(3):
            assert (gc.isenabled(), torch.is_inference_mode_enabled()) == (False, True)
            cycles = [Cycle() for _ in range(3 * gc.get_threshold()[0])]
            for cycle in cycles:
                cycle.itself = cycle
            reference = weakref.ref(cycles[0])
            del cycles, cycle
            yield None
            assert reference() is None

    execution = Execution(load_model(model, device="cpu"), create_garbage())
    while not execution.resume(timeout=0):
        assert (gc.isenabled(), torch.is_inference_mode_enabled()) == (True, False)


@pytest.fixture
def chunked_worker(worker):
    """Its budget splits `make_sweep_spec` into many chunks, with a forecast far below a second."""
    worker.model.memory_budget = 2**20
    return worker


@pytest.mark.parametrize("is_cuda", [False, True])
def test_a_short_job_runs_under_one_lease_with_the_bits_of_a_local_run(
    chunked_worker, model, is_cuda
):
    if is_cuda:
        pretend_cuda(chunked_worker.model)
    job, has_work_files = chunked_worker.submit(make_sweep_spec(model)), []
    blobs = chunked_worker.store.blobs
    with on_each_forward_pass(lambda _: has_work_files.append(blobs.exists(f"jobs/{job}/work"))):
        assert chunked_worker.run_until_idle() == 1
    assert len(has_work_files) > 3 and not any(has_work_files)
    record = chunked_worker.get_record(job)
    assert (record.cells, record.cells_done) == (240, 240)
    assert min(record.seconds[step] for step in ("prepare", "run", "finish")) > 0
    with sx.local("cpu", memory_budget=2**20, kernels=record.model_info.kernels) as lab:
        expected = lab.run(make_sweep_spec(model))["loss"]
    pd.testing.assert_frame_equal(chunked_worker.read_table(job), expected, check_exact=True)


def test_a_streamed_job_reports_progress_and_lets_small_jobs_through(
    chunked_worker, model, monkeypatch
):
    job, small_jobs, statuses = chunked_worker.submit(make_sweep_spec(model)), [], []
    monkeypatch.setattr(dispatch, "SLICE_SECONDS", 0.0)

    def observe(token_ids):
        small_jobs[:] = small_jobs or [chunked_worker.submit(make_small_spec(model), "bob")]
        statuses.append(chunked_worker.get_record(job).to_status())

    with on_each_forward_pass(observe):
        assert chunked_worker.run_until_idle() == 1
    assert chunked_worker.get_record(small_jobs[0]).ended < chunked_worker.get_record(job).ended
    assert statuses[-1].cells == 240 and statuses[-1].seconds_left > 0
    assert 0 < statuses[len(statuses) // 2].cells_done < statuses[-1].cells_done < 240


def test_a_cancelled_stream_stops_and_leaves_only_its_spec(chunked_worker, model, monkeypatch):
    job, passes = chunked_worker.submit(make_sweep_spec(model)), []
    monkeypatch.setattr(dispatch, "SLICE_SECONDS", 0.0)
    jobs = JobRepository(chunked_worker.store)
    with on_each_forward_pass(lambda _: passes.append(jobs.cancel("ann", job))):
        assert chunked_worker.run_until_idle() == 1
    assert (len(passes), chunked_worker.get_record(job).state) == (1, "cancelled")
    assert chunked_worker.store.blobs.list_names(f"jobs/{job}") == ["spec.json"]


def test_a_stream_that_outgrows_its_forecast_continues_in_slices(
    chunked_worker, model, local, monkeypatch
):
    experiment_steps, chunk_cells, passes = KINDS["experiment"], [], []

    def prepare_with_slow_later_chunks(model, request, artifacts, emit):
        def emit_with_forecast(chunk):
            chunk_cells.append(chunk.cells)
            emit(replace(chunk, seconds=0.001 if len(chunk_cells) < 3 else 10))

        return experiment_steps.prepare(model, request, artifacts, emit_with_forecast)

    steps = replace(experiment_steps, prepare=prepare_with_slow_later_chunks)
    monkeypatch.setitem(KINDS, "experiment", steps)
    pretend_cuda(chunked_worker.model)
    job = chunked_worker.submit(make_sweep_spec(model))
    with on_each_forward_pass(passes.append):
        chunked_worker.run_next_task()
        record = chunked_worker.get_record(job)
        assert (record.cells, record.cells_done) == (240, sum(chunk_cells[:3]))
        assert record.cells_done < 240
        chunked_worker.run_until_idle()
    assert len(passes) == len(chunk_cells)
    expected = local.run(make_sweep_spec(model))["loss"]
    pd.testing.assert_frame_equal(chunked_worker.read_table(job), expected, atol=1e-4)


def test_the_progress_of_a_lost_stream_is_discarded(worker, model):
    job = worker.submit(make_sweep_spec(model))
    lost_lease = worker.scheduler.lease_next_task()
    progress = worker.get_record(job).model_copy(update={"cells": 240, "cells_done": 100})
    worker.scheduler.report_progress(lost_lease, progress)
    assert worker.get_record(job).cells_done == 100
    worker.scheduler.record_fault(lost_lease, "injected")
    worker.scheduler.report_progress(lost_lease, progress)
    assert worker.get_record(job).cells_done == 0

    lease = worker.scheduler.lease_next_task()
    worker.scheduler.report_progress(lease, progress)
    worker.scheduler.commit_prepare(
        lease, {}, [Slice(120, 1.0)] * 2, worker.model.info, completed_count=1
    )
    assert worker.get_record(job).cells_done == 120
