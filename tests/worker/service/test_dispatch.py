"""Which tasks a worker batches, and which it runs while another is suspended."""

import gc
import time

import pandas as pd
import pytest
import torch

from stereotax_store.redis.jobs import JobRepository
from stereotax_worker.service import dispatch
from stereotax_worker.service.spec_loader import defer_full_gc
from stereotax_worker.service.tasks import DeviceFault
from tests.server.harness import MARKED_TOKEN
from tests.server.specs import (
    SLOW_FLOPS,
    make_marked_spec,
    make_small_spec,
    make_steered_spec,
    make_sweep_spec,
)
from tests.server.stepped_worker import SteppedWorker, on_each_forward_pass
from tests.tiny import WIDTH

VERY_SLOW_FLOPS = 2e6
"""At this speed, `make_long_generation` is not a small job."""


def make_long_generation(model, prompt_count=1):
    measures = [{"kind": "generate", "max_new_tokens": 20, "ignore_eos": True}]
    return make_small_spec(
        model, prompts=[f"The cat {i}" for i in range(prompt_count)], measures=measures
    )


@pytest.fixture
def suspend_at_every_yield(monkeypatch):
    return lambda: monkeypatch.setattr(dispatch, "SLICE_SECONDS", 0.0)


def lease_long_slice(worker, model):
    """Submit and prepare a job whose next task is one long slice."""
    job, profile = worker.submit(make_long_generation(model)), worker.model.profile
    worker.set_flops(VERY_SLOW_FLOPS)
    worker.run_next_task()
    worker.model.profile = profile
    assert worker.get_record(job).to_status().seconds_left > 0
    return job


def test_small_jobs_of_several_users_share_one_forward_pass(worker, model, local):
    specs = [make_small_spec(model, f"{i} is the capital") for i in range(30)]
    jobs = [worker.submit(spec, owner=f"user{i % 3}") for i, spec in enumerate(specs)]
    passes = []
    with on_each_forward_pass(passes.append):
        assert worker.run_until_idle() == 1
    assert len(passes) == 1
    for job, spec in zip(jobs, specs, strict=True):
        pd.testing.assert_frame_equal(worker.read_table(job), local.run(spec)["loss"], atol=1e-5)
        assert worker.get_record(job).cells_done == 1


def test_invalid_jobs_in_a_batch_do_not_fail_the_others(worker, model, local):
    def raise_on_marked_token(token_ids):
        assert MARKED_TOKEN not in token_ids, "injected"

    huge = {"kind": "values", "values": [1e38] * WIDTH}
    jobs_by_message = {
        "overflows": worker.submit(make_steered_spec(model, huge, strength=1e30)),
        "is past": worker.submit(make_steered_spec(model, huge, positions=99)),
        "injected": worker.submit(make_marked_spec(model)),
    }
    valid_job = worker.submit(make_small_spec(model), owner="bob")
    with on_each_forward_pass(raise_on_marked_token):
        worker.run_until_idle()
    for message, job in jobs_by_message.items():
        assert message in worker.get_record(job).error.message
    expected = local.run(make_small_spec(model))["loss"]
    pd.testing.assert_frame_equal(worker.read_table(valid_job), expected, atol=1e-5)


def test_after_a_device_fault_in_a_batch_each_job_is_retried_alone(worker, model):
    def fault_on_marked_token(token_ids):
        if MARKED_TOKEN in token_ids:
            raise torch.AcceleratorError("device-side assert")

    jobs = [
        worker.submit(spec)
        for spec in (make_small_spec(model), make_marked_spec(model), make_small_spec(model))
    ]
    with on_each_forward_pass(fault_on_marked_token):
        for _ in range(10):
            try:
                worker.run_next_task()
            except DeviceFault:
                continue
    assert [worker.get_record(job).state for job in jobs] == ["done", "failed", "done"]


@pytest.mark.parametrize("owner", ["ann", "bob"])
def test_a_small_job_overtakes_200_larger_ones(worker, model, owner):
    large_jobs = [worker.submit(make_long_generation(model, prompt_count=8)) for _ in range(200)]
    worker.set_flops(VERY_SLOW_FLOPS)
    for _ in range(3):
        worker.run_next_task()
    small_job = worker.submit(make_small_spec(model, "The cat"), owner)
    for _ in range(6):  # its three steps, and a task of another job before each
        worker.run_next_task()
    assert worker.get_record(small_job).state == "done"
    assert sum(worker.get_record(job).state == "done" for job in large_jobs) < 9


def test_a_small_job_runs_while_a_long_slice_is_suspended(worker, model, suspend_at_every_yield):
    long_job, small_jobs, observed = lease_long_slice(worker, model), [], []
    suspend_at_every_yield()

    def observe(token_ids):
        small_jobs[:] = small_jobs or [worker.submit(make_small_spec(model), "bob")]
        observed.append(
            (worker.get_record(small_jobs[0]).state, worker.get_record(long_job).cells_done)
        )

    with on_each_forward_pass(observe):
        worker.run_next_task()
    assert observed[2:] == [("done", 0)] * 19


