"""The work behind `tkdnn demo`: the real node, two cameras and a subscriber, or the example planner.

The demo's own node and its detector share a namespace and a ROS domain of their own, where no robot can hear them.
"""

import json
import logging
import os
import runpy
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.logging import LoggingSeverity
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image, PointCloud2
from std_msgs.msg import Bool
from vision_msgs.msg import Detection2DArray

from tkdnn_ros.bags.results_reader import read_boxes
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Pixels
from tkdnn_ros.messages.cameras import TF, TF_STATIC, Camera, GeometryTopic, frame_of, header_of
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.messages.topics import CAMERA_INFO, IMAGE, detections_topic, timing_topic
from tkdnn_ros.node.main import main
from tkdnn_ros.node.process import tune_for_frames
from tkdnn_ros.options.kinds import SourceUrl
from tkdnn_ros.perception.objects import Objects, Points, Scene
from tkdnn_ros.playback import PlaybackMessage
from tkdnn_ros.playback.publisher import Player
from tkdnn_ros.sources import SourceFrame
from tkdnn_ros.system.files import share_dir
from tkdnn_ros.system.processes import child_process, exit_with_parent, keep_to_loopback
from tkdnn_ros.system.yaml_files import as_parameter
from tkdnn_ros.tools.drive import CART, COLOUR, DEPTH, LABELS, PEOPLE, START_NS, World, sensor_messages, write_model
from tkdnn_ros.tools.replay_video import draw_notice, writing_video

log = logging.getLogger(__name__)

NAMESPACE = f"/demo_{os.getpid()}"
DETECTOR = f"{NAMESPACE}/detector"

_WATCH_S = 0.2
_REPORT_S = 10.0

_TIME_TO_END_S = 10
# Source, since the child must not load this module's libraries before the node has set the process up for them.
# The demo's cameras wait for their results, which with a slow model the diagnostics would take for a broken driver.
_DETECTOR_PROGRAM = f"""
import logging
from {exit_with_parent.__module__} import exit_with_parent
from {main.__module__} import main
exit_with_parent()
logging.getLogger("tkdnn_ros.node.diagnostics").disabled = True
raise SystemExit(main())
"""

_CAMERAS = ("camera1", "camera2")
_RESULT_TIMEOUT_S = 120.0
_IMAGES_KEPT = 3

_QUEUE_DEPTH = 100
_DRIVE_S = 7.0
DYING_CAMERA = "right"
DEATH_NS = START_NS + 5_500_000_000
_GEOMETRY_LEAD_NS = 100_000_000
_CLOCK_TIMEOUT_S = 1.0
_REACTION_NS = 250_000_000
"""From the planner's decision until the robot obeys. What its sensors see is made nearly this far ahead."""


def ros_arguments(namespace: str) -> list[str]:
    """Puts a node into a namespace with its transforms and its clock, since two demos may share a domain."""
    rules = [f"__ns:={namespace}", *(f"{topic}:={namespace}{topic}" for topic in ("/tf", "/tf_static", "/clock"))]
    return ["--ros-args", "--disable-external-lib-logs", *(word for rule in rules for word in ("-r", rule))]


def _detector_process(namespace: str, parameters: Mapping[str, Any]) -> AbstractContextManager[subprocess.Popen[bytes]]:
    """Starts the node with these checked parameters. It logs to stderr, and ends with the block."""
    arguments = ros_arguments(namespace)
    for name, value in parameters.items():
        arguments += ["-p", f"{name}:={json.dumps(as_parameter(value), ensure_ascii=False)}"]
    environment = {**os.environ, "RCUTILS_CONSOLE_OUTPUT_FORMAT": "[detector] {message}"}
    environment.pop("FASTRTPS_DEFAULT_PROFILES_FILE", None)  # only the sender of images needs it
    return child_process(
        _DETECTOR_PROGRAM, *arguments, grace_s=_TIME_TO_END_S, env=environment, stdin=subprocess.PIPE, stdout=sys.stderr
    )


