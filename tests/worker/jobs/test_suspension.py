"""A job can be suspended or closed at any yield, and needs no garbage collector to free memory."""

import gc
from dataclasses import replace

import pytest
import torch

import stereotax as sx
from stereotax_schemas.gc_pause import pause_gc
from stereotax_worker.engine import model_runner
from stereotax_worker.loader import load_model
from tests.tiny import LAYERS
from tests.worker.job_steps import PreparedJob, open_local_artifacts
from tests.worker.recorded_graph import RecordedGraph
from tests.worker.specs import (
    EVERY_MEASURE,
    ITALY,
    JAPAN,
    PROMPTS,
    ablate,
    knockout,
    patch,
    steer,
    swap,
)

CONDITIONS = {
    "edited": [steer(layers="all"), knockout(heads=[1])],
    "matched": [steer(layers="all", vector={"kind": "random"}, match={"condition": "steered"})],
    "steered": [steer(layers="all")],
    "projected": [patch(site="mlp_out"), ablate(), swap(layers=2)],
}
PREFILL_MEASURES = [
    {"kind": "answers"},
    {"kind": "loss"},
    {"kind": "kl"},
    {"kind": "lens"},
    {"kind": "attention", "keys": "entity"},
    {"kind": "capture", "positions": "last"},
    {"kind": "edit_size"},
]
GENERATION_MEASURES = [
    *EVERY_MEASURE,
    {"kind": "generate", "name": "sampled", "max_new_tokens": 6, "temperature": 1, "samples": 2},
    {"kind": "edit_size", "continuation": "generate"},
]
WORKLOADS = ["prefill", "generation", "replayed generation", "lens fit"]


@pytest.fixture(scope="module")
def model(tiny_model, device):
    """On CUDA it is compiled, and replays its decode steps."""
    return load_model(tiny_model("gemma2"), device=device, dtype="float32")


@pytest.fixture
def prepare_job(model, home, monkeypatch):
    """Prepares a job of one of `WORKLOADS`, which yields before every layer."""
    monkeypatch.setattr(model_runner, "YIELD_SECONDS", 1e-15)
    artifacts = open_local_artifacts(home)

    def prepare_job(workload, prompts):
        if workload == "lens fit":
            texts = [prompt["text"] for prompt in prompts]
            request = sx.LensFit(model="m", texts=texts, max_tokens=12, skip_first=1)
            return PreparedJob(model, "lens_fit", request, artifacts)
        capture_graph = None
        if workload == "replayed generation":
            capture_graph = model.kernels.capture_graph or record_graph
        monkeypatch.setattr(model, "kernels", replace(model.kernels, capture_graph=capture_graph))
        request = sx.Experiment(
            model="m",
            prompts=prompts,
            conditions=[{"name": name, "edits": edits} for name, edits in CONDITIONS.items()],
            measures=PREFILL_MEASURES if workload == "prefill" else GENERATION_MEASURES,
        )
        return PreparedJob(model, "experiment", request, artifacts)

    return prepare_job


def record_graph(run_step):
    return RecordedGraph().capture(run_step)


def count_yields(job):
    execution, count = job.start(), 0
    while not execution.resume(0):
        count += 1
    return count


def start_and_suspend(job, yield_count):
    execution = job.start()
    for _ in range(yield_count):
        assert not execution.resume(0)
    return execution


def list_live_tensors():
    """Including those that only a reference cycle keeps alive."""
    return [instance for instance in gc.get_objects() if type(instance) is torch.Tensor]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_job_that_runs_at_every_yield_of_another_changes_neither(workload, prepare_job):
    outer, inner = prepare_job(workload, PROMPTS), prepare_job(workload, [JAPAN])
    expected_outer, expected_inner = outer.finish(outer.run()), inner.finish(inner.run())

    execution, yield_count = outer.start(), 0
    while not execution.resume(0):
        assert inner.finish(inner.run()) == expected_inner
        yield_count += 1

    assert outer.finish(execution.result) == expected_outer
    assert yield_count > (20 if workload in ("generation", "lens fit") else LAYERS)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_two_jobs_that_alternate_at_every_yield_change_neither(workload, prepare_job):
    jobs = [prepare_job(workload, [prompt]) for prompt in (ITALY, JAPAN)]
    expected = [job.finish(job.run()) for job in jobs]

    executions = running = [start_and_suspend(job, 2 * index) for index, job in enumerate(jobs)]
    while running:
        running = [execution for execution in running if not execution.resume(0)]

    results = [execution.result for execution in executions]
    assert list(map(PreparedJob.finish, jobs, results)) == expected


@pytest.mark.parametrize("workload", WORKLOADS)
def test_closing_a_job_at_any_yield_leaves_the_model_usable(workload, prepare_job):
    closed_job, next_job = prepare_job(workload, [ITALY]), prepare_job(workload, [JAPAN])
    expected = next_job.finish(next_job.run())
    for yield_count in range(1, count_yields(closed_job) + 1):
        start_and_suspend(closed_job, yield_count).close()
        assert next_job.finish(next_job.run()) == expected, f"closed at yield {yield_count}"


@pytest.mark.parametrize("is_closed_early", [False, True])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_reference_counting_frees_every_tensor_of_a_batch(workload, is_closed_early, prepare_job):
    job = prepare_job(workload, [ITALY, JAPAN])
    yield_count = count_yields(job)  # also fills the model's caches

    with pause_gc():
        existing = {id(tensor): tensor for tensor in list_live_tensors()}

        def get_new_shapes():
            return [tensor.shape for tensor in list_live_tensors() if id(tensor) not in existing]

        execution = start_and_suspend(job, yield_count * 2 // 3)
        assert get_new_shapes()
        if is_closed_early:
            execution.close()
        else:
            assert execution.resume(timeout=600)
        assert get_new_shapes() == []
