"""Frames from the files that a user names: images, videos, folders or lists of them, and bags."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from tkdnn_ros.bags.cameras import find_cameras
from tkdnn_ros.bags.frames import BagFrames
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.storage import METADATA, is_storage, storage_files
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.compressed import decode_file
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import Header
from tkdnn_ros.system.files import is_list, read_list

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


@dataclass(frozen=True)
class SourceFrame:
    """A frame, and where it came from."""

    source: str
    """The file; for a bag, `BAG:TOPIC`."""
    index: int
    """The frame's number in its video or on its topic; 0 for an image."""
    frame: Frame
    is_still: bool = True
    camera: str = ""
    """The camera's name, for a frame from a bag."""
    header: Header | None = None
    """The header of its message, for a frame from a bag."""
    time: float = 0.0
    """In seconds: when it was recorded, or where it is in its video. Images count as a film of 30 frames a second."""


@dataclass(frozen=True)
class Recording:
    """Frames that belong together: those of a bag, of a video, or of a run of images."""

    cameras: list[Camera]
    frames: Iterator[SourceFrame]
    bag: Bag | None = None


def read_frames(inputs: Iterable[Path], cameras: Sequence[str] = ()) -> Iterator[SourceFrame]:
    """Every frame of every input, one at a time. A missing input is refused before any is read.

    Of a bag it takes the topics in `cameras`, or else every camera, and skips bad frames with a warning.
    """
    return (frame for each in recordings(input_files(inputs), cameras) for frame in each.frames)


def recordings(files: Sequence[Path], cameras: Sequence[str] = ()) -> Iterator[Recording]:
    """The recordings in these `input_files`. Each is open until the next is asked for."""
    for is_image, paths in groupby(files, _is_image):
        if is_image:
            yield Recording([_FILE_CAMERA], _image_frames(paths))
            continue
        for path in paths:
            if path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir():
                yield Recording([_FILE_CAMERA], _video_frames(path))
                continue
            with Bag(path) as bag:
                found = find_cameras(bag, cameras)
                with closing(BagFrames(bag, found)) as frames:
                    yield Recording(found, _bag_frames(path, frames), bag)


def input_files(inputs: Iterable[Path]) -> list[Path]:
    """The images, videos and bags that the inputs name. A warning counts what is left out of a folder."""
    return [file for path in inputs for file in _files(path)]


def read_image(path: Path) -> Frame:
    """The picture in one file, turned as its EXIF tag says."""
    try:
        return decode_file(path.read_bytes())
    except BadFrameError as error:
        raise BadFrameError(f"{path}: {error}") from error
    except OSError as error:
        raise TkdnnError(f"{path}: cannot read the image: {error.strerror}. Check the path.") from error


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


def _is_image(path: Path) -> bool:
    return not (path.is_dir() or is_storage(path) or path.suffix.lower() in VIDEO_SUFFIXES)


def _image_frames(paths: Iterable[Path]) -> Iterator[SourceFrame]:
    for number, path in enumerate(paths):
        yield SourceFrame(str(path), 0, read_image(path), time=number / _IMAGES_A_SECOND)


def _video_frames(path: Path) -> Iterator[SourceFrame]:
    from tkdnn_ros.images.video_file import read_video

    for index, seconds, frame in read_video(path):
        yield SourceFrame(str(path), index, frame, is_still=False, time=seconds)


def _bag_frames(path: Path, frames: BagFrames) -> Iterator[SourceFrame]:
    for each in frames:
        source, seconds = f"{path}:{each.camera.topic}", each.message.time_ns / 1e9
        yield SourceFrame(source, each.index, each.frame, False, each.camera.name, each.header, seconds)
