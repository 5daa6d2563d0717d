"""`stereotax server`: only the HTTP server."""

import socket
from argparse import Namespace

from stereotax.cli.options import get_redis_url, get_store_url
from stereotax.home import SERVICE_DIRECTORY, create_private_directory
from stereotax_server.app import run_server
from stereotax_server.launcher.listener import (
    TOKEN_FILE,
    bind_socket,
    lock_state_directory,
    start_listening,
)
from stereotax_store.blobs.blob_store import use_private_umask
from stereotax_store.redis.store import Store


@use_private_umask()
def start_server(arguments: Namespace) -> None:
    redis = get_redis_url(arguments)
    store = Store(redis, get_store_url(arguments))
    if arguments.listener is not None:
        run_server(store, socket.socket(fileno=arguments.listener))
        return
    directory = create_private_directory(SERVICE_DIRECTORY)
    with (
        lock_state_directory(directory),
        bind_socket(arguments.host, arguments.port) as listener,
        start_listening(listener, store, redis, directory) as address,
    ):
        print(f"Listening at {address.url}. Your token is in {directory / TOKEN_FILE}.", flush=True)
        # The server closes its socket, but the port must stay bound while the address is published.
        run_server(store, listener.dup())
