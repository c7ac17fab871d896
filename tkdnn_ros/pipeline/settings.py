"""From a node's parameters to each camera's `CameraConfig`. The node, `replay` and `detect` all go this way."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tkdnn_ros.backends.inference_config import InferenceConfig
from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.messages.cameras import Camera, CameraTopics, name_cameras
from tkdnn_ros.messages.topics import DEFAULT_NODE
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import (
    MAX_BATCH,
    NodeOptions,
    Options,
    PipelineOptions,
    declared,
    option_named,
    parse_options,
    split_name,
    view_count,
)
from tkdnn_ros.perception.objects import UNKNOWN_NAME

T = TypeVar("T", Options, NodeOptions, PipelineOptions)
_OF_PIPELINE = declared(PipelineOptions)
_OF_NODE = declared(NodeOptions)


@dataclass(frozen=True, eq=False)
class CameraConfig:
    """All that is set for one camera, with its own values in place of the shared ones."""

    camera: Camera
    detector: Options
    pipeline: PipelineOptions
    node: NodeOptions
    inference: InferenceConfig
    """What the backend does with its frames."""
    geometry: CameraTopics


@dataclass(frozen=True, eq=False)
class PipelineConfig:
    """Each camera's config, by its name, and the options that they share. A change of an option gives a new one."""

    cameras: dict[str, CameraConfig]
    pipeline: PipelineOptions
    node: NodeOptions
    detector: Options
    are_stills: bool = False
    """Whether the frames are separate images, so that a classifier implies no tracking."""

    @property
    def locating(self) -> list[str]:
        """The cameras that give objects in metres."""
        return [name for name, camera in self.cameras.items() if camera.pipeline.locate != "off"]

    @property
    def required(self) -> list[str]:
        """The cameras without which no objects are published. One that is paused is not required."""
        cameras = self.cameras
        return [name for name in self.locating if cameras[name].pipeline.required and cameras[name].node.enabled]

    @property
    def camera_options(self) -> list[PipelineOptions]:
        """Each camera's options for the stages."""
        return [camera.pipeline for camera in self.cameras.values()]

    @property
    def is_tracking(self) -> bool:
        """Whether boxes get ids."""
        classifies_tracks = self.detector.classifier and not self.are_stills
        return bool(self.pipeline.track or self.locating or self.detector.reid_model or classifies_tracks)


