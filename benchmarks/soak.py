"""Many users' jobs through a service that keeps being disrupted, checked against `sx.local()`.

    python -m benchmarks.soak [--users 8] [--jobs 1000] [--disruptions 32] [--seed 0]

Jobs come in bursts, and one of `DISRUPTIONS` occurs at a random time in each burst. The next burst
begins when the service has recovered. The model is tiny, and there is one worker, so a lost
worker's slice waits for its restart.
"""

import argparse
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from redis import RedisError

import stereotax as sx
from stereotax_schemas import limits
from stereotax_store.redis import keys
from stereotax_store.redis.jobs import JobRepository
from tests.server.harness import (
    PROCESS_COMMANDS,
    TIMEOUT_SECONDS,
    Service,
    find_free_port,
    wait_until,
)
from tests.server.specs import make_full_spec, make_marked_spec, make_small_spec
from tests.tiny import WORDS, save_tiny_model

PLANNED_FLOPS = 1e9
"""The worker plans for this speed, which splits the tiny model's sweeps into several slices."""
RECOVERY_SECONDS = 30
DISRUPTION_SECONDS = 5
TOLERANCE = 1e-3


def draw_job(rng, model):
    def draw_prompts(count, word_count):
        return [" ".join(rng.choices(WORDS, k=word_count)) for _ in range(count)]

    kind = rng.choices(["cell", "generate", "everything", "sweep"], [60, 15, 15, 10])[0]
    spec = make_small_spec(model, prompts=draw_prompts(1, rng.randint(3, 30)))
    if kind == "generate":
        measures = [{"kind": "generate", "max_new_tokens": 8, "temperature": 1.0, "samples": 2}]
        spec = make_small_spec(model, prompts=draw_prompts(4, 6), measures=measures)
    elif kind == "everything":
        spec = make_full_spec(model)
        spec["vectors"]["ramp"] = {"kind": "random"}
    elif kind == "sweep":
        conditions = sx.sweep(
            lambda dose: sx.Steer(layers=0, vector=sx.Random(), strength=dose / 20), dose=range(20)
        )
        spec = make_small_spec(
            model, prompts=draw_prompts(rng.randint(20, 60), 60), conditions=conditions
        )
    return spec | {"seed": rng.randrange(2**31)}


def is_close(actual, expected):
    if isinstance(expected, list | np.ndarray):
        return len(actual) == len(expected) and all(map(is_close, actual, expected))
    if pd.isna(actual) or pd.isna(expected):
        return pd.isna(actual) and pd.isna(expected)
    return (
        abs(actual - expected) <= TOLERANCE if isinstance(expected, float) else actual == expected
    )


def count_wrong_rows(actual, expected):
    """Rows that differ from the expected row of the same index, or are missing or extra."""
    # An artifact's id is the hash of its bytes, which rounding changes.
    columns = [column for column in expected if column != "artifact"]
    pairs = zip(actual[columns].to_numpy(object), expected[columns].to_numpy(object), strict=False)
    return sum(not is_close(*pair) for pair in pairs) + abs(len(actual) - len(expected))


def check_job(local_lab, spec, submission):
    try:
        result = submission.result().wait(TIMEOUT_SECONDS, progress=False)
    except sx.StereotaxError as error:
        print(f"lost: {error!r}", flush=True)
        return Counter(lost=1)
    counts, expected = Counter(), local_lab.run(spec, progress=False)
    for name in expected:
        counts.update(
            rows=len(expected[name]), wrong=count_wrong_rows(result[name], expected[name])
        )
    return counts


def has_run_again(service, leases):
    """Whether no task of `leases` is still under its old lease or waiting for a new one."""
    with suppress(RedisError), service.store.redis.pipeline() as pipeline:
        pipeline.ping()
        for lease in leases:
            job_id, task, _ = lease.decode().split()
            pipeline.zscore(keys.LEASES.format(model=service.model), lease)
            pipeline.lpos(keys.JOB_TASKS.format(job_id=job_id), task)
        return all(reply is None for reply in pipeline.execute()[1:])


def list_leases(service):
    return service.store.redis.zrange(keys.LEASES.format(model=service.model), 0, -1)


def kill_part(part, service):
    """Returns the seconds until the tasks in flight had run again, if there were any."""
    with service.pause_worker():  # so that the leases read are those that it holds at the kill
        leases, start = list_leases(service), time.monotonic()
        service.kill(part)
    if part == "all":
        service.start()
    wait_until(lambda: has_run_again(service, leases))
    return time.monotonic() - start if leases else None


def hang_worker(service):
    worker_pid = service.find_child(PROCESS_COMMANDS["worker"])
    with service.connect_lab() as lab:
        with service.inject_fault("hang"):
            job = lab.submit(make_marked_spec(service.model))
            wait_until(lambda: worker_pid not in service.list_children())
        job.wait(TIMEOUT_SECONDS, progress=False)


