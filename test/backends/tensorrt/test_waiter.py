import time

import pytest

from tkdnn_ros.backends.tensorrt.waiter import Waiter


class Deadline:
    """A signal that is set at a given time."""

    def __init__(self, seconds):
        self.at, self.queries = time.monotonic() + seconds, 0

    def query(self):
        self.queries += 1
        return time.monotonic() >= self.at

    def synchronize(self):
        time.sleep(max(0, self.at - time.monotonic()))


@pytest.mark.parametrize("learnt_s", [0.0, 0.02, 0.1, 0.15])
def test_it_returns_only_when_done_and_never_polls_for_long(learnt_s):
    waiter = Waiter()
    waiter.learn(1, learnt_s)
    finished = Deadline(0.1)
    waiter.wait(finished, waiter.expect(1))
    assert finished.query()
    assert finished.queries < 5000  # polling throughout would take about 100,000


def test_a_queued_batch_is_expected_after_the_one_before_it_at_its_shortest_time():
    waiter = Waiter()
    for seconds in (300, 200, 400):
        waiter.learn(2, seconds)
    first = waiter.expect(2)
    assert waiter.expect(2) - first == pytest.approx(200)
