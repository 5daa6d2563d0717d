"""Integer indices for hashable values, so that arrays can refer to them."""

from collections.abc import Hashable, Iterable
from itertools import count
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


class InternTable(list[Item]):
    """A list of distinct items, in the order in which they were first interned."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        super().__init__(dict.fromkeys(items))
        self._indices = dict(zip(self, count()))

    def intern(self, item: Item) -> int:
        """The index of `item`, which is appended if it is new."""
        index = self._indices.setdefault(item, len(self))
        if index == len(self):
            self.append(item)
        return index
