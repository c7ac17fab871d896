"""A video of a bag's cameras side by side, with their boxes, and of the objects and obstacles from above."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.drawing import Caption, id_colour, line_width, write_captions
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Pixels
from tkdnn_ros.perception.objects import UNKNOWN_CLASS, Floats, Objects, Scene

_MPEG4 = ("mpeg4", "yuv420p")
_CODECS = {".mp4": _MPEG4, ".mkv": _MPEG4, ".mov": _MPEG4, ".avi": ("mjpeg", "yuvj420p")}
_QUALITY = {"qmin": "3", "qmax": "3"}
_MARK = "Drawn by tkdnn replay"
_MAX_WIDTH = 3840
_MIN_SIDE = 16
_STALE_S = 0.3
"""A scene stays in view until each camera has a newer frame. One that has stopped is waited for this long."""

_ZOOMS = ((5, 1), (10, 1), (20, 5), (50, 10), (100, 10))
"""Metres from the image's middle to its nearest edge, and between the lines of the grid."""
_LOOK_AHEAD = 0.8
"""How far towards that edge the cameras stand, when they all look one way."""
_OBSTACLES_IN_VIEW = 0.9
"""A few far points must not shrink all that is near."""
_SLOWEST_SHOWN = 0.2  # metres a second; noise would make a standing object's arrow twitch
_CORNERS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) / 2
_WEDGE = np.array([[0, 0, 0], [-0.5, 0, 1], [0.5, 0, 1]])
_BACKGROUND = (32, 32, 32)
_GRID = (64, 64, 64)
_CAMERA = (220, 220, 220)
_OBSTACLE = (255, 255, 255)
_SILENCE = (24, 24, 110)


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


def draw_from_above(scene: Scene, width: int, height: int) -> Pixels:
    """A BGR image with the frame's x upwards and its y to the left.

    Obstacles are white points. An object is filled, or outlined if its class is unknown, and its arrow is the way of
    the next second. The view follows the cameras, and widens in steps until it holds every object and most obstacles,
    or 200 m.
    """
    plan = _Plan(scene, width, height)
    plan.draw_grid()
    plan.draw_points(scene.obstacles)
    for pose in scene.camera_poses.values():
        plan.draw_camera(pose)
    captions = [Caption(f"{scene.frame_id}, {plan.spacing_m} m grid", _CAMERA, (0, 0))]
    for row in range(len(scene.objects)):
        if caption := plan.draw_object(scene.objects, row):
            captions.append(caption)
    write_captions(plan.canvas, captions)
    return plan.canvas


def draw_silence(seconds: float, width: int, height: int) -> Pixels:
    """A red BGR image for a time when nothing is published. It has no grid, so that nobody takes it for a free way."""
    return draw_notice(f"SILENT for {seconds:.1f} s", width, height, is_alarm=True)


