"""Frames from the files that a user names: images, folders of images, videos, bags."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from tkdnn_ros.bags.frames.bag_frames import BagFrames
from tkdnn_ros.bags.frames.cameras import find_cameras
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.storage.layout import METADATA, is_storage, storage_files
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame, check_size
from tkdnn_ros.images.compressed import declared_size

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
VIDEO_SUFFIXES = (".avi", ".mp4", ".m4v", ".mkv", ".mov", ".webm", ".mpg", ".mpeg", ".ts", ".h264", ".wmv")


@dataclass(frozen=True)
class SourceFrame:
    source: str
    """The file; for a bag, `BAG:TOPIC`."""
    index: int
    """The frame's number in its video or on its topic; 0 for an image."""
    frame: Frame
    is_still: bool = True
    camera: str = ""
    """The camera's name, for a frame from a bag."""


def read_frames(inputs: Iterable[Path], cameras: Sequence[str] = ()) -> Iterator[SourceFrame]:
    """Every frame of every input, one at a time. A missing input is refused before any is read.

    Of a bag it takes the topics in `cameras`, or else every camera, and skips bad frames with a warning.
    """
    files = [file for path in inputs for file in _files(path)]
    return (frame for file in files for frame in _frames(file, cameras))


def read_image(path: Path) -> Frame:
    try:
        data = np.fromfile(path, np.uint8)
        if size := declared_size(data.data):
            check_size(*size)
        image = cv2.imdecode(data, cv2.IMREAD_COLOR) if data.size else None
        if image is None:
            raise BadFrameError("this is no image, or a damaged one. Give a JPEG or PNG file, a video or a bag.")
        return Frame.from_array(image)
    except BadFrameError as error:
        raise BadFrameError(f"{path}: {error}") from error
    except OSError as error:
        raise TkdnnError(f"{path}: cannot read the image: {error.strerror}. Check the path.") from error


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise TkdnnError(f"{path}: no such file or folder. Check the path.")
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.iterdir()
        if file.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES and not file.name.startswith(".")
    )
    if storage_files(path) and (not files or (path / METADATA).exists()):
        return [path]
    if not files:
        raise TkdnnError(f"{path}: no images, videos or bag in this folder. Name the folder that holds them.")
    return files


def _frames(path: Path, cameras: Sequence[str]) -> Iterator[SourceFrame]:
    if path.is_dir() or is_storage(path):
        yield from _bag_frames(path, cameras)
    elif path.suffix.lower() in VIDEO_SUFFIXES:
        yield from _video_frames(path)
    else:
        yield SourceFrame(str(path), 0, read_image(path))


def _video_frames(path: Path) -> Iterator[SourceFrame]:
    capture = cv2.VideoCapture(str(path.absolute()))
    index = 0
    try:
        while (image := capture.read()[1]) is not None:
            yield SourceFrame(str(path), index, Frame.from_array(image), is_still=False)
            index += 1
    finally:
        capture.release()
    if index == 0:
        raise TkdnnError(f"{path}: this is no video that OpenCV can read. Convert it to H.264 in MP4.")


def _bag_frames(path: Path, topics: Sequence[str]) -> Iterator[SourceFrame]:
    with Bag(path) as bag:
        for item in BagFrames(bag, find_cameras(bag, topics)):
            yield SourceFrame(f"{path}:{item.camera.topic}", item.index, item.frame, False, item.camera.name)
