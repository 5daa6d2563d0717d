"""Jobs that are computed in process."""

import subprocess
import sys
import threading

import pandas as pd
import pytest
import torch

import stereotax as sx
from tests.server.specs import make_small_spec
from tests.server.stepped_worker import on_each_forward_pass


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture
def lab(model):
    with sx.local(device="cpu") as lab:
        lab.tokenize(model, "loads the model")
        yield lab


def list_job_files(home, job):
    return {path.name for path in (home / "local/jobs" / job).glob("*")}


def test_run_computes_in_the_calling_thread_and_deletes_its_work_files(lab, model, home):
    threads = set()
    with on_each_forward_pass(lambda _: threads.add(threading.current_thread())):
        result = lab.run(make_small_spec(model))
    assert threads == {threading.current_thread()}
    assert list_job_files(home, result.id) == {"record.json", "spec.json", "tables"}


def test_a_directory_with_a_trailing_slash_is_the_same_model(lab, model):
    loaded_models = [lab.model(model)]
    lab.run({"model": f"{model}//", "prompts": ["The cat"], "measures": [sx.Loss()]})
    assert lab.models() == loaded_models == [lab.model(f"{model}/")]


def test_a_job_of_many_chunks_reports_progress_and_gives_the_same_rows(
    lab, model, monkeypatch, home
):
    conditions = sx.sweep(
        lambda dose: sx.Steer(layers=1, vector=sx.Random(), strength=dose), dose=range(20)
    )
    spec = make_small_spec(
        model, prompts=[f"The cat {'sat ' * n}" for n in range(10)], conditions=conditions
    )
    expected = lab.run(spec)
    monkeypatch.setattr("stereotax.backends.local._PROGRESS_SECONDS", 0)
    progress = set()
    small_budget_lab = sx.local(device="cpu", memory_budget=2**20)
    small_budget_lab.tokenize(model, "loads the model")
    with on_each_forward_pass(lambda _: progress.add(small_budget_lab.jobs()[0].cells_done)):
        actual = small_budget_lab.run(spec)
    assert len(progress) > 1
    pd.testing.assert_frame_equal(expected["loss"], actual["loss"], atol=1e-4)


@pytest.mark.parametrize("stop", ["cancel", "delete"])
def test_another_lab_can_stop_a_running_job(lab, model, home, stop):
    reached, released = threading.Event(), threading.Event()
    with on_each_forward_pass(lambda _: (reached.set(), released.wait(100))):
        job, next_job = lab.submit(make_small_spec(model)), lab.submit(make_small_spec(model))
        assert reached.wait(100)
        assert (job.status().state, next_job.status().state) == ("running", "queued")
        getattr(sx.local().job(job.id), stop)()
        released.set()
    assert len(next_job.wait()["loss"]) == 1
    with pytest.raises(sx.JobCancelled if stop == "cancel" else sx.NotFound):
        job.wait()
    assert not list_job_files(home, job.id) & {"work", "tables"}


def test_a_cancel_stops_a_job_inside_a_long_chunk(lab, model, monkeypatch):
    monkeypatch.setattr("stereotax.backends.local._PROGRESS_SECONDS", 0)
    measures = [{"kind": "generate", "max_new_tokens": 20, "ignore_eos": True}]
    passes = []
    with (
        on_each_forward_pass(lambda _: passes.append(lab.job(lab.jobs()[0].id).cancel())),
        pytest.raises(sx.JobCancelled),
    ):
        lab.run(make_small_spec(model, measures=measures))
    assert (len(passes), lab.jobs()[0].state) == (1, "cancelled")


@pytest.mark.parametrize(
    ("injected", "raised", "state"),
    [
        (KeyboardInterrupt, KeyboardInterrupt, "cancelled"),
        (ZeroDivisionError, sx.JobFailed, "failed"),
    ],
)
def test_an_interrupt_or_a_bug_ends_the_job_and_the_lab_stays_usable(
    lab, model, injected, raised, state
):
    def raise_injected(token_ids):
        raise injected

    with on_each_forward_pass(raise_injected), pytest.raises(raised):
        lab.run(make_small_spec(model))
    assert [job.state for job in lab.jobs()] == [state]
    assert len(lab.run(make_small_spec(model))["loss"]) == 1


def test_a_later_process_finds_finished_and_abandoned_jobs(model):
    script = f"""
import os, torch, stereotax as sx
lab = sx.local(device="cpu")
lab.run({make_small_spec(model)!r})
torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: os._exit(0))
lab.submit({make_small_spec(model)!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    lab = sx.local()
    abandoned, finished = lab.jobs()
    assert len(lab.job(finished.id).wait()["loss"]) == 1
    with pytest.raises(sx.JobFailed, match=r"process .* has ended"):
        lab.job(abandoned.id).wait()
    assert lab.models() == []


@pytest.mark.parametrize("budget", [8e9, "8GiB"])
def test_options_accept_torch_objects_and_sizes_as_numbers_or_strings(tiny_model, budget):
    lab = sx.local(torch.device("cpu"), torch.bfloat16, budget)
    spec = {"model": tiny_model("gpt2"), "prompts": ["The cat"], "measures": [{"kind": "loss"}]}
    provenance = lab.run(spec).provenance
    assert (provenance["device"], provenance["dtype"]) == ("cpu", "bfloat16")


@pytest.mark.parametrize("budget", ["lots", float("nan"), float("inf"), -1, [8]])
def test_an_invalid_memory_budget_is_refused(budget):
    with pytest.raises(sx.InvalidSpec, match=r"^memory_budget"):
        sx.local(memory_budget=budget)


@pytest.mark.parametrize("value", ["yes", "true", 1, 0, None])
def test_an_unknown_compile_value_is_refused(value):
    with pytest.raises(sx.InvalidSpec, match=rf"^compile: {value!r} is not supported"):
        sx.local(compile=value)
