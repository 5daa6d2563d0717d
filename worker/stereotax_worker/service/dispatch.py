"""Decides what a worker computes next: one large task, or many small jobs in one batch.

Each lease starts a *group*: a generator of activities, such as preparing one job or running a
batch. The dispatcher keeps a stack of groups and resumes the top one's activity for about a second
at a time. In between it checks for a cancel, and pushes a group for any small job that is waiting:

    stack: [slice 7 of job A (suspended), batch of small jobs B, C (running)]
"""

import logging
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from stereotax_schemas.errors import JobCancelled
from stereotax_store.blobs.blob_store import StoreError
from stereotax_store.redis.scheduler import Lease, Scheduler
from stereotax_store.redis.store import Store
from stereotax_worker.jobs.driver import Execution, StepTimer
from stereotax_worker.jobs.registry import KINDS
from stereotax_worker.jobs.steps import SLICE_SECONDS
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.service.tasks import DeviceFault, SmallJob, Task, raise_if_worker_fault
from stereotax_worker.tensor_ops.resumable import Result, Resumable

log = logging.getLogger("stereotax.worker")

_MAX_STACK_DEPTH = 3
_FAULTS_BEFORE_ISOLATION = 2
"""A task that has lost this many workers is never preempted, so a further fault is its own."""


class _Activity(NamedTuple):
    tasks: Sequence[Task]
    execution: Execution[Any]


_Group = Iterator[_Activity]
_Batch = dict[Task, SmallJob]


