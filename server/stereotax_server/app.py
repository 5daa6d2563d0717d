"""The FastAPI app, and the server that runs it."""

import socket

import uvicorn
from fastapi import Depends, FastAPI

from stereotax_schemas.version import VERSION, VERSION_HEADER
from stereotax_server.background import run_background_threads
from stereotax_server.dependencies import authenticate
from stereotax_server.error_handlers import add_error_handlers
from stereotax_server.openapi import ERROR_RESPONSES, add_spec_schemas
from stereotax_server.routes import (
    artifacts,
    health,
    jobs,
    lenses,
    models,
    previews,
    static_files,
    users,
)
from stereotax_store.redis.store import Store

_DESCRIPTION = """
Describe an intervention on a language model as data, and get tables back.

Send the header `Authorization: Bearer TOKEN`. Submit an example to `POST /v1/jobs` with `model` set
to one from `GET /v1/models`, wait with `GET /v1/jobs/{id}?wait=60`, then fetch its tables.
"""


def create_app(store: Store) -> FastAPI:
    app = FastAPI(
        title="Stereotax",
        version=VERSION,
        description=_DESCRIPTION,
        docs_url=None,  # FastAPI's own pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,  # see `error_handlers`
        lifespan=run_background_threads,
    )
    app.state.store = store
    for routes in (jobs, previews, lenses, models, artifacts, users):
        app.include_router(
            routes.router,
            prefix="/v1",
            dependencies=[Depends(authenticate)],
            responses=ERROR_RESPONSES,
        )
    app.include_router(health.router)
    app.include_router(static_files.router)
    add_error_handlers(app)
    add_spec_schemas(app)
    return app


def run_server(store: Store, listener: socket.socket) -> None:
    """Serve on `listener` until SIGINT or SIGTERM."""
    config = uvicorn.Config(
        create_app(store),
        log_level="warning",
        headers=[(VERSION_HEADER, VERSION)],
        timeout_keep_alive=75,  # longer than clients keep a connection, so they close it first
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([listener])
