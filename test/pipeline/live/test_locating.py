"""The locating thread holds its feeder back while it is behind, and not while it waits for geometry."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event
from types import SimpleNamespace

import pytest

from tkdnn_ros.pipeline.live import locating

CAMERAS = ["left", "right"]


def result(camera):
    return SimpleNamespace(sample=SimpleNamespace(camera=SimpleNamespace(name=camera)))


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch):
    monkeypatch.setattr(locating, "PATIENCE_S", 60)


@contextmanager
def running(place):
    delivered = []
    thread = locating.Locating(SimpleNamespace(cameras=CAMERAS, place=place), SimpleNamespace(), delivered.append)
    with ThreadPoolExecutor(2) as threads:
        loop = threads.submit(thread.run)
        try:
            yield thread, delivered, threads
        finally:
            thread.stop()
        loop.result(30)


def test_a_round_of_untried_results_holds_the_feeder_until_they_are_placed():
    may_place = Event()
    with running(lambda *_: may_place.wait(30)) as (thread, delivered, threads):
        thread.offer(result("left"))
        threads.submit(thread.catch_up).result(30)
        thread.offer(result("right"))
        feeder = threads.submit(thread.catch_up)
        assert not wait([feeder], 0.05).done
        may_place.set()
        feeder.result(30)
        assert delivered


def test_results_that_wait_for_their_geometry_hold_nobody(monkeypatch):
    monkeypatch.setattr("tkdnn_ros.pipeline.geometry.synchroniser.PATIENCE_S", 60)
    with running(lambda _, may_wait: not may_wait) as (thread, delivered, threads):
        for camera in CAMERAS * 4:
            thread.offer(result(camera))
            threads.submit(thread.catch_up).result(30)
        assert not delivered
