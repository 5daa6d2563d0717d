"""Lenses through a service: the client, HTTP and the CLI."""

import numpy as np
import pytest

import stereotax as sx
from tests.client.lenses.test_lenses import FIT_OPTIONS, TEXTS
from tests.server.service_user import VECTORS


def make_fit_spec(model, **changes):
    return {"model": model, "texts": TEXTS, "max_tokens": 8, "skip_first": 1} | changes


def test_both_labs_fit_the_same_lens(local, remote, model):
    local_lens, remote_lens = (lab.fit_lens(model, TEXTS, **FIT_OPTIONS) for lab in (local, remote))
    assert local_lens.agreement == pytest.approx(remote_lens.agreement, abs=1e-4)
    assert remote.model(model).revision == remote_lens.info.revision == local_lens.info.revision
    for layer, matrix in local_lens.matrices().items():
        np.testing.assert_allclose(remote_lens.matrices()[layer], matrix, atol=1e-5)
    with pytest.raises(sx.InvalidSpec, match='model: "other" is not served here'):
        remote.model("other")


def test_a_lens_can_be_fitted_and_listed_over_http(http, model):
    key = {"Idempotency-Key": "once"}
    first, repeated = (
        http.post("/lenses", json=make_fit_spec(model), headers=key) for _ in range(2)
    )
    job = first.json()["id"]
    assert (first.status_code, first.json()["kind"], repeated.json()["id"]) == (
        202,
        "lens_fit",
        job,
    )
    assert http.post("/lenses", json=make_fit_spec(model, layers=1), headers=key).status_code == 409
    assert http.get(f"/jobs/{job}", params={"wait": 100}).json()["state"] == "done"
    artifact = http.get(f"/jobs/{job}/tables/lens").json()[0]["artifact"]
    info = http.get(f"/lenses/{artifact}").json()
    assert (info["layers"], info["n_prompts"], info["model"]) == ([0, 1, 2], 3, model)
    (listed,) = http.get("/lenses").json()
    assert (listed["artifact"], listed["info"]) == (artifact, info)
    refused = http.post("/lenses", json=make_fit_spec(model, layers=-1))
    assert refused.status_code == 422 and "last block" in refused.json()["error"]["message"]


def test_the_openapi_example_is_a_valid_fit(service, http):
    paths = http.get(f"{service.address.url}/openapi.json").json()["paths"]
    body = paths["/v1/lenses"]["post"]["requestBody"]["content"]["application/json"]
    assert body["schema"]["$ref"].endswith("/LensFit")
    assert sx.LensFit.parse(body["examples"]["fit"]["value"]).layers == [27, 28]


def test_a_shared_fit_shares_its_lens_until_unshared(create_user, model):
    owner, reader = create_user(), create_user()
    owner.lab.upload(VECTORS)
    job = owner.lab.submit(sx.LensFit(**make_fit_spec(model)))
    lens = owner.lab.lens(job.wait())
    job.share(reader.name)
    assert owner.lab.lenses() == reader.lab.lenses(model, shared=True) == [lens]
    assert reader.lab.lenses() == []
    shared_lens = reader.lab.lens(reader.lab.job(job.id).wait())
    readout = sx.LensReadout(lens=shared_lens, layers=1, top_k=2)
    spec = {"model": model, "prompts": ["a cat"], "measures": [readout]}
    assert reader.lab.run(spec)["lens"].equals(owner.lab.run(spec)["lens"])
    control = shared_lens.permuted_control()
    assert reader.lab.lenses() == [control]

    job.unshare(reader.name)
    assert reader.lab.lenses(shared=True) == []
    assert reader.http.get(f"/lenses/{lens.artifact}").status_code == 404
    owner.lab.share(lens.artifact, reader.name)
    assert reader.lab.lenses(shared=True) == [lens]


def test_the_commands_pass_lenses_by_their_ids(create_user, model, tmp_path):
    user, texts, file = create_user(), tmp_path / "texts.txt", str(tmp_path / "lens.pt")

    def run_lens_command(*arguments, exit_code=0):
        return user.run_cli("lens", *arguments, exit_code=exit_code).strip()

    texts.write_text("\n".join(TEXTS))
    fit_arguments = ("fit", "--model", model, "--max-tokens=8", "--skip-first=1", "--layers=0,1-2")
    own_lens = run_lens_command(*fit_arguments, "--texts", str(texts))
    run_lens_command("save", run_lens_command(*fit_arguments, "--prompts=2"), file)
    merged_lens = run_lens_command(
        "merge", own_lens, run_lens_command("load", file, "--model", model)
    )
    assert (user.lab.lens(merged_lens).n_prompts, user.lab.lens(merged_lens).layers) == (
        5,
        (0, 1, 2),
    )
    control = run_lens_command("control", "random", merged_lens, "--seed=2")
    assert control == user.lab.lens(merged_lens).random_control(2).artifact
    assert len(run_lens_command("list").splitlines()) == 6 and merged_lens in run_lens_command(
        "list", "--model", model
    )
    assert "count twice" in run_lens_command("merge", merged_lens, own_lens, exit_code=1)
    assert "more than the 3 texts" in run_lens_command(
        *fit_arguments, "--texts", str(texts), "--prompts=4", exit_code=1
    )