class Dispatcher:
    def __init__(
        self, model: LoadedModel, store: Store, scheduler: Scheduler, leases: set[Lease]
    ) -> None:
        """`leases` is kept up to date, for the heartbeat to renew."""
        self.store_problem: str | None = None
        """While it is set, no task is leased."""
        self._model = model
        self._store = store
        self._scheduler = scheduler
        self._leases = leases
        self._max_small_tokens = round(2 * SLICE_SECONDS * model.tokens_per_second)

    def run_next_task(self) -> bool:
        """Return False if no task is waiting. Raises `DeviceFault`."""
        if self.store_problem and self._probe_store():
            return False
        lease = self._scheduler.lease_next_task()
        if lease is None:
            return False
        try:
            self._run_groups(self._generate_group(lease, may_stream=True))
        except DeviceFault as fault:
            # Any leased task may be the cause, so each is retried outside a batch.
            for held_lease in self._leases.copy():
                self._scheduler.record_fault(held_lease, str(fault))
            raise
        except StoreError as error:
            is_outage = self._probe_store()
            for held_lease in self._leases.copy():
                if is_outage:
                    self._scheduler.requeue_task(held_lease)
                else:  # it may recur for this job alone, so the tries are limited
                    self._scheduler.record_fault(held_lease, f"the store failed: {error.strerror}")
        finally:
            self._leases.clear()
        return True

    def _probe_store(self) -> bool:
        """Update `store_problem`, and return whether there is one."""
        problem = None
        try:
            self._store.blobs.check_health()
        except StoreError as error:
            problem = f"cannot use the store: {error.strerror}"
        if bool(problem) != bool(self.store_problem):
            log.warning("this worker %s", problem or "can use the store again")
        self.store_problem = problem
        return bool(problem)

    def _run_groups(self, first_group: _Group) -> None:
        stack: list[tuple[_Group, _Activity]] = []

        def push_next_activity(group: _Group) -> None:
            if activity := next(group, None):
                stack.append((group, activity))

        push_next_activity(first_group)
        try:
            while stack:
                group, activity = stack[-1]
                if activity.execution.resume(SLICE_SECONDS) or self._close_if_cancelled(activity):
                    stack.pop()
                    push_next_activity(group)
                elif lease := self._lease_preempting_job(activity, len(stack)):
                    push_next_activity(self._generate_group(lease, may_stream=False))
        finally:
            for _, activity in reversed(stack):
                activity.execution.close()

    def _close_if_cancelled(self, activity: _Activity) -> bool:
        """A batch of several jobs always runs to its end."""
        task, *other_tasks = activity.tasks
        try:
            if not other_tasks:
                task.poll()
        except JobCancelled as error:
            activity.execution.close()
            task.fail(error)
            return True
        return False

    def _lease_preempting_job(self, activity: _Activity, stack_depth: int) -> Lease | None:
        is_isolated = activity.tasks[0].lease.fault_count >= _FAULTS_BEFORE_ISOLATION
        if is_isolated or stack_depth >= _MAX_STACK_DEPTH:
            return None
        return self._scheduler.lease_small_job(self._max_small_tokens)

    def _generate_group(self, first_lease: Lease, may_stream: bool) -> _Group:
        """Run the task. If it is a small job, lease others to run with it, up to one slice."""
        start, forecast_seconds = time.monotonic(), 0.0
        batches_by_kind: defaultdict[str, _Batch] = defaultdict(dict)
        lease: Lease | None = first_lease
        while lease:
            self._leases.add(lease)
            if lease.task != "prepare" or lease.token_count > self._max_small_tokens:
                self._scheduler.wake_worker()
            task = Task(lease, self._model, self._store, self._scheduler)
            steps = task.start(may_stream=may_stream and lease is first_lease)
            if small_job := (yield from self._execute([task], steps)):
                batches_by_kind[task.job.record.kind][task] = small_job
                forecast_seconds += small_job.shared_seconds
            else:
                self._leases.remove(lease)
            is_full = time.monotonic() - start + forecast_seconds > SLICE_SECONDS
            if first_lease.fault_count or not batches_by_kind or is_full:
                break
            lease = self._scheduler.lease_small_job(self._max_small_tokens)
        for batch in batches_by_kind.values():
            self._scheduler.wake_worker()  # another worker may take whatever else is waiting
            if not (yield from self._complete_batch(batch)):
                for task, small_job in batch.items():
                    yield from self._complete_batch({task: small_job})

    def _complete_batch(self, batch: _Batch) -> Generator[_Activity, None, bool]:
        """Run and finish small jobs of one kind. Returns False if each must be retried alone."""
        partial_results = yield from self._execute(list(batch), self._run_batch(batch))
        if partial_results is None and len(batch) > 1:
            return False
        remaining_results = iter(partial_results or [])
        for task, small_job in batch.items():
            if partial_results is not None:  # otherwise it has failed or was cancelled
                job_results = list(islice(remaining_results, len(small_job.chunks)))
                yield from self._execute([task], task.finish_small_job(small_job, job_results))
            self._leases.remove(task.lease)
        return True

    def _run_batch(self, batch: _Batch) -> Resumable[list[bytes] | None]:
        """Return a partial result for each chunk, or None after an error."""
        first_task, *other_tasks = batch
        chunks = [chunk.data for small_job in batch.values() for chunk in small_job.chunks]
        artifacts = [task.job.artifacts for task, each in batch.items() for _ in each.chunks]
        steps = KINDS[first_task.job.record.kind].run(self._model, chunks, artifacts)
        timer = StepTimer() if other_tasks else first_task.timer
        try:
            partial_results = yield from timer.measure_task("run", steps)
        except Exception as error:
            raise_if_worker_fault(self._model, error)
            if not other_tasks:
                first_task.fail(error)
            return None
        if other_tasks:
            log.info("jobs %s ran in one batch", " ".join(task.lease.job_id for task in batch))
            _charge_in_proportion(batch, timer.seconds["run"])
        return partial_results

    def _execute(
        self, tasks: Sequence[Task], steps: Resumable[Result]
    ) -> Generator[_Activity, None, Result | None]:
        """Hand `steps` to the dispatcher's loop. Returns their result, or None after a cancel."""
        execution = Execution(self._model, steps)
        yield _Activity(tasks, execution)
        return execution.result


def _charge_in_proportion(batch: _Batch, seconds: float) -> None:
    """Divide a batch's duration among its jobs by their forecasts, or evenly if all are zero."""
    weights = {task: small_job.shared_seconds + 1e-9 for task, small_job in batch.items()}
    total_weight = sum(weights.values())
    for task, weight in weights.items():
        task.timer.seconds["run"] += seconds * weight / total_weight
