"""How time and memory scale to ten times the size, from building the spec to the DataFrames.

Each size runs in a new process, through `sx.local()`.
"""

import os
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import stereotax as sx
from benchmarks.end_to_end.cases import LONG_PROMPT_TOKENS as LONG
from benchmarks.end_to_end.cases import SHORT_PROMPT_TOKENS as SHORT
from benchmarks.end_to_end.cases import Size, create_experiment, get_texts
from benchmarks.report import print_header, print_row, time_call

MEMORY_BUDGET_BYTES = 2**27
SIZE_PAIRS = {
    "100,000 cells to 1,000,000": (Size(1000, 100, SHORT), Size(10_000, 100, SHORT)),
    "10,000 prompts to 100,000": (Size(10_000, 1, SHORT), Size(100_000, 1, SHORT)),
    "10,000 conditions to 100,000": (Size(1, 10_000, SHORT), Size(1, 100_000, SHORT)),
    "200 tokens to 2,000, 10,000 cells": (Size(10, 1000, LONG // 10), Size(10, 1000, LONG)),
}


def time_scaling(model, home_directory):
    context = get_context("forkserver")  # imports torch once for all processes
    context.set_forkserver_preload([__name__, "stereotax.backends.local"])
    print_header("From", "Seconds", "Added memory, MiB", caption="At ten times the size:")
    for name, sizes in SIZE_PAIRS.items():
        results = []
        for size in sizes:
            with ProcessPoolExecutor(1, context) as pool:
                results.append(pool.submit(_measure_job, model, size, home_directory).result())
        (small_seconds, small_mib), (large_seconds, large_mib) = results
        print_row(
            name,
            f"{small_seconds:.2f} to {large_seconds:.1f} ({large_seconds / small_seconds:.1f}x)",
            f"{small_mib:,.0f} to {large_mib:,.0f} ({large_mib / max(small_mib, 1):.1f}x)",
        )


def _measure_job(model, size, home_directory):
    """The seconds, and the MiB that the job adds to the peak memory of a process with the model."""
    os.environ["STEREOTAX_HOME"] = str(home_directory)
    # oneDNN's kernel cache is bounded, but keeps growing for far longer than these jobs take.
    with sx.local(memory_budget=MEMORY_BUDGET_BYTES, kernels="torch") as lab:

        def run_job(size):
            return dict(lab.run(create_experiment("steer", model, size), progress=False))

        run_job(Size(1, 1, SHORT))
        get_texts(size.prompt_count, size.max_tokens)  # cached, and so not measured
        initial_mib = _get_peak_mib()
        seconds, _ = time_call(lambda: run_job(size))
        return seconds, _get_peak_mib() - initial_mib


def _get_peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
