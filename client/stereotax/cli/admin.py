"""`stereotax jobs`, `stereotax users` and `stereotax limits`, which manage a running service."""

from argparse import Namespace
from collections import Counter
from contextlib import closing

from stereotax.backends.http import Connection, build_path
from stereotax.cli.tables import print_table
from stereotax.progress import format_time_left
from stereotax_schemas.limits import format_size
from stereotax_schemas.records.jobs import JobStatus
from stereotax_schemas.records.users import Limits, NewUser, UserInfo


def manage_jobs(arguments: Namespace) -> None:
    with closing(Connection(arguments.url)) as connection:
        if arguments.action == "cancel":
            jobs = [
                connection.request("POST", build_path("jobs", job, "cancel")).json()
                for job in arguments.ids
            ]
        else:
            query = {"whose": arguments.whose, "limit": arguments.limit}
            jobs = connection.request("GET", "/jobs", params=query).json()
    if jobs:
        statuses = [JobStatus(**fields) for fields in jobs]
        print_table([_format_job(status) for status in statuses])
        for reason, count in Counter(status.waiting_reason for status in statuses).items():
            if reason:
                print(f"{count:,} waiting: {reason}")
    else:
        print("no jobs")


def _format_job(job: JobStatus) -> dict[str, str]:
    return {
        "id": job.id,
        "owner": job.owner,
        "state": job.state,
        "cells": "" if job.cells is None else f"{job.cells_done:,}/{job.cells:,}",
        "place": str(job.place or ""),
        "left": format_time_left(job),
        "submitted": f"{job.created.astimezone():%Y-%m-%d %H:%M}",
        "model": job.model,
    }


def manage_users(arguments: Namespace) -> None:
    with closing(Connection(arguments.url)) as connection:
        if arguments.action == "add":
            new_user = NewUser(name=arguments.name, admin=arguments.admin, renew=arguments.renew)
            print(connection.request("POST", "/users", json=new_user.model_dump()).json()["token"])
        elif arguments.action == "revoke":
            connection.request("POST", build_path("users", arguments.name, "revoke"))
            print(f"{arguments.name}'s token no longer works; their jobs and artifacts are kept")
        else:
            users = connection.request("GET", "/users").json()
            print_table([_format_user(UserInfo(**fields)) for fields in users])


def _format_user(user: UserInfo) -> dict[str, str]:
    return {
        "name": user.name,
        "role": "revoked" if user.revoked else "admin" if user.admin else "user",
        "unfinished": f"{user.unfinished_jobs:,}",
        "stored": format_size(user.stored_bytes),
    }


def manage_limits(arguments: Namespace) -> None:
    options = {
        name: value for name, value in vars(arguments).items() if name in Limits.model_fields
    }
    changes = Limits.parse(options).model_dump(exclude_unset=True)
    with closing(Connection(arguments.url)) as connection:
        if changes:
            connection.request("PATCH", "/limits", json=changes)
        limits = Limits.parse(connection.request("GET", "/limits").json())
        caller = UserInfo(**connection.request("GET", "/me").json())
    days = limits.retention_days
    print(
        f"unfinished jobs  {limits.unfinished_jobs:,} for each user; you have "
        f"{caller.unfinished_jobs:,}\n"
        f"storage          {format_size(limits.stored_bytes)} for each user; you have "
        f"{format_size(caller.stored_bytes)}\n"
        f"upload           {format_size(limits.artifact_bytes)} for each artifact\n"
        f"capture          {format_size(limits.capture_bytes)} for each job\n"
        f"retention        {f'jobs are deleted {days:g} days after they end' if days else 'off'}"
    )
