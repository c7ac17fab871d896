"""QoS, and what the node says of a camera that gives nothing."""

from types import SimpleNamespace

import pytest

from support import toy
from support.ros import NodeProcess, Probe, squares_of

pytestmark = pytest.mark.ros

ERROR = 2
NAMES = ("late", "absent", "mistyped", "mute", "halting", "lossy")


@pytest.fixture(scope="module")
def rig(toy_model):
    """One node that follows its cameras, and two that insist on a reliability."""
    common = {"model": toy_model, "backend": "cpu"}
    with (
        Probe() as probe,
        NodeProcess(cameras=",".join(f"/{name}/image_raw" for name in NAMES), **common) as node,
        NodeProcess(name="strict", cameras="/lossy/image_raw", qos="reliable", **common) as strict,
        NodeProcess(name="lax", cameras="/halting/image_raw", qos="best_effort", **common),
    ):
        node.wait_for_log("Active.")
        yield SimpleNamespace(probe=probe, node=node, strict=strict)


def explained(rig, camera, cause, node="/detector"):
    status = rig.probe.diagnostic(f"{node}: camera {camera}", lambda status: status["cause"] == cause)
    assert status["level"] == ERROR
    return status["message"]


def test_auto_follows_a_publisher_that_appears_late_and_restarts_with_another_reliability(rig):
    for reliable in (False, True, False):
        camera = rig.probe.camera("/late/image_raw", "/detector/late", reliable=reliable)
        expected = "reliable" if reliable else "best_effort"
        rig.probe.diagnostic("/detector: camera late", lambda status, qos=expected: status["qos"] == qos)
        # Only now, since a frame is lost while the node subscribes anew.
        assert squares_of(camera.detect(toy.picture(("red", 2, 2)))) == [("red", 2, 2)]
        camera.close()
    assert "it stopped" in explained(rig, "late", "no_publisher")
    assert rig.probe.diagnostic("/detector: camera late")["qos"] == "best_effort", "it subscribed anew for nobody"


def test_no_publisher_is_named_with_the_similar_topics(rig):
    rig.probe.camera("/absent/image_rect")
    status = rig.probe.diagnostic("/detector: camera absent", lambda status: "image_rect" in status["message"])
    assert status["message"].startswith("no publisher on /absent/image_raw.")
    assert "exists: /absent/image_rect" in status["message"]
    rig.node.wait_for_log("Camera absent: no publisher on /absent/image_raw")


def test_a_wrong_type_is_named(rig):
    from sensor_msgs.msg import CameraInfo

    rig.probe.publisher(CameraInfo, "/mistyped/image_raw")
    message = explained(rig, "mistyped", "wrong_type")
    assert "carries sensor_msgs/msg/CameraInfo" in message and "Set cameras" in message
    rig.node.wait_for_log(message)


def test_a_qos_mismatch_is_named_with_its_publisher(rig):
    rig.probe.camera("/lossy/image_raw", "/detector/lossy", reliable=False).connect()
    message = explained(rig, "lossy", "qos_mismatch", node="/strict")
    assert rig.probe.node.get_name() in message and "Set qos to auto" in message
    rig.strict.wait_for_log(message)


def test_a_publisher_that_never_sends_is_named(rig):
    rig.probe.camera("/mute/image_raw")
    assert "has sent no frame" in explained(rig, "mute", "stopped")


def test_a_publisher_that_has_stopped_is_named_and_so_is_its_return(rig):
    camera = rig.probe.camera("/halting/image_raw", "/lax/halting").connect()
    status = rig.probe.diagnostic("/lax: camera halting", lambda status: "has stopped" in status["message"])
    assert (status["level"], status["qos"]) == (ERROR, "best_effort")
    rig.probe.diagnostic("/detector: camera halting", lambda status: status["cause"] == "stopped")
    with camera.streaming(toy.picture()):
        rig.probe.diagnostic("/detector: camera halting", lambda status: status["level"] != ERROR)
    rig.node.wait_for_log("Camera halting: frames are coming in again")
