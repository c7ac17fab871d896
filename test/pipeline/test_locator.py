"""Pairing frames with their geometry, on a clock that the test gives."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support.drive import entries
from tkdnn_ros import Detector
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.messages.cameras import read_image_message
from tkdnn_ros.messages.results import Header, encode_objects, encode_obstacles
from tkdnn_ros.perception import fusion
from tkdnn_ros.pipeline import locator
from tkdnn_ros.pipeline.batch import Batch
from tkdnn_ros.pipeline.locator import Synchroniser
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.scan_history import History, Stamped
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.system.yaml_files import read_parameters


def result(camera, deadline):
    frame = SimpleNamespace(camera=SimpleNamespace(name=camera))
    return SimpleNamespace(frame=frame, deadline=deadline, is_ready=False)


def place(each, may_wait):
    return each.is_ready or not may_wait


def test_results_wait_in_order_for_a_while_and_hold_up_no_other_camera():
    synchroniser = Synchroniser()
    first, second, other = (result(camera, 10.2) for camera in "aab")
    second.is_ready = other.is_ready = True
    assert list(map(id, synchroniser.finished([first, second, other], 10.1, place))) == [id(other)]
    assert (synchroniser.deadline(["a", "b"]), synchroniser.deadline(["b"])) == (10.2, math.inf)
    assert list(map(id, synchroniser.finished([], 10.2, place))) == [id(first), id(second)]
    assert synchroniser.deadline(["a", "b"]) == math.inf


def test_only_so_many_wait():
    synchroniser = Synchroniser()
    assert sum(len(synchroniser.finished([result("a", 1)], 0, place)) for _ in range(100)) == 100 - 16


def history(*stamps_ms, size=0):
    made, data = History("/depth"), memoryview(bytes(size))
    for stamp in stamps_ms:
        made.add(Stamped(Header.at(stamp * 10**6), data))
    return made


@pytest.mark.parametrize(("frame_ms", "depth_ms"), [(100, 100), (140, 100), (160, 200), (240, 200)])
def test_the_nearest_message_is_taken_as_soon_as_no_later_one_can_be_nearer(frame_ms, depth_ms):
    assert history(0, 100, 200).nearest(frame_ms * 10**6, may_wait=True).header.stamp_ns == depth_ms * 10**6


def test_a_nearer_message_that_is_due_is_waited_for_but_not_needed():
    with pytest.raises(GeometryError) as raised:
        history(0, 100, 200).nearest(270 * 10**6, may_wait=True)
    assert raised.value.is_pending
    assert history(0, 100, 200).nearest(270 * 10**6, may_wait=False).header.stamp_ns == 200 * 10**6


@pytest.mark.parametrize(("count", "size"), [(100, 0), (10, 20 << 20)])
def test_old_messages_are_let_go(count, size):
    with pytest.raises(GeometryError, match="newer") as raised:
        history(*range(0, count * 100, 100), size=size).nearest(0, may_wait=True)
    assert not raised.value.is_pending


def scenes_of(drive, camera_count, fault, is_announced, on_boxes):
    """The scenes of the drive's first 40 frames. Each gets its boxes 80 ms after it went to the backend."""
    settings = Settings(read_parameters(drive / "params.yaml"))
    cameras = {camera.topic: camera for camera in settings.node_cameras()[:camera_count]}
    scenes = []
    with Detector(drive / "model.yaml", backend="cpu") as detector:
        pipeline = Pipeline(detector, settings.resolve(detector.model, detector.options, list(cameras.values())))
        geometry_topics = {each.topic: each for each in pipeline.geometry.inputs}
        coming = []
        results = []
        count = 0
        for topic, type_name, time_ns, data in entries(drive / "bag"):
            now = time_ns / 1e9
            if topic in geometry_topics:
                pipeline.geometry.add(geometry_topics[topic], memoryview(data))
            elif topic in cameras and count < 40:
                count += 1
                message = read_image_message(memoryview(data), type_name)
                header = message.header
                if fault == "stray" and count == 15:
                    header = Header.at(header.stamp_ns + 10**11, header.frame_id)
                results = pipeline.submit([InputFrame(cameras[topic], header, message, now)]).result()
                if not (fault == "dropped" and count == 35):
                    coming += results
            pipeline.run_late_stages(Batch([], lambda now=now: now, coming=results if is_announced else []))
            results = []
            if coming and now > coming[0].frame.time + 0.08:
                batch = Batch([coming.pop(0)], lambda now=now: now)
                pipeline.run_early_stages(batch)
                with on_boxes():
                    pipeline.run_late_stages(batch)
                pipeline.after_objects(batch)
                scenes += [(encode_objects(batch.objects), encode_obstacles(batch.scene))] if batch.scene else []
    return scenes


@pytest.mark.parametrize("fault", ["", "stray", "dropped"])
@pytest.mark.parametrize("cameras", [1, 2])
def test_a_scan_that_is_viewed_before_the_boxes_come_gives_the_same_scenes(drive, monkeypatch, fault, cameras):
    late_looks = []

    @contextmanager
    def counting_looks():
        with monkeypatch.context() as patch:
            patch.setattr(locator, "look", lambda *arguments: late_looks.append(1) or fusion.look(*arguments))
            yield

    expected = scenes_of(drive, cameras, fault, False, counting_looks)
    assert len(late_looks) >= 39 and len(expected) > 35
    late_looks.clear()
    assert scenes_of(drive, cameras, fault, True, counting_looks) == expected
    assert len(late_looks) <= 3
