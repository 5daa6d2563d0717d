"""Measures every CUDA target in bfloat16 on random weights, and checks the engine there.

python -m benchmarks.gpu

For each shape, the steps sweeps, fit, rounding and service share one checkpoint and one loaded lab.
The service step needs redis-server. Then `agreement` checks all baselines in float32 in the
first shape, and `tests` runs the engine's tests. After a failure the remaining steps still run.

Other options, such as --peers, --profile or --repeats, go to the sweeps (benchmarks.compare).
"""

import argparse
import gc
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks import compare, fitting
from benchmarks.harness import (
    DTYPES,
    add_compile_option,
    create_scratch_directory,
    load_causal_lm,
    load_labs,
)
from benchmarks.random_model import SHAPES, save_random_model
from benchmarks.report import FailureLog
from benchmarks.rounding import print_floors
from benchmarks.service import compare_service

STEPS = ("sweeps", "fit", "rounding", "service", "agreement", "tests")
SCALES = {
    "qwen3-1.7b": {"steer": 104, "knockout": 72, "patch": 44, "prefix": 64}
    | {"compose": 64, "heads": 8, "lens": 56},
    "qwen3-8b": {"steer": 28, "knockout": 15, "patch": 9, "prefix": 20}
    | {"compose": 18, "heads": 1, "lens": 21},
}
"""For about 2.5 s of the hand-batched hooks, at an estimated 9 and 35 µs a token on an H100."""
LOWEST_FIT_LAYERS = {"qwen3-1.7b": 0, "qwen3-8b": 28}

_FIXED_SIZE_SWEEPS = ("steer:1", "generate:1", "generate:16")
_SWEEP_OPTIONS = (
    "--peers compiled-hooks --batch-tokens 2048 8192 32768 --repeats 5 --repeat-seconds 1.5"
)
_AGREEMENT_OPTIONS = "--repeats 1 --batch-tokens 8192 --loop-cells 1"
_MAX_TEST_PROCESSES = 12


def parse_arguments(argv=None):
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=formatter, allow_abbrev=False
    )
    parser.add_argument("--device", default="cuda")
    add_compile_option(parser)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--steps", nargs="+", default=STEPS, choices=STEPS)
    parser.add_argument(
        "--sweeps",
        nargs="+",
        type=compare.parse_sweep,
        metavar="NAME[:SCALE]",
        help="only these; a name without a scale has each scale of the full run",
    )
    parser.add_argument(
        "--lowest-layer", type=int, help=f"of the lens fit (default: {LOWEST_FIT_LAYERS})"
    )
    parser.add_argument(
        "--dtypes",
        nargs="+",
        default=["bfloat16"],
        choices=DTYPES,
        help="of the rounding floor; each loads and compiles anew (default: bfloat16)",
    )
    parser.add_argument(
        "--checkpoint-directory", type=Path, help="keep the random checkpoints here for later runs"
    )
    arguments, sweep_options = parser.parse_known_args(argv)
    compare.parse_arguments(sweep_options)  # reject a bad option before any model is loaded
    arguments.sweep_options = sweep_options
    return arguments


def select_sweeps(shape, requested=None):
    """(name, scale) pairs: those of the full run, or those that `--sweeps` has `requested`."""
    sweeps = [*SCALES[shape].items(), *map(compare.parse_sweep, _FIXED_SIZE_SWEEPS)]
    if not requested:
        return sweeps
    return [
        pair
        for name, scale in requested
        for pair in ([(name, scale)] if scale else sweeps)
        if pair[0] == name
    ]


