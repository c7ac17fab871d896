"""Every option, declared once for launch, the node, the command line and Python."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.options.kinds import (
    CAMERA_TOPICS,
    CLASS_THRESHOLDS,
    CROP,
    FLAG,
    FLAG_OR_AUTO,
    FRAME,
    FRAME_SIZE,
    NAMES,
    PATH,
    SIZE,
    SOURCE,
    TEXT,
    TILES,
    TOPIC,
    TURN,
    Kind,
    SourceUrl,
    choice,
    number_in,
    without_passwords,
)

MAX_DETECTIONS = 1000
MAX_BATCH = 64
TASKS = ("detect", "segment", "pose", "obb", "semantic", "depth")

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    """The declaration of one option."""

    name: str
    default: Any
    kind: Kind
    help: str
    live: bool
    """Whether it can change while the detector runs."""
    per_camera: bool = False
    """Whether `camera.NAME.OPTION` overrides it for one camera."""

    def parse(self, value: Any) -> Any:
        """The checked value. Raises `TkdnnError` with what the option takes."""
        is_blank = value is None or (isinstance(value, str) and value.strip().lower() in ("", "none"))
        if is_blank and self.default in (None, ()):
            return self.default
        try:
            return self.kind.parse(value)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            # In a source that is misspelt, there is no telling where its password is.
            shown = "that" if self.kind is SOURCE else without_passwords(repr(value))
            raise TkdnnError(f"{self.name} cannot be {shown}: give {self.kind.expects}.") from error


def _option(default: Any, kind: Kind, text: str, live: bool = False, per_camera: bool = False) -> Any:
    metadata = {"default": default, "kind": kind, "help": text, "live": live, "per_camera": per_camera}
    return field(default=None if default is None else kind.parse(default), metadata=metadata)


_LIVE_BY_CAMERA = {"live": True, "per_camera": True}


def _remembering_what_is_given(cls: Any) -> Any:
    """Makes a dataclass note the names that its constructor was given, and keeps its signature."""
    construct = cls.__init__

    @wraps(construct)
    def remember(self: Any, *by_place: Any, **by_name: Any) -> None:
        construct(self, *by_place, **by_name)
        vars(self)["_given"] = {*(each.name for each in fields(cls)[: len(by_place)]), *by_name}

    cls.__init__ = remember
    return cls


@_remembering_what_is_given
@dataclass(frozen=True)
class Options:
    """What a `Detector` takes, which checks each value. Each field is also a parameter of the node, and a flag.

    Args:
        model: A zoo name or a model's file. It and the other fields are described by `tkdnn detect --help`.

    Example:
        options = Options(model="yolox_s", backend="cpu", threshold=0.5)
        Detector(options).close()
    """

    model: str = _option("yolox_s", TEXT, "A zoo name, a model YAML file, a Darknet cfg or an ONNX file.")
    weights: Path | None = _option(None, PATH, "The weights, where they are not the model's own.")
    labels: Path | None = _option(None, PATH, "A class list, with one name on each line.")
    family: str | None = _option(None, TEXT, "The kind of an ONNX detector, such as yolox or yolov8.")
    input_size: tuple[int, int] | None = _option(None, SIZE, "The network's input size, if not its own.")
    precision: str = _option("fp16", choice("fp32", "fp16", "int8"), "The engine's arithmetic.")
    calibration: Path | None = _option(None, PATH, "For int8: a file from `tkdnn calibrate`.")
    backend: str = _option(
        "auto", choice("auto", "tensorrt", "cpu"), "auto takes the CPU only where there is no NVIDIA GPU."
    )
    threshold: float = _option(0.3, number_in(0, 1), "The lowest score that is reported.", **_LIVE_BY_CAMERA)
    nms_iou: float = _option(
        0.45, number_in(0, 1), "A box that overlaps a better one of its class by more is dropped.", live=True
    )
    max_detections: int = _option(
        100, number_in(1, MAX_DETECTIONS, whole=True), "The most boxes for one frame.", live=True
    )
    classes: tuple[str, ...] = _option((), NAMES, "The classes to report; empty for all.", **_LIVE_BY_CAMERA)
    max_batch: int = _option(
        1,
        number_in(1, MAX_BATCH, whole=True),
        "The most frames in a batch. The node's default is one for each camera and tile.",
    )
    model_dir: Path = _option("~/.cache/tkdnn_ros/models", PATH, "Where downloaded model files are kept.")
    engine_dir: Path = _option("~/.cache/tkdnn_ros/engines", PATH, "Where built engines are kept.")
    allow_build: bool = _option(True, FLAG, "Whether a missing engine is built, or is an error.")
    device: int = _option(0, number_in(0, 63, whole=True), "The number of the GPU.")
    dla_core: int | None = _option(None, number_in(0, 7, whole=True), "Run on this DLA core, with GPU fallback.")
    optimization_level: int | None = _option(
        None, number_in(0, 5, whole=True), "TensorRT's build effort, if not its own. 0 builds fastest."
    )
    frame_memory: str = _option(
        "auto",
        choice("auto", "device", "mapped"),
        "Where the GPU reads frames. auto maps host memory on an integrated GPU, and copies on others.",
    )
    agnostic_nms: bool = _option(False, FLAG, "Whether a box is dropped for a better one of any class.", live=True)
    class_thresholds: tuple[str, ...] = _option(
        (), CLASS_THRESHOLDS, "Thresholds for some classes, in place of threshold.", **_LIVE_BY_CAMERA
    )
    rotate: int = _option(0, TURN, "The clockwise turn that makes the image upright.", **_LIVE_BY_CAMERA)
    crop: tuple[int, int, int, int] | None = _option(None, CROP, "The part of the frame to look at.", **_LIVE_BY_CAMERA)
    tiles: tuple[int, int] = _option("1x1", TILES, "Also look closely at each of these tiles.", **_LIVE_BY_CAMERA)
    tile_overlap: float = _option(
        0.2, number_in(0, 0.5), "The share of a tile that the next covers.", **_LIVE_BY_CAMERA
    )
    ignore: Path | None = _option(
        None, PATH, "An image of the frame's shape, white where boxes are dropped.", **_LIVE_BY_CAMERA
    )
    jpeg_decoder: str = _option(
        "auto",
        choice("auto", "gpu", "cpu", "cpu_scaled"),
        "What decodes a camera's JPEG. auto takes the GPU's JPEG hardware, if any. cpu_scaled shrinks it.",
    )
    task: str | None = _option(None, choice(*TASKS), "What an ONNX model gives, if the file does not say.")
    reid_model: str | None = _option(
        None, TEXT, "A model of task embed, by which tracks and objects keep their ids. It implies track."
    )
    reid_classes: tuple[str, ...] = _option(("person",), NAMES, "The classes that reid_model tells apart.")
    classifier: str | None = _option(
        None,
        TEXT,
        "A model of task classify, which gives each track an attribute. It implies track, except for image files.",
    )
    classifier_classes: tuple[str, ...] = _option((), NAMES, "The classes that the classifier sees; empty for all.")

    def given(self) -> dict[str, Any]:
        """The values that it was made with. For the others, a model file's defaults beat those shown here."""
        return {name: getattr(self, name) for name in vars(self)["_given"]}


