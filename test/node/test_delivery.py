"""The node's own DDS profile, and its choice between reliable and best-effort delivery."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import toy
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, squares_of, wait_for
from tkdnn_ros.node.delivery import ReliabilityTrial

RATE_HZ = 30


def delivered(reliable, best_effort, seconds=120):
    """The frames that come in each second. The arguments give, for a second, one frame in how many does."""
    trial = ReliabilityTrial(0)
    counts = [0] * seconds
    last = -1
    for number in range(seconds * RATE_HZ):
        second = number // RATE_HZ
        if number % (reliable if trial.is_reliable else best_effort)(second) == 0:
            trial.count(number - last - 1)
            counts[second] += 1
            last = number
        if number % 8 == 0:
            was_reliable = trial.is_reliable
            trial.review(number / RATE_HZ)
            last = last if trial.is_reliable == was_reliable else number
    return counts


def test_a_collapse_ends_within_three_seconds():
    assert set(delivered(lambda second: 15 if second >= 10 else 1, lambda _: 1)[14:]) == {RATE_HZ}


def test_one_stall_changes_nothing():
    assert set(delivered(lambda second: 30 if second == 10 else 1, lambda _: 10**6)[12:]) == {RATE_HZ}


@pytest.mark.parametrize("one_in", [10, 10**6])
def test_a_camera_that_needs_the_repairs_is_seldom_tried_without(one_in):
    counts = delivered(lambda _: 2, lambda _: one_in, seconds=600)
    assert sum(counts) > 0.98 * 600 * RATE_HZ / 2


def test_lossy_best_effort_does_not_outlast_the_collapse():
    assert set(delivered(lambda second: 15 if second < 10 else 1, lambda _: 2)[45:]) == {RATE_HZ}


@pytest.mark.ros
def test_the_node_leaves_reliable_delivery_when_most_frames_are_lost(toy_model):
    image = toy.picture(("red", 1, 2))
    with Probe() as probe, NodeProcess(name="lossy", model=toy_model, backend="cpu", cameras="/lossy/image") as node:
        camera = probe.camera("/lossy/image", "/lossy/lossy").connect()
        if probe.diagnostic("/lossy: camera lossy")["lost"] == "unknown":
            pytest.skip("this middleware does not number its messages")

        def stall():
            node.popen.send_signal(signal.SIGSTOP)
            time.sleep(0.3)
            node.popen.send_signal(signal.SIGCONT)
            time.sleep(0.1)
            return "now best effort, since reliable delivery loses many frames" in node.log

        with camera.streaming(image, 0.005):
            wait_for(stall, "the change")
        assert squares_of(camera.connect().detect(image)) == [("red", 1, 2)]


def segment_sizes_mb(node):
    lines = Path(f"/proc/{node.popen.pid}/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "/dev/shm/fast" in line)
    return {(int(end, 16) - int(start, 16)) >> 20 for start, end in spans}


@pytest.mark.ros
@pytest.mark.parametrize(
    ("environment", "has_own"),
    [
        ({}, True),
        ({"FASTRTPS_DEFAULT_PROFILES_FILE": str(REPOSITORY / "config" / "fastdds_large_images.xml")}, False),
        ({"FASTDDS_BUILTIN_TRANSPORTS": "SHM"}, False),
    ],
)
def test_the_node_brings_its_profile_unless_the_user_has_settings(environment, has_own, monkeypatch):
    monkeypatch.delenv("FASTRTPS_DEFAULT_PROFILES_FILE", raising=False)
    with NodeProcess("--log-level", "detector:=debug", autostart=False, environment=environment) as node:
        node.wait_for_log("Unconfigured")
        pid = node.popen.pid
        is_confined = b"ROS_LOCALHOST_ONLY=1" in Path(f"/proc/{pid}/environ").read_bytes()
        if is_confined or b"libfastrtps" not in Path(f"/proc/{pid}/maps").read_bytes():
            pytest.skip("the profile is for Fast DDS 2, without ROS_LOCALHOST_ONLY")
        assert ("own profile" in node.log) == has_own and "XMLPARSER" not in node.log
        assert not has_own or 16 in segment_sizes_mb(node)


@pytest.mark.ros
def test_a_lost_transform_cannot_hold_back_later_ones(toy_model):
    from rclpy.qos import ReliabilityPolicy

    with Probe() as probe, NodeProcess(name="turning", model=toy_model, backend="cpu", track=True) as node:
        node.wait_for_log("Active.", 300)

        def reliabilities(topic):
            found = probe.node.get_subscriptions_info_by_topic(topic)
            return [each.qos_profile.reliability for each in found if each.node_name == "turning"]

        assert wait_for(lambda: reliabilities("/tf")) == [ReliabilityPolicy.BEST_EFFORT]
        assert wait_for(lambda: reliabilities("/tf_static")) == [ReliabilityPolicy.RELIABLE]


RESUBSCRIBING = """
import glob, rclpy
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from tkdnn_ros.node import fast_dds, rclpy_internals as internals

rclpy.init(args=["--ros-args", "-r", "given:=sent", "-r", "sent:=elsewhere"])
node = rclpy.create_node("resubscribing", start_parameter_services=False)
qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
publisher = internals.advertise(node, Image, "given", qos)
publisher.publish(Image(width=7))
waiting = internals.WaitSet()
internals._MAX_UNIQUE_FLOWS = 3
for turn in range(6):
    before = len(glob.glob("/proc/self/task/*"))
    subscription = internals.subscribe(node, Image, "given", qos, copies_once=turn % 2)
    waiting.add(subscription)
    assert waiting.wait(20) == {subscription: 1}
    width = deserialize_message(bytes(internals.take_serialized(subscription).cdr), Image).width
    print(width, len(glob.glob("/proc/self/task/*")) > before, fast_dds.has_unique_flows())
    waiting.remove(subscription)
    node.destroy_subscription(subscription)
"""


@pytest.mark.ros
def test_a_cameras_subscription_gets_a_receiving_thread_until_too_many_have_had_one():
    run = subprocess.run([sys.executable, "-c", RESUBSCRIBING], capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stderr
    if run.stdout.endswith("False\n"):
        pytest.skip("this middleware gives no subscription a port of its own")
    assert run.stdout.splitlines() == ["7 True True"] * 3 + ["7 False True"] * 3
