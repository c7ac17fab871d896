import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tkdnn_ros.pipeline.live.batcher import LIVE_S, Batcher

TIMEOUT = 0.005


def with_live_cameras(cameras, max_batch):
    batcher = Batcher(cameras, max_batch, TIMEOUT)
    for camera in range(cameras):
        batcher.offer(camera, "first", 0.0)
    batcher.clear()
    return batcher


def simulate(arrivals, cameras, max_batch, busy_s):
    """Runs (time, camera) arrivals past a detector. Returns the batches as (time, frames), and the replaced."""
    batcher, batches, replaced, now = Batcher(cameras, max_batch, TIMEOUT), [], [], 0.0
    for number, (arrival, camera) in enumerate([*arrivals, (math.inf, None)]):
        while (leaves := max(now, batcher.due())) < arrival:
            batches.append((leaves, batcher.take(leaves)))
            now = leaves + busy_s
        now = max(now, arrival)
        if camera is not None and (old := batcher.offer(camera, (camera, arrival, number), arrival)):
            replaced.append(old)
    return batches, replaced


def test_one_camera_alone_never_waits():
    for cameras in (1, 4):
        batcher = Batcher(cameras, 4, TIMEOUT)
        batcher.offer(0, "a", 10.0)
        assert batcher.take(10.0) == ["a"]


def test_a_batch_leaves_as_soon_as_every_live_camera_has_a_frame():
    batcher = with_live_cameras(2, 4)
    batcher.offer(1, "b", 0.100)
    assert batcher.take(0.101) == []
    batcher.offer(0, "a", 0.102)
    assert batcher.take(0.102) == ["b", "a"]


def test_a_full_batch_waits_for_nobody():
    batcher = with_live_cameras(3, 2)
    batcher.offer(0, "a", 0.1)
    batcher.offer(1, "b", 0.1)
    assert batcher.take(0.1) == ["a", "b"]


def test_the_newest_frame_wins_and_keeps_the_deadline():
    batcher = with_live_cameras(2, 2)
    batcher.offer(0, "old", 0.100)
    assert batcher.offer(0, "new", 0.104) == "old"
    assert batcher.due() == pytest.approx(0.100 + TIMEOUT)
    assert batcher.take(0.1051) == ["new"]


def test_a_dead_camera_is_not_waited_for_however_long_the_timeout():
    batcher = with_live_cameras(2, 2)
    batcher.timeout_s = 10
    batcher.offer(0, "a", 0.5)
    assert batcher.due() == LIVE_S
    batcher.clear()
    batcher.offer(0, "b", 2.0)
    assert batcher.take(2.0) == ["b"]


def test_a_slow_camera_is_waited_for_only_when_its_frame_may_come():
    batcher = Batcher(2, 2, TIMEOUT)
    for tick in range(10):
        batcher.offer(1, "slow", tick * 0.5)
    batcher.clear()
    batcher.offer(0, "a", 4.6)
    assert batcher.take(4.6) == ["a"]
    batcher.offer(0, "b", 4.998)
    assert batcher.take(4.998) == []


@st.composite
def traffic(draw):
    cameras = draw(st.integers(1, 6))
    gaps = st.sampled_from([0, 0.001, 0.004, 0.03, 1.5])
    now, arrivals = 0.0, []
    for gap, camera in draw(st.lists(st.tuples(gaps, st.integers(0, cameras - 1)), min_size=1, max_size=80)):
        now += gap
        arrivals.append((now, camera))
    return arrivals, cameras, draw(st.integers(1, 6))


@settings(max_examples=200)
@given(traffic(), st.sampled_from([0, 0.002, 0.05]))
def test_each_frame_leaves_once_in_time_and_as_the_newest_or_is_replaced(case, busy_s):
    arrivals, cameras, max_batch = case
    batches, replaced = simulate(arrivals, cameras, max_batch, busy_s)
    taken = [frame for _, frames in batches for frame in frames]
    assert sorted(number for *_, number in taken + replaced) == list(range(len(arrivals)))
    turns = math.ceil(cameras / max_batch)
    for leaves, frames in batches:
        assert 1 <= len({camera for camera, *_ in frames}) == len(frames) <= max_batch
        for camera, arrival, number in frames:
            assert arrival <= leaves <= arrival + TIMEOUT + turns * busy_s + 1e-9
            assert not [time for time, other in arrivals[number + 1 :] if other == camera and time < leaves]


@given(st.lists(st.integers(100, 1000), min_size=2, max_size=7), st.integers(1, 4))
def test_under_overload_each_camera_gets_the_same_share_whatever_its_rate(rates, max_batch):
    arrivals = sorted((tick / rate, camera) for camera, rate in enumerate(rates) for tick in range(rate))
    batches, _ = simulate(arrivals, len(rates), max_batch, busy_s=0.02)
    shares = Counter(camera for _, frames in batches for camera, *_ in frames)
    assert len(shares) == len(rates)
    assert max(shares.values()) - min(shares.values()) <= 2
