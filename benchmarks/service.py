"""Times the service: its overhead, its batching of small jobs, and a quick job's latency.

python -m benchmarks.service

`compare_service` is the service step of `benchmarks.gpu`.
"""

import statistics
import time
from functools import partial

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

import stereotax as sx
from benchmarks.cuda_targets import MAX_SERVICE_OVERHEAD, has_targets
from benchmarks.harness import create_scratch_directory, print_model_info, start_service
from benchmarks.report import print_header, print_row, time_call
from benchmarks.sweep_timer import TOLERANCE, compute_difference
from benchmarks.sweeps import SWEEPS, count_cells
from stereotax_server.launcher.redis_process import find_redis_executable
from stereotax_store.redis.store import RedisNotInstalled, Store
from stereotax_store.redis.users import UserRepository, generate_token

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ANSWERS = [{"kind": "answers"}]
_RNG = np.random.default_rng(0)


def compare_service(arguments, model, local_lab, failures, state_directory):
    """Print a row for each of `arguments.sweeps`, which are options of `benchmarks.compare`."""
    try:
        find_redis_executable()
    except RedisNotInstalled as error:
        print(f"\nSKIPPED: the service: {error}", flush=True)
        return
    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    time_sweep = partial(_time_sweep, model=model, repeat_count=arguments.repeats)
    cases = []
    for name, scale in arguments.sweeps:
        with failures.catch_errors(f"{name} in process"):
            sweep = SWEEPS[name].build(config, tokenizer, scale or 1)
            cases.append((name, sweep, *time_sweep(sweep, local_lab)))
    torch.cuda.empty_cache()  # the worker needs the working memory that this process has reserved

    info, start = local_lab.model(model), time.perf_counter()
    worker_options = [f"--device={info.device}", f"--dtype={info.dtype}"]
    worker_options += [f"--kernels={info.kernels}", f"--compile={arguments.compile}"]
    with (
        start_service(state_directory, model, worker_options) as address,
        sx.connect(address.url, address.token) as remote_lab,
    ):
        print_model_info("The service", remote_lab.model(model), time.perf_counter() - start)
        columns = ["Sweep", "Cells", "local()", "Service", "Overhead", "CUDA target", "Difference"]
        print_header(*columns)
        for name, sweep, local_seconds, expected in cases:
            with failures.catch_errors(f"{name} through the service"):
                seconds, actual = time_sweep(sweep, remote_lab)
                difference = compute_difference(actual, expected)
                overhead, target = seconds / local_seconds - 1, f"{MAX_SERVICE_OVERHEAD:.0%}"
                if not difference <= TOLERANCE[info.dtype]:
                    failures.add(f"{name}: the service differs from local() by {difference:.2g}")
                    target += ", WRONG RESULTS"
                elif has_targets(info.device, info.dtype):
                    target += ", met" if overhead <= MAX_SERVICE_OVERHEAD else ", MISSED"
                figures = [f"{local_seconds:.3g} s", f"{seconds:.3g} s", f"{overhead:+.1%}"]
                print_row(name, f"{count_cells(sweep):,}", *figures, target, f"{difference:.0e}")


def _time_sweep(sweep, lab, model, repeat_count):
    """The median seconds after one warm-up run, and the last run's results."""
    _, *runs = (time_call(partial(sweep.run, lab, model)) for _ in range(1 + repeat_count))
    return statistics.median(seconds for seconds, _ in runs), runs[-1][1]


def _create_spec(prompt_count=1, length=32, condition_count=1, positions="all", measures=_ANSWERS):
    """Has new random prompts, so that no two jobs share any state."""
    edit = {"kind": "steer", "layers": 2, "positions": positions, "vector": {"kind": "random"}}
    ids = _RNG.integers(100, 40_000, (prompt_count, length))
    conditions = [
        {"name": i, "edits": [edit | {"strength": i / 9}]} for i in range(condition_count)
    ]
    return {
        "model": MODEL,
        "prompts": [{"token_ids": row, "answers": {"a": [5]}} for row in ids],
        "conditions": conditions,
        "measures": measures,
    }


def _time_job(lab, spec):
    return time_call(lambda: dict(lab.run(spec, progress=False)))[0]


def _time_alternately(remote_lab, local_lab, create_spec, round_count):
    """The median seconds through the service and in process."""
    times = []
    for lab in (remote_lab, local_lab) * round_count:
        time.sleep(0.1)  # until the other lab's threads have stopped spinning
        times.append(_time_job(lab, create_spec()))
    return statistics.median(times[0::2]), statistics.median(times[1::2])


def _run_concurrently(lab, specs):
    for job in [lab.submit(spec) for spec in specs]:
        dict(job.wait(progress=False))


def _measure_max_latencies(busy_lab, other_lab, load_specs):
    """Time one-cell jobs of `other_lab` and of `busy_lab`, while `busy_lab` runs `load_specs`."""
    jobs = [busy_lab.submit(spec) for spec in load_specs]
    latencies = []
    for lab in (other_lab, busy_lab) * 5:
        time.sleep(_RNG.uniform(0.2, 1.2))
        latencies.append(_time_job(lab, _create_spec()))
    assert not all(job.status().ended for job in jobs), "the load ended before the measurement"
    for job in jobs:
        job.cancel()
    return max(latencies[0::2]), max(latencies[1::2])


def _print_overhead(remote_lab):
    time_alternately = partial(_time_alternately, remote_lab, sx.local())
    time_alternately(_create_spec, 3)  # warm-up
    remote, local = time_alternately(_create_spec, 40)
    print(f"One cell: {1000 * remote:.0f} ms, against {1000 * local:.0f} ms in process")
    remote, local = time_alternately(partial(_create_spec, 20, condition_count=30), 3)
    print(f"A sweep: {remote:.2f} s, against {local:.2f} s ({remote / local - 1:+.1%})")


def _print_batching(lab):
    single = min(_time_job(lab, _create_spec(200)) for _ in range(2))
    split, _ = time_call(partial(_run_concurrently, lab, [_create_spec() for _ in range(200)]))
    print(f"200 one-cell jobs: {split:.1f} s, {split / single:.1f}x one job's {single:.1f} s")


def _print_latencies(busy_lab, other_lab):
    generate = [{"kind": "generate", "max_new_tokens": 128, "ignore_eos": True}]
    loads = {
        "200 jobs of 100 cells": [_create_spec(100) for _ in range(200)],
        "a sweep of 200,000 cells": [_create_spec(200, condition_count=1000)],
        "a sweep that generates 128 tokens": [
            _create_spec(200, condition_count=100, measures=generate)
        ],
        "a sweep on 2,000-token prompts": [
            _create_spec(100, length=2000, condition_count=1000, positions="last")
        ],
    }
    for name, specs in loads.items():
        other, same = _measure_max_latencies(busy_lab, other_lab, specs)
        print(f"Behind {name}: another user {other:.1f} s, the same {same:.1f} s")


def main():
    with create_scratch_directory() as directory, start_service(directory, MODEL) as address:
        other_token = generate_token()
        UserRepository(Store(address.redis, str(directory / "files"))).set_token(
            "other", other_token
        )
        lab = sx.connect(address.url, address.token)
        _print_overhead(lab)
        _print_batching(lab)
        _print_latencies(lab, sx.connect(address.url, other_token))


if __name__ == "__main__":
    main()
