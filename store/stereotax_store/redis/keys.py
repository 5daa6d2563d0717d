"""Every Redis key, as a `str.format` template. The spellings are part of the stored format.

`scheduler.lua` gets each template as a function of its fields: `keys.JOB(job_id)`.
"""

import re

FORMAT = "sx:format"
"""String: the version of the stored format."""
STORE_MARKER = "sx:folder"
"""String: the name of the marker file in the blob store that belongs to this Redis."""

# Jobs

JOB = "sx:job:{job_id}"
"""Hash: the fields of the `JobRecord`, each as JSON."""
JOB_TASKS = "sx:job:{job_id}:todo"
"""List: the tasks that wait for a worker."""
JOB_SLICES = "sx:job:{job_id}:slices"
"""List: each `Slice`, as JSON."""
JOB_SLICE_ATTEMPTS = "sx:job:{job_id}:run_by"
"""Hash: slice index -> the attempt that committed it."""
JOB_MODEL_INFOS = "sx:job:{job_id}:infos"
"""Set: the `ModelInfo` of each worker that committed a task, as JSON."""
JOB_FAULT_COUNTS = "sx:job:{job_id}:faults"
"""Hash: task -> the number of workers that were lost on it."""
JOB_HOLD = "sx:job:{job_id}:held"
"""String: the key of the `HELD_JOBS` set that contains the job."""
OWNER_JOBS = "sx:jobs:{owner}"
"""Sorted set: job ids, by creation time."""
UNFINISHED_JOBS = "sx:live:{owner}"
"""Set: the ids of the jobs that have not ended."""
IDEMPOTENT_JOB = "sx:once:{owner}:{key_hash}"
"""String: the id of the job that was submitted with an idempotency key."""
TEMPORARY_JOBS = "sx:temporary:jobs"
"""Sorted set: job ids, by expiry time."""
JOB_ENDED_CHANNEL = "sx:ended"
"""Pub/sub channel: the id of each job that ends."""

# The scheduler

QUEUED_JOBS = "sx:queued:{model}"
"""Sorted set: the ids of the jobs that have not started, by creation time."""
OWNER_SECONDS = "sx:served:{model}"
"""Sorted set: owners, by the seconds of compute that they have been charged."""
VIRTUAL_TIME = "sx:clock:{model}"
"""String: the `OWNER_SECONDS` score of the owner who was served last."""
READY_JOBS = "sx:ready:{owner}:{model}"
"""List: the ids of the jobs with a waiting task, in round-robin order."""
SHORT_JOBS = "sx:smallest:{owner}:{model}"
"""Sorted set: the `READY_JOBS` without a long forecast; smallest first, then newest."""
ROUND_ROBIN_OWNERS = "sx:jumped:{model}"
"""Set: owners whose previous task came from `SHORT_JOBS`, so whose next is from `READY_JOBS`."""
LEASES = "sx:leases:{model}"
"""Sorted set: `JOB_ID TASK ATTEMPT`, by expiry time."""
UNMET_REQUIREMENTS = "sx:held:{model}"
"""Set: each `Requirement` that a worker did not meet, as JSON."""
HELD_JOBS = "sx:held:{model}:{requirement}"
"""Set: the ids of the jobs that are not scheduled until a worker meets the requirement."""
MODEL_COUNTERS = "sx:totals:{model}"
"""Hash: the number of jobs that ended in each state, `cells`, `seconds`, `faults` and `hangs`."""
WAKEUP_QUEUE = "turns-{model_hash}"
"""The name of an RQ queue, from which RQ derives its own keys."""
WORKERS = "sx:models"
"""Sorted set: each `Registration` as JSON, by the time of its last heartbeat."""

# Users and their storage

USERS = "sx:users"
"""Hash: user name -> `User`, as JSON."""
TOKENS = "sx:tokens"
"""Hash: the SHA-256 of a token -> user name."""
SHARES = "sx:shared:{kind}:{user}"
"""Hash: `OWNER ID` -> `Share`, as JSON, for each job or artifact that the user may read."""
LIMITS = "sx:limits"
"""String: the `LimitOverrides`, as JSON."""
STORED_BYTES = "sx:stored"
"""Hash: owner -> the bytes of their jobs and artifacts."""
RESERVATIONS = "sx:reservations"
"""Hash: a job's id, or a random id for an upload -> its storage reservation, as JSON."""
ARTIFACT_SIZES = "sx:artifacts:{owner}"
"""Hash: artifact id -> bytes."""
TEMPORARY_ARTIFACTS = "sx:temporary:artifacts:{owner}"
"""Sorted set: artifact ids, by expiry time."""
ARTIFACT_REFERENCES = "sx:references:{owner}:{artifact_id}"
"""Set: the ids of the owner's jobs whose specs name that temporary artifact."""


def format_as_lua() -> str:
    """Define the Lua table `keys`, on one line so that a script keeps its line numbers."""
    functions = []
    for name, template in globals().items():
        if name.isupper():
            parameters = ", ".join(re.findall(r"{(\w+)}", template))
            expression = re.sub(r"{(\w+)}", r'" .. \1 .. "', template)
            functions.append(f'{name} = function({parameters}) return "{expression}" end')
    return f"local keys = {{ {', '.join(functions)} }} "
