"""What a bag holds: its topics, and their messages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame
from tkdnn_ros.messages.cameras import read_image_message
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.messages.topics import CAMERA_TYPES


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
    video_frame: tuple[Header, Frame] | None = None
    """In place of `data`, for an `Image` that was recorded as a packet of video."""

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
        """The message as CDR, converted if it was recorded by ROS 1. A frame of video is converted to bgr8."""
        if self.video_frame:
            header, frame = self.video_frame
            return memoryview(encode_bgr_image(header, frame.to_bgr()))
        return typestore().ros1_to_cdr(self.data, self.type) if self.is_ros1 else memoryview(self.data)
