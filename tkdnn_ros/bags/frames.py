"""A bag's camera frames, read and decoded by a child process, ahead of whoever takes them.

In the detector's process, reading threads would take the GIL at each CUDA call, and halve a replay's speed.
Frames pass from the child to its parent in slots: files in memory, which grow to fit.
"""

import ctypes
import logging
import mmap
import os
import signal
import sys
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, Generic, TypeVar

import numpy as np

from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.storage import Message
from tkdnn_ros.bags.video import image_messages
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame, Pinner, Pixels, YuvMatrix
from tkdnn_ros.images.compressed import JPEG_START, JpegDecode, decode_jpeg_frame
from tkdnn_ros.messages.cameras import Camera, frame_of
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE
from tkdnn_ros.system.processes import child_process, reuse_freed_pages

Decoded = tuple[Header, Frame] | BadFrameError

# Plain tuples, which pickle several times faster than classes do.
_Origin = tuple[str, str, int, bool]
_Contents = tuple[int, tuple[int, ...], tuple[int, int, str, bool, tuple[int, ...]], tuple[int, int, str]]
Parcel = tuple[int, _Origin, _Contents | BadFrameError | bytes]
"""What `fill` tells `Slots.open`. A JPEG that is left packed is small, and comes as its message's bytes."""

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)

_GROUP = 4
_COPYING_THREADS = 4  # more only queue for the GIL
_DECODING_THREADS = 12

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger(__name__)

_AHEAD = 12
_THREADS = 8


def decode_message(message: Message, decode_jpeg: JpegDecode = decode_jpeg_frame) -> Decoded:
    """A camera message's header and image, or what is wrong with it."""
    if message.video_frame:
        return message.video_frame
    try:
        image = message.decode()
        return image.header, frame_of(image, message.topic, decode_jpeg)
    except BadFrameError as error:
        return error


def fill(slot: int, descriptor: int, message: Message, keep_data: bool, leave_jpeg: bool = False) -> Parcel:
    """Decodes a camera message into a slot. `keep_data` puts the message itself behind the frame."""
    origin = (message.topic, message.type, message.time_ns, message.is_ros1)
    if leave_jpeg and _holds_jpeg(message):
        return slot, origin, bytes(message.data)
    decoded = decode_message(message)
    if isinstance(decoded, BadFrameError):
        return slot, origin, decoded
    header, frame = decoded
    data = message.cdr() if keep_data and message.video_frame else message.data
    parts = [frame.rows.data, memoryview(data if keep_data else b"")]
    size = parts[0].nbytes + parts[1].nbytes
    if os.pwritev(descriptor, parts, 0) < size:
        raise TkdnnError("there is no memory left for the frames that are read ahead. Add swap, or lower max_batch.")
    image = (frame.width, frame.height, frame.encoding, frame.big_endian, tuple(frame.matrix))
    return slot, origin, (size, frame.rows.shape, image, (header.sec, header.nanosec, header.frame_id))


def _holds_jpeg(message: Message) -> bool:
    try:
        return message.type == COMPRESSED_IMAGE and message.decode().data[:2] == JPEG_START
    except BadFrameError:
        return False


class Slots:
    """The slots, as their receiver holds them. The sender is a child process, which inherits the descriptors."""

    def __init__(self, count: int) -> None:
        self.free = list(range(count))
        """A slot comes back here once nothing refers to its frame any more."""
        self._mapped: dict[int, Pixels] = {}
        self._watching: dict[int, weakref.ref[Pixels]] = {}  # a reference that is dropped never calls back
        self.descriptors: list[int] = []
        try:
            self.descriptors.extend(_file_in_memory() for _ in range(count))
        except OSError:
            self.close()
            raise

    def open(self, parcel: Parcel, pinner: Pinner | None) -> tuple[Message, Decoded | None]:
        """The message and its frame, if that is decoded. With a pinner they stay in the slot, and else are copied."""
        slot, (topic, kind, time_ns, is_ros1), contents = parcel
        if isinstance(contents, bytes):
            self.free.append(slot)
            return Message(topic, kind, time_ns, contents, is_ros1), None
        if isinstance(contents, BadFrameError):
            self.free.append(slot)
            return Message(topic, kind, time_ns, b"", is_ros1), contents
        size, (row_count, step), (width, height, encoding, big_endian, matrix), header = contents
        # An array of its own, which every view of this frame keeps alive.
        lent = np.frombuffer(self._map(slot, size, pinner).data, np.uint8, size)
        self._watching[slot] = weakref.ref(lent, lambda _: self.free.append(slot))
        if pinner is None:
            lent = lent.copy()
        rows = lent[: row_count * step].reshape(row_count, step)
        frame = Frame(rows, width, height, encoding, big_endian, YuvMatrix(*matrix))
        return Message(topic, kind, time_ns, lent.data[row_count * step :], is_ros1), (Header(*header), frame)

    def close(self) -> None:
        self._mapped.clear()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _map(self, slot: int, size: int, pinner: Pinner | None) -> Pixels:
        memory = self._mapped.get(slot)
        if memory is None or memory.size < size:
            if pinner and memory is not None:
                pinner.unpin(memory)
            memory = self._mapped[slot] = np.frombuffer(mmap.mmap(self.descriptors[slot], size), np.uint8)
            if pinner:
                pinner.pin(memory)
        return memory


