"""A worker in the test's own process, on a real Redis and a real model."""

from dataclasses import replace

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import stereotax as sx
from stereotax.io.frames import read_parquet, to_frame
from stereotax_server.submission import accept_job
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.scheduler import Scheduler
from stereotax_store.redis.workers import WorkerRegistry
from stereotax_worker.loader import load_model
from stereotax_worker.service.dispatch import Dispatcher


class SteppedWorker:
    """Runs one task each time that the test calls `run_next_task`."""

    def __init__(self, store, model_name):
        self.store = store
        self.model = load_model(model_name, device="cpu")
        self.scheduler = Scheduler(store, model_name, lease_seconds=3600)
        self.run_next_task = Dispatcher(self.model, store, self.scheduler, set()).run_next_task
        WorkerRegistry(store).send_heartbeat(self.model.info)

    def run_until_idle(self):
        """Return the number of tasks."""
        return sum(1 for _ in iter(self.run_next_task, False))

    def submit(self, spec, owner="ann"):
        body = sx.Experiment.parse(spec).model_dump_json().encode()
        return accept_job(self.store, owner, "experiment", body).id

    def get_record(self, job):
        return JobRepository(self.store).find(job)

    def read_table(self, job, name="loss"):
        table = JobRepository(self.store).get_files(job).read_table(self.get_record(job), name)
        return to_frame(read_parquet(table))

    def set_flops(self, flops):
        """Replace the device's nominal speed, and so the forecasts of the jobs prepared next."""
        self.model.profile = replace(self.model.profile, flops=flops)


def on_each_forward_pass(callback):
    """A context in which `callback(token_ids)` runs at the start of each forward pass."""

    def hook(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            callback(inputs[0])

    return register_module_forward_pre_hook(hook)
