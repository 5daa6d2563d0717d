"""Users and their limits, as admins manage them."""

import logging

from fastapi import APIRouter

from stereotax_schemas.records.users import Limits, NewUser, Token, UserInfo
from stereotax_server.dependencies import CurrentAdmin, CurrentUser, StoreDep
from stereotax_server.openapi import describe_json_body
from stereotax_server.request_bodies import RawBody
from stereotax_store.redis.quotas import load_limits, update_limits
from stereotax_store.redis.users import UserRepository

log = logging.getLogger("stereotax.server")

router = APIRouter(tags=["users"])


@router.get("/me")
def get_current_user(store: StoreDep, user: CurrentUser) -> UserInfo:
    """Your token's user, and your usage of the limits."""
    return UserRepository(store).get_info(user)


@router.get("/users")
def list_users(store: StoreDep, admin: CurrentAdmin) -> list[UserInfo]:
    """For admins. Every user, with their usage."""
    users = UserRepository(store)
    return [users.get_info(name) for name in users.list_names()]


@router.post("/users", status_code=201, openapi_extra=describe_json_body(NewUser))
def add_user(store: StoreDep, admin: CurrentAdmin, body: RawBody) -> Token:
    """For admins. A name is never reused; `renew` gives the same user a new token."""
    new_user = NewUser.parse_json(body)
    token = UserRepository(store).add(new_user)
    log.info("%s %s user %s", admin, "renewed" if new_user.renew else "added", new_user.name)
    return Token(token=token)


@router.post("/users/{name}/revoke", status_code=204)
def revoke_user(store: StoreDep, admin: CurrentAdmin, name: str) -> None:
    """For admins. The token stops working; the user's jobs, artifacts and shares stay."""
    UserRepository(store).revoke(name)
    log.info("%s revoked user %s", admin, name)


@router.get("/limits")
def get_limits(store: StoreDep) -> Limits:
    """The limits for each user."""
    return load_limits(store)


@router.patch("/limits", openapi_extra=describe_json_body(Limits))
def set_limits(store: StoreDep, admin: CurrentAdmin, body: RawBody) -> Limits:
    """For admins. Changes the fields that are given."""
    changes = Limits.parse_json(body)
    update_limits(store, changes)
    log.info("%s set the limits %s", admin, changes.model_dump_json(exclude_unset=True))
    return load_limits(store)