@dataclass(frozen=True)
class NodeOptions:
    """What the node takes beside `Options`."""

    cameras: tuple[str, ...] = _option(
        ("image_raw",), CAMERA_TOPICS, "Image or video topics: Image, CompressedImage, FFMPEGPacket or CompressedVideo."
    )
    camera_names: tuple[str, ...] = _option((), NAMES, "A name for each camera's result topics.")
    batch_timeout_ms: float = _option(5.0, number_in(0, 10_000), "How long a frame waits for other cameras.", live=True)
    max_rate_hz: float = _option(
        0.0, number_in(0, 10_000), "The most frames a second from a camera; 0 is off.", **_LIVE_BY_CAMERA
    )
    max_frame_age_ms: float = _option(
        0.0,
        number_in(0, 3_600_000),
        "Drop frames whose stamp is older than this; 0 is off. A zero stamp passes.",
        live=True,
    )
    qos: str = _option(
        "auto",
        choice("auto", "reliable", "best_effort"),
        "auto is reliable, unless the camera is best effort or loses many frames.",
    )
    diagnostics_period_s: float = _option(
        1.0, number_in(0.05, 60), "How often /diagnostics is published. A camera is silent after three periods."
    )
    autostart: bool = _option(True, FLAG, "Whether the node configures and activates itself.")
    enabled: bool = _option(True, FLAG, "False pauses a camera, and ends its subscription.", **_LIVE_BY_CAMERA)
    late_ms: float = _option(
        1000.0, number_in(0, 3_600_000), "A frame with an older stamp is late; 0 is off.", **_LIVE_BY_CAMERA
    )
    future_ms: float = _option(
        200.0, number_in(0, 3_600_000), "A stamp further ahead is in the future; 0 is off.", **_LIVE_BY_CAMERA
    )
    annotated_width: int = _option(
        0, number_in(0, 8192, whole=True), "The most pixels across an annotated image; 0 is off.", **_LIVE_BY_CAMERA
    )
    annotated_rate_hz: float = _option(
        0.0, number_in(0, 10_000), "The most annotated images a second; 0 is off.", **_LIVE_BY_CAMERA
    )
    source: SourceUrl | None = _option(
        None,
        SOURCE,
        "A camera that the node opens itself, and publishes on its entry in cameras. ${NAME} is read from the "
        "environment. It can be given only at start-up.",
        per_camera=True,
    )
    source_size: tuple[int, int] | None = _option(
        None, FRAME_SIZE, "The image size to ask the source for.", per_camera=True
    )
    source_rate_hz: float | None = _option(
        None, number_in(0.01, 1000), "The frame rate to ask the source for.", per_camera=True
    )
    frame_id: str | None = _option(
        None, FRAME, "The source's optical frame, if not NAME_optical_frame.", per_camera=True
    )
    camera_info_url: str | None = _option(
        None, TEXT, "The source's calibration: a file as camera_calibration writes it.", per_camera=True
    )


