"""More raw cameras than one source's thread serves."""

from pathlib import Path

import pytest

from support import toy
from support.ros import NodeProcess, Probe, squares_of, wait_for

pytestmark = pytest.mark.ros

TOPICS = ["/cam0/image_raw/compressed", *(f"/cam{number}/image_raw" for number in range(1, 6))]


def source_threads(node):
    return [name.read_text() for name in Path(f"/proc/{node.popen.pid}/task").glob("*/comm")].count("source\n")


@pytest.mark.parametrize(
    ("cameras", "raw_in_each"),
    [("jjjjjjjj", [0]), ("rjrjrjrj", [4]), ("rjrjrjrjrj", [3, 2]), ("r" * 16, [4] * 4), ("r" * 17, [4, 4, 3, 3, 3])],
)
def test_raw_cameras_are_shared_out_evenly_and_compressed_ones_need_no_thread(cameras, raw_in_each):
    from tkdnn_ros.node.subscriptions import share_out

    groups = share_out(range(len(cameras)), is_raw=lambda number: cameras[number] == "r")
    assert [[cameras[number] for number in group].count("r") for group in groups] == raw_in_each
    assert sorted(number for group in groups for number in group) == list(range(len(cameras)))


def test_each_camera_gets_its_own_boxes_until_deactivation_ends_all_subscriptions(toy_model):
    with Probe() as probe, NodeProcess(model=toy_model, backend="cpu", cameras=",".join(TOPICS)) as node:
        cameras = [probe.camera(topic, f"/detector/cam{number}").connect() for number, topic in enumerate(TOPICS)]
        assert source_threads(node) == 2
        for row in range(3):
            sent = [camera.send(toy.picture(("red", column, row))) for column, camera in enumerate(cameras)]
            found = [squares_of(camera.result(header)) for camera, header in zip(cameras, sent, strict=True)]
            assert found == [[("red", column, row)] for column in range(len(cameras))]
        assert probe.transition("deactivate")
        wait_for(lambda: not any(camera.publisher.get_subscription_count() for camera in cameras))
        assert node.stop()[0] == 0 and "Traceback" not in node.log
