"""Pairing frames with their geometry, on a clock that the test gives."""

import math
from types import SimpleNamespace

import pytest

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.locator import Synchroniser
from tkdnn_ros.pipeline.scan_history import History, Stamped


def result(camera, deadline):
    frame = SimpleNamespace(camera=SimpleNamespace(name=camera))
    return SimpleNamespace(frame=frame, deadline=deadline, is_ready=False)


def place(each, may_wait):
    return each.is_ready or not may_wait


def test_results_wait_in_order_for_a_while_and_hold_up_no_other_camera():
    synchroniser = Synchroniser()
    first, second, other = (result(camera, 10.2) for camera in "aab")
    second.is_ready = other.is_ready = True
    assert list(map(id, synchroniser.finished([first, second, other], 10.1, place))) == [id(other)]
    assert (synchroniser.deadline(["a", "b"]), synchroniser.deadline(["b"])) == (10.2, math.inf)
    assert list(map(id, synchroniser.finished([], 10.2, place))) == [id(first), id(second)]
    assert synchroniser.deadline(["a", "b"]) == math.inf


def test_only_so_many_wait():
    synchroniser = Synchroniser()
    assert sum(len(synchroniser.finished([result("a", 1)], 0, place)) for _ in range(100)) == 100 - 16


def history(*stamps_ms, size=0):
    made, data = History("/depth"), memoryview(bytes(size))
    for stamp in stamps_ms:
        made.add(Stamped(Header.at(stamp * 10**6), data))
    return made


@pytest.mark.parametrize(("frame_ms", "depth_ms"), [(100, 100), (140, 100), (160, 200), (240, 200)])
def test_the_nearest_message_is_taken_as_soon_as_no_later_one_can_be_nearer(frame_ms, depth_ms):
    assert history(0, 100, 200).nearest(frame_ms * 10**6, may_wait=True).header.stamp_ns == depth_ms * 10**6


def test_a_nearer_message_that_is_due_is_waited_for_but_not_needed():
    with pytest.raises(GeometryError) as raised:
        history(0, 100, 200).nearest(270 * 10**6, may_wait=True)
    assert raised.value.is_pending
    assert history(0, 100, 200).nearest(270 * 10**6, may_wait=False).header.stamp_ns == 200 * 10**6


@pytest.mark.parametrize(("count", "size"), [(100, 0), (10, 20 << 20)])
def test_old_messages_are_let_go(count, size):
    with pytest.raises(GeometryError, match="newer") as raised:
        history(*range(0, count * 100, 100), size=size).nearest(0, may_wait=True)
    assert not raised.value.is_pending
