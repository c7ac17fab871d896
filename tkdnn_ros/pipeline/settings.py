"""The pipeline's options as each camera has them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.messages.cameras import Camera, name_cameras
from tkdnn_ros.messages.topics import DEFAULT_NODE
from tkdnn_ros.options import NodeOptions, Options, PipelineOptions, declared, option_named, parse_options, split_name

T = TypeVar("T", Options, NodeOptions, PipelineOptions)
_OWN = declared(PipelineOptions)
_NODES = declared(NodeOptions)


class Settings:
    """The checked `PipelineOptions` in some parameters, and whatever `camera.NAME.OPTION` sets for one camera.

    If the parameters list `cameras`, a camera on one of those topics goes by its name there, whatever a replay calls
    it. `node` is the full name against which relative topics are resolved.
    """

    def __init__(self, parameters: Mapping[str, Any], node: str = DEFAULT_NODE) -> None:
        self.node = "/" + node.strip("/")
        self.given = {
            name: option.parse(value)
            for name, value in parameters.items()
            if (option := option_named(name)) and (name in _OWN or split_name(name)[0])
        }
        self._by_camera: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in self.given.items():
            camera, own_name = split_name(name)
            self._by_camera[camera][own_name] = value
        self.common = PipelineOptions(**self._by_camera.pop("", {}))
        self.node_options = listed = parse_options(
            NodeOptions, {name: parameters[name] for name in parameters.keys() & _NODES}
        )
        self.listed_cameras = [
            Camera(self.resolve(each.topic), each.name)
            for each in (name_cameras(listed.cameras, listed.camera_names) if "cameras" in parameters else ())
        ]

    def resolve(self, topic: str) -> str:
        """The full name that the node would give a topic, if nothing remaps it."""
        if topic.startswith("~"):
            return self.node + topic[1:]
        return topic if topic.startswith("/") else f"{self.node.rpartition('/')[0]}/{topic}"

    def of(self, camera: Camera) -> PipelineOptions:
        """One camera's options for the pipeline."""
        return self.applied(self.common, camera)

    def of_node(self, camera: Camera) -> NodeOptions:
        """One camera's options for the node."""
        return self.applied(self.node_options, camera)

    def applied(self, options: T, camera: Camera) -> T:
        """Options of any group, with this camera's own values in place of the shared ones."""
        names = [each.name for each in self.listed_cameras if each.topic == camera.topic]
        own = self._by_camera.get(names[0] if names and camera.name not in names else camera.name, {})
        changes = {name: value for name, value in own.items() if hasattr(options, name)}
        return replace(options, **changes) if changes else options

    def locates(self, cameras: Sequence[Camera]) -> bool:
        """Whether any of the cameras gives objects in metres."""
        return any(self.of(camera).locate != "off" for camera in cameras)

    def check(self, cameras: Sequence[Camera]) -> None:
        """Refuses settings that cannot work for these cameras."""
        names = [each.name for each in (*cameras, *self.listed_cameras)]
        for name in self._by_camera:
            if name not in names:
                raise TkdnnError(
                    f"there are settings for a camera {name!r}, but no such camera. {suggest(name, names)}"
                )
        if self.common.obstacle_min_height >= self.common.obstacle_max_height:
            raise TkdnnError("obstacle_min_height must be under obstacle_max_height, or nothing would be an obstacle.")
        for camera in cameras:
            options = self.of(camera)
            if options.locate in ("depth", "cloud") and not getattr(options, options.locate):
                raise TkdnnError(
                    f"locate is {options.locate}, but camera {camera.name} has no such topic. "
                    f"Set {options.locate}, or camera.{camera.name}.{options.locate} for this camera alone."
                )


def detector_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that are neither the pipeline's nor the node's. A misspelt one stays, and is refused later."""
    return {
        name: value
        for name, value in parameters.items()
        if name not in _OWN | _NODES and not (split_name(name)[0] and option_named(name))
    }