class Runner:
    def __init__(self, arguments, scratch_directory):
        self._arguments, self._scratch_directory = arguments, scratch_directory
        self._start_time, self.failures = time.perf_counter(), FailureLog()

    def run(self):
        arguments = self._arguments
        for shape in arguments.shapes:
            for dtype in ("bfloat16", "float32", "float16"):
                if steps := self._select_steps(shape, dtype):
                    with self.failures.catch_errors(f"{shape} in {dtype}"):
                        self._run_model_steps(shape, dtype, steps)
                    torch.compiler.reset()  # the next model's hooks get graphs of their own
                    _release_memory()
        if "tests" in arguments.steps:
            with self._enter_step("tests"):
                _run_tests(arguments.device)

    def _select_steps(self, shape, dtype):
        arguments = self._arguments
        is_applicable = dict.fromkeys(("sweeps", "fit", "service"), dtype == "bfloat16")
        is_applicable["rounding"] = dtype in arguments.dtypes
        # A small bug can pass the tolerance of a 16-bit dtype, but not that of float32.
        is_applicable["agreement"] = dtype == "float32" and shape == arguments.shapes[0]
        return [step for step in STEPS if step in arguments.steps and is_applicable.get(step)]

    def _run_model_steps(self, shape, dtype, steps):
        arguments, failures = self._arguments, self.failures
        self._print_heading(f"{shape} in {dtype}: checkpoint")
        model = self._prepare_checkpoint(shape)
        common = ["--model", shape, "--device", arguments.device, "--dtype", dtype]
        common += ["--compile", arguments.compile]

        def parse_options(*options):
            return compare.parse_arguments([*options, *common])

        self._print_heading(f"{shape} in {dtype}: load")
        labs = load_labs(model, parse_options())
        lab = [*labs.values()][-1]  # the one that `--compile` selects, where a CPU has several
        get_causal_lm = cache(partial(load_causal_lm, model, arguments.device, dtype))
        for step in steps:
            with self._enter_step(f"{shape} in {dtype}: {step}"):
                if step == "sweeps":
                    options = parse_options(*_SWEEP_OPTIONS.split(), *arguments.sweep_options)
                    options.sweeps = select_sweeps(shape, arguments.sweeps)
                    compare.compare_sweeps(options, model, get_causal_lm(), labs, failures)
                elif step == "agreement":
                    options = parse_options(*_AGREEMENT_OPTIONS.split())
                    options.baselines = compare.OPTIONAL_BASELINES
                    options.sweeps = arguments.sweeps or options.sweeps
                    compare.compare_sweeps(options, model, get_causal_lm(), labs, failures)
                elif step == "fit":
                    layer = arguments.lowest_layer
                    case = f"128:{LOWEST_FIT_LAYERS[shape] if layer is None else layer}"
                    options = fitting.parse_arguments([*common, "--cases", case])
                    fitting.compare_fits(
                        options, model, get_causal_lm(), labs, failures, self._scratch_directory
                    )
                elif step == "rounding":
                    print_floors(lab, model)
                else:
                    get_causal_lm.cache_clear()  # the worker loads its own copy of the weights
                    _release_memory()
                    sweeps = [f"steer:{SCALES[shape]['steer']}", "generate:1", "generate:16"]
                    options = parse_options("--sweeps", *sweeps)
                    compare_service(options, model, lab, failures, self._scratch_directory / "run")
        for lab in labs.values():
            lab.close()

    def _prepare_checkpoint(self, shape):
        directory = (self._arguments.checkpoint_directory or self._scratch_directory) / shape
        if not directory.exists():
            # Renamed when complete, so that a later run never loads part of a checkpoint.
            partial_directory = directory.with_name(f"{shape}.partial")
            save_random_model(shape, partial_directory, self._arguments.device)
            partial_directory.rename(directory)
            _release_memory()
        return str(directory.resolve())

    @contextmanager
    def _enter_step(self, label):
        self._print_heading(label)
        with self.failures.catch_errors(label):
            yield

    def _print_heading(self, label):
        print(f"\n## {label} (at {time.perf_counter() - self._start_time:.0f} s)\n", flush=True)


def _release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def _run_tests(device):
    """In several processes, since the tiny models leave the device idle."""
    process_count = min(os.cpu_count() or 1, _MAX_TEST_PROCESSES)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/worker",
        "--ignore=tests/worker/service",
    ]
    command += ["--device", device, "-m", "not real_weights", "-n", str(process_count)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)


def main(argv=None):
    arguments = parse_arguments(argv)
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA device here; on a CPU, run benchmarks.compare")
    with create_scratch_directory() as scratch_directory:
        runner = Runner(arguments, scratch_directory)
        runner.run()
    runner.failures.exit_if_failed()


if __name__ == "__main__":
    main()
