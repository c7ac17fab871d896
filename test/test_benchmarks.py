"""The benchmarks' verdicts can fail."""

import runpy

import pytest

from support.data import REPOSITORY

trend_check = runpy.run_path(str(REPOSITORY / "benchmarks" / "soak_memory.py"))["trend_check"]

WANDERING = [884, 886, 888, 886, 886, 884]


@pytest.mark.parametrize(
    ("floors", "is_flat"),
    [
        (WANDERING, True),
        (WANDERING[:5], True),
        ([884, 886, 886, 886, 886], True),  # a pool that grows once
        ([mb + 2 * cycle for cycle, mb in enumerate(WANDERING)], False),
        ([mb + 2 * cycle for cycle, mb in enumerate(WANDERING[1:])], False),
        ([884 + 2 * (cycle // 10) for cycle in range(60)], False),
        ([884] * 4, False),  # too few to tell
    ],
)
def test_the_soak_tells_a_leak_of_one_page_a_cycle_from_pools_that_come_and_go(floors, is_flat):
    readings = [[mb + 4, mb, mb + 2 * (cycle % 3)] for cycle, mb in enumerate(floors)]
    assert trend_check("device", readings)[0] == is_flat
