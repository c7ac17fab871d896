"""Draws docs/tasks.jpg: a generated street, with the result that each task would give if it made no error.

python dev/draw_tasks.py docs/tasks.jpg
"""

import sys
from dataclasses import replace

import cv2
import numpy as np

from tkdnn_ros import Detections, Frame
from tkdnn_ros.drawing import draw
from tkdnn_ros.images.masks import Masks, Patch
from tkdnn_ros.perception.matching import bounds, corners

WIDTH, HEIGHT, HORIZON, FOCAL, EYE_M, HOUSES_M = 400, 280, 110, 330, 1.3, 20.0
CLASSES = ("background", "road", "grass", "building", "person")
PEOPLE = [(1.7, 7.5, (60, 70, 200)), (0.5, 4.8, (160, 100, 40)), (-0.8, 3.2, (40, 150, 210))]  # x, range, shirt
CARS = [(90, 205, 76, 34, -0.35), (225, 135, 76, 34, -0.35), (325, 190, 76, 34, 1.2), (105, 65, 76, 34, 0.9)]
# COCO's points on a walker: metres to the right, and above the ground.
POINTS = [(0, 1.58), (0.04, 1.64), (-0.04, 1.64), (0.1, 1.6), (-0.1, 1.6), (0.19, 1.38), (-0.19, 1.38), (0.33, 1.12)]
POINTS += [(-0.4, 1.25), (0.3, 0.86), (-0.48, 1.52), (0.11, 0.9), (-0.11, 0.9), (0.2, 0.5), (-0.13, 0.48)]
POINTS += [(0.22, 0.08), (-0.26, 0.1)]
LIMBS = [((15, 13, 11, 12, 14, 16), 0.16), ((5, 11, 6, 12, 5, 6), 0.2), ((9, 7, 5, 6, 8, 10), 0.11), ((0, 0), 0.28)]


def street() -> tuple[np.ndarray, dict[str, Detections]]:
    """The picture, and its results by task."""
    row, column = np.mgrid[:HEIGHT, :WIDTH]
    depth = np.minimum(FOCAL * EYE_M / np.maximum(row - HORIZON, 1), HOUSES_M).astype(np.float32)
    classes = np.where(abs((column - WIDTH / 2) * depth / FOCAL - 1) < 2.4, 1, 2).astype(np.uint8)
    classes[depth == HOUSES_M] = np.where(row > 25 + column // 70 * 23 % 50, 3, 0)[depth == HOUSES_M]
    picture = np.array([(235, 215, 190), (105, 105, 105), (80, 135, 90), (140, 160, 185)], np.uint8)[classes]
    picture[(classes == 3) & (column % 35 > 20) & (row % 28 < 13) & (row > 80)] = (110, 90, 80)
    depth[classes == 0] = np.nan
    masks, keypoints = [], []
    for x, metres, shirt in PEOPLE:
        points = np.add(POINTS, (x, -EYE_M)) * (1, -1) * FOCAL / metres + (WIDTH / 2, HORIZON)
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        for (chain, thickness), colour in zip(LIMBS, [(70, 50, 40), shirt, shirt, (130, 160, 210)], strict=True):
            for canvas, ink in ((picture, colour), (mask, 1)):
                cv2.polylines(
                    canvas, [points[list(chain)].astype(np.int32)], False, ink, int(thickness * FOCAL / metres)
                )
        classes[mask > 0], depth[mask > 0] = 4, metres
        masks.insert(0, mask > 0)
        keypoints.insert(0, np.insert(points, 2, 1, axis=1))
    boxes = np.array([cv2.boundingRect(each.view(np.uint8)) for each in masks], np.float32)
    boxes[:, 2:] += boxes[:, :2]
    people, nothing = certain(boxes, "person"), Detections.none(CLASSES)
    return picture, {
        "detect": people,
        "segment": replace(people, mask=Masks(map(Patch.of, masks), HEIGHT, WIDTH)),
        "pose": replace(people, keypoints=np.array(keypoints, np.float32)),
        "semantic": replace(nothing, class_map=classes),
        "depth": replace(nothing, depth=depth, depth_is_metric=True),
    }


def from_above() -> tuple[np.ndarray, Detections]:
    """A picture of cars, and their oriented boxes."""
    picture, cars = np.full((HEIGHT, WIDTH, 3), 105, np.uint8), np.array(CARS, np.float32)
    for car, (_, _, paint) in zip(cars, [*PEOPLE, (0, 0, (225, 225, 225))], strict=True):
        for shares, colour in (((0.92, 0.85), paint), ((0.55, 0.7), (50, 40, 35)), ((0.3, 0.7), paint)):
            cv2.fillConvexPoly(picture, corners(car * (1, 1, *shares, 1)).round().astype(np.int32), colour, cv2.LINE_AA)
    return picture, replace(certain(bounds(cars), "car"), xywhr=cars)


def certain(xyxy: np.ndarray, name: str) -> Detections:
    return Detections(xyxy, np.ones(len(xyxy), np.float32), np.zeros(len(xyxy), np.int32), (name,))


def panel(task: str, picture: np.ndarray, result: Detections) -> np.ndarray:
    drawn = np.pad(draw(Frame.from_array(picture), result), [(28, 3), (3, 3), (0, 0)], constant_values=255)
    return cv2.putText(drawn, task, (4, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0), 1, cv2.LINE_AA)


if __name__ == "__main__":
    view, results = street()
    panels = [panel(task, view, result) for task, result in results.items()]
    panels.insert(3, panel("obb", *from_above()))
    sheet = np.vstack([np.hstack(panels[:3]), np.hstack(panels[3:])])
    sys.exit(not cv2.imwrite(sys.argv[1], sheet, [cv2.IMWRITE_JPEG_QUALITY, 82]))
