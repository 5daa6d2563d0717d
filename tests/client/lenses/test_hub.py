"""Finding lenses on the hub, against a local server with the layouts of the published ones."""

import json
import re
from hashlib import sha1
from http.server import BaseHTTPRequestHandler

import pytest
import torch

import stereotax as sx
from stereotax.lenses.loading import load_lens
from tests.client.lenses.lens_files import (
    create_published_fields,
    write_torch_file,
    write_tuned_lens,
)
from tests.hub_server import serve_hub

JACOBIAN_REPOSITORY, TUNED_REPOSITORY = "neuronpedia/jacobian-lens", "AlignmentResearch/tuned-lens"


def get_lens_path(model, suffix=""):
    return f"{model.lower()}/jlens/Salesforce-wikitext/{model}_jacobian_lens{suffix}.pt"


class HubHandler(BaseHTTPRequestHandler):
    """Serves the directories `KIND/OWNER/NAME/REVISION`."""

    def do_GET(self):
        root = self.server.root
        tree = re.match(r"/api/(\w+/[^/]+/[^/]+)/tree/([^/?]+)", self.path)
        file = re.match(r"/(spaces/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        if tree and (directory := root / tree[1] / tree[2]).is_dir():
            paths = [
                str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
            ]
            listing = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in paths]
            self.send_reply(200, json.dumps(listing).encode())
        elif file and (path := root.joinpath(file[1] or "models", *file.groups()[1:])).is_file():
            data, commit = path.read_bytes(), sha1(file[3].encode()).hexdigest()
            self.send_reply(200, data, {"ETag": sha1(data).hexdigest(), "X-Repo-Commit": commit})
        else:
            self.send_reply(404, b"", {"X-Error-Code": "EntryNotFound" if file else "RepoNotFound"})

    do_HEAD = do_GET

    def send_reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def load_from_hub(tiny_model, tmp_path_factory):
    """`load_from_hub(source, name)` loads a lens for a tiny model with this hub name."""
    root = tmp_path_factory.mktemp("hub")
    for number, file in enumerate(
        [
            f"{JACOBIAN_REPOSITORY}/main/{get_lens_path('Tiny-1B')}",
            f"{JACOBIAN_REPOSITORY}/main/{get_lens_path('Tiny-1B-Instruct')}",
            f"{JACOBIAN_REPOSITORY}/more/{get_lens_path('Tiny-1B')}",
            f"{JACOBIAN_REPOSITORY}/more/{get_lens_path('Tiny-1B', '_n1000')}",
            "someone/one-lens/main/lens.pt",
            f"someone/another-model/main/{get_lens_path('Other')}",
        ],
        start=1,
    ):
        write_torch_file(root / "models", create_published_fields(n_prompts=number), file)
    lenses = root / "spaces" / TUNED_REPOSITORY / "main" / "lens"
    write_tuned_lens(lenses / "tiny", base_model_name_or_path="tiny")
    write_tuned_lens(
        lenses / "maker" / "early", base_model_name_or_path="early", base_model_revision="step1"
    )
    write_tuned_lens(
        lenses / "older", base_model_name_or_path="older", base_model_revision="b" * 40
    )
    with serve_hub(HubHandler, root), sx.local(device="cpu") as lab:
        info = lab.model(tiny_model("llama"))

        def load_from_hub(source, name, filename=None, revision=None):
            model = info.model_copy(update={"name": name, "revision": "a" * 40})
            return load_lens(lab._backend, source, model, filename, revision)

        yield load_from_hub


def test_the_lens_is_found_from_the_models_name(load_from_hub):
    lens = load_from_hub(JACOBIAN_REPOSITORY, "maker/Tiny-1B")
    assert (lens.n_prompts, lens.info.source) == (
        1,
        f"{JACOBIAN_REPOSITORY}/{get_lens_path('Tiny-1B')}",
    )
    assert torch.equal(
        torch.from_numpy(lens.matrices()[2]), create_published_fields()["J"][2].float()
    )
    assert load_from_hub(JACOBIAN_REPOSITORY, "maker/tiny-1b-instruct@v2").n_prompts == 2
    assert (
        load_from_hub(
            JACOBIAN_REPOSITORY, "maker/Tiny-1B", get_lens_path("Tiny-1B", "_n1000"), "more"
        ).n_prompts
        == 4
    )
    assert load_from_hub("someone/one-lens", "maker/Tiny-1B").n_prompts == 5
    assert (
        load_from_hub(TUNED_REPOSITORY, "community/tiny").info.source
        == f"{TUNED_REPOSITORY}/lens/tiny/params.pt"
    )
    assert load_from_hub(f"spaces/{TUNED_REPOSITORY}", "maker/early@step1").info.method == "tuned"


def test_a_lens_tuned_at_another_commit_loads_with_a_warning(load_from_hub):
    with pytest.warns(UserWarning, match="older@b+, not for maker/older at a+; check"):
        assert load_from_hub(TUNED_REPOSITORY, "maker/older").layers == (0, 1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (JACOBIAN_REPOSITORY, "maker/Tiny-2B"),
            'no lens named for "Tiny-2B".*did you mean "Tiny-1B"',
        ),
        (("someone/another-model", "maker/Tiny-1B"), "no lens named for"),
        ((JACOBIAN_REPOSITORY, "maker/Tiny-1B", None, "more"), "several lenses.*_n1000.pt"),
        ((JACOBIAN_REPOSITORY, "maker/Tiny-1B", "lens.pt"), 'has no "lens.pt"'),
        (("someone/nothing", "maker/Tiny-1B"), "the request to the hub failed"),
        (("no/such/directory", "maker/Tiny-1B"), "no such file or directory"),
        (
            (TUNED_REPOSITORY, "maker/tiny-chat", "lens/tiny/params.pt"),
            "tuned for tiny@main, not for",
        ),
        ((TUNED_REPOSITORY, "maker/tiny@step1"), "tuned for tiny@main, not for"),
        ((TUNED_REPOSITORY, "maker/early"), "tuned for early@step1, not for"),
    ],
)
def test_an_ambiguous_or_mismatched_lens_is_refused(load_from_hub, arguments, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        load_from_hub(*arguments)
