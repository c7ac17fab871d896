"""Plays a bag into a running detector, and records its results if asked. `replay.launch.py` runs it."""

import argparse
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.bags.cameras import depth_topics, find_cameras, image_types, legal_name
from tkdnn_ros.bags.frames import BagFrames
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results_writer import Provenance, writing_bag
from tkdnn_ros.bags.storage import Message
from tkdnn_ros.bags.video import image_messages
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.messages.cameras import GEOMETRY_TIMEOUT_S, TF, TF_STATIC, Camera, GeometryTopic
from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, COMPRESSED_IMAGE, DEFAULT_NODE, TRANSFORMS
from tkdnn_ros.node.process import BAD_INPUT, tune_for_frames
from tkdnn_ros.options import split_name
from tkdnn_ros.options.kinds import NAMES
from tkdnn_ros.pipeline.outputs import OUTPUTS
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.playback import PlaybackMessage, is_static
from tkdnn_ros.system.files import Staging, ros_package_dir
from tkdnn_ros.system.processes import interruptible
from tkdnn_ros.system.terminal import guarded_output
from tkdnn_ros.system.yaml_files import read_parameters

if TYPE_CHECKING:
    from tkdnn_ros.playback.publisher import Player, SceneCounter

log = logging.getLogger("tkdnn_ros.player")

_INTERRUPTED = 130
_RECORDER_TIMEOUT_S = 10.0
_QUIET_S = 0.5
_OBJECTS_TIMEOUT_S = 2.0

_PLUGINS = {".mcap": "rosbag2_storage_mcap", ".db3": "rosbag2_storage_default_plugins"}
_DISCOVERY_DELAY_S = 3  # its publishers are new, and what they send before the detector finds them is lost
_FRAMES_AHEAD = 100  # its default of 1000 takes 6 GB at 1080p

_LEAD_NS = 10**9  # the first frames need the geometry just before them


