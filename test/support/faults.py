"""Streams of stamped messages, and the ways in which a robot's drivers spoil them."""

import math
from typing import NamedTuple

import numpy as np

LATENCY_S = 0.02
STAMP_FAULTS = ("drop", "thin", "stall", "repeat", "stuck stamp", "zero stamp", "jump", "stray")
CONTENT_FAULTS = ("black", "freeze")
_JUMPS_S = (-1000, -5, -0.8, -0.2, 0.2, 0.8, 5, 1000)


class Fault(NamedTuple):
    """What befalls one stream between two times."""

    stream: str
    kind: str
    start: float
    end: float
    jump_s: float = 0.0


class Message(NamedTuple):
    """Times are seconds from the start."""

    arrival: float
    stream: str
    stamp: float | None
    """None for a stamp of zero."""
    taken: float
    """When its content was really measured."""
    is_black: bool = False


def random_faults(random, streams, kinds, until):
    """One to three faults, which may overlap, and of which some hold from the start."""
    faults = []
    for _ in range(random.integers(1, 4)):
        start = max(round(random.uniform(-0.4, until - 0.5), 2), 0.0)
        end = min(start + float(random.choice([0.15, 0.5, 1.2, 2.5])), until)
        jump_s = float(random.choice(_JUMPS_S))
        fault = Fault(str(random.choice(streams)), str(random.choice(kinds)), start, end, jump_s)
        if not any(_is_undetectable(fault, other) or _is_undetectable(other, fault) for other in faults):
            faults.append(fault)
    return faults


def _is_undetectable(delay, shift):
    """Old content under a stamp that is wrong by as much looks like a fresh message."""
    overlaps = delay.stream == shift.stream and delay.start < shift.end and shift.start < delay.end
    return overlaps and delay.kind in ("stall", "repeat") and shift.kind in ("jump", "stray")


def messages(stream, rate_hz, phase, seconds, faults):
    """A stream's messages, in the order of their arrival."""
    sent = []
    for number, time in enumerate(np.arange(phase, seconds, 1 / rate_hz).tolist()):
        message = Message(time + LATENCY_S, stream, time, time)
        for fault in faults:
            if message and fault.stream == stream and fault.start <= time < fault.end:
                message = _spoil(message, fault, sent[-1] if sent else message, number)
        if message:
            earliest = sent[-1].arrival + 1e-4 if sent else -math.inf
            sent.append(message._replace(arrival=max(message.arrival, earliest)))
    return sent


def _spoil(message, fault, previous, number):
    jumped = message._replace(stamp=None if message.stamp is None else message.stamp + fault.jump_s)
    return {
        "drop": None,
        "thin": None if number % 3 == 0 else message,
        "stall": message._replace(arrival=max(fault.end, message.arrival)),
        "repeat": previous._replace(arrival=message.arrival),
        "stuck stamp": message._replace(stamp=previous.stamp),
        "zero stamp": message._replace(stamp=None),
        "jump": jumped,
        "stray": message if number % 4 else jumped,
        "black": message._replace(is_black=True),
        "freeze": message._replace(taken=previous.taken),
    }[fault.kind]


def timeout_s(rate_hz):
    """The contract's: three intervals, and at least 0.3 s."""
    return max(3 / rate_hz, 0.3)
