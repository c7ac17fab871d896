"""What the transform buffer says when it cannot answer, and how it lives through bad clocks."""

import math
import tracemalloc

import numpy as np
import pytest

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception import transforms
from tkdnn_ros.perception.transforms import Transform, TransformBuffer


def ns(seconds):
    return round(seconds * 1e9)


def edge(parent, child, seconds=0, x=0.0, yaw=0.0):
    return Transform(parent, child, ns(seconds), (x, 0, 0), (0, 0, math.sin(yaw / 2), math.cos(yaw / 2)))


def drive(buffer, start, end, speed=1):
    """The robot is at x = speed * time, ten times a second."""
    for tenth in range(round(start * 10), round(end * 10) + 1):
        buffer.add(edge("odom", "base", tenth / 10, speed * tenth / 10), False)


def x_at(buffer, seconds):
    return pytest.approx(buffer.lookup("odom", "base", ns(seconds))[0, 3])


def refusal(buffer, target, source, seconds):
    with pytest.raises(GeometryError) as caught:
        buffer.lookup(target, source, ns(seconds))
    return caught.value


@pytest.fixture
def buffer():
    buffer = TransformBuffer()
    buffer.add(edge("base", "camera", x=1), True)
    drive(buffer, 100, 105)
    return buffer


def test_each_edge_is_interpolated_and_then_chained(buffer):
    buffer.add(edge("odom", "base", 106, 0, yaw=math.radians(170)), False)
    buffer.add(edge("odom", "base", 107, 4, yaw=math.radians(-170)), False)
    np.testing.assert_allclose(buffer.lookup("odom", "camera", ns(106.5)) @ [1, 1, 1, 1], [0, -1, 1, 1], atol=1e-12)
    np.testing.assert_allclose(buffer.lookup("/camera", "/odom", ns(106.5)) @ [0, -1, 1, 1], [1, 1, 1, 1])


@pytest.mark.parametrize(
    ("lookup", "cause", "is_pending", "words"),
    [
        (("odom", "camra", 101), "unknown_frame", True, "Did you mean 'camera'"),
        (("odom", "", 101), "unknown_frame", False, "header.frame_id"),
        (("odom", "lidar", 101), "unconnected_frames", True, "'lidar' is in the tree of 'mast'"),
        (("odom", "hen", 101), "transform_loop", False, "'hen', 'egg'"),
        (("egg", "hen", 101), "transform_loop", False, "Stop publishing"),
        (("odom", "camera", 105.25), "transform_late", True, "0.250 s newer than the newest transform from 'odom'"),
        (("odom", "camera", 99), "stamp_too_old", False, "1.000 s older"),
        (("odom", "camera", 0), "stamp_too_old", False, "use_sim_time"),
    ],
)
def test_a_refusal_names_its_cause(buffer, lookup, cause, is_pending, words):
    for parent, child in (("mast", "lidar"), ("hen", "egg"), ("egg", "hen")):
        buffer.add(edge(parent, child), True)
    error = refusal(buffer, *lookup)
    assert (error.cause, error.is_pending) == (cause, is_pending) and words in str(error)


def test_trouble_above_the_common_frame_does_not_matter(buffer):
    buffer.add(edge("map", "odom", 1), False)
    buffer.add(edge("odom", "map", 1), False)
    assert x_at(buffer, 101) == 101
    assert buffer.lookup("base", "camera", ns(999))[0, 3] == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"parent": "/"}, "empty"),
        ({"child": "x" * 5000}, "longer than"),
        ({"parent": "/base"}, "its own parent"),
        ({"translation": (math.inf, -math.inf, 0)}, "NaN or infinity"),
        ({"rotation": (0, 0, 0, 0)}, "length 0"),
    ],
)
@pytest.mark.parametrize("is_static", [False, True])
def test_a_bad_transform_is_refused_and_changes_nothing(buffer, change, words, is_static):
    with pytest.raises(GeometryError, match=words) as caught:
        buffer.add(edge("odom", "base", 101)._replace(**change), is_static)
    assert len(str(caught.value)) < 600
    assert x_at(buffer, 101) == 101


def test_a_quaternion_near_unit_length_does_not_scale(buffer):
    buffer.add(Transform("base", "camera", 0, (0, 0, 0), (0.71, 0, 0, 0.71)), True)
    assert np.linalg.det(buffer.lookup("base", "camera", 0)) == pytest.approx(1)


def test_the_last_transform_says_whether_a_frame_is_static(buffer):
    buffer.add(edge("odom", "base", x=7), True)
    assert x_at(buffer, 101) == 7
    drive(buffer, 200, 201)
    assert x_at(buffer, 200.55) == 200.55


def test_clear_keeps_the_static_frames(buffer):
    buffer.clear()
    assert refusal(buffer, "odom", "base", 101).cause == "unknown_frame"
    assert buffer.lookup("base", "camera", 0)[0, 3] == 1


@pytest.mark.parametrize("wild", [0, 50, 120, 2e9])
def test_one_wild_stamp_changes_nothing(buffer, wild):
    buffer.add(edge("odom", "base", wild, -1), False)
    assert refusal(buffer, "odom", "base", 105.05).is_pending
    drive(buffer, 105.1, 105.1)
    assert (x_at(buffer, 100), x_at(buffer, 105.05)) == (100, 105.05)


def test_a_stamp_some_seconds_ahead_is_soon_forgotten(buffer):
    buffer.add(edge("odom", "base", 109, -1), False)
    drive(buffer, 105.1, 105.2)
    assert x_at(buffer, 105.15) == 105.15
    assert refusal(buffer, "odom", "base", 105.3).is_pending


@pytest.mark.parametrize("start", [0, 100, 103, 5000])
def test_it_follows_a_clock_that_jumps(buffer, start):
    drive(buffer, start, start, speed=2)
    if not 100 <= start <= 105:
        assert refusal(buffer, "odom", "base", start + 0.05).is_pending
    drive(buffer, start + 0.1, start + 0.1, speed=2)
    assert x_at(buffer, start + 0.05) == 2 * start + 0.1
    assert refusal(buffer, "odom", "base", start + 0.15).is_pending  # and not answered from before the jump


def test_it_recovers_from_a_run_of_wild_stamps(buffer):
    for wild in (2e9, 5, 1e9):
        buffer.add(edge("odom", "base", wild), False)
    drive(buffer, 106, 106.2)
    assert x_at(buffer, 106.15) == 106.15


def test_history_is_ten_seconds(buffer):
    drive(buffer, 105, 130)
    assert x_at(buffer, 120) == 120
    assert refusal(buffer, "odom", "base", 119.99).cause == "stamp_too_old"


@pytest.mark.parametrize("kind", ["a clock that hardly moves", "new moving frames", "new static frames"])
def test_memory_stays_flat(buffer, monkeypatch, kind):
    monkeypatch.setattr(transforms, "MAX_SAMPLES", 500)
    monkeypatch.setattr(transforms, "MAX_FRAMES", 50)
    held = []
    tracemalloc.start()
    for number in range(4001):
        buffer.add(edge("odom", f"tag{number * ('new' in kind)}", number / 1e9), "static" in kind)
        buffer.add(edge("odom", "base", 105, 105), False)
        if number in (2000, 4000):
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 20_000
    assert x_at(buffer, 105) == 105
