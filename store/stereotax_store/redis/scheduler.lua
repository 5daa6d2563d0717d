-- Every change to a job's state and to the scheduler's queues. Each operation is atomic.
--
-- A job's tasks are "prepare", then its slices by index, then "finish". Until it is committed, a
-- task is either in its job's task list or leased, so unfinished work is never lost.
--
-- The table `keys` is generated from keys.py, which describes each key.

local MAX_SHORT_JOB_SECONDS = 5

local call, encode, decode = redis.call, cjson.encode, cjson.decode
local time = call("TIME")
local now = string.format("%d.%06d", time[1], time[2])

local function exists(key)
  return call("EXISTS", key) == 1
end

local function load_job(job_id)
  local key = keys.JOB(job_id)
  local fields = call("HMGET", key, "owner", "model", "state", "tokens", "created")
  if not fields[1] then return nil end
  local owner, model, state = decode(fields[1]), decode(fields[2]), decode(fields[3])
  return {
    id = job_id, key = key, owner = owner, model = model, state = state,
    is_unfinished = state == "queued" or state == "running",
    token_count = tonumber(fields[4]), created = tonumber(fields[5]),
    tasks_key = keys.JOB_TASKS(job_id),
    ready_key = keys.READY_JOBS(owner, model),
    short_key = keys.SHORT_JOBS(owner, model),
  }
end

local function set_fields(job, fields)
  for name, value in pairs(fields) do call("HSET", job.key, name, value) end
end

-- `push_command` is LPUSH to go before the owner's other jobs, and RPUSH to go after them.
local function mark_ready(job, push_command)
  if exists(keys.JOB_HOLD(job.id)) then return end
  if not exists(job.ready_key) then
    -- An idle owner earns no credit, or a newcomer would monopolize the worker for that long.
    local virtual_time = call("GET", keys.VIRTUAL_TIME(job.model)) or 0
    call("ZADD", keys.OWNER_SECONDS(job.model), "GT", virtual_time, job.owner)
  end
  call(push_command, job.ready_key, job.id)
  if tonumber(call("HGET", job.key, "forecast")) > MAX_SHORT_JOB_SECONDS then return end
  local size_class = math.floor(math.log(job.token_count + 1) / math.log(4))
  call("ZADD", job.short_key, string.format("%.4f", size_class * 1e10 - job.created), job.id)
end

local function mark_ready_if_has_tasks(job)
  if exists(job.tasks_key) then mark_ready(job, "RPUSH") end
end

local function unmark_ready(job)
  call("LREM", job.ready_key, 1, job.id)
  call("ZREM", job.short_key, job.id)
end

local function add_stored_bytes(job, byte_count)
  call("HINCRBY", job.key, "stored_bytes", string.format("%d", byte_count))
  call("HINCRBY", keys.STORED_BYTES(), job.owner, string.format("%d", byte_count))
end

local function prepend_task(job, task)
  if call("LPUSH", job.tasks_key, task) == 1 then mark_ready(job, "LPUSH") end
end

local function release_hold(job)
  local held_jobs_key = call("GETDEL", keys.JOB_HOLD(job.id))
  if held_jobs_key then call("SREM", held_jobs_key, job.id) end
end

local function delete_tasks(job)
  unmark_ready(job)
  release_hold(job)
  call(
    "DEL", job.tasks_key, keys.JOB_SLICES(job.id), keys.JOB_SLICE_ATTEMPTS(job.id),
    keys.JOB_MODEL_INFOS(job.id), keys.JOB_FAULT_COUNTS(job.id)
  )
end

local function reset_progress(job)
  set_fields(job, { cells = "null", cells_done = 0 })
  set_fields(job, { prepared = "null", forecast = 0, forecast_done = 0 })
end

local function end_job(job, state, fields)
  set_fields(job, fields)
  set_fields(job, { state = encode(state), ended = now })
  delete_tasks(job)
  if job.is_unfinished then call("HINCRBY", keys.MODEL_COUNTERS(job.model), state, 1) end
  call("SREM", keys.UNFINISHED_JOBS(job.owner), job.id)
  call("ZREM", keys.QUEUED_JOBS(job.model), job.id)
  call("PUBLISH", keys.JOB_ENDED_CHANNEL(), job.id)
end

