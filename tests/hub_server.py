"""Points huggingface_hub at a local server."""

from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants


@contextmanager
def serve_hub(handler_class, root):
    """The handler finds the directory `root` as `self.server.root`. The cache is in it too."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.root, url = root, f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr("transformers.utils.hub._hf_api", None)  # it would keep the old endpoint
        patch.setattr(constants, "HF_HUB_CACHE", str(root / "cache"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield
        finally:
            server.shutdown()
