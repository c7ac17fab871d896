"""The sources for images, videos and bags, and `SOURCES`, which finds the source for a file or a camera."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from tkdnn_ros.bags.cameras import find_cameras, image_types
from tkdnn_ros.bags.frames import BagFrames, read_ahead
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.storage import METADATA, is_storage, storage_files
from tkdnn_ros.capture import CameraSource
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.frame_source import FrameSource, InputFrame, SourceContext, SourceRequest
from tkdnn_ros.images.compressed import decode_file
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE
from tkdnn_ros.options import NodeOptions
from tkdnn_ros.options.kinds import FORMS
from tkdnn_ros.system.files import is_list, read_list
from tkdnn_ros.system.processes import named_threads

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".jfif", ".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
VIDEO_SUFFIXES = (
    ".avi",
    ".mp4",
    ".m4v",
    ".mkv",
    ".mov",
    ".webm",
    ".mpg",
    ".mpeg",
    ".ts",
    ".h264",
    ".wmv",
    ".h265",
    ".hevc",
    ".264",
    ".265",
    ".mts",
    ".mjpeg",
    ".flv",
)
_FILE_CAMERA = Camera("", "camera")
_IMAGES_A_SECOND = 30
_MOST_DECODERS = 8


@dataclass(frozen=True)
class SourceFrame:
    """A frame from `read_frames`, and where it came from.

    Attributes:
        source: The file; for a bag, `BAG:TOPIC`.
        index: The frame's number in its video or on its topic; 0 for an image.
        frame: The pixels.
        is_still: Whether it is from an image file.
        camera: The camera's name, for a frame from a bag.
        header: The header of its message, for a frame from a bag.
        time: In seconds: when it was recorded, or where it is in its video. Images count as 30 frames a second.

    Example:
        first = next(read_frames(["street.jpg"]))
        print(first.source, first.index, first.frame.width)
    """

    source: str
    index: int
    frame: Frame
    is_still: bool = True
    camera: str = ""
    header: Header | None = None
    time: float = 0.0

    @classmethod
    def of(cls, frame: InputFrame) -> "SourceFrame":
        """A frame of the pipeline's, decoded."""
        if frame.message is None:
            return cls(frame.origin, frame.index, frame.decoded(), frame.is_still, time=frame.time)
        return cls(frame.origin, frame.index, frame.decoded(), False, frame.camera.name, frame.header, frame.time)


class ImageSource(FrameSource):
    """A run of image files, as one camera's film."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.cameras = [_FILE_CAMERA]
        self._paths = paths

    def frames(self, context: SourceContext) -> Generator[InputFrame, None, None]:
        for number, (path, image) in enumerate(zip(self._paths, read_images(self._paths), strict=True)):
            seconds = number / _IMAGES_A_SECOND
            header = Header.at(round(seconds * 1e9))
            yield InputFrame(_FILE_CAMERA, header, image, seconds, str(path), is_still=True)


class VideoSource(FrameSource):
    """A video file."""

    def __init__(self, path: Path, camera: Camera) -> None:
        self.cameras = [camera]
        self._path = path
        self._damage: list[str] = []

    @property
    def damage(self) -> list[str]:
        return self._damage

    @classmethod
    def claim(cls, request: SourceRequest) -> FrameSource | None:
        """The entry in `SOURCES`."""
        path = Path(request.name)
        is_video = path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()
        return cls(path, request.camera) if is_video else None

    def frames(self, context: SourceContext) -> Generator[InputFrame, None, None]:
        from tkdnn_ros.images.video import read_video

        for index, seconds, image in read_ahead(read_video(self._path, self._damage)):
            yield InputFrame(self.cameras[0], Header.at(round(seconds * 1e9)), image, seconds, str(self._path), index)


class BagSource(FrameSource):
    """The good frames of some cameras in a bag. With `keep_data`, each comes with the bytes of its message."""

    def __init__(self, bag: Bag, cameras: Sequence[Camera], window: Window = WHOLE, keep_data: bool = False) -> None:
        self.bag = bag
        self.cameras = list(cameras)
        self.window = window
        self._keep_data = keep_data
        self.reader: BagFrames | None = None
        """Once it has started. It counts the bad frames."""

    @property
    def has_jpeg(self) -> bool:
        compressed = [each.topic for each in self.cameras if self.bag.topics[each.topic].type == COMPRESSED_IMAGE]
        return COMPRESSED_IMAGE in image_types(self.bag, compressed).values()  # those of video come as images

    @property
    def damage(self) -> list[str]:
        return self.bag.damage

    def start(self, held: int, leave_jpeg: bool) -> None:
        self.reader = BagFrames(self.bag, self.cameras, self.window, held, self._keep_data, leave_jpeg)

    def frames(self, context: SourceContext) -> Generator[InputFrame, None, None]:
        if self.reader is None:
            self.start(held=0, leave_jpeg=False)
        assert self.reader is not None
        origins = {camera.topic: f"{self.bag.path}:{camera.topic}" for camera in self.cameras}
        with closing(self.reader.borrow(context.pinner, context.jpeg_decoder)) as frames:
            for each in frames:
                yield InputFrame(
                    each.camera,
                    each.header,
                    each.frame,
                    time=each.message.time_ns / 1e9,
                    origin=origins[each.camera.topic],
                    index=each.index,
                    dropped=each.skipped,
                    message=each.message,
                )

    def close(self) -> None:
        if self.reader:
            self.reader.close()


SOURCES: list[Callable[[SourceRequest], FrameSource | None]] = [CameraSource.claim, VideoSource.claim]
"""Each is asked about every input of `detect` and every camera of the node, and gives a source if that is its kind.

