"""Draws the objects and the cameras as they are seen from above."""

from typing import Any

import cv2
import numpy as np

from tkdnn_ros.drawing import id_colour
from tkdnn_ros.frame import Pixels
from tkdnn_ros.images.captions import Caption, line_width, write_captions
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.scene import Scene

_ZOOMS = ((5, 1), (10, 1), (20, 5), (50, 10), (100, 10))
"""Metres from the picture's middle to its nearest edge, and between the lines of the grid."""
_LOOK_AHEAD = 0.8
"""How far towards that edge the cameras stand, when they all look one way."""
_BACKGROUND, _GRID, _CAMERA = (32, 32, 32), (64, 64, 64), (220, 220, 220)
_CORNERS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) / 2
_SLOWEST_SHOWN = 0.2  # metres a second; noise would make a standing object's arrow twitch


def draw_from_above(scene: Scene, width: int, height: int) -> Pixels:
    """A BGR picture with the frame's x upwards and its y to the left. An arrow is the way of the next second.

    The view follows the cameras, and widens in steps until it holds every object, or 200 m.
    """
    canvas = np.full((height, width, 3), _BACKGROUND, np.uint8)
    line, objects = line_width(canvas), scene.objects
    middle, reach, spacing = _framing(scene)
    scale = min(width, height) / 2 / reach

    def pixels(points: Floats) -> Any:
        at = np.array([width, height]) / 2 - (points - middle)[..., ::-1] * scale
        return np.nan_to_num(at).clip(-1e5, 1e5).round().astype(int).tolist()

    count = int(max(width, height) / 2 / scale / spacing) + 1
    for x, y in pixels((np.round(middle / spacing) + np.arange(-count, count + 1)[:, None]) * spacing):
        cv2.line(canvas, (x, 0), (x, height), _GRID)
        cv2.line(canvas, (0, y), (width, y), _GRID)
    for pose in scene.camera_poses.values():
        wedge = np.array([[0, 0, 0], [-0.5, 0, 1], [0.5, 0, 1]]) * reach / 8 @ pose[:2, :3].T + pose[:2, 3]
        cv2.polylines(canvas, [np.array(pixels(wedge))], True, _CAMERA, line, cv2.LINE_AA)

    captions = [Caption(f"{scene.frame_id}, {spacing} m grid", _CAMERA, (0, 0))]
    for row, number in enumerate(objects.id.tolist()):
        centre, velocity, colour = objects.position[row, :2], objects.velocity[row, :2], id_colour(number)
        cosine, sine = np.cos(objects.heading[row]), np.sin(objects.heading[row])
        sides = np.maximum(objects.size[row, :2], 3 * line / scale)
        outline = np.array(pixels(centre + _CORNERS * sides @ np.array([[cosine, sine], [-sine, cosine]])))
        cv2.fillConvexPoly(canvas, outline, colour, cv2.LINE_AA)
        text, speed = f"#{number} {objects.labels[objects.class_id[row]]}", np.linalg.norm(velocity)
        if speed >= _SLOWEST_SHOWN:
            cv2.arrowedLine(
                canvas, pixels(centre), pixels(centre + velocity), colour, line, cv2.LINE_AA, tipLength=0.25
            )
            text += f" {speed:.1f}m/s"
        # The caption goes on the side that the arrow leaves free.
        left, top = outline.min(axis=0).tolist()
        corner = (int(outline[:, 0].max()) + 2 * line, top) if velocity[1] >= 0 else (left, top - 2 * line)
        if np.abs(np.subtract(pixels(centre), (width / 2, height / 2)) / (width, height)).max() <= 0.5:
            captions.append(Caption(text, colour, corner))
    write_captions(canvas, captions)
    return canvas


def _framing(scene: Scene) -> tuple[Floats, int, int]:
    """The point in the middle of the picture, and the closest of `_ZOOMS` that shows all objects."""
    poses = np.array(list(scene.camera_poses.values()) or [np.eye(4)])
    place, forward = poses[:, :2, 3].mean(axis=0), poses[:, :2, 2].mean(axis=0)
    for reach, spacing in _ZOOMS:
        middle = place + _LOOK_AHEAD * reach * forward
        if np.abs(scene.objects.position[:, :2] - middle).max(initial=0) < reach:
            return middle, reach, spacing
    return middle, reach, spacing