def restart_in_another_dtype(service):
    """Submissions stop meanwhile, or they would be accepted for the other dtype."""
    service.kill("all")
    service.start("--dtype=bfloat16")
    time.sleep(DISRUPTION_SECONDS)
    service.stop()
    service.start()


def unmount_store(service):
    with service.unmount_store():
        time.sleep(DISRUPTION_SECONDS)


def send_oversized_requests(service):
    many_prompts = make_small_spec(service.model, prompts=["a"] * (limits.CELLS + 1))
    long_prompts = make_small_spec(service.model, prompts=["a b " * 60_000] * 100)
    with service.create_http_client() as http:
        assert http.post("/jobs", content=b" " * (limits.SPEC_BYTES + 1)).status_code == 413
        assert http.post("/jobs", json=many_prompts).status_code == 422
        assert http.post("/run", json=long_prompts).status_code == 422


DISRUPTIONS = {
    f"kill -9 of {part}": partial(kill_part, part) for part in (*PROCESS_COMMANDS, "all")
}
DISRUPTIONS |= {
    "hung worker": hang_worker,
    "wrong restart": restart_in_another_dtype,
    "store outage": unmount_store,
    "oversized requests": send_oversized_requests,
}


def run_soak(service, user_count, job_count, disruption_count, rng):
    """Returns the counts, and the longest wait of a task that was in flight at a kill."""
    labs = [service.connect_lab(service.create_user_token()) for _ in range(user_count)]
    names = list(islice(cycle(DISRUPTIONS), disruption_count))
    rng.shuffle(names)
    checks, longest_wait = [], 0.0
    with (
        sx.local(device="cpu") as local_lab,
        ThreadPoolExecutor(user_count) as submitters,
        ThreadPoolExecutor(1) as checker,
    ):
        for index, name in enumerate(names):
            burst = []
            for _ in range(index, job_count, disruption_count):
                spec = draw_job(rng, service.model)
                burst.append(submitters.submit(rng.choice(labs).submit, spec))
                checks.append(checker.submit(check_job, local_lab, spec, burst[-1]))
            if DISRUPTIONS[name] is restart_in_another_dtype:
                wait(burst)
            else:
                time.sleep(rng.uniform(0, 1.5))
            unfinished_count = len(JobRepository(service.store).list_unfinished(job_count, 0))
            print(f"{name}, with {unfinished_count} jobs unfinished", flush=True)
            longest_wait = max(longest_wait, DISRUPTIONS[name](service) or 0)
            with suppress(sx.StereotaxError):  # `check_job` counts it
                burst[-1].result().wait(TIMEOUT_SECONDS, progress=False)
    counts = sum((future.result() for future in checks), Counter())
    accepted = [status for lab in labs for status in lab.jobs(job_count)]
    counts["doubled"] = max(len(accepted) - job_count, 0)
    counts["sliced"] = sum(len(set(service.list_started_slices(job.id))) > 1 for job in accepted)
    return counts, longest_wait


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option, default in {"users": 8, "jobs": 1000, "disruptions": 32, "seed": 0}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    arguments = parser.parse_args()
    if not 1 <= arguments.disruptions <= arguments.jobs:
        parser.error("--disruptions: give at least 1, and no more than --jobs")
    start = time.monotonic()
    with TemporaryDirectory(prefix="stereotax-soak-") as directory:
        os.environ["STEREOTAX_HOME"] = directory  # keeps `sx.local()` out of the user's own
        model = save_tiny_model("llama", Path(directory, "model"))
        options = f"--port={find_free_port()}", f"--hang-timeout={DISRUPTION_SECONDS}"
        with Service(Path(directory), model, *options, flops=PLANNED_FLOPS) as service:
            rng = random.Random(arguments.seed)
            counts, longest_wait = run_soak(
                service, arguments.users, arguments.jobs, arguments.disruptions, rng
            )
    print(
        f"{arguments.users} users, {arguments.jobs} jobs ({counts['sliced']} of several slices), "
        f"{arguments.disruptions} disruptions, {time.monotonic() - start:.0f} s\n"
        f"jobs lost or failed: {counts['lost']}; jobs doubled: {counts['doubled']}\n"
        f"rows wrong, missing or doubled: {counts['wrong']} of {counts['rows']}\n"
        f"longest until a task in flight at a kill ran again: {longest_wait:.1f} s"
    )
    fault_count = counts["lost"] + counts["doubled"] + counts["wrong"]
    return fault_count > 0 or longest_wait > RECOVERY_SECONDS


if __name__ == "__main__":
    raise SystemExit(int(main()))