-- Calls `find_job(owner, model)` for each owner, least charged first. Returns the first job that
-- it finds, and its owner's seconds.
local function find_by_fair_share(model, find_job)
  local owner_seconds = call("ZRANGE", keys.OWNER_SECONDS(model), 0, -1, "WITHSCORES")
  for index = 1, #owner_seconds, 2 do
    local job = find_job(owner_seconds[index], model)
    if job then return job, owner_seconds[index + 1] end
  end
end

local function find_next_ready_job(owner, model)
  local job_id = call("LINDEX", keys.READY_JOBS(owner, model), 0)
  return job_id and load_job(job_id)
end

local function find_smallest_short_job(owner, model)
  local job_id = call("ZRANGE", keys.SHORT_JOBS(owner, model), 0, 0)[1]
  return job_id and load_job(job_id)
end

local function list_leases(model)
  return call("ZRANGE", keys.LEASES(model), 0, -1)
end

-- Returns the job's id, the task and the attempt.
local function parse_lease(lease)
  return string.match(lease, "(%S+) (%S+) (%S+)")
end

-- Leases the job's next task, and moves the job to the end of its owner's ready list.
local function lease_task(job, args)
  local task = call("LPOP", job.tasks_key)
  unmark_ready(job)
  mark_ready_if_has_tasks(job)
  if job.state == "queued" then
    set_fields(job, { state = encode("running"), started = now })
    call("ZREM", keys.QUEUED_JOBS(args.model), job.id)
  end
  local lease = job.id .. " " .. task .. " " .. args.attempt
  call("ZADD", keys.LEASES(args.model), now + args.lease_seconds, lease)
  local fault_count = tonumber(call("HGET", keys.JOB_FAULT_COUNTS(job.id), task) or 0)
  return { job.id, task, fault_count, job.token_count }
end

-- Ends `args.lease` and charges `args.seconds`. Returns the job, the task and the attempt, or nil
-- if the lease was lost or the job has ended.
local function end_lease(args)
  local job_id, task, attempt = parse_lease(args.lease)
  local was_leased = call("ZREM", keys.LEASES(args.model), args.lease) == 1
  local job = load_job(job_id)
  if not (was_leased and job) then return nil end
  local total_seconds = decode(call("HGET", job.key, "seconds"))
  for step, seconds in pairs(args.seconds) do
    total_seconds[step] = (total_seconds[step] or 0) + seconds
    call("ZINCRBY", keys.OWNER_SECONDS(args.model), seconds, job.owner)
    call("HINCRBYFLOAT", keys.MODEL_COUNTERS(args.model), "seconds", seconds)
  end
  set_fields(job, { seconds = encode(total_seconds) })
  if job.is_unfinished then return job, task, attempt end
end

-- A job that has not been prepared returns to the state "queued".
local function requeue_task(job, task)
  if task == "prepare" then
    reset_progress(job)
    set_fields(job, { state = encode("queued"), started = "null" })
    call("ZADD", keys.QUEUED_JOBS(job.model), job.created, job.id)
  end
  prepend_task(job, task)
end

local function commit_slice(job, index, attempt)
  call("HSET", keys.JOB_SLICE_ATTEMPTS(job.id), index, attempt)
  local slice = decode(call("LINDEX", keys.JOB_SLICES(job.id), index))
  call("HINCRBY", job.key, "cells_done", slice.cells)
  call("HINCRBYFLOAT", job.key, "forecast_done", slice.seconds)
end

local function enqueue_finish_if_complete(job)
  if call("HLEN", keys.JOB_SLICE_ATTEMPTS(job.id)) == call("LLEN", keys.JOB_SLICES(job.id)) then
    prepend_task(job, "finish")
  end
end

local operations = {}

-- Returns the id of this job or of an earlier one with the same idempotency key, or nil if the
-- owner has `args.max_unfinished` unfinished jobs.
function operations.submit(args)
  local has_key = args.idempotent_job_key ~= ""
  local earlier_id = has_key and call("GET", args.idempotent_job_key)
  if earlier_id then return earlier_id end
  local owner = decode(args.fields.owner)
  if call("SCARD", keys.UNFINISHED_JOBS(owner)) >= args.max_unfinished then return nil end
  if has_key then call("SET", args.idempotent_job_key, args.job_id) end
  args.fields.created, args.fields.once = now, encode(args.idempotent_job_key)
  set_fields({ key = keys.JOB(args.job_id) }, args.fields)
  local job = load_job(args.job_id)
  add_stored_bytes(job, args.byte_count)
  call("SADD", keys.UNFINISHED_JOBS(owner), job.id)
  call("ZADD", keys.OWNER_JOBS(owner), now, job.id)
  call("ZADD", keys.QUEUED_JOBS(job.model), now, job.id)
  call("RPUSH", job.tasks_key, "prepare")
  mark_ready(job, "RPUSH")
  return job.id
