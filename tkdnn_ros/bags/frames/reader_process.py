"""Reads and decodes a bag in a child process.

In the detector's process, reading threads would take the GIL at each CUDA call, and halve a replay's speed.
"""

import logging
import os
import signal
import sys
from collections.abc import Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, islice
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tkdnn_ros.bags.frames.in_order import InOrder
from tkdnn_ros.bags.frames.slots import Decoded, Parcel, Slots, fill
from tkdnn_ros.bags.frames.video import picture_messages
from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.bags.types import Message
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.images.pinner import Pinner
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE
from tkdnn_ros.system.child_process import child_process
from tkdnn_ros.system.heap import reuse_freed_pages

_GROUP = 4
_COPYING_THREADS = 4  # more only queue for the GIL
_DECODING_THREADS = 12


class ReaderProcess:
    """The child process, which starts to read at once. The caller may hold on to `held` frames at a time.

    Messages come without their data, unless `keep_data` is set. With `leave_jpeg`, a JPEG comes with no frame.
    """

    def __init__(
        self, bag: Bag, topics: Collection[str], window: Window, held: int, keep_data: bool, leave_jpeg: bool = False
    ) -> None:
        self._bag, self._childs_slots = bag, 0
        if len(bag.files) > 1:
            bag.close()  # or its last part would stay unpacked beside those that the child unpacks
        is_compressed = any(bag.topics[topic].type == COMPRESSED_IMAGE for topic in topics)
        threads = min(_DECODING_THREADS if is_compressed else _COPYING_THREADS, len(os.sched_getaffinity(0)))
        with ExitStack() as stack:
            scratch = stack.enter_context(TemporaryDirectory(prefix="tkdnn-reader-"))  # a killed child cannot tidy up
            self._slots = stack.enter_context(closing(Slots(held + 3 * threads + 2 * _GROUP)))
            self._link, far_end = map(stack.enter_context, Pipe())
            inherited, environment = [far_end.fileno(), *self._slots.descriptors], {**os.environ, "TMPDIR": scratch}
            self._child = stack.enter_context(
                child_process(__name__, str(far_end.fileno()), pass_fds=inherited, env=environment)
            )
            far_end.close()
            with self._child_alive():
                self._link.send(
                    (Path.cwd(), bag, topics, window, keep_data, leave_jpeg, threads, self._slots.descriptors)
                )
                self._hand_over()
            self._stack = stack.pop_all()

    def decoded(self, pinner: Pinner | None) -> Generator[tuple[Message, Decoded | None], None, None]:
        """Each message with its frame. The frames' memory stays pinned until the pinner is closed."""
        while True:
            with self._child_alive():
                self._hand_over()
                parcels, warnings, damage = self._link.recv()
            for text in warnings:
                self._bag.warn(text, is_damage=text in damage)
            if isinstance(parcels, Exception):
                raise parcels
            self._childs_slots -= len(parcels)
            for parcel in parcels:
                yield self._slots.open(parcel, pinner)
            if not parcels:
                return

    def close(self) -> None:
        self._stack.close()

    def _hand_over(self) -> None:
        """Gives the child the free slots, a byte for each: even the largest batches take fewer than 256."""
        free = self._slots.free
        self._childs_slots += os.write(self._link.fileno(), bytes(free.pop() for _ in range(len(free))))
        if self._childs_slots < _GROUP:
            raise RuntimeError("too many frames are still held, so the reader has no room for more")

    @contextmanager
    def _child_alive(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            status = self._child.wait()
            if status == -signal.SIGKILL:
                cause = "was killed, most likely for lack of memory. Add swap, or lower max_batch"
            else:
                cause = f"crashed, with status {status}. Check the bag and its disk, and run `tkdnn doctor`"
            raise TkdnnError(f"{self._bag.path}: the process that reads it {cause}.") from error


def _serve(link: "Connection[Any, Any]") -> None:
    working_folder, bag, topics, window, keep_data, leave_jpeg, threads, descriptors = link.recv()
    os.chdir(working_folder)
    free_slots = chain.from_iterable(iter(lambda: os.read(link.fileno(), len(descriptors)), b""))

    def work(task: tuple[Message, int]) -> Parcel:
        message, slot = task
        return fill(slot, descriptors[slot], message, keep_data, leave_jpeg)

    with bag:
        messages = picture_messages(bag, topics, window, mapped=True)
        is_mcap = all(file.suffix == ".mcap" for file in bag.files)
        tasks = zip(messages if is_mcap else _on_one_thread(messages), free_slots, strict=False)
        InOrder(tasks, work, lambda parcels: link.send((parcels, bag.warnings, bag.damage)), _GROUP).run(threads)
    for _ in free_slots:  # the parent hands slots back until it has caught up
        pass


def _on_one_thread(messages: Iterator[Message]) -> Iterator[Message]:
    """The messages, read on one thread of their own, so that any thread may take them.

    In rosbags 0.11.0, a database serves only the thread that opened it.
    """
    with ThreadPoolExecutor(1, "bag-reader") as reader:
        following = reader.submit(list, islice(messages, _GROUP))
        while group := following.result():
            following = reader.submit(list, islice(messages, _GROUP))
            yield from group


if __name__ == "__main__":
    logging.disable()  # the parent logs the bag's warnings
    reuse_freed_pages()
    with suppress(EOFError, ConnectionError):  # the parent is gone: one that lives kills us first
        _serve(Connection(int(sys.argv[1])))
    Path(os.environ["TMPDIR"]).rmdir()
