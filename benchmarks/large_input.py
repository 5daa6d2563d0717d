"""Times refusals of oversized requests, and a one-cell job beside the largest valid ones.

python -m benchmarks.large_input

The model is tiny, so that only the handling of the input counts. Needs Linux, for peak memory.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import create_scratch_directory
from benchmarks.report import print_header, print_row, time_call
from stereotax_schemas.limits import CELLS
from tests.server.harness import PROCESS_COMMANDS, Service
from tests.server.specs import make_small_spec
from tests.server.test_large_files import MIB, read_memory
from tests.tiny import save_tiny_model

_PROBE_INTERVAL_SECONDS = 0.2


def encode_spec(model, **fields):
    return json.dumps(make_small_spec(model, **fields), separators=(",", ":")).encode()


def create_conditions(count):
    edit = {"kind": "steer", "layers": 1, "vector": "v"}
    conditions = [{"name": i, "edits": [edit | {"strength": i}]} for i in range(count)]
    return {"conditions": conditions, "vectors": {"v": {"kind": "random"}}}


def time_refusals(service):
    cases = {
        "1,000,001 prompts": {"prompts": [{"text": "Some words"}] * (CELLS + 1)},
        "4,000,000 prompts": {"prompts": ["Some words"] * (4 * CELLS)},
        "500,001 prompts × 2 conditions": {"prompts": ["a"] * 500_001, **create_conditions(2)},
        "1,000,000 prompts, the last past the context": {
            "prompts": [*["The cat"] * (CELLS - 1), "The cat sat. " * 300]
        },
        "1,000,000 prompts with too many result rows": {
            "prompts": [{"text": "The cat sat on the mat", "answers": {"a": "b"}}] * CELLS,
            "measures": [{"kind": "lens", "positions": "all"}],
        },
        "100 documents past the context": {"prompts": ["The cat sat. " * 18_500] * 100},
    }
    pids = [service.find_child(PROCESS_COMMANDS[part]) for part in ("server", "worker")]
    print_header("Refused", "Body, MiB", "Seconds", "Added memory in any process, MiB")
    for name, fields in cases.items():
        body = encode_spec(service.model, **fields)
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        memory_before = {pid: read_memory(pid, "VmRSS") for pid in pids}
        with service.create_http_client() as http:
            seconds, response = time_call(partial(http.post, "/run", content=body))
        assert response.status_code == 422, response.text
        added_bytes = max(read_memory(pid, "VmHWM") - memory_before[pid] for pid in pids)
        print_row(name, f"{len(body) / MIB:.0f}", f"{seconds:.2f}", f"{added_bytes / MIB:.0f}")


def run_large_job(service, body):
    """Submits `body`, and deletes the job once its first cells are done."""
    with service.create_http_client() as http:
        path = f"/jobs/{http.post('/jobs', content=body).raise_for_status().json()['id']}"
        while not (job := http.get(path, params={"wait": 1}).json())["cells_done"]:
            assert not job["error"], job["error"]
        http.delete(path)


def time_latencies(service):
    cases = {
        "1,000,000 prompts": {"prompts": [f"The {index} is" for index in range(CELLS)]},
        "600,000 conditions": create_conditions(600_000),
    }
    print_header("Beside a valid job of", "Longest wait of a one-cell job, s")
    with service.connect_lab(service.create_user_token()) as lab, ThreadPoolExecutor(1) as executor:
        for name, fields in cases.items():
            large_job = executor.submit(
                run_large_job, service, encode_spec(service.model, **fields)
            )
            latencies = []
            while not large_job.done():
                latencies.append(
                    time_call(partial(lab.run, make_small_spec(service.model), progress=False))[0]
                )
                time.sleep(_PROBE_INTERVAL_SECONDS)
            large_job.result()
            print_row(name, f"{max(latencies):.1f}")


def main():
    with (
        create_scratch_directory() as directory,
        Service(directory, save_tiny_model("llama", directory / "model")) as service,
    ):
        time_refusals(service)
        time_latencies(service)


if __name__ == "__main__":
    main()
