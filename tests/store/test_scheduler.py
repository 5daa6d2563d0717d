"""Fair sharing and leases, on a real Redis and with no model."""

import pytest

import stereotax as sx
from stereotax_store.records import JobOutcome, JobRecord, Slice
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.scheduler import MAX_FAULTS, Scheduler

SHAPE_FIELDS = ("n_layers", "width", "n_heads", "n_kv_heads", "head_dim", "n_neurons", "vocab_size")
INFO = sx.ModelInfo(
    **dict.fromkeys(("name", "family", "revision", "dtype", "device", "kernels"), "m"),
    **dict.fromkeys(SHAPE_FIELDS, 1),
    context=1,
    chat=False,
    versions={},
)


@pytest.fixture
def scheduler(store):
    return Scheduler(store, "m", lease_seconds=3600)


def submit_job(store, owner):
    return JobRepository(store).submit(JobRecord.create(owner, "experiment", INFO), b"{}").id


def run_tasks(scheduler, task_count, slice_count=50, get_seconds=lambda job: 1.0):
    """Commit up to `task_count` tasks, and return the job id of each."""
    jobs = []
    while len(jobs) < task_count and (lease := scheduler.lease_next_task()):
        jobs.append(lease.job_id)
        step_seconds = {"run": get_seconds(lease.job_id)}
        if lease.task == "prepare":
            assert scheduler.commit_prepare(
                lease, step_seconds, [Slice(2, 1.0)] * slice_count, INFO
            )
        elif lease.task == "finish":
            outcome = JobOutcome.from_tables(lease.attempt, {"loss": 100}, INFO, 2 * slice_count)
            assert scheduler.end_job(lease, step_seconds, outcome)
        else:
            assert scheduler.commit_slice(lease, step_seconds, INFO)
    return jobs


def test_users_share_compute_time_not_tasks(store, scheduler):
    slow_job, fast_job = submit_job(store, "ann"), submit_job(store, "bob")
    order = run_tasks(scheduler, 40, get_seconds=lambda job: 3.0 if job == slow_job else 1.0)
    assert (order.count(slow_job), order.count(fast_job)) == (10, 30)


def test_a_new_user_has_no_credit_for_idle_time(store, scheduler):
    old_job = submit_job(store, "ann")
    run_tasks(scheduler, 20)
    new_job = submit_job(store, "bob")
    order = run_tasks(scheduler, 10)
    assert (order[0], order.count(old_job), order.count(new_job)) == (new_job, 5, 5)


def test_a_users_jobs_run_in_round_robin(store, scheduler):
    jobs = [submit_job(store, "ann") for _ in range(2)]
    order = run_tasks(scheduler, 12)
    assert [order.count(job) for job in jobs] == [6, 6]


@pytest.mark.parametrize("slice_count", [0, 1, 12])
def test_each_task_is_leased_once(store, scheduler, slice_count):
    job = submit_job(store, "ann")
    assert len(run_tasks(scheduler, 100, slice_count)) == slice_count + 2
    record = JobRepository(store).get_owned("ann", job)
    assert (record.state, record.cells, record.cells_done) == (
        "done",
        2 * slice_count,
        2 * slice_count,
    )


def test_finish_waits_for_every_slice_and_gets_them_in_order(store, scheduler):
    job = submit_job(store, "ann")
    run_tasks(scheduler, 1, slice_count=12)
    leases = [scheduler.lease_next_task() for _ in range(12)]
    for lease in reversed(leases):
        assert scheduler.lease_next_task() is None
        scheduler.commit_slice(lease, {}, INFO)
    assert scheduler.lease_next_task().task == "finish"
    assert scheduler.get_slice_attempts(job) == [lease.attempt for lease in leases]


def test_only_the_attempt_that_holds_the_lease_is_committed(store, scheduler):
    job = submit_job(store, "ann")
    run_tasks(scheduler, 1, slice_count=1)
    expired_lease = Scheduler(store, "m", lease_seconds=-1).lease_next_task()
    scheduler.reclaim_expired_leases()
    retry_lease = scheduler.lease_next_task()
    assert (
        retry_lease.task,
        scheduler.commit_slice(expired_lease, {}, INFO),
        scheduler.commit_slice(retry_lease, {}, INFO),
    ) == (
        expired_lease.task,
        False,
        True,
    )
    assert not scheduler.commit_slice(retry_lease, {}, INFO)
    assert scheduler.get_slice_attempts(job) == [retry_lease.attempt]
    assert JobRepository(store).get_owned("ann", job).cells_done == 2


def test_a_renewed_lease_is_not_reclaimed(store, scheduler):
    submit_job(store, "ann")
    lease = Scheduler(store, "m", lease_seconds=-1).lease_next_task()
    scheduler.renew_leases([lease])
    scheduler.reclaim_expired_leases()
    assert scheduler.lease_next_task() is None
    assert scheduler.commit_prepare(lease, {}, [], INFO)


def test_a_task_that_keeps_losing_workers_fails_its_job(store, scheduler):
    job = submit_job(store, "ann")
    for _ in range(MAX_FAULTS):
        assert Scheduler(store, "m", lease_seconds=-1).lease_next_task().job_id == job
        scheduler.reclaim_expired_leases()
    assert scheduler.lease_next_task() is None
    assert "the worker died" in JobRepository(store).get_owned("ann", job).error.message


def test_a_worker_crash_is_charged_to_the_jobs_owner(store, scheduler):
    for _ in range(20):
        submit_job(store, "ann")
    scheduler.record_fault(scheduler.lease_next_task(), "injected")
    healthy_job = submit_job(store, "bob")
    assert run_tasks(scheduler, 3) == [healthy_job] * 3


def test_equally_charged_users_alternate_in_filling_a_batch(store, scheduler):
    for _ in range(5):
        submit_job(store, "ann")
    single_job = submit_job(store, "bob")
    assert single_job in [scheduler.lease_small_job(10).job_id for _ in range(2)]


def test_a_lost_wakeup_is_enqueued_again(store, scheduler):
    scheduler.wake_worker()
    assert scheduler.wakeup_queue.count == 0
    submit_job(store, "ann")
    for _ in range(2):
        scheduler.wake_worker()
        scheduler.wake_worker()
        assert scheduler.wakeup_queue.count == 1
        scheduler.wakeup_queue.empty()


def test_a_wakeup_job_drops_callbacks(store, scheduler):
    wakeup = scheduler.wakeup_queue.enqueue("turn")
    store.redis.hset(wakeup.key, "success_callback_name", "os.system")
    assert scheduler.wakeup_queue.fetch_job(wakeup.id).success_callback is None
