"""A video of a bag's cameras side by side, with their boxes, and of the objects from above."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Pixels
from tkdnn_ros.perception.scene import Scene
from tkdnn_ros.tools.replay.top_view import draw_from_above

_MPEG4 = ("mpeg4", "yuv420p")
_CODECS = {".mp4": _MPEG4, ".mkv": _MPEG4, ".mov": _MPEG4, ".avi": ("mjpeg", "yuvj420p")}
_QUALITY = {"qmin": "3", "qmax": "3"}
_MARK = "Drawn by tkdnn replay"
_MAX_WIDTH = 3840
_MIN_SIDE = 16
_STALE_S = 0.5  # objects that are no longer being placed must not stay in view


class Mosaic:
    """A video in which each camera has a tile, of the first picture's shape. Every picture is shown at least once.

    With `from_above`, one more tile shows the newest scene.
    """

    def __init__(
        self, container: Any, suffix: str, cameras: Sequence[str], fps: float, from_above: bool = False
    ) -> None:
        self._container, self._suffix = container, suffix
        self._cameras = list(cameras)
        self._tiles = len(cameras) + from_above
        self._columns = math.ceil(math.sqrt(self._tiles))
        self._fps = Fraction(round(100 * min(max(fps, 1), 240)), 100)
        self._unshown: set[str] = set()
        self._scene: Scene | None = None
        self._scene_age = 0
        self._stream: Any = None

    def add(self, camera: str, picture: Pixels, scene: Scene | None = None) -> None:
        """Puts a picture in its camera's tile. `scene` is the one that its frame gave, if any."""
        if self._stream is None:
            self._open(picture)
        if camera in self._unshown:
            self._show()
            self._unshown.clear()
        self._unshown.add(camera)
        if scene:
            self._scene, self._scene_age = scene, 0
        width, height = self._tile_size
        tile = self._tile(self._cameras.index(camera))
        scale = min(width / picture.shape[1], height / picture.shape[0])
        size = [max(1, round(side * scale)) for side in picture.shape[1::-1]]
        tile[:] = 0
        tile[: size[1], : size[0]] = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)

    def finish(self) -> None:
        """Writes the last pictures."""
        if self._stream is not None:
            self._show()
            self._container.mux(self._stream.encode())

    def _tile(self, index: int) -> Pixels:
        (width, height), (row, column) = self._tile_size, divmod(index, self._columns)
        return self._canvas[row * height : (row + 1) * height, column * width : (column + 1) * width]

    def _show(self) -> None:
        import av

        if self._tiles > len(self._cameras):
            scene = self._scene if self._scene_age <= _STALE_S * self._fps else None
            self._tile(self._tiles - 1)[:] = draw_from_above(scene, *self._tile_size) if scene else 0
            self._scene_age += 1
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(self._canvas, format="bgr24")))

    def _open(self, picture: Pixels) -> None:
        scale = min(1, _MAX_WIDTH / self._columns / max(picture.shape))
        width, height = (max(_MIN_SIDE, round(side * scale / 2) * 2) for side in picture.shape[1::-1])
        rows = math.ceil(self._tiles / self._columns)
        self._tile_size = width, height
        self._canvas = np.zeros((rows * height, self._columns * width, 3), np.uint8)
        codec, pixel_format = _CODECS[self._suffix]
        self._stream = self._container.add_stream(codec, self._fps, options=_QUALITY)
        self._stream.height, self._stream.width = self._canvas.shape[:2]
        self._stream.pix_fmt = pixel_format


def check_video_name(path: Path) -> None:
    """Refuses a name under which no video can be written."""
    if path.suffix.lower() not in _CODECS or path.is_dir():
        raise TkdnnError(f"{path} cannot be a video. Name a file that ends in {', '.join(_CODECS)}.")


def refuse_all_but_our_video(path: Path) -> None:
    """Refuses a file that is not marked as an earlier video of ours."""
    import av

    with (
        suppress(av.FFmpegError),
        av.open(str(path), options={"protocol_whitelist": "file"}, metadata_errors="replace") as old,
    ):
        if _MARK in old.metadata.values():
            return
    raise TkdnnError(
        f"{path} is no earlier video of tkdnn_ros, so it is not overwritten. Choose another name, or remove it."
    )


@contextmanager
def writing_video(path: Path, cameras: Sequence[str], fps: float, from_above: bool = False) -> Iterator[Mosaic]:
    """Writes a new video. Give it a path from `Staging`. A failed write raises `OSError`."""
    import av

    container = av.open(str(path), "w")
    try:
        container.metadata["comment"] = _MARK
        yield (mosaic := Mosaic(container, path.suffix.lower(), cameras, fps, from_above))
        mosaic.finish()
        container.close()
    finally:
        with suppress(av.FFmpegError):
            container.close()