def _file_in_memory() -> int:
    """Makes a file in memory. Unlike /dev/shm, it is not capped in a container, and cannot be left behind."""
    descriptor: int = _libc.memfd_create(b"tkdnn-frame", _MFD_CLOEXEC)  # portable builds of Python lack `os`'s
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class ReaderProcess:
    """The child process, which starts to read at once. The caller may hold on to `held` frames at a time.

    Messages come without their data, unless `keep_data` is set. With `leave_jpeg`, a JPEG comes with no frame.
    """

    def __init__(
        self, bag: Bag, topics: Collection[str], window: Window, held: int, keep_data: bool, leave_jpeg: bool = False
    ) -> None:
        self._bag = bag
        self._childs_slots = 0
        if len(bag.files) > 1:
            bag.close()  # or its last part would stay unpacked beside those that the child unpacks
        is_compressed = any(bag.topics[topic].type == COMPRESSED_IMAGE for topic in topics)
        threads = min(_DECODING_THREADS if is_compressed else _COPYING_THREADS, len(os.sched_getaffinity(0)))
        with ExitStack() as stack:
            scratch = stack.enter_context(TemporaryDirectory(prefix="tkdnn-reader-"))  # a killed child cannot tidy up
            self._slots = stack.enter_context(closing(Slots(held + 3 * threads + 2 * _GROUP)))
            self._link, far_end = map(stack.enter_context, Pipe())
            inherited = [far_end.fileno(), *self._slots.descriptors]
            environment = {**os.environ, "TMPDIR": scratch}
            self._child = stack.enter_context(
                child_process(_child_main, str(far_end.fileno()), pass_fds=inherited, env=environment)
            )
            far_end.close()
            with self._child_alive():
                self._link.send((bag, topics, window, keep_data, leave_jpeg, threads, self._slots.descriptors))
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
        """Gives the child the free slots, two bytes for each."""
        free = self._slots.free
        slots = array("H", (free.pop() for _ in range(len(free))))
        os.write(self._link.fileno(), slots.tobytes())
        self._childs_slots += len(slots)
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
    bag, topics, window, keep_data, leave_jpeg, threads, descriptors = link.recv()
    handed_over = iter(lambda: os.read(link.fileno(), 2 * len(descriptors)), b"")
    free_slots = chain.from_iterable(array("H", data) for data in handed_over)

    def work(task: tuple[Message, int]) -> Parcel:
        message, slot = task
        return fill(slot, descriptors[slot], message, keep_data, leave_jpeg)

    def deliver(parcels: list[Parcel] | Exception) -> None:
        link.send((parcels, bag.warnings, bag.damage))

    with bag:
        messages = image_messages(bag, topics, window, mapped=True)
        is_mcap = all(file.suffix == ".mcap" for file in bag.files)
        # In rosbags 0.11.0, a database serves only the thread that opened it.
        tasks = zip(messages if is_mcap else read_ahead(messages), free_slots, strict=False)
        InOrder(tasks, work, deliver, _GROUP).run(threads)
    for _ in free_slots:  # the parent hands slots back until it has caught up
        pass


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """The items, taken a few ahead on one thread of their own. Any thread may take them from here."""
    with ThreadPoolExecutor(1, "reader") as reader:
        following = reader.submit(list, islice(items, _GROUP))
        while group := following.result():
            following = reader.submit(list, islice(items, _GROUP))
            yield from group


class InOrder(Generic[T, R]):
    """Works through tasks on threads that each fetch their own next one, and hands the results to `deliver` in order.

    `deliver` gets them `group` at a time, from any thread but never from two at once. A pool with futures would wake
    three threads for each task, and passing the GIL among them takes longer than a frame's copy.
    """

    def __init__(
        self, tasks: Iterable[T], work: Callable[[T], R], deliver: Callable[[list[R] | Exception], None], group: int
    ) -> None:
        self._tasks = enumerate(tasks)
        self._work = work
        self._deliver = deliver
        self._group = group
        self._taking = Lock()
        self._delivering = Lock()
        self._done: dict[int, R] = {}
        self._delivered = 0

    def run(self, threads: int) -> None:
        """Does all the tasks, and ends with an empty delivery.

        An error is delivered at once, since other threads may be waiting for tasks.
        """
        with ThreadPoolExecutor(threads) as pool:
            for worker in as_completed([pool.submit(self._work_on) for _ in range(threads)]):
                try:
                    worker.result()
                except Exception as error:
                    with self._delivering:
                        self._deliver(error)
                    return
        if self._done:
            self._deliver([self._done[number] for number in sorted(self._done)])
        self._deliver([])

    def _work_on(self) -> None:
        while True:
            with self._taking:
                numbered = next(self._tasks, None)
            if numbered is None:
                return
            self._done[numbered[0]] = self._work(numbered[1])
            # A thread that is delivering looks again afterwards, so no other needs to wait for it.
            while self._is_group_done() and self._delivering.acquire(blocking=False):
                try:
                    if self._is_group_done():
                        results = [self._done.pop(number) for number in self._next_group()]
                        self._delivered += self._group
                        self._deliver(results)
                finally:
                    self._delivering.release()

    def _next_group(self) -> range:
        return range(self._delivered, self._delivered + self._group)

    def _is_group_done(self) -> bool:
        return all(map(self._done.__contains__, self._next_group()))


