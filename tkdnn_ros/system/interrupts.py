"""Lets a signal end a program that spins a ROS node."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interruptible(*numbers: int) -> Iterator[None]:
    """Makes the first of these signals end the block with `KeyboardInterrupt`. The process then ignores them."""
    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)  # Ctrl-C under launch comes twice
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    except Exception as error:  # rclpy turns an interrupt that meets it while it takes a message into a RuntimeError
        if is_interrupted:
            raise KeyboardInterrupt from error
        raise
