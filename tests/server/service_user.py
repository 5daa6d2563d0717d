"""A user of a test's service, with a lab, an HTTP client and the CLI."""

from uuid import uuid4

import numpy as np

from stereotax.cli.main import main
from stereotax_schemas.records.users import NewUser
from stereotax_store.redis.users import UserRepository
from tests.server.specs import make_steered_spec
from tests.tiny import WIDTH

VECTORS = {"v": np.ones(WIDTH, np.float32)}


def make_stored_vector_spec(model, artifact, key="v"):
    return make_steered_spec(model, {"kind": "stored", "artifact": artifact, "key": key})


class ServiceUser:
    def __init__(self, service, admin, stack, monkeypatch, capsys):
        self.name = uuid4().hex
        self.token = UserRepository(service.store).add(NewUser(name=self.name, admin=admin))
        self.lab = stack.enter_context(service.connect_lab(self.token))
        self.http = stack.enter_context(service.create_http_client(self.token))
        self._monkeypatch, self._capsys = monkeypatch, capsys
        monkeypatch.setenv("STEREOTAX_URL", service.address.url)

    def get_stored_bytes(self):
        return self.http.get("/me").json()["stored_bytes"]

    def run_cli(self, *arguments, exit_code=0):
        """Return its stdout, or its stderr if `exit_code` is not 0."""
        self._monkeypatch.setenv("STEREOTAX_TOKEN", self.token)
        self._capsys.readouterr()
        actual_exit_code, output = main(arguments), self._capsys.readouterr()
        assert actual_exit_code == exit_code, output
        return output.err if exit_code else output.out
