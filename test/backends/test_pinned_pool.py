import numpy as np
import pytest

from support import toy
from tkdnn_ros import Detector, TkdnnError
from tkdnn_ros.backends.interface import PinnedPool
from tkdnn_ros.errors import ClosedError, LimitError

MIB = 1 << 20


@pytest.fixture
def detector(toy_model):
    with Detector(toy_model, backend="cpu") as opened:
        yield opened


def test_a_block_is_lent_again_only_once_its_last_view_has_gone(detector):
    pool = PinnedPool(detector.backend)
    first = pool.take(MIB)
    address, view = first.ctypes.data, memoryview(first[100:].reshape(-1, 4))
    del first
    second = pool.take(MIB)
    assert second.ctypes.data != address
    del view
    assert pool.take(MIB - 7).ctypes.data == address and pool.size == 2 * MIB


def test_the_pool_keeps_its_limit_and_makes_room_from_idle_blocks(detector):
    pool = PinnedPool(detector.backend, 4 * MIB)
    held = [pool.take(MIB) for _ in range(5)]
    assert [each is None for each in held] == [False] * 4 + [True]
    del held[1:]
    assert pool.take(3 * MIB).size == 3 * MIB and pool.size == 4 * MIB
    assert pool.take(4 * MIB) is None


def test_a_pinned_buffer_serves_on_any_backend_and_outlives_its_detector(detector):
    buffer = detector.pinned_buffer(240, 320, 3)
    buffer[:] = picture = toy.picture(("red", 1, 2))
    np.testing.assert_allclose(detector.detect([buffer])[0].xyxy, [toy.box(1, 2)], atol=0.5)
    with pytest.raises(LimitError, match="at most 1024 MiB"):
        detector.pinned_buffer(1000, 1080, 1920, 3)
    with pytest.raises(TkdnnError, match="cannot have the shape"):
        detector.pinned_buffer(-1, 3)
    detector.close()
    np.testing.assert_array_equal(buffer, picture)
    with pytest.raises(ClosedError):
        detector.pinned_buffer(240, 320, 3)