def draw_notice(text: str, width: int, height: int, is_alarm: bool) -> Pixels:
    """A BGR image with nothing but a few words, on red or on grey."""
    canvas = np.full((height, width, 3), _SILENCE if is_alarm else _BACKGROUND, np.uint8)
    (unit_width, _), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 1, 1)
    start = (width // 4, height // 2)
    scale = width / 2 / unit_width
    cv2.putText(canvas, text, start, cv2.FONT_HERSHEY_SIMPLEX, scale, _CAMERA, line_width(canvas), cv2.LINE_AA)
    return canvas


class _Plan:
    """An image of the ground around a scene."""

    def __init__(self, scene: Scene, width: int, height: int) -> None:
        self.canvas = np.full((height, width, 3), _BACKGROUND, np.uint8)
        self._size = np.array([width, height])
        self._line = line_width(self.canvas)
        self._middle, self._reach_m, self.spacing_m = _framing(scene)
        self._pixels_a_metre = min(width, height) / 2 / self._reach_m

    def draw_grid(self) -> None:
        width, height = self._size.tolist()
        count = int(max(width, height) / 2 / self._pixels_a_metre / self.spacing_m) + 1
        steps = np.round(self._middle / self.spacing_m) + np.arange(-count, count + 1)[:, None]
        for x, y in self._pixels(steps * self.spacing_m).tolist():
            cv2.line(self.canvas, (x, 0), (x, height), _GRID)
            cv2.line(self.canvas, (0, y), (width, y), _GRID)

    def draw_points(self, points: NDArray[Any]) -> None:
        pixels = self._pixels(points[:, :2])
        columns, rows = pixels[self._is_in_view(pixels)].T
        mask = np.zeros(self.canvas.shape[:2], np.uint8)
        mask[rows, columns] = 1
        dot = np.ones((self._line + 1, self._line + 1), np.uint8)
        self.canvas[cv2.dilate(mask, dot) > 0] = _OBSTACLE

    def draw_camera(self, pose: Floats) -> None:
        wedge = _WEDGE * self._reach_m / 8 @ pose[:2, :3].T + pose[:2, 3]
        cv2.polylines(self.canvas, [self._pixels(wedge)], True, _CAMERA, self._line, cv2.LINE_AA)

    def draw_object(self, objects: Objects, row: int) -> Caption | None:
        """Draws one object, and returns its caption. Clutter, which is unknown and stands still, has none."""
        centre = objects.position[row, :2]
        velocity = objects.velocity[row, :2]
        colour = id_colour(int(objects.id[row]))
        is_unknown = objects.class_id[row] == UNKNOWN_CLASS
        outline = self._footprint(objects, row)
        if is_unknown:
            cv2.polylines(self.canvas, [outline], True, colour, self._line, cv2.LINE_AA)
        else:
            cv2.fillConvexPoly(self.canvas, outline, colour, cv2.LINE_AA)

        text = f"#{objects.id[row]} {objects.class_name[row]}"
        speed = np.linalg.norm(velocity)
        if speed >= _SLOWEST_SHOWN:
            start, end = self._pixels(np.array([centre, centre + velocity])).tolist()
            cv2.arrowedLine(self.canvas, start, end, colour, self._line, cv2.LINE_AA, tipLength=0.25)
            text += f" {speed:.1f}m/s"
        elif is_unknown:
            return None
        if not self._is_in_view(self._pixels(centre)):
            return None
        # The caption goes on the side that the arrow leaves free.
        left, top = outline.min(axis=0).tolist()
        if velocity[1] >= 0:
            return Caption(text, colour, (int(outline[:, 0].max()) + 2 * self._line, top))
        return Caption(text, colour, (left, top - 2 * self._line))

    def _footprint(self, objects: Objects, row: int) -> NDArray[np.int32]:
        cosine = np.cos(objects.heading[row])
        sine = np.sin(objects.heading[row])
        sides = np.maximum(objects.size[row, :2], 3 * self._line / self._pixels_a_metre)
        return self._pixels(objects.position[row, :2] + _CORNERS * sides @ np.array([[cosine, sine], [-sine, cosine]]))

    def _pixels(self, points: Floats) -> NDArray[np.int32]:
        """The column and row of each x and y. What is no number lies far outside the image."""
        places = self._size / 2 - (points - self._middle)[..., ::-1] * self._pixels_a_metre
        return np.nan_to_num(places, nan=-1e5).clip(-1e5, 1e5).round().astype(np.int32, order="C")

    def _is_in_view(self, pixels: NDArray[np.int32]) -> Any:
        return ((pixels >= 0) & (pixels < self._size)).all(axis=-1)


def _framing(scene: Scene) -> tuple[Floats, int, int]:
    """The point in the middle of the image, and the closest of `_ZOOMS` that shows the scene."""
    poses = np.array(list(scene.camera_poses.values()) or [np.eye(4)])
    place = poses[:, :2, 3].mean(axis=0)
    forward = poses[:, :2, 2].mean(axis=0)
    for reach_m, spacing_m in _ZOOMS:
        middle = place + _LOOK_AHEAD * reach_m * forward
        objects_in_view = (abs(scene.objects.position[:, :2] - middle) < reach_m).all(axis=1)
        obstacles_in_view = (abs(scene.obstacles[:, :2] - middle) < reach_m).all(axis=1)
        if objects_in_view.all() and obstacles_in_view.sum() >= _OBSTACLES_IN_VIEW * len(scene.obstacles):
            return middle, reach_m, spacing_m
    return middle, reach_m, spacing_m
