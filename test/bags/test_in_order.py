import sys
import time
from threading import Event

import pytest

from tkdnn_ros.bags.frames.in_order import InOrder


@pytest.fixture(autouse=True)
def frequent_thread_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("threads", [1, 12])
@pytest.mark.parametrize("count", [0, 3, 8, 2001])
def test_results_leave_in_order_and_in_groups_however_long_each_takes(count, threads):
    def work(number):
        time.sleep(0.001 * (number % 7 == 0))
        return -number

    def deliver(results):
        time.sleep(0.0001 * (len(delivered) % 3 == 0))
        delivered.append(results)

    delivered = []
    InOrder((number for number in range(count)), work, deliver, 4).run(threads)
    assert delivered == [[-number for number in range(at, min(at + 4, count))] for at in range(0, count, 4)] + [[]]


def test_an_error_is_delivered_while_another_thread_waits_for_a_task():
    delivered, asking, reported = [], Event(), Event()

    def tasks():
        yield 0
        asking.set()
        delivered.append(reported.wait(30))

    def work(number):
        asking.wait(30)
        return 1 / number

    def deliver(error):
        delivered.append(type(error))
        reported.set()

    InOrder(tasks(), work, deliver, 4).run(2)
    assert delivered == [ZeroDivisionError, True]
