"""Draws what a planner is told, as seen from above: the obstacles, the objects and the cameras, or silence."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.drawing import Caption, id_colour, line_width, write_captions
from tkdnn_ros.frame import Pixels
from tkdnn_ros.perception.objects import UNKNOWN_CLASS, Floats, Objects
from tkdnn_ros.perception.scene import Scene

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
    canvas = np.full((height, width, 3), _SILENCE, np.uint8)
    text = f"SILENT for {seconds:.1f} s"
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
