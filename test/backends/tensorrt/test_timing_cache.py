"""The timing cache's file needs no GPU. What TensorRT makes of it does."""

from dataclasses import replace

import numpy as np
import pytest

from support import toy
from tkdnn_ros import Detector
from tkdnn_ros.backends.tensorrt import timing_cache
from tkdnn_ros.backends.tensorrt.cache import EngineKey, timing_cache_paths
from tkdnn_ros.backends.tensorrt.timing_cache import read_timings, write_timings

KEY = EngineKey("a" * 64, "3x416x416", "", "1.1", "fp16", 2, None, None, "10.3.0", "Orin (sm_87)")
TIMINGS = bytes(range(256))


@pytest.mark.parametrize(
    ("name", "value", "is_shared"),
    [
        ("model_content", "b" * 64, True),
        ("input_shape", "3x608x608", True),
        ("calibration", "c" * 64, True),
        ("max_batch", 8, True),
        ("precision", "int8", False),
        ("optimization_level", 1, False),
        ("dla_core", 0, False),
        ("tensorrt", "10.16.0", False),
        ("gpu", "Thor (sm_110)", False),
    ],
)
def test_timings_are_shared_between_models_but_not_between_builders(tmp_path, name, value, is_shared):
    ours, theirs = (timing_cache_paths([tmp_path], key) for key in (KEY, replace(KEY, **{name: value})))
    assert ours[0].parent == tmp_path and (ours == theirs) == is_shared


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"x", lambda data: b""])
def test_a_damaged_file_reads_as_no_timings(tmp_path, damage):
    path = tmp_path / "fp16.timings"
    assert read_timings(path) == b""
    write_timings(path, TIMINGS)
    assert read_timings(path) == TIMINGS
    path.write_bytes(damage(path.read_bytes()))
    assert read_timings(path) == b""


def test_a_file_past_the_limit_is_started_anew(tmp_path, monkeypatch):
    write_timings(tmp_path / "fp16.timings", TIMINGS)
    monkeypatch.setattr(timing_cache, "MAX_BYTES", len(TIMINGS) - 1)
    assert read_timings(tmp_path / "fp16.timings") == b""


@pytest.mark.gpu
def test_timings_that_tensorrt_cannot_read_cost_only_time_and_good_ones_serve_again(toy_model, gpu_options, tmp_path):
    with Detector(toy_model, **gpu_options) as detector:
        key = replace(detector.backend.runner.entry.key, optimization_level=1)
    (path,) = timing_cache_paths([tmp_path], key)
    write_timings(path, TIMINGS)
    kept = []
    for _ in range(2):
        with Detector(toy_model, **{**gpu_options, "optimization_level": 1, "engine_dir": tmp_path}) as detector:
            np.testing.assert_allclose(detector.detect([toy.picture(("red", 1, 2))])[0].xyxy, [toy.box(1, 2)], atol=0.5)
            assert detector.backend.runner.built
            detector.backend.runner.entry.path.unlink()
        kept.append(read_timings(path))
    assert kept[0] not in (b"", TIMINGS)
    assert sorted(kept[1]) == sorted(kept[0])  # kernels that are timed again never give the very same times
