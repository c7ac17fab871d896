"""Decodes in this process the JPEG pictures that the reader has left packed, on threads that work ahead."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from tkdnn_ros.bags.frames.slots import Decoded, decode
from tkdnn_ros.bags.types import Message
from tkdnn_ros.images import jpeg

AHEAD = 12
_THREADS = 8


def decoded_ahead(
    entries: Iterable[tuple[Message, Decoded | None]], decoders: Mapping[str, jpeg.Decode]
) -> Generator[tuple[Message, Decoded], None, None]:
    """Each message with its frame, in order. `decoders` goes by topic. An error comes after the frames before it."""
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
                waiting.append((message, decoded or threads.submit(decode, message, decoders[message.topic])))
                yield from finished(leaving=AHEAD)
        except Exception:
            yield from finished(leaving=0)
            raise
        yield from finished(leaving=0)
