import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkdnn_ros.pipeline.live.rate_cap import RateCap, SharedRateCap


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