What none claims is an image or a bag, or in the node a topic.
"""


def claim_source(request: SourceRequest) -> FrameSource | None:
    """The source of the first entry in `SOURCES` that claims the request. It refuses a `source` that none knows."""
    for claim in SOURCES:
        if source := claim(request):
            return source
    if request.options.source:
        raise TkdnnError(f"source cannot be {request.options.source}: give {FORMS}.")
    return None


def open_sources(
    files: Sequence[Path], cameras: Sequence[str] = (), options: NodeOptions | None = None
) -> Generator[FrameSource, None, None]:
    """The sources of these `input_files`. Each is open until the next is asked for."""
    options = replace(options or NodeOptions(), source=None)  # the files stand in for a robot's own camera
    images: list[Path] = []
    for path in files:
        claimed = claim_source(SourceRequest(str(path), _FILE_CAMERA, options))
        if claimed is None and not (path.is_dir() or is_storage(path)):
            images.append(path)
            continue
        if images:
            yield ImageSource(images)
            images = []
        if claimed:
            with closing(claimed):
                yield claimed
        else:
            with Bag(path) as bag, closing(BagSource(bag, find_cameras(bag, cameras))) as source:
                yield source
    if images:
        yield ImageSource(images)


def read_frames(inputs: Iterable[str | Path], cameras: Sequence[str] = ()) -> Iterator[SourceFrame]:
    """Reads every frame of some files, one at a time. A bag's bad frames are skipped, with a warning.

    Args:
        inputs: Images, videos, bags, folders of images and videos, or text files that list images.
        cameras: The topics to take from a bag. By default, it takes every camera.

    Returns:
        An iterator with a `SourceFrame` for each frame, in order.

    Raises:
        TkdnnError: If an input is missing, before any is read, or if one cannot be read.

    Example:
        for item in read_frames(["front.jpg", "rear.jpg"]):
            (found,) = detector.detect([item.frame])
            print(item.source, len(found))
    """
    sources = open_sources(input_files(inputs), cameras)
    return (SourceFrame.of(frame) for source in sources for frame in source.frames(SourceContext()))


def input_files(inputs: Iterable[str | Path]) -> list[Path]:
    """The images, videos and bags that the inputs name. A warning counts what is left out of a folder."""
    if isinstance(inputs, str | Path):  # a string would be taken letter by letter
        inputs = [inputs]
    return [file for path in inputs for file in _files(Path(path))]


def read_image(path: str | Path) -> Frame:
    """Reads an image file.

    Args:
        path: A JPEG, PNG, BMP, WebP, TIFF or PNM file.

    Returns:
        Its `Frame`, turned as its EXIF tag says.

    Raises:
        TkdnnError: If the file cannot be read. That is a `BadFrameError` if it is no whole image.

    Example:
        (found,) = detector.detect([read_image("street.jpg")])
    """
    try:
        return decode_file(Path(path).read_bytes())
    except BadFrameError as error:
        raise BadFrameError(f"{path}: {error}") from error
    except OSError as error:
        raise TkdnnError(f"{path}: cannot read the image: {error.strerror}. Check the path.") from error


def read_images(paths: Iterable[Path]) -> Iterator[Frame]:
    """Each file's `read_image`, in order. Threads decode ahead, since one is several times slower than a GPU."""
    count = min(_MOST_DECODERS, max(1, len(os.sched_getaffinity(0)) // 2))
    reading: deque[Future[Frame]] = deque()
    with named_threads(count, "decoder") as threads:
        for path in paths:
            reading.append(threads.submit(read_image, path))
            if len(reading) > count:
                yield reading.popleft().result()
        while reading:
            yield reading.popleft().result()


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise TkdnnError(f"{path}: no such file or folder. Check the path.")
    if not path.is_dir():
        return read_list(path) if is_list(path) else [path]
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    files = [
        entry for entry in entries if entry.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES and not entry.is_dir()
    ]
    if storage_files(path) and (not files or (path / METADATA).exists()):
        _warn_of_left_out(path, files, "it is read as a bag")
        return [path]
    if not files:
        raise TkdnnError(f"{path}: no images, videos or bag in this folder. Name the folder that holds them.")
    _warn_of_left_out(path, sorted(set(entries) - set(files)), "only its own images and videos are read")
    return files


def _warn_of_left_out(folder: Path, entries: list[Path], reason: str) -> None:
    if entries:
        log.warning(
            "%s: leaving out %d files or folders, such as %s: %s.", folder, len(entries), entries[0].name, reason
        )