end

function operations.cancel(args)
  local job = load_job(args.job_id)
  if job and job.is_unfinished then end_job(job, "cancelled", {}) end
end

function operations.delete(args)
  local job = load_job(args.job_id)
  if not job then return end
  end_job(job, "cancelled", {})
  add_stored_bytes(job, -call("HGET", job.key, "stored_bytes"))
  call("ZREM", keys.OWNER_JOBS(job.owner), job.id)
  local idempotent_job_key = decode(call("HGET", job.key, "once"))
  call("DEL", job.key, idempotent_job_key)
end

function operations.has_ready_job(args)
  return find_by_fair_share(args.model, find_next_ready_job) ~= nil
end

-- An owner's tasks alternate between their smallest short job and a round robin of all their jobs.
function operations.lease_next_task(args)
  local job, owner_seconds = find_by_fair_share(args.model, find_next_ready_job)
  if not job then return nil end
  call("SET", keys.VIRTUAL_TIME(args.model), owner_seconds)
  if call("SREM", keys.ROUND_ROBIN_OWNERS(args.model), job.owner) == 0 then
    call("SADD", keys.ROUND_ROBIN_OWNERS(args.model), job.owner)
    job = find_smallest_short_job(job.owner, args.model) or job
  end
  return lease_task(job, args)
end

-- A small job that has not started, to run in one batch with others.
function operations.lease_small_job(args)
  local job = find_by_fair_share(args.model, function(owner, model)
    local job = find_smallest_short_job(owner, model)
    return job and job.state == "queued" and job.token_count <= args.max_tokens
      and not exists(keys.JOB_FAULT_COUNTS(job.id)) and job
  end)
  if not job then return nil end
  -- Time is charged only once the batch has run. This nominal charge makes tied owners alternate.
  call("ZINCRBY", keys.OWNER_SECONDS(args.model), 1e-6, job.owner)
  return lease_task(job, args)
end

function operations.renew_leases(args)
  for _, lease in ipairs(args.leases) do
    call("ZADD", keys.LEASES(args.model), "XX", now + args.lease_seconds, lease)
  end
end

function operations.list_expired_leases(args)
  return call("ZRANGE", keys.LEASES(args.model), "-inf", now, "BYSCORE")
end

-- The progress of a job that is streamed under its "prepare" lease.
function operations.report_progress(args)
  local job = load_job(args.job_id)
  if job and job.is_unfinished and call("ZSCORE", keys.LEASES(args.model), args.lease) then
    set_fields(job, args.fields)
  end
end

-- This attempt computed the first `args.completed_count` slices while it streamed the job.
function operations.commit_prepare(args)
  local job, _, attempt = end_lease(args)
  if not job then return false end
  reset_progress(job)
  call("SADD", keys.JOB_MODEL_INFOS(job.id), args.model_info)
  local cell_count, forecast_seconds = 0, 0
  for number, slice in ipairs(args.slices) do
    call("RPUSH", keys.JOB_SLICES(job.id), encode(slice))
    if number <= args.completed_count then
      commit_slice(job, number - 1, attempt)
    else
      call("RPUSH", job.tasks_key, number - 1)
    end
    cell_count, forecast_seconds = cell_count + slice.cells, forecast_seconds + slice.seconds
  end
  -- The estimate of the remaining time takes `prepared` as the time at which running began.
  local run_start_time = string.format("%.6f", now - (args.seconds.run or 0))
  set_fields(job, { prepared_by = encode(attempt), prepared = run_start_time })
  set_fields(job, { cells = cell_count, forecast = forecast_seconds })
  if #args.slices > args.completed_count then mark_ready(job, "LPUSH") end
  enqueue_finish_if_complete(job)
  return true
end

