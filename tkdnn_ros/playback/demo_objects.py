"""The generated drive through the real node: what `tkdnn demo --objects` shows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rclpy.node import Node
from sensor_msgs.msg import Image, PointCloud2

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Pixels
from tkdnn_ros.messages.cameras import Camera, frame_of, header_of
from tkdnn_ros.perception.objects import Objects, Points
from tkdnn_ros.perception.scene import Scene
from tkdnn_ros.pipeline.geometry_topics import TF, TF_STATIC
from tkdnn_ros.playback.demo import DETECTOR, NAMESPACE, session
from tkdnn_ros.playback.messages import geometry_topics, playback_messages
from tkdnn_ros.playback.publisher import Player
from tkdnn_ros.tools.drive import COLOUR, DEPTH, LABELS, robot_pose, write_drive
from tkdnn_ros.tools.replay_video import writing_video

_QUEUE_DEPTH = 100
_LAST_SCENE_PATIENCE_S = 10.0


@dataclass
class Heard:
    """What a subscriber to the detector got during the drive."""

    scenes: list[Scene] = field(default_factory=list)
    obstacles: dict[int, Points] = field(default_factory=dict)
    """By stamp."""
    pictures: list[tuple[int, str, Pixels]] = field(default_factory=list)
    """Each annotated picture, after its stamp and its camera's name."""

    def subscribe(self, node: Node) -> None:
        node.create_subscription(PointCloud2, f"{DETECTOR}/object_states", self._on_states, _QUEUE_DEPTH)
        node.create_subscription(PointCloud2, f"{DETECTOR}/obstacles", self._on_obstacles, _QUEUE_DEPTH)
        for name in COLOUR:
            topic = f"{DETECTOR}/{name}/annotated"
            node.create_subscription(Image, topic, partial(self._on_picture, name), _QUEUE_DEPTH)

    def write_video(self, path: Path) -> None:
        """Writes the pictures side by side with the objects from above."""
        scenes = {
            each.stamp_ns: replace(each, obstacles=self.obstacles.get(each.stamp_ns, each.obstacles))
            for each in self.scenes
        }
        with writing_video(path, list(COLOUR), COLOUR["left"].rate_hz, from_above=True) as mosaic:
            for stamp_ns, name, picture in sorted(self.pictures, key=lambda each: each[0]):
                mosaic.add(name, picture, scenes.get(stamp_ns))

    def _on_states(self, cloud: Any) -> None:
        self.scenes.append(_scene_of(cloud))

    def is_complete(self, frames: int) -> bool:
        """Whether so many pictures have come, and the objects of the newest."""
        newest_ns = max((stamp_ns for stamp_ns, _, _ in self.pictures), default=0)
        return len(self.pictures) >= frames and any(scene.stamp_ns >= newest_ns for scene in self.scenes[-1:])

    def _on_obstacles(self, cloud: Any) -> None:
        self.obstacles[header_of(cloud).stamp_ns] = np.frombuffer(cloud.data, "<f4").reshape(-1, 3)

    def _on_picture(self, name: str, image: Any) -> None:
        self.pictures.append((header_of(image).stamp_ns, name, frame_of(image).to_bgr()))


def run_drive(options: Mapping[str, Any]) -> Heard:
    """Generates the drive, and plays it in step with a node that has these checked options and `locate` on."""
    cameras = {Camera(each.topic, name): Camera(NAMESPACE + each.topic, name) for name, each in COLOUR.items()}
    live = list(cameras.values())
    heard = Heard()
    with TemporaryDirectory() as folder:
        write_drive(folder)
        parameters = {
            **options,
            "model": f"{folder}/model.yaml",
            "cameras": tuple(camera.topic for camera in live),
            "camera_names": tuple(COLOUR),
            "locate": "depth",
            "use_sim_time": True,
            **{f"camera.{name}.depth": NAMESPACE + each.topic for name, each in DEPTH.items()},
        }
        with Bag(Path(folder, "bag")) as bag, session(parameters) as (node, watch):
            geometry = {
                recorded: source if source in (TF, TF_STATIC) else source._replace(topic=NAMESPACE + source.topic)
                for recorded, source in geometry_topics(bag, cameras, DETECTOR).items()
            }
            heard.subscribe(node)
            player = Player(node, DETECTOR, live, geometry.values())
            player.wait_for_detector()
            watch.waits_for("the drive to end")
            player.play(playback_messages(bag, cameras, geometry, in_step=True), rate=0, clock=True, one_by_one=True)
            player.spin_until(lambda: heard.is_complete(player.sent.total()), _LAST_SCENE_PATIENCE_S)
    if not heard.pictures or not any(len(scene.objects) for scene in heard.scenes):
        raise TkdnnError("no objects came from the detector. Leave out its options, and run `tkdnn doctor`.")
    return heard


def _scene_of(cloud: Any) -> Scene:
    """The objects in a message of `~/object_states`. It has no heading, and the drive's figures are round."""
    floats = np.frombuffer(cloud.data, "<f4").reshape(cloud.width, cloud.point_step // 4)
    position, velocity, size, score = np.split(floats[:, :10].astype(float), [3, 6, 9], axis=1)
    ids, class_ids = floats[:, 10:12].view("<i4").T
    heading = np.zeros(cloud.width)
    covariance = np.zeros((cloud.width, 3, 3))
    objects = Objects(ids.astype(int), class_ids, score[:, 0], position, velocity, size, heading, covariance, LABELS)
    stamp_ns = header_of(cloud).stamp_ns
    poses = {name: robot_pose(stamp_ns) @ camera.mount for name, camera in COLOUR.items()}
    return Scene(stamp_ns, cloud.header.frame_id, objects, poses)
