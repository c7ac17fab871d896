"""What every source of frames shares: the `FrameSource` protocol, what it is asked for, and what it gives.

A new kind of source is a file that builds on this, and an entry in `sources.SOURCES`.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple, Protocol

from tkdnn_ros.bags.storage import Message
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Allocate, Frame, Pinner
from tkdnn_ros.images.compressed import JpegDecode, decode_jpeg_frame
from tkdnn_ros.messages.cameras import Camera, ImageMessage, frame_of
from tkdnn_ros.messages.results import Header
from tkdnn_ros.options import NodeOptions


class SourceError(TkdnnError):
    """A source gives no frames. `cause` is a snake_case name for the diagnostics. The message has no password."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class SourceRequest(NamedTuple):
    """A camera that needs a source. Each entry of `SOURCES` is asked whether it is of its kind."""

    name: str
    """A file that `detect` was given, or else the camera's topic."""
    camera: Camera
    options: NodeOptions
    """The camera's own, such as `source` and `source_size`."""
    on_lost: Callable[[int], None] = lambda _: None
    """Is told how many frames were lost."""
    now_ns: Callable[[], int] | None = None
    """In the node, the clock of the stamps."""

    @property
    def frame_id(self) -> str:
        """The camera's optical frame."""
        return self.options.frame_id or f"{self.camera.name.replace('/', '_')}_optical_frame"


@dataclass(slots=True, eq=False)
class InputFrame:
    """What a source gives the pipeline: one image, with its camera and its header."""

    camera: Camera
    header: Header
    image: Frame | ImageMessage | BadFrameError | None
    """Pixels, a message that is not decoded yet, or why it cannot be read. None once nothing needs it any more."""
    time: float = 0.0
    """When it came, in seconds: by `time.monotonic` if it is live, and else by its recording."""
    origin: str = ""
    """The file; for a bag, `BAG:TOPIC`."""
    index: int = 0
    """Its number in its video or on its topic."""
    dropped: int = 0
    """How many of its camera's recorded frames before it were bad."""
    is_still: bool = False
    message: Message | None = None
    """From a bag: what was recorded."""
    follows_gap: bool = False
    """From a topic: whether the message before it may have been missed, which matters to video."""

    @property
    def seconds(self) -> float:
        """Its stamp, or its `time` if the camera leaves the stamp zero."""
        return self.header.stamp_ns / 1e9 or self.time

    def decoded(self, decode_jpeg: JpegDecode = decode_jpeg_frame) -> Frame:
        """The pixels, which whichever thread asks first decodes. Raises `BadFrameError`."""
        if isinstance(self.image, Frame):
            return self.image
        if isinstance(self.image, BadFrameError):
            raise BadFrameError(str(self.image))
        assert self.image is not None
        self.image = frame_of(self.image, self.camera.topic, decode_jpeg)
        return self.image


class SourceContext(NamedTuple):
    """What a runner offers a source, so that its frames reach the GPU with few copies."""

    jpeg_decoder: Callable[[Camera], JpegDecode] = lambda _: decode_jpeg_frame
    """For a source that decodes ahead. Others give their JPEG as a `CompressedImage`."""
    pinner: Pinner | None = None
    """Pins memory of the source's own, in which its frames may then stay."""
    allocate: Allocate | None = None
    """Gives so many bytes of pinned memory, or None if there is none to spare."""
    interrupted: Event = Event()
    """A live source's `frames` returns once this is set. The default never is."""


class FrameSource(Protocol):
    """The frames of some cameras: topics, a bag, files, or anything else. Derive from it to get the defaults."""

    cameras: list[Camera]
    """Those that it reads. The offline runner takes the disabled ones out, before `start`."""

    @property
    def has_jpeg(self) -> bool:
        """Whether it may need the context's `jpeg_decoder`."""
        return False

    @property
    def damage(self) -> list[str]:
        """Once `frames` has ended: what was lost because a recording is damaged or cut off."""
        return []

    def start(self, held: int, leave_jpeg: bool) -> None:
        """Lets a recording be read ahead while the engine loads.

        The runner will hold `held` frames in pinned memory at a time. With `leave_jpeg`, it brings a JPEG decoder.
        """
        return

    def frames(self, context: SourceContext) -> Generator[InputFrame, None, None]:
        """Each frame, once. A live source waits for the next, on a thread of its own, and may raise `SourceError`.

        The node calls it again to connect anew: after an end, a fault or a pause.
        """
        ...

    def close(self) -> None:
        """Frees what it holds. The live runner calls it from another thread, to end `frames`."""
        return
