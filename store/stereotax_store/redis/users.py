"""Users and their tokens. Only a token's hash is stored."""

import re
import secrets
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from stereotax_schemas.errors import Conflict, InvalidSpec, NotFound
from stereotax_schemas.records.users import OWNER, NewUser, UserInfo
from stereotax_store.records import Record
from stereotax_store.redis import keys
from stereotax_store.redis.quotas import get_stored_bytes
from stereotax_store.redis.store import Store


class User(Record):
    """The record outlives a revocation, so that nobody else gets the name and its data."""

    token_hash: str = ""
    """Empty once revoked."""
    admin: bool = False


def generate_token() -> str:
    return f"sx_{secrets.token_urlsafe(32)}"


class UserRepository:
    def __init__(self, store: Store) -> None:
        self._store, self._redis = store, store.redis

    def set_token(self, name: str, token: str) -> None:
        """Add the user, or replace their token. Only the service's owner becomes an admin."""
        user = User(owner=name, token_hash=_hash_token(token), admin=name == OWNER)
        self._update_user(name, lambda _: user)

    def add(self, new_user: NewUser) -> str:
        """Return the user's token."""
        name, token = new_user.name, generate_token()

        def create_user(previous: User | None) -> User:
            _check_not_service_owner(name)
            if new_user.renew and not previous:
                raise _make_user_not_found_error(name)
            if previous and not new_user.renew:
                raise Conflict(
                    f'name: "{name}" is taken; choose another, or pass --renew to give that same '
                    "user a new token, with everything that they stored"
                )
            is_admin = new_user.admin or bool(previous and previous.admin)
            return User(owner=name, token_hash=_hash_token(token), admin=is_admin)

        self._update_user(name, create_user)
        return token

    def revoke(self, name: str) -> None:
        def remove_token(previous: User | None) -> User:
            _check_not_service_owner(name)
            if not previous:
                raise _make_user_not_found_error(name)
            return User(owner=name)

        self._update_user(name, remove_token)

    def authenticate(self, token: str) -> str | None:
        """Return the name of the token's user, or None if the token is unknown."""
        name: bytes | None = self._redis.hget(keys.TOKENS, _hash_token(token))
        return name.decode() if name else None

    def get(self, name: str) -> User:
        user = _load_user(self._redis, name)
        if user is None:
            raise _make_user_not_found_error(name)
        return user

    def list_names(self) -> list[str]:
        return sorted(name.decode() for name in self._redis.hkeys(keys.USERS))

    def get_info(self, name: str) -> UserInfo:
        user = self.get(name)
        return UserInfo(
            name=name,
            admin=user.admin,
            revoked=not user.token_hash,
            unfinished_jobs=self._redis.scard(keys.UNFINISHED_JOBS.format(owner=name)),
            stored_bytes=get_stored_bytes(self._store, name),
        )

    def _update_user(self, name: str, update: Callable[[User | None], User]) -> None:
        # The name goes into Redis keys and file paths, some on case-insensitive filesystems.
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.@-]{0,63}", name):
            raise InvalidSpec(
                f"name: {name[:80]!r} must be up to 64 lower-case letters, digits or _.@-, "
                "and start with a letter or digit"
            )

        def replace_user(pipeline: Any) -> None:
            previous = _load_user(pipeline, name)
            user = update(previous)
            pipeline.multi()
            if previous:
                pipeline.hdel(keys.TOKENS, previous.token_hash)
            if user.token_hash:
                pipeline.hset(keys.TOKENS, user.token_hash, name)
            pipeline.hset(keys.USERS, name, user.model_dump_json())

        self._redis.transaction(replace_user, keys.USERS)


def _load_user(redis: Any, name: str) -> User | None:
    encoded = redis.hget(keys.USERS, name)
    return User.model_validate_json(encoded) if encoded else None


def _check_not_service_owner(name: str) -> None:
    if name == OWNER:
        raise Conflict(
            f'name: "{OWNER}" runs the service; to replace that token, delete its file and restart'
        )


def _make_user_not_found_error(name: str) -> NotFound:
    return NotFound(f"this service has no user {name[:80]!r}")


def _hash_token(token: str) -> str:
    # Tokens are 256 random bits, so a slow hash would add nothing.
    return sha256(token.encode()).hexdigest()