def _child_main() -> None:
    logging.disable()  # the parent logs the bag's warnings
    reuse_freed_pages()
    with suppress(EOFError, ConnectionError):  # the parent is gone: one that lives kills us first
        _serve(Connection(int(sys.argv[1])))
    Path(os.environ["TMPDIR"]).rmdir()


@dataclass(slots=True)
class BagFrame:
    """One good frame of a bag."""

    camera: Camera
    index: int
    """Its number among its camera's messages, from the start of the window."""
    skipped: int
    """How many of those before it were bad."""
    header: Header
    frame: Frame
    message: Message


class BagFrames:
    """Every good frame, in the order of recording. Bad ones are counted, and having no good one is an error.

    Reading starts at once, so close it. Each frame's message comes without its data, unless `keep_data` is set.
    `lent` is how many of the frames from `borrow` the caller holds at a time. With `leave_jpeg`, JPEG images are
    left to the decoder that `borrow` is given.
    """

    def __init__(
        self,
        bag: Bag,
        cameras: Sequence[Camera],
        window: Window = WHOLE,
        lent: int = 0,
        keep_data: bool = False,
        leave_jpeg: bool = False,
    ) -> None:
        self._bag = bag
        self._cameras = {camera.topic: camera for camera in cameras}
        self._window = window
        held = lent + _AHEAD if leave_jpeg else lent
        self._reader = ReaderProcess(bag, list(self._cameras), window, held, keep_data, leave_jpeg)
        self.seen: Counter[str] = Counter()
        """Messages so far, by topic."""
        self.skipped: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}
        """What was wrong with each topic's first bad frame."""

    def __iter__(self) -> Iterator[BagFrame]:
        return self.borrow(None)

    def close(self) -> None:
        """Ends the reading."""
        self._reader.close()

    def borrow(
        self, pinner: Pinner | None, jpeg_decoder: Callable[[Camera], JpegDecode] = lambda _: decode_jpeg_frame
    ) -> Generator[BagFrame, None, None]:
        """The frames, left in the reader's memory, from which this backend can fetch them with no copy."""
        decoders = {topic: jpeg_decoder(camera) for topic, camera in self._cameras.items()}
        for message, result in _decoded_ahead(self._reader.decoded(pinner), decoders):
            topic = message.topic
            index = self.seen[message.topic]
            self.seen[topic] += 1
            if not isinstance(result, BadFrameError):
                yield BagFrame(self._cameras[topic], index, self.skipped[topic], *result, message)
                continue
            self.skipped[topic] += 1
            self.reasons.setdefault(topic, f"frame {index}: {result}")
        if self.seen.total() == self.skipped.total():
            raise TkdnnError(self._why_nothing())
        for topic, count in self.skipped.items():
            log.warning("%s: skipped %d of %d frames. First, %s", topic, count, self.seen[topic], self.reasons[topic])

    def _why_nothing(self) -> str:
        bag = self._bag
        if self.reasons:
            lines = [f"  {topic}, {reason}" for topic, reason in self.reasons.items()]
            return "\n".join([f"{bag.path}: none of its {self.seen.total()} frames can be read.", *lines])
        if self._window != WHOLE:
            return (
                f"{bag.path} has no frames in that stretch: it is {bag.seconds:.1f} s long. Check start and duration."
            )
        return f"{bag.path}: no frame of it can be read. Record or copy it again."


def _decoded_ahead(
    entries: Iterable[tuple[Message, Decoded | None]], decoders: Mapping[str, JpegDecode]
) -> Generator[tuple[Message, Decoded], None, None]:
    """Each message with its frame, in order. The JPEGs that the reader left packed are decoded ahead, on threads.

    `decoders` goes by topic. An error comes after the frames before it.
    """
    waiting: deque[tuple[Message, Decoded | Future[Decoded]]] = deque()

    def finished(leaving: int) -> Iterator[tuple[Message, Decoded]]:
        while waiting and (len(waiting) > leaving or not isinstance(waiting[0][1], Future)):
            message, decoded = waiting.popleft()
            yield message, decoded.result() if isinstance(decoded, Future) else decoded

    with ThreadPoolExecutor(_THREADS, "jpeg") as threads:
        try:
            for message, decoded in entries:
                if decoded and not waiting:
                    yield message, decoded
                    continue
                waiting.append((message, decoded or threads.submit(decode_message, message, decoders[message.topic])))
                yield from finished(leaving=_AHEAD)
        except Exception:
            yield from finished(leaving=0)
            raise
        yield from finished(leaving=0)