@guarded_output()
def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    own = argv[: argv.index("--ros-args")] if "--ros-args" in argv else argv
    args = _parser().parse_args(own)
    logging.basicConfig(format="%(message)s", level=logging.WARNING if args.plan else logging.INFO)
    try:
        with interruptible(signal.SIGINT, signal.SIGTERM), Bag(args.bag) as bag:
            found = _cameras(args, bag)
            _check(args, bag, found)
            types = image_types(bag, [camera.topic for camera in found])
            cameras = {camera: _as_published(camera, types[camera.topic]) for camera in found}
            if args.plan:
                print(json.dumps({live.name: live.topic for live in cameras.values()}))
            else:
                _run(args, bag, cameras, argv[len(own) :])
    except (TkdnnError, OSError) as error:
        print(error, file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("player", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("bag", type=Path)
    add("--cameras", type=NAMES.parse, default=(), help="Image topics (default: every camera).")
    add("--camera-names", type=NAMES.parse, default=(), help="A name for each camera's results.")
    add("--detector", default=DEFAULT_NODE, help="The detector node's full name.")
    add("--rate", type=float, default=1.0, help="1 is real time. At 0, each frame waits for the last one's result.")
    add("--player", choices=("auto", "builtin", "ros2"), default="auto", help="auto is builtin.")
    add("--params-file", type=Path, help="The detector's. If it has settings for single cameras, it names the cameras.")
    add("--record", type=Path, help="Write the results to this new bag.")
    add("--options", type=json.loads, default={}, help="The detector's options as JSON, to note in that bag.")
    add("--plan", action="store_true", help="Only check all this, and print each camera's name and topic as JSON.")
    return parser


def _cameras(args: argparse.Namespace, bag: Bag) -> list[Camera]:
    """Settings such as `camera.NAME.depth` go by the names in their file, so its cameras are then the ones to play."""
    listed = []
    if args.params_file and not args.camera_names:
        with suppress(TkdnnError):  # the detector says what is wrong with its file
            settings = Settings(read_parameters(args.params_file, args.detector), args.detector)
            if any(split_name(name)[0] for name in settings.given):
                listed = [each for each in settings.listed_cameras if not args.cameras or each.topic in args.cameras]
    if not listed or len(listed) < len(args.cameras):
        return find_cameras(bag, args.cameras, args.camera_names)
    return find_cameras(bag, [each.topic for each in listed], [each.name for each in listed])


def _check(args: argparse.Namespace, bag: Bag, cameras: list[Camera]) -> None:
    if not 0 <= args.rate < 1e6:
        raise TkdnnError(f"rate cannot be {args.rate}: give 1 for real time, or 0 to play in step with the detector.")
    if args.record and args.record.exists():
        raise TkdnnError(f"{args.record} exists already. Record to a new bag.")
    if args.player == "ros2" and (reason := why_not_ros2_bag(bag, args.rate, cameras)):
        raise TkdnnError(f"player is ros2, but {reason}. Use player auto.")


def _as_published(camera: Camera, message_type: str) -> Camera:
    """Under a legal ROS 2 name that ends in /compressed just if it is, which is how the detector knows the type."""
    topic = "/" + legal_name(camera.topic)
    if (message_type == COMPRESSED_IMAGE) != camera.compressed:
        topic += "/raw" if camera.compressed else "/compressed"
    return Camera(topic, camera.name)


def _run(args: argparse.Namespace, bag: Bag, cameras: dict[Camera, Camera], ros_arguments: list[str]) -> None:
    """`cameras` gives each recorded camera as it is published."""
    import rclpy
    from rclpy.signals import SignalHandlerOptions

    from tkdnn_ros.playback.publisher import Player, Recorder, SceneCounter

    tune_for_frames()
    live = list(cameras.values())
    geometry = geometry_topics(bag, cameras, args.detector)
    with ExitStack() as stack:
        rclpy.init(args=["player", *ros_arguments], signal_handler_options=SignalHandlerOptions.NO)
        stack.callback(rclpy.shutdown)
        node = rclpy.create_node("player", start_parameter_services=False)
        stack.callback(node.destroy_node)
        player = Player(node, args.detector, live, geometry.values())
        recorder = None
        scenes = SceneCounter(node, args.detector)
        if args.record:
            writer = stack.enter_context(writing_bag(stack.enter_context(Staging()).add(args.record)))
            recorder = Recorder(node, args.detector, live, writer, with_scene=bool(geometry))
        log.info("Waiting for %s to be active and subscribed.", args.detector)
        player.wait_for_detector()
        if recorder:
            player.spin_until(recorder.is_connected, _RECORDER_TIMEOUT_S)
        if args.player == "ros2":
            _play_with_ros2_bag(args.rate, bag, cameras, geometry, player)
        else:
            log.info("Playing %s with the built-in player.", bag.path)
            messages = playback_messages(bag, cameras, geometry, in_step=not args.rate)
            player.play(messages, args.rate, clock=True, one_by_one=scenes.is_advertised())
        player.wait_for_results()
        if not player.answered:
            raise TkdnnError(f"{args.detector} gave no result for any frame. Its log says why.")
        _await_objects(args.detector, player, scenes)
        if recorder:
            player.spin_until(lambda: recorder.has_all(player.answered.total(), scenes.count), _RECORDER_TIMEOUT_S)
            topics = {camera.name: camera.topic for camera in cameras}
            writer.describe(Provenance("live", str(args.bag), topics, options=args.options, damage=bag.damage))
    for recorded, camera in cameras.items():
        log.info(
            "%s: %d results for %d frames.", camera.name, player.answered[camera], bag.topics[recorded.topic].count
        )
    if args.record:
        log.info("Wrote %s.", args.record)


def _await_objects(detector: str, player: "Player", scenes: "SceneCounter") -> None:
    """Gives the last frames' objects time to follow their boxes. A detector that should give some must do so."""
    if not scenes.is_advertised():
        return
    ended_at = time.monotonic()

    def has_all() -> bool:
        # A batch gives one list, so their number is not known.
        is_quiet = scenes.count > 0 and time.monotonic() - max(scenes.heard_at, ended_at) > _QUIET_S
        return is_quiet or scenes.count >= player.answered.total()

    player.spin_until(has_all, _OBJECTS_TIMEOUT_S)
    if not scenes.count:
        raise TkdnnError(f"{detector} gave no objects for any frame. Its log and its diagnostics say what it lacks.")
    log.info("%d lists of objects for %d results.", scenes.count, player.answered.total())


def _play_with_ros2_bag(
    rate: float, bag: Bag, cameras: dict[Camera, Camera], geometry: dict[str, GeometryTopic], player: "Player"
) -> None:
    log.info("Playing %s with ros2 bag.", bag.path)
    topics = {recorded.topic: camera.topic for recorded, camera in cameras.items()}
    topics |= {recorded: source.topic for recorded, source in geometry.items()}
    with subprocess.Popen(_ros2_bag_command(bag, topics, rate), stdin=subprocess.DEVNULL) as process:
        try:
            player.spin_until(lambda: process.poll() is not None, float("inf"))
        finally:
            process.terminate()
    if process.returncode:
        raise TkdnnError(f"ros2 bag play ended with status {process.returncode}. Try player builtin.")


def why_not_ros2_bag(bag: Bag, rate: float, cameras: Sequence[Camera] = ()) -> str:
    """Why `ros2 bag play` cannot play these cameras of the bag. Empty if it can."""
    if not (shutil.which("ros2") and ros_package_dir("ros2bag")):
        return "ros2 bag is not installed"
    if not rate:
        return "ros2 bag cannot play in step with the detector"
    if bag.metadata is None or bag.warnings:
        return "this is not the folder of a whole ROS 2 bag"
    if any(
        bag.topics[topic].type != kind for topic, kind in image_types(bag, [each.topic for each in cameras]).items()
    ):
        return "ros2 bag cannot decode video for the detector"
    plugin = _PLUGINS.get(Path(bag.files[0].name.removesuffix(".zstd")).suffix, "a storage plugin")
    if not ros_package_dir(plugin):
        return f"{plugin} is not installed"
    if bag.metadata.version > 8 and os.environ.get("ROS_DISTRO") == "humble":
        return "Humble's ros2 bag cannot read a later release's bags"
    return ""


def _ros2_bag_command(bag: Bag, topics: Mapping[str, str], rate: float) -> list[str]:
    """`topics` gives the name to publish under, for each topic to play. Humble and Jazzy take the same flags."""
    remappings = [f"{recorded}:={live}" for recorded, live in topics.items() if recorded != live]
    return [
        *("ros2", "bag", "play", str(bag.path.absolute())),
        *("--clock", "100", "--rate", str(rate), "--delay", str(_DISCOVERY_DELAY_S)),
        *("--read-ahead-queue-size", str(_FRAMES_AHEAD), "--wait-for-all-acked", "2000", "--disable-keyboard-controls"),
        *("--topics", *topics),
        *(("--remap", *remappings) if remappings else ()),
    ]


# What is played of a bag, and in which order: its cameras, and the geometry that places boxes in metres.


def geometry_topics(bag: Bag, cameras: Mapping[Camera, Camera], detector: str) -> dict[str, GeometryTopic]:
    """The bag's transforms, CameraInfo, depth and clouds as they are published, by their recorded topics."""
    depth = depth_topics(bag)
    taken = {camera.topic for camera in cameras}
    found = {
        name: GeometryTopic("/" + legal_name(name), topic.type)
        for name, topic in bag.topics.items()
        if topic.count and (topic.type in (TRANSFORMS, CAMERA_INFO, CLOUD) or name in depth)
        if name not in taken and not _is_result(bag, name, detector)
    }
    for source in (TF, TF_STATIC):  # a robot in a namespace often remaps these into it
        if source not in found.values() and (remapped := detector.rpartition("/")[0] + source.topic) in found:
            found[remapped] = source
    return found


def playback_messages(
    bag: Bag, cameras: Mapping[Camera, Camera], geometry: Mapping[str, GeometryTopic], in_step: bool
) -> Iterator[PlaybackMessage]:
    """The good messages, from just before the first frame. Older static transforms and CameraInfo come at the start."""
    frames = {recorded.topic: camera for recorded, camera in cameras.items()}
    first = next(bag.messages(frames), None) if geometry else None
    start_ns = first.time_ns - _LEAD_NS if first else 0
    lasting = {name for name, source in geometry.items() if is_static(source) or source.type == CAMERA_INFO}
    # Decoding images at the bag's own pace would take time from the detector that is being watched.
    messages = _in_step(bag, list(cameras), list(geometry)) if in_step else image_messages(bag, [*frames, *geometry])
    for message in messages:
        if message.time_ns >= start_ns or message.topic in frames or message.topic in lasting:
            with suppress(BadFrameError):
                message.decode()
                source = frames.get(message.topic) or geometry[message.topic]
                yield PlaybackMessage(source, max(message.time_ns, start_ns), bytes(message.cdr()))


def _in_step(bag: Bag, cameras: list[Camera], geometry: list[str]) -> Iterator[Message]:
    """The frames that will get a result, each after all the geometry that a detector would wait for.

    The next frame waits for this one's result, and so would a transform that was left in its place behind it.
    """
    with closing(BagFrames(bag, cameras, keep_data=True)) as frames, bag.reopened() as again:
        others = again.messages(geometry) if geometry else iter(())
        upcoming = next(others, None)
        for frame in frames:
            while upcoming and upcoming.time_ns <= frame.message.time_ns + round(GEOMETRY_TIMEOUT_S * 1e9):
                yield upcoming
                upcoming = next(others, None)
            yield frame.message


def _is_result(bag: Bag, topic: str, detector: str) -> bool:
    """Whether a detector published it, so that it would mix with the new results."""
    parent, _, name = topic.rpartition("/")
    if name in ("depth", "camera_info") and not topic.startswith(detector + "/"):
        return False  # another node's depth model can range this one's objects
    is_beside_results = any(f"{parent}/{each}" in bag.topics for each in ("objects", "detections", "label_info"))
    return is_beside_results and any(output.name == name for output in OUTPUTS)


if __name__ == "__main__":
    sys.exit(main())
