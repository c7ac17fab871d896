"""The live runner's queues, and what a result keeps alive while it waits for its geometry."""

import math
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Event
from types import SimpleNamespace

import pytest

from support import toy
from support.processes import wait_for
from support.video import video_entries
from tkdnn_ros import Detector, Frame
from tkdnn_ros.frame_source import FrameSource, InputFrame
from tkdnn_ros.images.bitstream import PacketKind
from tkdnn_ros.messages.cameras import Camera, CompressedImage
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline import live, queues
from tkdnn_ros.pipeline.locator import Synchroniser
from tkdnn_ros.pipeline.outputs import When
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.pipeline.stats import CameraStats

CAMERAS = ["left", "right"]
CAMERA = Camera("/front/image_raw", "front")


@pytest.fixture(autouse=True)
def endless_timeout(monkeypatch):
    monkeypatch.setattr(queues, "GEOMETRY_TIMEOUT_S", 60)


def result(camera):
    return SimpleNamespace(frame=SimpleNamespace(camera=SimpleNamespace(name=camera)))


@contextmanager
def late_thread(place):
    queue = queues.LateQueue(len(CAMERAS))
    synchroniser = Synchroniser()
    delivered = []

    def run():
        for batch in queue.batches(lambda: synchroniser.deadline(CAMERAS)):
            delivered.extend(synchroniser.finished(batch.results, time.monotonic(), place))

    with ThreadPoolExecutor(2) as threads:
        loop = threads.submit(run)
        try:
            yield queue, delivered, threads
        finally:
            queue.stop()
        loop.result(30)


def test_a_round_of_untried_results_holds_the_feeder_until_they_are_placed():
    may_place = Event()
    with late_thread(lambda *_: may_place.wait(30)) as (queue, delivered, threads):
        queue.put([result("left")])
        threads.submit(queue.wait_until_caught_up).result(30)
        queue.put([result("right")])
        feeder = threads.submit(queue.wait_until_caught_up)
        assert not wait([feeder], 0.05).done
        may_place.set()
        feeder.result(30)
        assert delivered


def test_results_that_wait_for_their_geometry_hold_nobody_and_leave_when_it_comes():
    has_come = Event()
    with late_thread(lambda _, may_wait: has_come.is_set() or not may_wait) as (queue, delivered, threads):
        for camera in CAMERAS * 4:
            queue.put([result(camera)])
            threads.submit(queue.wait_until_caught_up).result(30)
        assert not delivered
        has_come.set()
        queue.wake()
        wait_for(lambda: len(delivered) == 8, timeout=10)


def test_only_the_newest_item_waits():
    queue = queues.NewestOnly()
    assert [queue.offer(item) for item in "abc"] == [None, "a", "b"]
    assert queue.take() == "c"
    with ThreadPoolExecutor(1) as thread:
        taken = thread.submit(queue.take)
        assert not wait([taken], 0.05).done
        assert queue.offer("d") is None
        assert taken.result(30) == "d"
    assert queue.offer("e") is None
    assert (queue.stop(), queue.offer("f"), queue.take()) == ("e", "f", None)


class QueueSource(FrameSource):
    def __init__(self):
        self.cameras = [CAMERA]
        self.queue = SimpleQueue()

    def frames(self, context):
        yield from iter(self.queue.get, None)

    def close(self):
        self.queue.put(None)


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_waiting_result_holds_its_pixels_only_for_an_annotated_image(toy_model, is_watched):
    image = Frame.from_array(toy.picture(("red", 0, 0)))
    size = (image.width, image.height)
    pixels = weakref.ref(image)
    subjects = []
    failures = []
    sink = SimpleNamespace(is_wanted=lambda _: is_watched, send=lambda _, subject: subjects.append(subject))
    source = QueueSource()
    source.queue.put(InputFrame(CAMERA, Header.at(1), image, time.monotonic()))
    del image
    with Detector(toy_model, backend="cpu") as detector, ThreadPoolExecutor(1) as gpu_thread:
        pipeline = Pipeline(
            detector, Settings({"locate": "ground"}).resolve(detector.model, detector.options, [CAMERA])
        )
        runner = live.LiveRunner(pipeline, [source], {"front": CameraStats(0)}, sink, lambda: 0)
        runner.start(gpu_thread, failures.append)
        try:
            wait_for(lambda: failures or pipeline.deadline() < math.inf, "the result to be held back")
        finally:
            runner.stop()
        assert not failures
        assert (pixels() is not None) == is_watched
    assert subjects[0].size == size


def test_a_decoder_that_falls_behind_skips_to_a_key_frame_with_its_parameter_sets():
    queue = queues.DecodeQueue()
    frames = [InputFrame(CAMERA, Header.at(number), None) for number in range(1000)]
    assert sum(queue.offer(frame, PacketKind(True, False)) for frame in frames[:998]) > 900
    assert "keep up" in queue.take().loss
    queue.offer(frames[998], PacketKind(False, False))
    queue.offer(frames[999], PacketKind(True, True))
    assert [queue.take().frame for _ in range(2)] == frames[998:]


@pytest.mark.parametrize(
    ("parameters", "drop", "kept"),
    [({"max_rate_hz": 0.25}, "dropped_rate", 5), ({"max_frame_age_ms": 6500.0}, "dropped_age", 6)],
)
def test_frames_that_a_limit_drops_do_not_spoil_a_video(toy_model, parameters, drop, kept):
    results = []
    failures = []

    def send(topics, subject):
        if topics and topics[0].output.when is When.FIRST:
            results.append(subject)

    source = QueueSource()
    stats = CameraStats(0)
    with Detector(toy_model, backend="cpu") as detector, ThreadPoolExecutor(1) as gpu_thread:
        pipeline = Pipeline(detector, Settings(parameters).resolve(detector.model, detector.options, [CAMERA]))
        sink = SimpleNamespace(is_wanted=lambda _: False, send=send)
        runner = live.LiveRunner(pipeline, [source], {"front": stats}, sink, lambda: 120 * 10**9)
        runner.start(gpu_thread, failures.append)
        try:
            for number, (_, _, message) in enumerate(video_entries("isaac", "h264", 20)):
                header = Header(100 + number, 0, "front")
                source.queue.put(InputFrame(CAMERA, header, CompressedImage(header, "h264", message.data.data), number))
                wait_for(lambda number=number: failures or stats["processed"] + stats[drop] > number)
        finally:
            runner.stop()
    assert not failures and len(results) == pytest.approx(kept, abs=1)
    for each in results:
        number = each.frame.header.sec - 100
        assert each.detections.xyxy.tolist() == [toy.box(number % 8, number // 8)]
