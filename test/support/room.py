"""A room with people and things in it, as a noisy RGB-D camera sees it. x is forward, y left and z up, in metres."""

import json
from functools import cache

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from support.data import ROOT

WIDTH = 424
HEIGHT = 240
FOCAL = 308.0  # 69 degrees across, as a RealSense D435's picture
BLIND_M = 0.28
OPTICAL = Rotation.from_quat([-0.5, 0.5, -0.5, 0.5])
FIGURES = (521861, 1697882, 1296391, 1698227, 1722094, 548188)
"""The COCO annotations of people who show from head to foot."""
_END_X = 8.0
_SIDE_Y = 3.0
_PERSON_HEIGHT = 1.72
_PERSON_THICKNESS = 0.25


@cache
def _cut_out(annotation_id):
    """A figure's colours, with its mask as a fourth channel."""
    annotations = json.loads((ROOT / "coco" / "instances.json").read_text())["annotations"]
    annotation = next(each for each in annotations if each["id"] == annotation_id)
    image = cv2.imread(str(ROOT / "coco" / "images" / f"{annotation['image_id']:012d}.jpg"))
    mask = np.zeros(image.shape[:2], np.uint8)
    cv2.fillPoly(mask, [np.rint(each).astype(np.int32).reshape(-1, 2) for each in annotation["segmentation"]], 255)
    left, top, width, height = cv2.boundingRect(mask)
    return np.dstack([image, mask])[top : top + height, left : left + width]


class Person:
    """A cut-out that faces the robot. `path` has rows of seconds, x and y: one row for someone who keeps still."""

    def __init__(self, *path, figure=FIGURES[0], is_lying=False):
        self._path = np.array(path, float)
        self._pixels = _cut_out(figure)
        self._pixel_m = _PERSON_HEIGHT / len(self._pixels)
        if is_lying:
            self._pixels = np.ascontiguousarray(np.rot90(self._pixels))

    def _place(self, seconds):
        times, xs, ys = self._path.T
        return np.interp(seconds, times, xs), np.interp(seconds, times, ys)

    def footprint(self, seconds, below):
        """The least and the greatest x and y of what is lower than `below`."""
        x, y = self._place(seconds)
        columns = np.flatnonzero(self._pixels[-round(below / self._pixel_m) :, :, 3].any(axis=0))
        left, right = y + (self._pixels.shape[1] / 2 - columns[[0, -1]]) * self._pixel_m
        return (x, right), (x + _PERSON_THICKNESS, left)

    def cast(self, seconds, origin, rays):
        """Each ray's depth, which is infinite for a miss, and its colour."""
        x, y = self._place(seconds)
        depth = (x - origin[0]) / rays[..., 0]
        columns = self._pixels.shape[1] / 2 - (origin[1] + depth * rays[..., 1] - y) / self._pixel_m
        rows = len(self._pixels) - (origin[2] + depth * rays[..., 2]) / self._pixel_m
        seen = cv2.remap(self._pixels, columns.astype("f4"), rows.astype("f4"), cv2.INTER_LINEAR)
        return np.where((seen[..., 3] > 127) & (depth > 0), depth, np.inf), seen[..., :3]


class Thing:
    """A plain cuboid or cylinder on the floor. A cylinder's `axis` is 0, 1 or 2 for x, y or z."""

    def __init__(self, x, y, size, axis=None, colour=(45, 45, 50)):
        self._centre = np.array([x, y, size[2] / 2])
        self._size = np.array(size)
        self._colour = colour
        self._axis = axis

    def footprint(self, seconds, below):
        return (self._centre - self._size / 2)[:2], (self._centre + self._size / 2)[:2]

    def cast(self, seconds, origin, rays):
        start = (origin - self._centre) / self._size * 2  # in units in which it reaches from -1 to 1
        step = np.moveaxis(rays / self._size * 2, -1, 0).copy()
        spans = [(-offset / pace, 1 / abs(pace)) for offset, pace in zip(start, step, strict=True)]
        if self._axis is not None:
            u, v = np.delete([0, 1, 2], self._axis)
            squared = step[u] ** 2 + step[v] ** 2
            middle = -(step[u] * start[u] + step[v] * start[v]) / squared
            spans.append((middle, np.sqrt(middle**2 - (start[u] ** 2 + start[v] ** 2 - 1) / squared)))
        enter = np.max([middle - half for middle, half in spans], axis=0)
        leave = np.min([middle + half for middle, half in spans], axis=0)
        return np.where((enter > 0) & (enter <= leave), enter, np.inf), np.full(rays.shape, self._colour, np.uint8)


def door(x, y, width):
    """A wall across the room, with an opening."""
    size = (0.12, _SIDE_Y, 2.5)
    return [Thing(x, y + side * (width + _SIDE_Y) / 2, size, colour=(150, 175, 190)) for side in (-1, 1)]


class Camera:
    """Looks along x, and `pitch` degrees down. Its depth is aligned to its picture."""

    def __init__(self, pitch):
        across, down = np.meshgrid(np.arange(WIDTH) - (WIDTH - 1) / 2, np.arange(HEIGHT) - (HEIGHT - 1) / 2)
        rays = np.dstack([across / FOCAL, down / FOCAL, np.ones_like(down)])
        self._rays = rays @ (Rotation.from_euler("y", pitch, degrees=True) * OPTICAL).as_matrix().T
        self._random = np.random.default_rng(0)

    def capture(self, bodies, seconds, origin):
        """The picture as BGR, and the depth in millimetres."""
        with np.errstate(all="ignore"):
            depth, image = self._empty_room(origin)
            for body in bodies:
                body_depth, colours = body.cast(seconds, origin, self._rays)
                is_nearer = body_depth < depth
                depth[is_nearer] = body_depth[is_nearer]
                image[is_nearer] = colours[is_nearer]
        shading = np.linspace(-20, 20, WIDTH, dtype="f4") + 2 * self._noise(depth.shape)
        return (image + shading[..., None]).clip(0, 255).astype(np.uint8), self._measure(depth)

    def _empty_room(self, origin):
        forward, left, up = np.moveaxis(self._rays, -1, 0)
        floor = np.where(up < 0, -origin[2] / up, np.inf)
        walls = np.minimum((_END_X - origin[0]) / forward, _SIDE_Y / abs(left))
        colours = np.array([(205, 205, 200), (120, 135, 150)], np.uint8)
        return np.minimum(floor, walls), colours.take((floor < walls).view(np.uint8), axis=0)

    def _measure(self, depth):
        """Stereo's error grows with the square of the range, to 2% at 4 m here, and half of it comes in blotches."""
        blotches = cv2.resize(self._noise((HEIGHT // 8, WIDTH // 8)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
        measured = depth + (0.002 + 0.005 * depth**2) * (self._noise(depth.shape) + blotches) / np.sqrt(2)
        has_reading = (depth >= BLIND_M) & (self._random.random(depth.shape) > 0.02)
        return np.where(has_reading, measured * 1000, 0).astype(np.uint16)

    def _noise(self, shape):
        return self._random.standard_normal(shape, np.float32)
