"""Which live frames are taken, and when their batches leave, in simulated time."""

import itertools
import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tkdnn_ros.detections import Timing
from tkdnn_ros.pipeline import batching
from tkdnn_ros.pipeline.batching import LIVE_S, Batcher, RateCap, SharedRateCap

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


class Rig:
    def __init__(self, monkeypatch, upload_s, device_s):
        self.now = self.device_free_at = 0.0
        self.upload_s, self.device_s = upload_s, device_s
        self.numbers = itertools.count()
        self.submitted, self.delivered, self.finished_at = [], [], {}
        monkeypatch.setattr(batching, "time", SimpleNamespace(sleep=self.pass_time))
        self.dispatcher = batching.Dispatcher(Batcher(1, 1, 0), lambda: self.now)
        self.pass_time(0)
        for results, _ in self.dispatcher.batches(self.submit):
            self.deliver(results)

    def pass_time(self, seconds):
        self.now += seconds + 1e-9
        self.dispatcher.offer(0, (next(self.numbers), self.now))

    def submit(self, frames):
        self.pass_time(self.upload_s)
        device_s = self.device_s(len(self.submitted))
        finish = self.finished_at[frames[0]] = self.device_free_at = max(self.now, self.device_free_at) + device_s
        self.submitted += frames

        def result():
            self.pass_time(max(0, finish - self.now))
            return [
                SimpleNamespace(frame=frames[0], detections=SimpleNamespace(timing=Timing(inference_ms=device_s * 1e3)))
            ]

        return SimpleNamespace(ready=lambda: self.now >= finish, result=result, results=frames)

    def deliver(self, results):
        (result,) = results
        self.delivered.append((result.frame, self.now))
        if len(self.delivered) == 50:
            self.dispatcher.stop()

    def longest_hold_s(self):
        return max(at - self.finished_at[frame] for frame, at in self.delivered)


def test_a_slow_device_is_kept_busy_without_ageing_frames_in_its_queue(monkeypatch):
    rig = Rig(monkeypatch, upload_s=0.004, device_s=lambda _: 0.030)
    assert [frame for frame, _ in rig.delivered] == rig.submitted
    assert rig.now / len(rig.delivered) == pytest.approx(0.030, rel=0.02)
    assert max(at - taken for (_, taken), at in rig.delivered) < 0.004 + 0.030 + 0.001
    assert rig.longest_hold_s() < 0.001


def test_a_fast_device_has_its_results_delivered_before_the_next_upload(monkeypatch):
    assert Rig(monkeypatch, upload_s=0.004, device_s=lambda _: 0.001).longest_hold_s() < 1e-6


def test_a_device_that_speeds_up_is_not_waited_for_in_vain(monkeypatch):
    rig = Rig(monkeypatch, upload_s=0.001, device_s=lambda number: 0.100 if number < 10 else 0.010)
    assert rig.longest_hold_s() < 0.0021


def test_idle_time_goes_to_work_ahead_until_a_batch_is_due():
    dispatcher = batching.Dispatcher(Batcher(1, 1, 0))
    pauses = iter([0.0, 0.002, 0.0, 0.0])
    events = []

    def work_ahead():
        events.append("work")
        if len(events) == 3:
            dispatcher.offer(0, "frame")
        return next(pauses)

    def submit(frames):
        events.extend(frames)
        dispatcher.stop()

    assert list(dispatcher.batches(submit, work_ahead)) == []
    assert events == ["work", "work", "work", "frame"]


def admitted(times, rate_hz):
    cap = RateCap()
    return [time for time in times if cap.admits(time, rate_hz)]


@pytest.mark.parametrize(("cap_hz", "expected"), [(0, 300), (1, 10), (10, 100), (20, 200), (30, 300), (100, 300)])
def test_a_jittery_30_hz_camera_gives_the_capped_rate(cap_hz, expected):
    jitter = random.Random(0)
    times = [tick / 30 + jitter.uniform(0, 0.008) for tick in range(300)]
    assert len(admitted(times, cap_hz)) == pytest.approx(expected, abs=1, rel=0)


@given(st.lists(st.floats(0, 3), max_size=100), st.floats(0.5, 50))
def test_no_stretch_of_time_holds_more_than_its_share(times, rate_hz):
    passed = admitted(sorted(times), rate_hz)
    for first, start in enumerate(passed):
        for count, end in enumerate(passed[first:]):
            assert count <= (end - start) * rate_hz + 0.5 + 1e-9


def test_a_higher_cap_takes_effect_at_once():
    cap = RateCap()
    assert cap.admits(0, 0.01) and not cap.admits(1, 0.01)
    assert sum(cap.admits(1 + tick / 30, 10) for tick in range(30)) in (9, 10, 11)


def shared(frames, rate_hz):
    """Takes (arrival, stamp, camera, tick), and returns the admitted ticks of each camera."""
    cap, ticks = SharedRateCap(), {}
    for now, stamp, camera, tick in sorted(frames):
        if cap.admits(camera, now, stamp, rate_hz):
            ticks.setdefault(camera, set()).add(tick)
    return ticks


@pytest.mark.parametrize("cap_hz", [3, 7, 10, 15, 20])
@pytest.mark.parametrize(("delay_s", "is_stamped"), [(0.001, False), (0.016, True)])
def test_cameras_that_fire_together_keep_the_same_instants_though_one_starts_later(cap_hz, delay_s, is_stamped):
    jitter = random.Random(0)
    frames = [
        (tick / 30 + camera * delay_s + jitter.uniform(0, 0.003), is_stamped * (100 + tick / 30), camera, tick)
        for camera in (0, 1)
        for tick in range(4 * camera, 900)
    ]
    first, second = ({tick for tick in ticks if tick >= 15} for ticks in shared(frames, cap_hz).values())
    assert first == second and len(first) == pytest.approx(29.5 * cap_hz, abs=2)


def test_cameras_that_run_freely_each_get_the_cap_or_all_their_frames():
    jitter, rates = random.Random(0), (30, 24, 10, 4)
    frames = [
        (0.013 * hz + tick / hz + jitter.uniform(0, 0.008), 0, hz, tick) for hz in rates for tick in range(30 * hz)
    ]
    counts = {hz: len(ticks) for hz, ticks in shared(frames, 10).items()}
    assert counts == pytest.approx({30: 300, 24: 300, 10: 300, 4: 120}, abs=2)
