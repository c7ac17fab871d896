"""The waiter in simulated time, in which every call takes a microsecond."""

import pytest

from tkdnn_ros.backends.tensorrt.waiter import LONGEST_NAP_S, POLL_S, Waiter

WAKING_S = 0.0003


class Device:
    """A clock, and the event of the batch that is waited for."""

    def __init__(self):
        self.now = self.ends_at = self.polled_s = 0.0
        self.waiter = Waiter(lambda: self.now, self.sleep)

    def sleep(self, seconds):
        self.now += seconds + 1e-6
        self.polled_s += 0 if seconds else 1e-6

    def query(self):
        return self.now >= self.ends_at

    def synchronize(self):
        self.now = max(self.now, self.ends_at) + WAKING_S

    def run(self, seconds, batch=1, fetch_s=0.0):
        """How late the waiter returns."""
        self.ends_at, self.polled_s = self.now + fetch_s + seconds, 0.0
        self.waiter.wait(self, self.waiter.expect(batch, is_queued=False, to_fetch=batch if fetch_s else 0))
        self.waiter.learn(batch, seconds)
        if fetch_s:
            self.waiter.learn_fetch(batch, fetch_s)
        return self.now - self.ends_at


@pytest.mark.parametrize("learnt_s", [0.0, 0.02, 0.1, 0.15])
def test_whatever_it_expects_it_returns_soon_after_the_end_and_polls_only_briefly(learnt_s):
    device = Device()
    device.waiter.learn(1, learnt_s)
    assert 0 <= device.run(0.1) <= LONGEST_NAP_S + 1e-5
    assert device.polled_s <= 2 * POLL_S + 1e-5


@pytest.mark.parametrize(("before_s", "after_s"), [(0.0127, 0.0043), (0.0043, 0.0127)])
def test_it_is_on_time_again_after_a_change_of_clock(before_s, after_s):
    device = Device()
    delays = [device.run(seconds) for seconds in [before_s] * 10 + [after_s] * 10]
    assert max(delays) <= LONGEST_NAP_S + 1e-5 and delays[9] < 1e-5 and delays[-1] < 1e-5


def test_it_sleeps_through_the_fetch_of_pinned_frames_and_expects_none_of_other_frames():
    device = Device()
    device.run(0.002, fetch_s=0.005)
    for fetch_s in (0.005, 0.0, 0.005):
        assert device.run(0.002, fetch_s=fetch_s) < 1e-5 and device.polled_s <= POLL_S + 1e-5


def test_a_large_batch_that_ends_early_does_not_delay_the_small_ones_behind_it():
    device = Device()
    device.waiter.learn(8, 0.5)
    device.waiter.learn(1, 0.002)
    device.run(0.01, batch=8)
    assert device.waiter.expect(1, is_queued=True) == pytest.approx(device.now + 0.002, abs=1e-5)


def test_a_queued_batch_is_expected_after_the_one_before_it_at_its_shortest_time():
    waiter = Waiter()
    for seconds in (300, 200, 400):
        waiter.learn(2, seconds)
    first = waiter.expect(2, is_queued=False)
    assert waiter.expect(2, is_queued=True) - first == pytest.approx(200)
