import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkdnn_ros.pipeline.rate_cap import RateCap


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
