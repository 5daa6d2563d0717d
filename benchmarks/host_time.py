"""Measures the host's time for each cell of the steering sweep on a GPU, without a GPU.

python -m benchmarks.host_time

The sweep runs through `sx.local()` on a model with Qwen3-1.7B's depth, in the chunks that CUDA
would get. Blocks, edits and logits are not computed; they take 10 µs for each kernel that they
would launch. Everything else counts as host time, from `lab.run` to the DataFrame.
"""

import argparse
import statistics
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

import stereotax as sx
from benchmarks.harness import create_scratch_directory
from benchmarks.random_model import save_random_model
from benchmarks.report import print_header, print_row
from benchmarks.sweeps import SteerSweep, count_cells
from stereotax_worker.engine.kernels import FUSABLE_FUNCTIONS, Kernels
from stereotax_worker.jobs.registry import KINDS
from stereotax_worker.models.devices import get_device_profile

SIZES = {"hidden_size": 32, "intermediate_size": 96, "head_dim": 2}
WIDTH_DIVISOR = 64
LAUNCH_SECONDS = 1e-5
BLOCK_LAUNCHES, FUNCTION_LAUNCHES = 20, 3


class SimulatedDevice:
    """Notes when the host launches its first and last kernels."""

    first_launch = last_launch = None

    def simulate(self, get_result, launch_count=FUNCTION_LAUNCHES):
        def launch(*arguments):
            start = time.perf_counter()
            while time.perf_counter() < start + launch_count * LAUNCH_SECONDS:
                pass
            self.first_launch, self.last_launch = self.first_launch or start, time.perf_counter()
            return get_result(*arguments)

        return launch


def load_scale_model(directory):
    """A lab, and the name of a model in it that is scheduled as on CUDA."""
    name = save_random_model("qwen3-1.7b", directory / "model", "cpu", **SIZES)
    lab = sx.local("cpu", "float32", memory_budget=24 * 2**30, kernels="torch")
    info, model = lab.model(name), lab._backend._models[name]
    profile = get_device_profile(torch.device("cuda"), torch.bfloat16)
    # The unembedding dominates a narrow model's arithmetic, and shrinks with the width alone.
    model.profile = replace(profile, flops=profile.flops / WIDTH_DIVISOR)
    model.info = info.model_copy(update={"device": "cuda"})
    return lab, name


def measure_host_seconds(sweep, lab, name):
    """Before the first launch, after the last, and in total."""
    steps, model, device = KINDS["experiment"], lab._backend._models[name], SimulatedDevice()
    logits, start_times = torch.zeros(model.info.vocab_size), []
    compute_logits = device.simulate(lambda states, _: logits.expand(len(states), -1))
    run_block = device.simulate(lambda hidden_states, *_: hidden_states, BLOCK_LAUNCHES)
    run_function = device.simulate(lambda _, rows, *__: torch.zeros(len(rows)))
    functions = {entry.function: run_function for entry in FUSABLE_FUNCTIONS}
    model.kernels = Kernels(functions, [run_block] * model.info.n_layers)

    def run_and_wait(*arguments):
        results = yield from steps.run(*arguments)
        yield SimpleNamespace(query=lambda: False)  # a pending CUDA event, so other work goes on
        return results

    def run_job(*arguments, **options):
        start_times.append(time.perf_counter())
        return lab.run(*arguments, **options)

    with (
        patch.dict(KINDS, experiment=replace(steps, run=run_and_wait)),
        patch.object(model.adapter, "compute_logits", compute_logits),
    ):
        sweep.run(SimpleNamespace(run=run_job), name)
        (start,), stop = start_times, time.perf_counter()
    return device.first_launch - start, stop - device.last_launch, stop - start


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=int, default=105, help="480 cells for each (default: 105)")
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args(argv)
    with create_scratch_directory() as directory:
        lab, name = load_scale_model(directory)
        config = lab._backend._models[name].adapter.config
        sweep = SteerSweep.build(config, AutoTokenizer.from_pretrained(name), arguments.scale)
        runs = [measure_host_seconds(sweep, lab, name) for _ in range(arguments.repeats)]
    before, after, total = map(statistics.median, zip(*runs, strict=True))
    seconds, cell_count = (before, after, before + after, total), count_cells(sweep)
    columns = "Cells", "Before the first launch", "After the last", "Cannot overlap", "All"
    print_header(*columns, caption="Median host time for each cell, in µs.")
    print_row(f"{cell_count:,}", *(f"{1e6 * value / cell_count:.2f}" for value in seconds))


if __name__ == "__main__":
    main()
