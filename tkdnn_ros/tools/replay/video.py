"""A video of a bag's cameras side by side, with their boxes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Pixels
from tkdnn_ros.system.staging import staging

_CODECS = {".mp4": "mp4v", ".mkv": "mp4v", ".mov": "mp4v", ".avi": "MJPG"}
_MAX_WIDTH = 3840
_MIN_SIDE = 16


class Mosaic:
    """Each camera has a tile, of the first picture's shape. Every picture is shown at least once."""

    def __init__(self, path: Path, cameras: Sequence[str], fps: float) -> None:
        self._path = path
        self._cameras = list(cameras)
        self._columns = math.ceil(math.sqrt(len(cameras)))
        self._fps = round(min(max(fps, 1), 240), 2)
        self._unshown: set[str] = set()
        self._writer: Any = None

    def add(self, camera: str, picture: Pixels) -> None:
        if self._writer is None:
            self._open(picture)
        if camera in self._unshown:
            self._writer.write(self._canvas)
            self._unshown.clear()
        self._unshown.add(camera)
        width, height = self._tile_size
        row, column = divmod(self._cameras.index(camera), self._columns)
        tile = self._canvas[row * height : (row + 1) * height, column * width : (column + 1) * width]
        scale = min(width / picture.shape[1], height / picture.shape[0])
        size = [max(1, round(side * scale)) for side in picture.shape[1::-1]]
        tile[:] = 0
        tile[: size[1], : size[0]] = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.write(self._canvas)
            self._writer.release()

    def _open(self, picture: Pixels) -> None:
        scale = min(1, _MAX_WIDTH / self._columns / max(picture.shape))
        width, height = (max(_MIN_SIDE, round(side * scale / 2) * 2) for side in picture.shape[1::-1])
        rows = math.ceil(len(self._cameras) / self._columns)
        self._tile_size = width, height
        self._canvas = np.zeros((rows * height, self._columns * width, 3), np.uint8)
        codec = cv2.VideoWriter_fourcc(*_CODECS[self._path.suffix.lower()])
        writer = cv2.VideoWriter(str(self._path), codec, self._fps, self._canvas.shape[1::-1])
        if not writer.isOpened():
            raise TkdnnError(f"this OpenCV cannot write {self._path.name}. Give the video a name that ends in .avi.")
        self._writer = writer


def check_video(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in _CODECS or path.is_dir():
        raise TkdnnError(f"{path} cannot be a video. Name a file that ends in {', '.join(_CODECS)}.")
    if path.exists() and not overwrite:
        raise TkdnnError(f"{path} exists already. Choose another name, or pass --overwrite.")


@contextmanager
def writing_video(path: Path, cameras: Sequence[str], fps: float, overwrite: bool) -> Iterator[Mosaic]:
    with staging(path, overwrite) as scratch:
        mosaic = Mosaic(scratch, cameras, fps)
        try:
            yield mosaic
        finally:
            mosaic.close()
