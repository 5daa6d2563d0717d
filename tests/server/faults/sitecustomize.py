"""Injects faults into a worker. The harness puts this directory on the service's PYTHONPATH.

- While the file FAULT_FILE exists, a forward pass over the token FAULT_TOKEN meets the fault that
  the file names: `bug`, `assert`, `hang` (a sleep), `spin` (a loop that uses the CPU), `gil` (a
  sleep that holds the GIL) or `compile` (a wait for a child process that uses the CPU).
- FAULT_FLOPS, unless it is 0, replaces the device's nominal speed.
- Each slice that the worker starts is logged to FAULT_FILE with the suffix `.slices`.
"""

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

if "worker" in sys.orig_argv:
    import torch

    from stereotax_worker import loader
    from stereotax_worker.jobs.stored_job import StoredJob

    fault_file = Path(os.environ["FAULT_FILE"])
    marked_token = int(os.environ["FAULT_TOKEN"])
    has_device_fault = False

    def inject_fault(module, inputs):
        global has_device_fault
        is_embedding = isinstance(module, torch.nn.Embedding)
        if is_embedding and fault_file.exists() and marked_token in inputs[0]:
            fault = fault_file.read_text()
            fault_file.with_suffix(".reached").touch()
            if fault == "bug":
                raise ZeroDivisionError("injected by the test")
            has_device_fault = fault == "assert"
            while fault == "hang" and fault_file.exists():
                time.sleep(0.01)
            while fault == "spin" and fault_file.exists():
                pass
            if fault == "gil":
                ctypes.PyDLL(None).sleep(3600)
            if fault == "compile":
                subprocess.check_call(["sh", "-c", 'while [ -e "$0" ]; do :; done', fault_file])
        if has_device_fault:  # as on CUDA, every later operation in this process fails
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    def log_and_run_slice(job, index, run_slice=StoredJob.run_slice):
        with fault_file.with_suffix(".slices").open("a") as log:
            log.write(f"{job.record.id} {os.getpid()} {index}\n")
        return run_slice(job, index)

    if flops := float(os.environ["FAULT_FLOPS"]):
        get_real_profile = loader.get_device_profile
        loader.get_device_profile = lambda *device: replace(get_real_profile(*device), flops=flops)
    StoredJob.run_slice = log_and_run_slice
    torch.nn.modules.module.register_module_forward_pre_hook(inject_fault)
