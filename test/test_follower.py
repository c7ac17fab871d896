"""The example follower, against a real detector that places people on the ground and knows them by their scarves."""

import sys
import time

import numpy as np
import pytest

from support import toy
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, Process, wait_for
from support.toy_onnx import Graph, write_model_file

pytestmark = pytest.mark.ros

FOCAL_PX = 200.0
ROBOT_X = -50.0
"""It looks towards the origin of odom, so whoever is nearest to it is furthest from there."""
SCARVES = {"ann": 0, "bob": 1, "eve": 2}
STEP_NS = 100_000_000


def write_embedder(folder):
    """How green each of a crop's five stripes is."""
    g = Graph()
    green = g.Conv(g.input("images", [1, 3, 30, 10]), np.eye(3)[1].reshape(1, 3, 1, 1))
    stripes = g.AveragePool(green, kernel_shape=[6, 10], strides=[6, 10])
    path = g.save(folder / "scarves.onnx", {"features": g.Reshape(stripes, [1, 5])})
    return write_model_file(path, "task: embed\npreprocess: {scale: 1/255}")


class Street:
    """A level camera on a robot. Each person is a red cell of its image, with a yellow stripe of their own."""

    def __init__(self, probe):
        from geometry_msgs.msg import PoseStamped
        from sensor_msgs.msg import CameraInfo
        from tf2_msgs.msg import TFMessage
        from vision_msgs.msg import Detection3DArray

        self._camera = probe.camera("/front/image_raw")
        self._info = probe.publisher(CameraInfo, "/front/camera_info")
        self._tf = probe.publisher(TFMessage, "/tf")
        self._objects = probe.listen(Detection3DArray, "/detector/objects")
        self._poses = probe.listen(PoseStamped, "/detected_dynamic_pose")
        self._stamp_ns = 1000 * 10**9

    def send(self, **cells):
        self._stamp_ns += STEP_NS
        self._send_geometry()
        image = toy.picture(*(("green", column, 0) for column in range(8))) // 4
        for name, cell in cells.items():
            left, top, right, bottom = map(round, toy.box(*cell))
            image[top:bottom, left:right] = toy.BGR["red"]
            image[top + 6 * SCARVES[name] :][:6, left:right, 1] = 255
        return self._camera.send(image, self._stamp_ns).stamp

    def show(self, seconds, **cells):
        """The stamps of the frames, each of which has given its objects."""
        stamps = []
        for _ in range(round(seconds * 1e9 / STEP_NS)):
            stamps.append(self.send(**cells))
            wait_for(lambda: self._objects[-1].header.stamp == stamps[-1], "objects")
        return stamps

    def until_followed(self, **cells):
        """Goes on until a pose comes, since discovery loses the first messages."""
        since = len(self._poses)

        def has_come():
            self.send(**cells)
            time.sleep(0.05)
            return self._poses[since:]

        wait_for(has_come, "a pose")

    def followed(self, stamps):
        """The columns of the image that the poses for some frames point to."""
        poses = [each for each in self._poses if each.header.stamp in stamps]
        assert all(each.header.frame_id == "odom" for each in poses)
        bearings = [each.pose.position.y / (each.pose.position.x - ROBOT_X) for each in poses]
        return {int((160 - FOCAL_PX * bearing) // 40) for bearing in bearings}

    def _send_geometry(self):
        from geometry_msgs.msg import Quaternion, TransformStamped
        from sensor_msgs.msg import CameraInfo
        from tf2_msgs.msg import TFMessage

        robot = TransformStamped(child_frame_id="base_link")
        robot.transform.translation.x = ROBOT_X
        camera = TransformStamped(child_frame_id=self._camera.frame_id)
        camera.transform.translation.z = 2.0
        camera.transform.rotation = Quaternion(x=-0.5, y=0.5, z=-0.5, w=0.5)
        matrix = np.array([[FOCAL_PX, 0, 160, 0], [0, FOCAL_PX, 120, 0], [0, 0, 1, 0]])
        info = CameraInfo(width=320, height=240, k=matrix[:, :3].ravel(), r=np.eye(3).ravel(), p=matrix.ravel())
        for message, frame_id in ((robot, "odom"), (camera, "base_link"), (info, self._camera.frame_id)):
            message.header.frame_id = frame_id
            message.header.stamp.sec, message.header.stamp.nanosec = divmod(self._stamp_ns, 10**9)
        self._tf.publish(TFMessage(transforms=[robot, camera]))
        self._info.publish(info)


def test_it_follows_the_nearest_person_and_no_other_and_finds_them_again(toy_model, tmp_path):
    (tmp_path / "street.names").write_text("person\ncar\ndog\n")
    options = {"model": toy_model, "labels": tmp_path / "street.names", "reid_model": write_embedder(tmp_path)}
    options |= {"backend": "cpu", "cameras": "/front/image_raw", "locate": "ground", "frozen_s": 0, "late_ms": 0}
    with (
        Probe() as probe,
        NodeProcess(**options) as node,
        Process([sys.executable, REPOSITORY / "examples" / "follower.py"]) as follower,
    ):
        street = Street(probe)
        node.wait_for_log("Active.")
        street.until_followed(ann=(2, 5), bob=(5, 4))
        first = street.show(1, ann=(2, 5), bob=(5, 4))
        away = street.show(2, bob=(5, 4))
        stranger = street.show(2, eve=(2, 5), bob=(5, 4))
        back = street.show(1, eve=(2, 5), bob=(5, 4), ann=(6, 6))
        wait_for(lambda: street.followed(back[-3:]), "a pose of Ann")

        street.show(0.5, bob=(5, 4))
        assert probe.set_parameter("person_id", -1, "/follower").successful
        chosen_anew = street.show(1.5, bob=(5, 4))
        wait_for(lambda: street.followed(chosen_anew), "a pose of Bob")
        assert follower.stop()[0] == 0
    phases = (first, away[4:], stranger, back, chosen_anew)
    assert [street.followed(stamps) for stamps in phases] == [{2}, set(), set(), {6}, {5}]
    assert "lost" in follower.log
