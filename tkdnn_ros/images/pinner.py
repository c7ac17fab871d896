"""Whatever can page-lock the memory of pictures, such as a backend."""

from typing import Protocol

from tkdnn_ros.frame import Pixels


class Pinner(Protocol):
    """Lets a GPU reach a block of memory with no copy by the CPU, from `pin` until `unpin`."""

    def pin(self, memory: Pixels) -> None: ...

    def unpin(self, memory: Pixels) -> None: ...