@dataclass(frozen=True)
class PipelineOptions:
    """What becomes of a camera's frames around the detector, in the node, in `replay` and in `detect`."""

    track: bool = _option(False, FLAG, "Whether each box gets an id that stays from frame to frame.")
    locate: str = _option(
        "off",
        choice("off", "depth", "cloud", "ground"),
        "What gives each object its position in metres. It implies track.",
        per_camera=True,
    )
    depth: str | None = _option(None, TOPIC, "For locate depth: the depth image's topic.", per_camera=True)
    cloud: str | None = _option(None, TOPIC, "For locate cloud: a lidar's PointCloud2 topic.", per_camera=True)
    camera_info: str | None = _option(
        None, TOPIC, "The CameraInfo topic, if it is not beside the image topic.", per_camera=True
    )
    depth_info: str | None = _option(
        None, TOPIC, "The depth image's CameraInfo topic, if it is not beside the depth topic.", per_camera=True
    )
    rectified: str = _option(
        "auto",
        FLAG_OR_AUTO,
        "Whether the images are free of distortion. auto goes by the topic's last name.",
        per_camera=True,
    )
    required: bool = _option(
        True, FLAG, "Whether objects and obstacles stop while this camera has no fresh frame.", per_camera=True
    )
    target_frame: str = _option("odom", FRAME, "The frame in which objects are tracked and published.")
    ground_frame: str = _option("base_link", FRAME, "The frame whose plane z = 0 is the ground.")
    ground_height: float = _option(0.0, number_in(-1000, 1000), "The ground's z in ground_frame, in metres.")
    class_sizes: Path | None = _option(None, PATH, "A YAML file of each class's usual size, in place of COCO's.")
    obstacle_horizon_s: float = _option(
        0.0, number_in(0, 10), "How far ahead ~/obstacles sweeps each object along its velocity."
    )
    obstacle_source: str = _option(
        "all", choice("all", "objects"), "What ~/obstacles holds. objects leaves out what has no box."
    )
    obstacle_min_height: float = _option(
        0.1, number_in(0.01, 10), "Metres above the fitted ground under which nothing is an obstacle."
    )
    obstacle_max_height: float = _option(
        2.0, number_in(0.1, 100), "Metres above the fitted ground over which nothing is an obstacle."
    )
    obstacle_range_m: float | None = _option(
        None,
        number_in(0.5, 200),
        "How far out readings count, if not 6 m for depth and 40 m for a cloud.",
        per_camera=True,
    )
    object_lifetime_s: float = _option(1.0, number_in(0, 60), "How long an object that is not seen stays listed.")
    track_lifetime_s: float = _option(3.0, number_in(0, 600), "How long a track waits for its next box.")
    dark_level: int = _option(
        24, number_in(0, 255, whole=True), "A frame that stays under this is dark; 0 is off.", **_LIVE_BY_CAMERA
    )
    bright_level: int = _option(
        230, number_in(0, 255, whole=True), "A frame mostly over this is washed out; 255 is off.", **_LIVE_BY_CAMERA
    )
    min_contrast: int = _option(
        16, number_in(0, 255, whole=True), "A frame with fewer grey levels is covered; 0 is off.", **_LIVE_BY_CAMERA
    )
    frozen_s: float = _option(
        2.0,
        number_in(0, 3600),
        "An image, depth or cloud that stays the same for longer is frozen; 0 is off.",
        **_LIVE_BY_CAMERA,
    )
    reid_memory_s: float = _option(
        30.0, number_in(0, 3600), "How long someone who is out of sight can return with their id."
    )


