"""The message types that we read and write, and what a bag holds of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.cameras import read_image_message
from tkdnn_ros.messages.topics import CAMERA_TYPES

# The wire layout of vision_msgs 4, which rosbags does not ship.
_VISION_MSGS = {
    "Detection2DArray": ("std_msgs/Header header", "Detection2D[] detections"),
    "Detection2D": ("std_msgs/Header header", "ObjectHypothesisWithPose[] results", "BoundingBox2D bbox", "string id"),
    "ObjectHypothesisWithPose": ("ObjectHypothesis hypothesis", "geometry_msgs/PoseWithCovariance pose"),
    "ObjectHypothesis": ("string class_id", "float64 score"),
    "BoundingBox2D": ("Pose2D center", "float64 size_x", "float64 size_y"),
    "Pose2D": ("Point2D position", "float64 theta"),
    "Point2D": ("float64 x", "float64 y"),
    "Detection3DArray": ("std_msgs/Header header", "Detection3D[] detections"),
    "Detection3D": ("std_msgs/Header header", "ObjectHypothesisWithPose[] results", "BoundingBox3D bbox", "string id"),
    "BoundingBox3D": ("geometry_msgs/Pose center", "geometry_msgs/Vector3 size"),
    "LabelInfo": ("std_msgs/Header header", "VisionClass[] class_map", "float32 threshold"),
    "VisionClass": ("uint16 class_id", "string class_name"),
}


@dataclass(frozen=True)
class BagTopic:
    """A topic of a bag, with the number of its messages."""

    name: str
    type: str
    count: int


class Message(NamedTuple):
    """One recorded message, still serialised."""

    topic: str
    type: str
    time_ns: int
    """When it was recorded, which is not its header's stamp."""
    data: bytes | memoryview
    is_ros1: bool = False
    problem: str = ""
    """Why it has no data, for a message that could not be unpacked."""

    def decode(self) -> Any:
        """A camera's message as the node reads it, or any other as rosbags does. Arrays share memory with `data`."""
        if self.type in CAMERA_TYPES:
            return self._checked(lambda cdr: read_image_message(cdr, self.type))
        return self._checked(lambda cdr: typestore().deserialize_cdr(cdr, self.type))

    def checked_cdr(self) -> memoryview:
        """As `cdr`, but a message that cannot be unpacked or converted raises `BadFrameError`."""
        return self._checked(memoryview)

    def _checked(self, read: Callable[[memoryview], Any]) -> Any:
        if self.problem:
            raise BadFrameError(self.problem)
        try:
            return read(self.cdr())
        except (MemoryError, ImportError, AttributeError):  # the machine's fault or a library's, not the message's
            raise
        except Exception as error:  # rosbags checks lengths with assertions, struct and numpy
            raise BadFrameError(f"the message is no valid {self.type}. Check what recorded it.") from error

    def cdr(self) -> memoryview:
        """The message as CDR, converted if it was recorded by ROS 1."""
        return typestore().ros1_to_cdr(self.data, self.type) if self.is_ros1 else memoryview(self.data)


@cache
def typestore() -> Any:
    """The message types that we can read and write, as a typestore of rosbags."""
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS2_HUMBLE)
    definitions: dict[str, Any] = {}
    for name, fields in _VISION_MSGS.items():
        definitions |= get_types_from_msg("\n".join(fields), f"vision_msgs/msg/{name}")
    store.register(definitions)
    return store
