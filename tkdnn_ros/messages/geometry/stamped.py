"""The start of any message that has a header."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cdr import CdrReader
from tkdnn_ros.messages.results import Header


def read_header(cdr: bytes | memoryview) -> Header:
    """The header of any stamped message. The rest is not read."""
    with reading(cdr, "stamped message", "bad_header") as (header, _):
        return header


@contextmanager
def reading(cdr: bytes | memoryview, kind: str, cause: str) -> Iterator[tuple[Header, CdrReader]]:
    """Gives a message's header and a reader of what follows it, and reports data that ends too soon."""
    try:
        reader = CdrReader(memoryview(cdr))
        yield Header(reader.number("i"), reader.number("I"), reader.string()), reader
    except struct.error as error:
        raise GeometryError(
            cause, f"the message is cut off, or is no {kind}. Check the topic, and mend its publisher."
        ) from error