class Settings:
    """A node's parameters, checked as far as that can be done without the model and the cameras.

    If they list `cameras`, a camera on one of those topics goes by its name there, whatever a replay calls it.
    `node` is the full name against which relative topics are resolved.
    """

    def __init__(self, parameters: Mapping[str, Any], node: str = DEFAULT_NODE) -> None:
        self.node = "/" + node.strip("/")
        self.given: dict[str, Any] = {}
        """The pipeline's options, and all that are set for one camera."""
        self._by_camera: dict[str, dict[str, Any]] = defaultdict(dict)
        self._of_detector: dict[str, Any] = {}
        of_node = {}
        for name, value in parameters.items():
            camera, own_name = split_name(name)
            option = option_named(name)
            if option and (camera or name in _OF_PIPELINE):
                self.given[name] = option.parse(value)
                self._by_camera[camera][own_name] = self.given[name]
            elif name in _OF_NODE:
                of_node[name] = value
            else:  # a misspelt one is refused with the detector's
                self._of_detector[name] = value
        self.pipeline_options = PipelineOptions(**self._by_camera.pop("", {}))
        self.node_options = parse_options(NodeOptions, of_node)
        listed = self.node_cameras() if "cameras" in parameters else []
        self.listed_cameras = [Camera(self.full_topic(camera.topic), camera.name) for camera in listed]

    def node_cameras(self) -> list[Camera]:
        """The cameras of a node with these parameters, on their topics as given."""
        return name_cameras(self.node_options.cameras, self.node_options.camera_names)

    def full_topic(self, topic: str) -> str:
        """The full name that the node would give a topic, if nothing remaps it."""
        if topic.startswith("~"):
            return self.node + topic[1:]
        if topic.startswith("/"):
            return topic
        namespace = self.node.rpartition("/")[0]
        return f"{namespace}/{topic}"

    def model_arguments(self, cameras: Sequence[Camera]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What `load_model` takes. Unless `max_batch` is given, a batch has room for each camera and tile."""
        shared = parse_options(Options, self._of_detector)
        views = sum(view_count(self._of_camera(shared, camera).tiles) for camera in cameras)
        return dict(self._of_detector), {"max_batch": min(views, MAX_BATCH)}

    def camera_options(self, cameras: Sequence[Camera]) -> list[PipelineOptions]:
        """Each camera's options for the stages."""
        return [self._of_camera(self.pipeline_options, camera) for camera in cameras]

    def node_options_of(self, camera: Camera) -> NodeOptions:
        """A camera's options for a runner, and for its source."""
        return self._of_camera(self.node_options, camera)

    def is_enabled(self, camera: Camera) -> bool:
        """Whether a camera is not paused."""
        return self.node_options_of(camera).enabled

    def check(self, cameras: Sequence[Camera]) -> None:
        """Refuses settings that cannot work for these cameras, with any model."""
        names = [camera.name for camera in (*cameras, *self.listed_cameras)]
        for name in self._by_camera:
            if name not in names:
                raise TkdnnError(
                    f"there are settings for a camera {name!r}, but no such camera. {suggest(name, names)}"
                )
        if self.pipeline_options.obstacle_min_height >= self.pipeline_options.obstacle_max_height:
            raise TkdnnError("obstacle_min_height must be under obstacle_max_height, or nothing would be an obstacle.")
        for camera in cameras:
            options = self._of_camera(self.pipeline_options, camera)
            if options.locate in ("depth", "cloud") and not getattr(options, options.locate):
                raise TkdnnError(
                    f"locate is {options.locate}, but camera {camera.name} has no such topic. "
                    f"Set {options.locate}, or camera.{camera.name}.{options.locate} for this camera alone."
                )

    def resolve(
        self, model: Model, options: Options, cameras: Sequence[Camera], full_topic: Callable[[str], str] | None = None
    ) -> PipelineConfig:
        """The config of cameras that have passed `check`. It refuses what this model cannot do.

        `model` and `options` are from `load_model`. `full_topic` is for a node, which may remap topics.
        """
        locates = any(self._of_camera(self.pipeline_options, camera).locate != "off" for camera in cameras)
        if model.head.is_dense and (self.pipeline_options.track or locates):
            raise TkdnnError(
                f"{model.name} is a {model.head.task} model, which finds no objects to track or locate. "
                "Leave track and locate out, or run a detector in a second node."
            )
        shared = InferenceConfig(model, options)
        configs = {}
        for camera in cameras:
            own = self._of_camera(options, camera)
            pipeline = self._of_camera(self.pipeline_options, camera)
            # With no sensor, a box is all that tells of an obstacle, so `classes` must not drop it before that.
            needs_all = pipeline.locate == "ground" and pipeline.obstacle_source == "all"
            try:
                if UNKNOWN_NAME in own.classes and UNKNOWN_NAME not in model.labels and not locates:
                    raise TkdnnError(
                        "classes: only objects can be unknown. Set locate to depth or cloud, or leave it out."
                    )
                inference = shared if own is options and not needs_all else InferenceConfig(model, own, needs_all)
            except TkdnnError as error:
                raise TkdnnError(f"camera {camera.name}: {error}") from error
            node = self.node_options_of(camera)
            geometry = CameraTopics.of(camera, pipeline, full_topic or self.full_topic)
            configs[camera.name] = CameraConfig(camera, own, pipeline, node, inference, geometry)
        return PipelineConfig(configs, self.pipeline_options, self.node_options, options)

    def _of_camera(self, options: T, camera: Camera) -> T:
        """Options of any group, with this camera's own values in place of the shared ones."""
        listed_as = [each.name for each in self.listed_cameras if each.topic == camera.topic]
        name = listed_as[0] if listed_as and camera.name not in listed_as else camera.name
        own = self._by_camera.get(name, {})
        changes = {option: value for option, value in own.items() if hasattr(options, option)}
        return replace(options, **changes) if changes else options
