"""A video of a bag's cameras side by side, with their boxes, and of the objects and obstacles from above."""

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
from tkdnn_ros.tools.replay.top_view import draw_from_above, draw_silence

_MPEG4 = ("mpeg4", "yuv420p")
_CODECS = {".mp4": _MPEG4, ".mkv": _MPEG4, ".mov": _MPEG4, ".avi": ("mjpeg", "yuvj420p")}
_QUALITY = {"qmin": "3", "qmax": "3"}
_MARK = "Drawn by tkdnn replay"
_MAX_WIDTH = 3840
_MIN_SIDE = 16
_STALE_S = 0.3
"""A scene stays in view until each camera has a newer frame. One that has stopped is waited for this long."""


class Mosaic:
    """A video in which each camera has a tile, of the first image's shape. Every image is shown at least once.

    With `from_above`, one more tile shows the newest scene, or says that none is being published.
    """

    def __init__(
        self, container: Any, suffix: str, cameras: Sequence[str], fps: float, from_above: bool = False
    ) -> None:
        self._container = container
        self._suffix = suffix
        self._cameras = list(cameras)
        self._from_above = from_above
        self._tiles = len(cameras) + from_above
        self._columns = math.ceil(math.sqrt(self._tiles))
        self._fps = Fraction(round(100 * min(max(fps, 1), 240)), 100)
        self._unshown: set[str] = set()
        self._scene: Scene | None = None
        self._scene_age_s = 0.0
        self._newer_than_scene: set[str] = set()
        self._stream: Any = None

    def add(self, camera: str, image: Pixels, scene: Scene | None = None) -> None:
        """Puts an image in its camera's tile. `scene` is the one that was published after its frame, if any."""
        if self._stream is None:
            self._open(image)
        if camera in self._unshown:
            self._show()
            self._unshown.clear()
        self._unshown.add(camera)
        self._newer_than_scene.add(camera)
        if scene:
            self._scene = scene
            self._scene_age_s = 0.0
            self._newer_than_scene.clear()
        tile = self._tile(self._cameras.index(camera))
        scale = min(tile.shape[0] / image.shape[0], tile.shape[1] / image.shape[1])
        height, width = (max(1, round(side * scale)) for side in image.shape[:2])
        tile[:] = 0
        tile[:height, :width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)

    def finish(self) -> None:
        """Writes the last images."""
        if self._stream is not None:
            self._show()
            self._container.mux(self._stream.encode())

    def _tile(self, index: int) -> Pixels:
        width, height = self._tile_size
        row, column = divmod(index, self._columns)
        return self._canvas[row * height : (row + 1) * height, column * width : (column + 1) * width]

    def _show(self) -> None:
        import av

        if self._from_above:
            self._tile(self._tiles - 1)[:] = self._top_view()
            self._scene_age_s += float(1 / self._fps)
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(self._canvas, format="bgr24")))

    def _top_view(self) -> Pixels:
        has_missed_a_round = len(self._newer_than_scene) == len(self._cameras)
        if self._scene is None or has_missed_a_round or self._scene_age_s > _STALE_S:
            return draw_silence(self._scene_age_s, *self._tile_size)
        return draw_from_above(self._scene, *self._tile_size)

    def _open(self, image: Pixels) -> None:
        scale = min(1, _MAX_WIDTH / self._columns / max(image.shape))
        height, width = (max(_MIN_SIDE, round(side * scale / 2) * 2) for side in image.shape[:2])
        rows = math.ceil(self._tiles / self._columns)
        self._tile_size = (width, height)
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
        mosaic = Mosaic(container, path.suffix.lower(), cameras, fps, from_above)
        yield mosaic
        mosaic.finish()
        container.close()
    finally:
        with suppress(av.FFmpegError):
            container.close()
