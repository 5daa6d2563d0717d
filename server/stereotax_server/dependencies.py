"""FastAPI dependencies: the store, and the authenticated user."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from stereotax_schemas.errors import Forbidden, Unauthorized
from stereotax_schemas.version import VERSION_HEADER, check_version
from stereotax_store.redis.store import Store
from stereotax_store.redis.users import UserRepository


async def _get_store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


StoreDep = Annotated[Store, Depends(_get_store)]


def authenticate(
    request: Request,
    store: StoreDep,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str:
    """Return the name of the bearer token's user. Also checks the client's version."""
    if bearer is None:
        raise Unauthorized('send the header "Authorization: Bearer TOKEN"')
    user = UserRepository(store).authenticate(bearer.credentials)
    if user is None:
        raise Unauthorized("this service does not know that token; ask its admin for one")
    if version := request.headers.get(VERSION_HEADER):
        check_version(version, "the client", "the server")
    return user


CurrentUser = Annotated[str, Depends(authenticate)]


def check_admin(store: StoreDep, user: CurrentUser) -> str:
    if not UserRepository(store).get(user).admin:
        raise Forbidden(f'only an admin may do that, and "{user}" is not one')
    return user


CurrentAdmin = Annotated[str, Depends(check_admin)]
