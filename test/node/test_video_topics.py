"""H.264 and H.265 topics in the node."""

import time
from importlib.util import find_spec

import pytest

from support import bags
from support.processes import wait_for
from support.ros import NodeProcess, Probe, squares_of
from support.video import video_entries

pytestmark = pytest.mark.ros

TOPICS = {"isaac": "/isaac/image_compressed", "ffmpeg": "/ffmpeg/image_raw/ffmpeg", "foxglove": "/foxglove/video"}


@pytest.fixture(scope="module", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def probe(request, toy_model, gpu_options):
    options = {**gpu_options, "max_batch": 4} if request.param == "tensorrt" else {}
    options |= {"model": toy_model, "backend": request.param, "cameras": ",".join(TOPICS.values())}
    with Probe() as probe, NodeProcess(**options) as node:
        node.wait_for_log("Active.", 600)
        yield probe
        assert node.stop()[0] == 0 and "Traceback" not in node.log


@pytest.mark.parametrize(("recorder", "codec"), [("isaac", "h264"), ("ffmpeg", "h265"), ("foxglove", "h264")])
def test_each_frame_has_its_own_boxes_and_none_follows_a_loss_or_a_pause(probe, recorder, codec):
    from vision_msgs.msg import Detection2DArray

    from tkdnn_ros.node.rclpy_internals import message_class

    messages = [message for _, _, message in video_entries(recorder, codec, 40)]
    kind = messages[0].__msgtype__
    if not find_spec(kind.partition("/")[0]):
        pytest.skip(f"needs {kind}")
    publisher = probe.publisher(message_class(kind), TOPICS[recorder])
    results = probe.listen(Detection2DArray, f"/detector/{recorder}/detections")

    def stamps():
        return [each.header.stamp.sec for each in results]

    def send(numbers, are_good=True):
        for number in numbers:
            publisher.publish(bytes(bags.ROS2.serialize_cdr(messages[number], kind)))
            wait_for(lambda number=number: not are_good or number in stamps(), f"the boxes of frame {number}")

    def is_connected():
        send([0], are_good=False)
        time.sleep(0.1)
        return results

    wait_for(is_connected, "the first boxes")
    send([1, 2])
    send([5, 6, 7], are_good=False)
    send(range(8, 18))
    for is_enabled in (False, True):
        assert probe.set_parameter(f"camera.{recorder}.enabled", is_enabled).successful
        wait_for(lambda wanted=is_enabled: publisher.get_subscription_count() == wanted, "the subscription")
    send(range(26, 32), are_good=False)
    send(range(32, 40))

    assert sorted(set(stamps())) == [0, 1, 2, *range(8, 18), *range(32, 40)]
    for result, number in zip(results, stamps(), strict=True):
        assert squares_of(result) == [("red", number % 8, number // 8)]
    assert (
        "no key frame"
        in probe.diagnostic(f"/detector: camera {recorder}", lambda each: each["cause"] == "rejected")["message"]
    )
