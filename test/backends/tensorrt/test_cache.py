"""The files of engines and of timings. These need no GPU."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import numpy as np
import pytest

from support import toy
from tkdnn_ros import Detector
from tkdnn_ros.backends.tensorrt import cache as timing_cache
from tkdnn_ros.backends.tensorrt.cache import (
    BuiltEngine,
    EngineCache,
    EngineKey,
    gpu_kind,
    read_timings,
    timing_cache_paths,
    write_timings,
)
from tkdnn_ros.errors import CancelledError, TkdnnError

KEY = EngineKey("a" * 64, "3x416x416", "", "1.1", "fp16", 2, None, None, "10.3.0", "Orin (sm_87)")
PLAN = bytes(range(256)) * 8

TIMINGS = bytes(range(256))


def obtain(*folders, key=KEY, build=lambda: BuiltEngine(PLAN), allow_build=True, cancel=None):
    return EngineCache(list(folders), "net", key, bytes).obtain(build, allow_build, cancel or Event())


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, "tkdnn_ros")


def test_a_second_start_builds_nothing(tmp_path):
    first, second = obtain(tmp_path / "new"), obtain(tmp_path / "new")
    assert (first.built, second.built, second.engine) == (True, False, PLAN)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_content", "b" * 64),
        ("input_shape", "3x608x608"),
        ("calibration", "c" * 64),
        ("converter", "2.1"),
        ("precision", "int8"),
        ("max_batch", 3),
        ("optimization_level", 0),
        ("dla_core", 0),
        ("tensorrt", "10.16.0"),
        ("gpu", "Thor (sm_110)"),
    ],
)
def test_each_part_of_the_key_forces_a_build_and_is_named(tmp_path, caplog, name, value):
    obtain(tmp_path)
    key = replace(KEY, **{name: value})
    with pytest.raises(TkdnnError, match=rf"allow_build is false.* {name} is .*, not {str(value)[:4]}"):
        obtain(tmp_path, key=key, allow_build=False)
    assert obtain(tmp_path, key=key).built
    assert f"{name} is" in caplog.text
    assert not obtain(tmp_path).built


def test_the_smallest_engine_that_is_large_enough_serves(tmp_path):
    for size in (1, 4, 16):
        obtain(tmp_path, key=replace(KEY, max_batch=size))
    assert obtain(tmp_path, allow_build=False).entry.key.max_batch == 4


def test_a_shipped_engine_serves_under_any_name_and_nothing_is_written(tmp_path):
    obtain(tmp_path / "shipped").entry.path.rename(tmp_path / "shipped" / "fleet.engine")
    assert obtain(tmp_path / "own", tmp_path / "shipped", allow_build=False).engine == PLAN
    assert not (tmp_path / "own").exists()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data[:-100], "is cut off"),
        (lambda data: data[:40], "damaged in its header"),
        (lambda data: data[:-1] + b"x", "wrong checksum"),
        (lambda data: PLAN, "not written by this version"),
        (lambda data: b"", "not written by this version"),
    ],
)
def test_a_bad_file_is_rebuilt_with_the_reason(tmp_path, caplog, damage, reason):
    path = obtain(tmp_path).entry.path
    path.write_bytes(damage(path.read_bytes()))
    assert obtain(tmp_path).built
    assert reason in caplog.text
    assert obtain(tmp_path, allow_build=False).engine == PLAN


def test_a_failed_build_leaves_nothing_behind(tmp_path):
    def fail():
        raise TkdnnError("no tactic")

    with pytest.raises(TkdnnError, match="no tactic"):
        obtain(tmp_path, build=fail)
    assert [path for path in tmp_path.iterdir() if path.suffix != ".lock"] == []
    assert obtain(tmp_path).built


def test_an_engine_that_fails_its_check_is_not_kept_and_an_unchecked_one_stays_marked(tmp_path):
    def refuse(engine):
        raise TkdnnError(f"{len(engine)} wrong bytes")

    with pytest.raises(TkdnnError, match=f"{len(PLAN)} wrong bytes"):
        EngineCache([tmp_path], "net", KEY, bytes, refuse).obtain(lambda: BuiltEngine(PLAN), True, Event())
    assert not list(tmp_path.glob("*.engine"))
    EngineCache([tmp_path], "net", KEY, bytes, lambda _: "no reference").obtain(
        lambda: BuiltEngine(PLAN), True, Event()
    )
    assert obtain(tmp_path, allow_build=False).entry.unchecked == "no reference"


def test_orins_are_told_apart_but_not_by_what_their_firmware_keeps_back():
    modules = [(4, 3.6), (8, 7.4), (8, 15.3), (16, 29.9), (16, 61.4), (8, 61.4)]
    kinds = [gpu_kind("Orin", "sm_87", count, int(gib * 2**30)) for count, gib in modules]
    assert len(set(kinds)) == len(modules)
    assert gpu_kind("Orin", "sm_87", 8, int(7.6 * 2**30)) == kinds[1]


def test_of_several_starts_at_once_one_builds(tmp_path):
    def slow():
        time.sleep(0.3)
        return BuiltEngine(PLAN)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: obtain(tmp_path, build=slow), range(4)))
    assert sorted(result.built for result in results) == [False, False, False, True]


def test_waiting_for_another_build_can_be_cancelled(tmp_path):
    cancelled = Event()
    cancelled.set()

    def build_while_another_waits():
        with ThreadPoolExecutor(1) as pool, pytest.raises(CancelledError):
            pool.submit(obtain, tmp_path, cancel=cancelled).result()
        return BuiltEngine(PLAN)

    assert obtain(tmp_path, build=build_while_another_waits).built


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


def test_only_an_engine_that_passes_its_check_leaves_timings(tmp_path):
    def refuse(_engine):
        raise TkdnnError("a wrong engine")

    def build():
        return BuiltEngine(PLAN, timings=TIMINGS)

    (path,) = timing_cache_paths([tmp_path], KEY)
    with pytest.raises(TkdnnError, match="a wrong engine"):
        EngineCache([tmp_path], "net", KEY, bytes, refuse).obtain(build, True, Event())
    assert not path.exists()
    obtain(tmp_path, build=build)
    assert read_timings(path) == TIMINGS


def test_a_file_past_the_limit_is_started_anew(tmp_path, monkeypatch):
    write_timings(tmp_path / "fp16.timings", TIMINGS)
    monkeypatch.setattr(timing_cache, "MAX_TIMINGS_BYTES", len(TIMINGS) - 1)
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
