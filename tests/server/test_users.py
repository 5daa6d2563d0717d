"""Adding and revoking users, and what an admin may and may not do."""

from uuid import uuid4

import pytest

import stereotax as sx
from stereotax.cli.main import main
from stereotax_server.launcher.address import find_address
from stereotax_server.launcher.supervisor import Supervisor
from tests.server.harness import STEREOTAX, TIMEOUT_SECONDS
from tests.server.service_user import VECTORS
from tests.server.specs import make_small_spec


def find_row(name, listing):
    (row,) = (line.split() for line in listing.splitlines() if line.startswith(name))
    return row[1:]


def test_add_prints_only_a_token_which_is_not_stored(service, create_user, model):
    admin, name = create_user(admin=True), uuid4().hex
    (token,) = admin.run_cli("users", "add", name).splitlines()
    with service.connect_lab(token) as lab:
        assert lab.job(lab.run(make_small_spec(model)).id).status().owner == name
    assert find_row(name, admin.run_cli("users", "list"))[:2] == ["user", "0"]
    aof_contents = b"".join(
        path.read_bytes() for path in service.state_directory.glob("redis/**/*.aof")
    )
    assert (
        name.encode() in aof_contents
        and token.encode() not in aof_contents + service.read_log().encode()
    )


def test_a_revoked_users_data_is_kept_for_them_alone(service, create_user, model):
    admin, user = create_user(admin=True), create_user(admin=True)
    job, artifact = user.lab.run(make_small_spec(model)).id, user.lab.upload(VECTORS)
    admin.run_cli("users", "revoke", user.name)
    with pytest.raises(sx.Unauthorized):
        user.lab.jobs()
    assert find_row(user.name, admin.run_cli("users", "list"))[0] == "revoked"
    assert "is taken" in admin.run_cli("users", "add", user.name, exit_code=1)
    with service.connect_lab(admin.run_cli("users", "add", user.name, "--renew")) as lab:
        assert len(lab.job(job).wait()["loss"]) == 1
        assert [info.id for info in lab.artifacts()] == [artifact]
    assert find_row(user.name, admin.run_cli("users", "list"))[0] == "user"
    assert user.http.get("/me").status_code == 401


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "../up"], "lower-case letters"),
        (["add", "\x1b[2J"], r"'\x1b[2J'"),
        (["add", "owner", "--renew"], "runs the service"),
        (["add", "nobody", "--renew"], "no user 'nobody'"),
        (["revoke", "owner"], "runs the service"),
        (["revoke", "nobody"], "no user 'nobody'"),
    ],
)
def test_an_invalid_name_is_refused(create_user, arguments, message):
    assert message in create_user(admin=True).run_cli("users", *arguments, exit_code=1)


def test_only_admins_manage_users_and_limits(create_user):
    user, other = create_user(), create_user()
    for arguments in [
        ("users", "list"),
        ("users", "add", "newcomer"),
        ("users", "revoke", other.name),
        ("jobs", "--all"),
        ("limits", "--jobs", "5"),
    ]:
        assert "only an admin" in user.run_cli(*arguments, exit_code=1)
    assert user.http.get("/users").status_code == 403


def test_an_admin_sees_the_queue_and_cancels(service, create_user, model):
    admin, user, other = create_user(admin=True), create_user(), create_user()
    done_job = user.lab.run(make_small_spec(model)).id
    with service.pause_worker():
        job = user.lab.submit(make_small_spec(model))
        expected_row = [user.name, "queued", "-", str(job.status().place), "-"]
        for listing in (admin.run_cli("jobs", "--all"), user.run_cli("jobs")):
            assert find_row(job.id, listing)[:5] == expected_row
        assert done_job not in admin.run_cli("jobs", "--all")
        assert find_row(done_job, user.run_cli("jobs"))[1:3] == ["done", "1/1"]
        assert admin.run_cli("jobs") == "no jobs\n"
        assert "no job" in other.run_cli("jobs", "cancel", job.id, exit_code=1)
        assert find_row(job.id, admin.run_cli("jobs", "cancel", job.id))[1] == "cancelled"
    with pytest.raises(sx.JobCancelled):
        job.wait()


def test_an_admin_cannot_read_other_users_data(create_user, model):
    admin, user = create_user(admin=True), create_user()
    done_job, artifact = user.lab.run(make_small_spec(model)).id, user.lab.upload(VECTORS)
    for route in ("", "/result", "/spec", "/tables/loss", "/shares"):
        assert admin.http.get(f"/jobs/{done_job}{route}").status_code == 404
    assert admin.http.put(f"/jobs/{done_job}/shares/{admin.name}").status_code == 404
    assert admin.http.delete(f"/jobs/{done_job}").status_code == 404
    assert admin.http.get(f"/artifacts/{artifact}").status_code == 404
    failed_job = user.lab.submit(
        make_small_spec(model, measures=[{"kind": "lens", "positions": 40}])
    )
    with pytest.raises(sx.InvalidSpec):
        failed_job.wait(TIMEOUT_SECONDS)
    for job in (done_job, failed_job.id):
        status = admin.http.post(f"/jobs/{job}/cancel").json()
        assert (status["error"], status["tables"]) == (None, [])


def test_a_standalone_server_creates_the_first_admin(redis_url, home, tmp_path, capsys):
    store_options = ["--redis", redis_url, "--store", str(tmp_path / "files")]
    with Supervisor() as supervisor:
        supervisor.start("server", [*STEREOTAX, "server", "--port=0", *store_options])
        supervisor.wait_until(lambda: find_address(home / "service"))
        assert main(["users", "add", "deputy", "--admin"]) == main(["users", "list"]) == 0
    listing = capsys.readouterr().out
    assert find_row("deputy", listing)[0] == find_row("owner", listing)[0] == "admin"