def declared(group: type[Any]) -> dict[str, Option]:
    """The declarations of one group of options, by name."""
    return {entry.name: Option(entry.name, **entry.metadata) for entry in fields(group)}


PARAMETERS = declared(Options) | declared(NodeOptions) | declared(PipelineOptions)
"""Every option that the node takes."""


VIEW_OPTIONS = ("class_thresholds", "rotate", "crop", "tiles", "tile_overlap", "ignore")


def view_count(tiles: tuple[int, int]) -> int:
    """How many items of a batch one frame takes: its tiles, and the whole view."""
    return 1 if tiles == (1, 1) else tiles[0] * tiles[1] + 1


def split_name(name: str) -> tuple[str, str]:
    """The camera and the option in `camera.NAME.OPTION`. For any other name, the camera is empty."""
    found = re.fullmatch(r"camera\.(.+)\.(\w+)", name)
    return (found[1].replace(".", "/"), found[2]) if found else ("", name)


def option_named(name: str) -> Option | None:
    """The declaration of a parameter, which may be one camera's. None if there is no such parameter."""
    camera, own_name = split_name(name)
    option = PARAMETERS.get(own_name)
    return replace(option, name=name) if option and (option.per_camera or not camera) else None


def parse_options(group: type[T], given: Mapping[str, Any]) -> T:
    """Checked options: the given values, and the default for the rest."""
    known = declared(group)
    for name in given:
        if name not in known:
            raise TkdnnError(f"there is no option {name!r}. {suggest(str(name), known)}")
    return group(**{name: known[name].parse(value) for name, value in given.items()})


def format_value(value: Any) -> str:
    """An option's value as a user would type it."""
    if isinstance(value, tuple):
        return ("x" if len(value) == 2 and isinstance(value[0], int) else ",").join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