function operations.commit_slice(args)
  local job, task, attempt = end_lease(args)
  if not job then return false end
  call("SADD", keys.JOB_MODEL_INFOS(job.id), args.model_info)
  commit_slice(job, task, attempt)
  enqueue_finish_if_complete(job)
  return true
end

function operations.end_job(args)
  local job = end_lease(args)
  if not job then return false end
  end_job(job, args.state, args.fields)
  add_stored_bytes(job, args.byte_count)
  call("HINCRBY", keys.MODEL_COUNTERS(args.model), "cells", call("HGET", job.key, "cells_done"))
  return true
end

-- Discards the job's slices, and revokes its other leases so that none of them can be committed.
function operations.restart_job(args)
  local job = end_lease(args)
  if not job then return false end
  for _, lease in ipairs(list_leases(args.model)) do
    if parse_lease(lease) == job.id then call("ZREM", keys.LEASES(args.model), lease) end
  end
  delete_tasks(job)
  reset_progress(job)
  prepend_task(job, "prepare")
  return true
end

-- The worker cannot compute this task, and the job is not at fault. With `args.requirement`, no
-- task of the job is leased until `release_held_jobs` is called with it.
function operations.requeue_task(args)
  local job, task = end_lease(args)
  if not job then return false end
  if args.requirement ~= "" then
    local held_jobs_key = keys.HELD_JOBS(args.model, args.requirement)
    unmark_ready(job)
    call("SET", keys.JOB_HOLD(job.id), held_jobs_key)
    call("SADD", held_jobs_key, job.id)
    call("SADD", keys.UNMET_REQUIREMENTS(args.model), args.requirement)
  end
  requeue_task(job, task)
  return true
end

function operations.release_held_jobs(args)
  local jobs = {}
  for index, job_id in ipairs(call("SMEMBERS", keys.HELD_JOBS(args.model, args.requirement))) do
    jobs[index] = load_job(job_id)
  end
  table.sort(jobs, function(first, second) return first.created < second.created end)
  for _, job in ipairs(jobs) do
    release_hold(job)
    mark_ready_if_has_tasks(job)
  end
  call("SREM", keys.UNMET_REQUIREMENTS(args.model), args.requirement)
end

-- The worker was lost on this task. Retries it, or fails the job after `args.max_faults`.
function operations.record_fault(args)
  if args.only_if_expired then
    local expiry_time = call("ZSCORE", keys.LEASES(args.model), args.lease)
    if not expiry_time or tonumber(expiry_time) > tonumber(now) then return false end
  end
  local job, task = end_lease(args)
  if not job then return false end
  call("HINCRBY", keys.MODEL_COUNTERS(args.model), "faults", 1)
  if task == "prepare" then reset_progress(job) end
  -- Without a penalty, an owner whose jobs keep crashing workers would always be scheduled first.
  call("ZINCRBY", keys.OWNER_SECONDS(args.model), args.penalty_seconds, job.owner)
  if call("HINCRBY", keys.JOB_FAULT_COUNTS(job.id), task, 1) < args.max_faults then
    prepend_task(job, task)
  else
    end_job(job, "failed", args.failure_fields)
  end
  return true
end

-- Moves the unfinished jobs of `args.old_model`, whose workers have stopped, to `args.model`.
function operations.rename_model(args)
  local old_model = args.old_model
  for _, owner in ipairs(call("ZRANGE", keys.OWNER_SECONDS(old_model), 0, -1)) do
    for _, job_id in ipairs(call("SMEMBERS", keys.UNFINISHED_JOBS(owner))) do
      local job = load_job(job_id)
      if job.model == old_model then
        unmark_ready(job)
        set_fields(job, { model = encode(args.model) })
        job = load_job(job_id)
        if job.state == "queued" then
          call("ZADD", keys.QUEUED_JOBS(args.model), job.created, job_id)
        end
        mark_ready_if_has_tasks(job)
      end
    end
  end
  for _, lease in ipairs(list_leases(old_model)) do
    local job_id, task = parse_lease(lease)
    local job = load_job(job_id)
    if job and job.is_unfinished then requeue_task(job, task) end
  end
  call("DEL", keys.LEASES(old_model), keys.QUEUED_JOBS(old_model), keys.OWNER_SECONDS(old_model))
end

return operations[ARGV[1]](decode(ARGV[2]))
