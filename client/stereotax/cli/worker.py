"""`stereotax worker`: only one worker."""

from argparse import Namespace

from stereotax.cli.options import get_engine_options, get_redis_url, get_store_url
from stereotax_schemas.specs.experiment import normalize_model_name
from stereotax_store.blobs.blob_store import use_private_umask
from stereotax_store.redis.store import Store
from stereotax_worker.loader import load_model
from stereotax_worker.service.rq_worker import ModelWorker


def start_worker(arguments: Namespace) -> None:
    with use_private_umask():
        store = Store(get_redis_url(arguments), get_store_url(arguments))
    # With the user's own umask, since the cache of downloaded models may be shared.
    model = load_model(normalize_model_name(arguments.model), **get_engine_options(arguments))
    with use_private_umask():
        ModelWorker(model, store, arguments.hang_timeout).serve()
