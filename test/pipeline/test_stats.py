import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkdnn_ros.pipeline.stats import CameraStats, percentile


def test_rates_and_latencies_cover_the_last_five_reports_and_totals_cover_all():
    stats = CameraStats(0.0)
    for second in range(1, 11):
        stats.count("received", 30 if second <= 5 else 10)
        stats.count("dropped_busy")
        stats.count("dropped_age")
        stats.count_processed(total_ms=-second, age_ms=math.nan if second % 2 else second)
        report = stats.report(second)
    assert (report.totals["received"], report.totals["processed"], stats.dropped) == (200, 10, 20)
    assert (report.rate_hz("received"), report.rate_hz("rejected")) == (10, 0)
    assert (report.total_ms, report.age_ms) == ([-10, -9, -8, -7, -6], [6, 8, 10])


@given(st.lists(st.floats(0, 100), min_size=1), st.sampled_from([50, 90, 99]))
def test_percentiles_are_by_nearest_rank(values, percent):
    value = percentile(sorted(values), percent)
    assert 100 * np.sum(np.less(values, value)) < percent * len(values) <= 100 * np.sum(np.less_equal(values, value))


def test_no_values_have_no_percentile():
    assert percentile([], 50) == pytest.approx(math.nan, nan_ok=True)
