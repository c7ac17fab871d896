"""Pairing frames with their geometry, on a clock that the test gives."""

from types import SimpleNamespace

import pytest

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.geometry.history import History, Stamped
from tkdnn_ros.pipeline.geometry.synchroniser import PATIENCE_S, Synchroniser


def result(camera):
    return SimpleNamespace(sample=SimpleNamespace(camera=SimpleNamespace(name=camera)), is_ready=False)


def test_results_wait_in_order_for_a_while_and_hold_up_no_other_camera():
    synchroniser = Synchroniser(["a", "b"], lambda each, may_wait: each.is_ready or not may_wait)
    first, second, other = result("a"), result("a"), result("b")
    second.is_ready = other.is_ready = True
    for each in (first, second, other):
        synchroniser.offer(each, 10)
    assert list(map(id, synchroniser.finished(10.1))) == [id(other)]
    assert synchroniser.deadline() == 10 + PATIENCE_S
    assert list(map(id, synchroniser.finished(10 + PATIENCE_S))) == [id(first), id(second)]
    assert synchroniser.deadline() is None


def test_only_so_many_wait():
    synchroniser, left = Synchroniser(["a"], lambda _, may_wait: not may_wait), 0
    for _ in range(100):
        synchroniser.offer(result("a"), 0)
        left += len(list(synchroniser.finished(0)))
    assert left == 100 - 16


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
