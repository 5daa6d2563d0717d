"""Read access to another user's jobs and artifacts."""

from collections import defaultdict
from typing import Literal

from stereotax_schemas.errors import Conflict
from stereotax_store.records import Record
from stereotax_store.redis import keys
from stereotax_store.redis.store import Store
from stereotax_store.redis.users import UserRepository


class Share(Record):
    id: str
    """Of the job or artifact."""


class ShareRepository:
    """The caller checks that `owner` owns the job or artifact `item_id`."""

    def __init__(self, store: Store, kind: Literal["job", "artifact"]) -> None:
        self._redis = store.redis
        self._users = UserRepository(store)
        self._kind = kind

    def add(self, owner: str, item_id: str, user: str) -> None:
        if not self._users.get(user).token_hash:
            raise Conflict(f'user: "{user}" has been revoked')
        if user != owner:
            share = Share(owner=owner, id=item_id).model_dump_json()
            self._redis.hset(self._get_key(user), _get_field(owner, item_id), share)

    def remove(self, owner: str, item_id: str, user: str) -> None:
        self._users.get(user)  # raises, so that a misspelt name does not look like a success
        self._redis.hdel(self._get_key(user), _get_field(owner, item_id))

    def remove_all(self, owner: str, item_id: str) -> None:
        with self._redis.pipeline() as pipeline:
            for user in self._users.list_names():
                pipeline.hdel(self._get_key(user), _get_field(owner, item_id))
            pipeline.execute()

    def has(self, owner: str, item_id: str, user: str) -> bool:
        return bool(self._redis.hexists(self._get_key(user), _get_field(owner, item_id)))

    def list_received(self, user: str) -> list[Share]:
        return list(map(Share.model_validate_json, self._redis.hvals(self._get_key(user))))

    def list_readers(self, owner: str) -> defaultdict[str, list[str]]:
        """The users who may read each of the owner's items, by the item's id."""
        readers = defaultdict(list)
        for user in self._users.list_names():
            for share in self.list_received(user):
                if share.owner == owner:
                    readers[share.id].append(user)
        return readers

    def _get_key(self, user: str) -> str:
        return keys.SHARES.format(kind=self._kind, user=user)


def _get_field(owner: str, item_id: str) -> str:
    return f"{owner} {item_id}"