class Watch:
    """While the node is spun: ends any wait once the detector has ended, and reports a long one."""

    def __init__(self, node: Node, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self.waits_for("the detector")
        node.create_timer(_WATCH_S, self._poll)

    def waits_for(self, what: str) -> None:
        self._what = what
        self._began = self._reported = time.monotonic()

    def _poll(self) -> None:
        if (status := self._process.poll()) is not None:
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise TkdnnError(f"the detector {how}. See its messages above, and run `tkdnn doctor`.")
        if time.monotonic() - self._reported >= _REPORT_S:
            self._reported = time.monotonic()
            log.info("Waiting for %s: %.0f s so far.", self._what, self._reported - self._began)


@contextmanager
def session(parameters: Mapping[str, Any]) -> Iterator[tuple[Node, Watch]]:
    """Starts a detector with these checked parameters, and a node to talk to it. Both end with the block."""
    keep_to_loopback()
    tune_for_frames()
    log.info("Starting the detector on loopback, with ROS_DOMAIN_ID=%s.", os.environ["ROS_DOMAIN_ID"])
    with ExitStack() as stack:
        rclpy.init(args=["demo", *ros_arguments(NAMESPACE)], signal_handler_options=SignalHandlerOptions.NO)
        stack.callback(rclpy.shutdown)
        node = rclpy.create_node("demo", start_parameter_services=False)
        stack.callback(node.destroy_node)
        watch = Watch(node, stack.enter_context(_detector_process(NAMESPACE, parameters)))
        watch.waits_for("the detector to load its model")
        yield node, watch


@dataclass(frozen=True)
class Received:
    """A frame, and what the subscriber got for it."""

    camera: str
    item: SourceFrame
    detections: Detections
    timing: dict[str, float]


def run_demo(frames: Iterable[SourceFrame], options: Mapping[str, Any]) -> Generator[Received, None, None]:
    """Sends the frames through a node with these checked options. Each pair waits for its results."""
    cameras = {name: Camera(f"{NAMESPACE}/{name}/image_raw", name) for name in _CAMERAS}
    parameters = {**options, "cameras": tuple(camera.topic for camera in cameras.values()), "camera_names": _CAMERAS}
    with session(parameters) as (node, watch):
        inbox = _Inbox(node, DETECTOR)
        player = Player(node, DETECTOR, list(cameras.values()))
        player.wait_for_detector()
        for pair in _deal(frames):
            sent = {Header(*divmod(time.time_ns(), 10**9), name): item for name, item in pair.items()}
            messages = [
                PlaybackMessage(cameras[header.frame_id], 0, _image(header, item)) for header, item in sent.items()
            ]
            watch.waits_for("boxes")
            player.play(messages)
            for header, item in sent.items():
                _await_boxes(player, partial(inbox.has, header), item.source)
                yield inbox.take(header, item)


def run_camera(source: SourceUrl, options: Mapping[str, Any]) -> Generator[Received, None, None]:
    """Has a node with these checked options open a camera. Yields the images that it has annotated, without end."""
    name = _CAMERAS[0]
    camera = {"source": source.text, "frame_id": name, "cameras": (f"{name}/image_raw",), "camera_names": (name,)}
    with session({**options, **camera}) as (node, watch):
        inbox = _Inbox(node, DETECTOR)
        images: deque[Image] = deque(maxlen=_IMAGES_KEPT)
        node.create_subscription(Image, f"{DETECTOR}/{name}/annotated", lambda image: images.append(image), 1)
        node.create_subscription(DiagnosticArray, "/diagnostics", _give_up_on_a_fault, 10)
        player = Player(node, DETECTOR, [])
        player.wait_for_detector()

        def answered() -> list[Image]:
            return [image for image in images if inbox.has(header_of(image))]

        for index in count():
            watch.waits_for("boxes")
            _await_boxes(player, answered, str(source))
            image = answered()[0]
            images.remove(image)
            yield inbox.take(header_of(image), SourceFrame(str(source), index, frame_of(image), False, name))


def _give_up_on_a_fault(diagnostics: DiagnosticArray) -> None:
    """The node tries its camera again without end, which is right for a robot and not for a first look."""
    for status in diagnostics.status:
        cause = {pair.key: pair.value for pair in status.values}.get("cause")
        # A camera that is merely silent may still be starting.
        if status.name.startswith(f"{DETECTOR}: camera") and status.level == status.ERROR and cause != "stopped":
            raise TkdnnError(status.message.removesuffix(" The node keeps trying."))


def _await_boxes(player: Player, have_come: Callable[[], object], source: str) -> None:
    if not player.spin_until(have_come, _RESULT_TIMEOUT_S):
        raise TkdnnError(
            f"no boxes came for {source} in {_RESULT_TIMEOUT_S:g} s. Run `tkdnn doctor`, "
            "and check that no firewall blocks UDP on loopback."
        )


def _image(header: Header, item: SourceFrame) -> bytes:
    return encode_bgr_image(header, np.ascontiguousarray(item.frame.to_bgr()))


def _deal(frames: Iterable[SourceFrame]) -> Iterator[dict[str, SourceFrame]]:
    """The frames to send together, by camera. The cameras take turns, but each topic of a bag keeps to one."""
    topics: dict[str, int] = {}
    pair: dict[str, SourceFrame] = {}
    for number, item in enumerate(frames):
        turn = topics.setdefault(item.source, len(topics)) if item.camera else number
        name = _CAMERAS[turn % len(_CAMERAS)]
        if name in pair:
            yield pair
            pair = {}
        pair[name] = item
        if len(pair) == len(_CAMERAS):
            yield pair
            pair = {}
    if pair:
        yield pair


class _Inbox:
    """The demo's subscriptions to the detector's results, made as a planner would make them."""

    def __init__(self, node: Node, detector: str) -> None:
        self._boxes: dict[Header, Detections] = {}
        self._timing: dict[Header, Any] = {}
        for name in _CAMERAS:
            node.create_subscription(Detection2DArray, detections_topic(detector, name), self._on_boxes, 10, raw=True)
            node.create_subscription(DiagnosticArray, timing_topic(detector, name), self._on_timing, 10)

    def has(self, header: Header) -> bool:
        return header in self._boxes and header in self._timing

    def take(self, header: Header, item: SourceFrame) -> Received:
        timing = {pair.key: float(pair.value) for pair in self._timing.pop(header).status[0].values}
        return Received(header.frame_id, item, self._boxes.pop(header), timing)

    def _on_boxes(self, cdr: bytes) -> None:
        header, detections, _ = read_boxes(memoryview(cdr))
        self._boxes[header] = detections

    def _on_timing(self, message: Any) -> None:
        self._timing[header_of(message)] = message


# The generated drive, in which the example planner decides whether the robot moves.


@dataclass
class Decision:
    """A change of the planner's mind."""

    stamp_ns: int
    stop: bool
    reason: str = ""
    """The last that it gave for this stop."""


class DriveLog:
    """What a subscriber to the detector and to the planner gets during the drive, and the world that it is of."""

    def __init__(self, node: Node, world: World) -> None:
        self.world = world
        self.scenes: list[Scene] = []
        self.decisions: list[Decision] = []
        self._obstacles: dict[int, Points] = {}
        self._images: list[tuple[int, str, Pixels]] = []
        node.create_subscription(PointCloud2, f"{DETECTOR}/object_states", self._on_states, _QUEUE_DEPTH)
        node.create_subscription(PointCloud2, f"{DETECTOR}/obstacles", self._on_obstacles, _QUEUE_DEPTH)
        for name in COLOUR:
            topic = f"{DETECTOR}/{name}/annotated"
            node.create_subscription(Image, topic, partial(self._on_image, name), _QUEUE_DEPTH)

    def write_video(self, path: Path) -> None:
        """Writes the annotated images side by side with the planner's decision, and the objects from above."""
        scenes = {
            each.stamp_ns: replace(each, obstacles=self._obstacles.get(each.stamp_ns, each.obstacles))
            for each in self.scenes
        }
        lead = COLOUR["left"]
        with writing_video(path, [*COLOUR, "planner"], lead.rate_hz, from_above=True) as mosaic:
            for stamp_ns, name, image in sorted(self._images, key=lambda each: each[0]):
                mosaic.add(name, image, scenes.get(stamp_ns))
                if COLOUR[name] is lead:
                    stop = self._is_stopped(stamp_ns)
                    text = f"planner: {'STOP' if stop else 'go'}"
                    mosaic.add("planner", draw_notice(text, lead.width, lead.height, is_alarm=stop))

    def _is_stopped(self, stamp_ns: int) -> bool:
        past = [each for each in self.decisions if each.stamp_ns <= stamp_ns]
        return not past or past[-1].stop

    def _on_states(self, cloud: Any) -> None:
        self.scenes.append(_scene_of(cloud, self.world))

    def _on_obstacles(self, cloud: Any) -> None:
        self._obstacles[header_of(cloud).stamp_ns] = np.frombuffer(cloud.data, "<f4").reshape(-1, 3)

    def _on_image(self, name: str, image: Any) -> None:
        self._images.append((header_of(image).stamp_ns, name, frame_of(image).to_bgr()))


def run_drive(options: Mapping[str, Any]) -> DriveLog:
    """Drives the generated robot by a node that has these checked options, and by the example planner.

    A cart crosses its way, and later a camera dies. The world's time waits for the node, however slow that is.
    """
    cameras = {each.topic: Camera(NAMESPACE + each.topic, name) for name, each in COLOUR.items()}
    geometry = {each.topic: each for each in (TF, TF_STATIC)}
    geometry |= {each.topic: GeometryTopic(NAMESPACE + each.topic, IMAGE) for each in DEPTH.values()}
    for each in (*COLOUR.values(), *DEPTH.values()):
        geometry[each.info_topic] = GeometryTopic(NAMESPACE + each.info_topic, CAMERA_INFO)
    with TemporaryDirectory() as folder:
        write_model(Path(folder, "model.onnx"), Path(folder, "model.yaml"))
        parameters = {
            **options,
            "model": f"{folder}/model.yaml",
            "cameras": tuple(camera.topic for camera in cameras.values()),
            "camera_names": tuple(COLOUR),
            "locate": "depth",
            "use_sim_time": True,
            **{f"camera.{name}.depth": NAMESPACE + each.topic for name, each in DEPTH.items()},
        }
        with session(parameters) as (node, watch):
            drive = DriveLog(node, World((*PEOPLE, CART)))
            player = Player(node, DETECTOR, list(cameras.values()), geometry.values())
            with _planner(node, drive) as planner:
                player.wait_for_detector()
                watch.waits_for("the drive to end")
                messages = _in_step_with(planner, player, _drive_messages(drive.world, {**cameras, **geometry}))
                player.play(messages, rate=0, clock=True, one_by_one=True)
    if not any(len(scene.objects) for scene in drive.scenes):
        raise TkdnnError("no objects came from the detector. Leave out its options, and run `tkdnn doctor`.")
    return drive


@contextmanager
def _planner(node: Node, drive: DriveLog) -> Iterator[Node]:
    """Spins `examples/planner.py` with `node`, and has the robot obey its topic `stop`."""
    planner = runpy.run_path(str(share_dir() / "examples" / "planner.py"))["Planner"]()
    planner.set_parameters([Parameter("use_sim_time", value=True)])
    planner.get_logger().set_level(LoggingSeverity.WARN)  # the demo prints its reasons

    def obey(stop: Bool) -> None:
        now_ns = planner.get_clock().now().nanoseconds
        if not drive.decisions or drive.decisions[-1].stop != stop.data:
            drive.decisions.append(Decision(now_ns, stop.data))
            drive.world.command(now_ns + _REACTION_NS, stop.data)
        if stop.data and planner.reason:
            drive.decisions[-1].reason = planner.reason

    drive.world.command(START_NS, stop=True)
    node.create_subscription(Bool, "stop", obey, _QUEUE_DEPTH)
    node.executor.add_node(planner)
    try:
        yield planner
    finally:
        planner.destroy_node()


def _in_step_with(planner: Node, player: Player, messages: Iterable[PlaybackMessage]) -> Iterator[PlaybackMessage]:
    """The messages, with a wait after each image until its time has reached the planner."""

    def has_reached(time_ns: int) -> bool:
        return planner.get_clock().now().nanoseconds >= time_ns

    for message in messages:
        yield message
        if isinstance(message.source, Camera):
            player.spin_until(partial(has_reached, message.time_ns), _CLOCK_TIMEOUT_S)


def _drive_messages(world: World, sources: Mapping[str, Camera | GeometryTopic]) -> Iterator[PlaybackMessage]:
    """The sensors' messages, up to the camera's death for its own. Each image comes after its geometry."""
    images: deque[PlaybackMessage] = deque()
    for time_ns, topic, message in sensor_messages(world, _DRIVE_S):
        while images and images[0].time_ns + _GEOMETRY_LEAD_NS <= time_ns:
            yield images.popleft()
        if topic.startswith(f"/{DYING_CAMERA}/") and time_ns >= DEATH_NS:
            continue
        data = bytes(typestore().serialize_cdr(message, message.__msgtype__))
        played = PlaybackMessage(sources[topic], time_ns, data)
        if isinstance(played.source, Camera):
            images.append(played)
        else:
            yield played


def _scene_of(cloud: Any, world: World) -> Scene:
    """The objects in a message of `~/object_states`. It has no heading, and the drive's bodies are round."""
    floats = np.frombuffer(cloud.data, "<f4").reshape(cloud.width, cloud.point_step // 4)
    position, velocity, size, score = np.split(floats[:, :10].astype(float), [3, 6, 9], axis=1)
    ids, class_ids = floats[:, 10:12].view("<i4").T
    heading = np.zeros(cloud.width)
    covariance = np.zeros((cloud.width, 3, 3))
    objects = Objects(ids.astype(int), class_ids, score[:, 0], position, velocity, size, heading, covariance, LABELS)
    stamp_ns = header_of(cloud).stamp_ns
    poses = {name: world.robot_pose(stamp_ns) @ camera.mount for name, camera in COLOUR.items()}
    return Scene(stamp_ns, cloud.header.frame_id, objects, poses)