def test_a_suspended_task_is_not_charged_for_the_job_that_preempts_it(
    worker, model, suspend_at_every_yield
):
    long_job = lease_long_slice(worker, model)
    suspend_at_every_yield()
    small_jobs = []

    def delay_marked_job(token_ids):
        small_jobs[:] = small_jobs or [worker.submit(make_marked_spec(model), "bob")]
        if token_ids.flatten().tolist()[:2] == [5, MARKED_TOKEN]:
            time.sleep(1)

    start = time.perf_counter()
    with on_each_forward_pass(delay_marked_job):
        worker.run_next_task()
    elapsed = time.perf_counter() - start
    assert worker.get_record(small_jobs[0]).seconds["run"] >= 1
    assert 0 < worker.get_record(long_job).seconds["run"] < elapsed - 1


@pytest.mark.parametrize(("fault_count", "expected_state"), [(1, "done"), (2, "queued")])
def test_a_task_that_has_lost_two_workers_is_not_preempted(
    worker, model, suspend_at_every_yield, fault_count, expected_state
):
    lease_long_slice(worker, model)
    for _ in range(fault_count):
        worker.scheduler.record_fault(worker.scheduler.lease_next_task(), "injected")
    suspend_at_every_yield()
    small_jobs = []

    def submit_once(token_ids):
        small_jobs[:] = small_jobs or [worker.submit(make_small_spec(model), "bob")]

    with on_each_forward_pass(submit_once):
        worker.run_next_task()
    assert worker.get_record(small_jobs[0]).state == expected_state


def test_a_cancelled_slice_stops_at_its_next_yield(worker, model, suspend_at_every_yield):
    job, passes = lease_long_slice(worker, model), []
    suspend_at_every_yield()
    with on_each_forward_pass(
        lambda _: passes.append(JobRepository(worker.store).cancel("ann", job))
    ):
        assert worker.run_until_idle() == 1
    assert (len(passes), worker.get_record(job).state) == (1, "cancelled")
    assert not worker.store.redis.zcard(f"sx:leases:{model}")


def test_a_small_job_that_exceeds_its_forecast_can_be_cancelled(
    worker, model, suspend_at_every_yield
):
    job, passes = worker.submit(make_long_generation(model)), []
    suspend_at_every_yield()
    with on_each_forward_pass(
        lambda _: passes.append(JobRepository(worker.store).cancel("ann", job))
    ):
        worker.run_next_task()
    assert (len(passes), worker.get_record(job).state) == (1, "cancelled")


@pytest.mark.parametrize(("spec_bytes", "expected"), [(2**10, {0, 1, 2}), (2**23, {0, 1})])
def test_only_young_generations_are_collected_while_a_large_spec_is_prepared(spec_bytes, expected):
    generations, thresholds = set(), gc.get_threshold()
    gc.freeze()  # a full collection waits until the heap has grown by a quarter
    gc.collect()
    try:
        with defer_full_gc(bytes(spec_bytes)):
            gc.callbacks.append(lambda _, info: generations.add(info["generation"]))
            survivors = [[] for _ in range(500_000)]
            gc.callbacks.pop()
            del survivors
    finally:
        gc.unfreeze()
    assert (generations, gc.get_threshold()) == (expected, thresholds)


def test_donors_count_towards_a_jobs_size(worker, model):
    donors = [{"text": f"The capital of {i} is"} for i in range(500)]
    specs = [
        make_steered_spec(model, {"kind": "activation", "prompts": each})
        for each in (donors[:1], donors)
    ]
    one_donor, all_donors = (worker.get_record(worker.submit(spec)).tokens for spec in specs)
    assert all_donors > 100 * one_donor


def test_provenance_covers_the_workers_that_computed_a_job_and_no_other(worker, store, model):
    def add_worker(**fields):
        other = SteppedWorker(store, model)
        other.model.info = other.model.info.model_copy(update=fields)
        return other

    worker.model.info = worker.model.info.model_copy(update={"compiled": ("blocks", "logits")})
    partly_eager = add_worker(compiled=("logits",), compile_fallbacks={"blocks": "no compiler"})
    finisher = add_worker(compiled=("cuda_graphs",), device="cpu:1")
    worker.set_flops(SLOW_FLOPS)
    job = worker.submit(make_sweep_spec(model))
    worker.run_next_task()
    partly_eager.run_next_task()
    while worker.get_record(job).cells_done < 240:
        worker.run_next_task()
    assert finisher.run_until_idle() == 1

    info = worker.get_record(job).model_info
    assert (set(info.compiled), info.device) == ({"blocks", "logits"}, "cpu")
    assert info.compile_fallbacks == {
        "blocks": "on some of the workers that computed this job, no compiler"
    }
