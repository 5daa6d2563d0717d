"""`stereotax serve`: Redis, the server and the workers, under one supervisor."""

import signal
from argparse import Namespace
from contextlib import suppress

from stereotax.cli.options import get_engine_flags, get_store_url
from stereotax.home import SERVICE_DIRECTORY, create_private_directory
from stereotax_server.launcher.launch import launch_service
from stereotax_server.launcher.listener import TOKEN_FILE


def run_service(arguments: Namespace) -> None:
    directory = create_private_directory(SERVICE_DIRECTORY)
    print(f"Loading {', '.join(arguments.models)} ...", flush=True)
    service = launch_service(
        directory,
        arguments.models,
        host=arguments.host,
        port=arguments.port,
        files=get_store_url(arguments),
        redis=arguments.redis,
        worker_options=get_engine_flags(arguments),
        hang_timeout=arguments.hang_timeout,
    )
    with service as address, suppress(KeyboardInterrupt):
        print(
            f"Stereotax is ready at {address.url}\n"
            f"Open that in a browser, and sign in with the token in {directory / TOKEN_FILE}\n"
            "In Python, stereotax.connect() finds both. "
            "Ctrl-C stops it.",
            flush=True,
        )
        while True:
            signal.pause()
