"""Results do not depend on how jobs are batched, split, sorted or placed on devices."""

import math
from itertools import islice

import pyarrow as pa
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import stereotax as sx
from stereotax_worker.jobs.experiment import sorting
from stereotax_worker.loader import load_model
from tests.tiny import FAMILIES
from tests.worker.comparison import assert_matches, get_tables
from tests.worker.job_steps import PreparedJob, open_local_artifacts, run_chunks
from tests.worker.random_experiments import RandomExperiment
from tests.worker.specs import ITALY, steer


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma2", "gpt2"])
def test_different_jobs_in_one_batch_match_the_reference(
    family, create_lab, reference_model, tiny_model, home, device
):
    lab, artifacts = create_lab(), open_local_artifacts(home)
    model = load_model(tiny_model(family), device=device, dtype="float32", compile=False)
    experiments = [
        RandomExperiment(reference_model(family), f"together {family} {i}", lab.upload)
        for i in range(6)
    ]
    requests = [sx.Experiment.parse(experiment.spec) for experiment in experiments]
    jobs = [PreparedJob(model, "experiment", request, artifacts) for request in requests]
    forward_passes = []
    model.adapter.blocks[0].register_forward_pre_hook(lambda *_: forward_passes.append(None))
    for job in jobs:
        job.run()
    separate_pass_count = len(forward_passes)
    forward_passes.clear()

    chunks = [chunk for job in jobs for chunk in job.chunks]
    partial_results = iter(run_chunks(model, "experiment", chunks, artifacts))

    assert len(forward_passes) < separate_pass_count
    for experiment, job in zip(experiments, jobs, strict=True):
        tables = job.finish(islice(partial_results, len(job.chunks)))
        actual = {
            name: rows
            for name, rows in tables.items()
            if name != "prompts" and not any("artifact" in row for row in rows)
        }
        expected = experiment.expected(actual)
        assert_matches(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_on_two_devices_matches_the_reference(family, reference_model, device):
    """Without a GPU, the second device is the same memory, reached through copies."""
    with sx.local(f"{device},cpu:1", "float32", compile=False) as lab:
        experiment = RandomExperiment(reference_model(family), f"spread {family}", lab.upload)
        result = lab.run(experiment.spec, progress=False)
    assert result.provenance["device"].endswith(",cpu:1")
    actual = get_tables(result)
    assert_matches(actual, experiment.expected(actual))


def test_the_first_blocks_are_placed_on_the_first_device(tiny_model):
    first, *_, last = load_model(tiny_model("llama"), device="cpu,cpu:1").adapter.block_devices
    assert (first, last) == (torch.device("cpu"), torch.device("cpu:1"))


@pytest.mark.parametrize("seed", range(4))
def test_a_job_that_is_sorted_on_disk_matches_the_reference(
    seed, create_lab, reference_model, monkeypatch
):
    monkeypatch.setattr(sorting, "_PARTITION_ROWS", 7)
    lab = create_lab(memory_budget=200_000)
    experiment = RandomExperiment(reference_model("llama"), f"streamed {seed}", lab.upload)
    actual = get_tables(lab.run(experiment.spec, progress=False))
    assert_matches(actual, experiment.expected(actual))


def test_the_external_sorter_loads_one_partition_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "_PARTITION_ROWS", 10)
    with (tmp_path / "scratch").open("w+b") as file:
        sorter = sorting.ExternalSorter(
            file, prompt_count=10, condition_count=10, estimated_rows=100
        )
        for condition in reversed(range(10)):
            sorter.add(pa.table({"prompt": range(10), "condition": [condition] * 10}))
        partitions = [table.to_pydict() for table in sorter.iter_tables()]
    assert partitions == [{"prompt": [i] * 10, "condition": list(range(10))} for i in range(10)]


def test_the_samples_of_one_cell_are_split_to_fit_the_budget(run, create_lab, tiny_model):
    generate = {"kind": "generate", "temperature": 1, "samples": 200, "max_new_tokens": 6}
    measures = [generate, {"kind": "kl", "positions": "all", "continuation": "generate"}]
    arguments = ("llama", [ITALY], [*measures, {"kind": "loss"}], {"steered": [steer()]})
    row_counts = []

    def record_row_count(module, inputs):
        if type(module).__name__ == "LlamaDecoderLayer":
            row_counts.append(math.prod(inputs[0].shape[:2]))

    small_lab = create_lab(memory_budget=2**21)
    small_lab.model(tiny_model("llama"))
    with register_module_forward_pre_hook(record_row_count):
        split_result = run(*arguments, lab=small_lab)
    assert max(row_counts) < 50
    assert_matches(get_tables(split_result), get_tables(run(*arguments)))
