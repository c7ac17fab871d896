"""A fair sample of a stream of unknown length, in bounded memory."""

import random
from typing import Generic, TypeVar

T = TypeVar("T")


class Reservoir(Generic[T]):
    """Keeps a random sample of the items that it is offered. The same stream always gives the same sample."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self.offered = 0
        self._size = size
        self._random = random.Random(0)

    def offer(self, item: T) -> T | None:
        """Takes the next item. Returns what drops out of the sample, if anything does: this item or an earlier one."""
        self.offered += 1
        if len(self.items) < self._size:
            self.items.append(item)
            return None
        if (place := self._random.randrange(self.offered)) < self._size:
            item, self.items[place] = self.items[place], item
        return item
