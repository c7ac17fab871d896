"""How right objects and obstacles are on real recordings, and what they cost in CPU time.

    python benchmarks/objects.py [accuracy|time]

Accuracy is that of `replay` with default settings on the test data's objects/. It is judged from above, in the camera's
view, and within 30 m, or 4.5 m for a depth camera:

    coverage     the 10 cm cells in which the sensor saw something stand, with an obstacle point within 0.2 m
    phantoms     the cells of obstacle points beside ground that the sensor saw, and 0.3 m from anything on it
    listed       the labelled things with a box of score 0.5 or more that have an object
    near side    the error of the distance from the camera to the nearest point of a footprint
    still        slower than 0.3 m/s in truth. It is given a speed if it is said to pass 1 m/s, or 0.3 m/s indoors
    moving       faster than 0.7 m/s in truth

The time is that of one frame of a ray-cast scene, from the detector's boxes to the encoded messages.
"""

import argparse
import os
import sys
from collections import defaultdict
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import thread_time
from typing import NamedTuple

os.environ.setdefault("OMP_NUM_THREADS", "1")

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support.data import ROOT
from support.geometry_messages import fields_of
from support.ray_cast import Lidar, Person, cuboid, moved, pose_of
from support.recordings import Recording
from support.rig import Rig, driving, fuse, mount, moving
from tkdnn_ros import Tracker
from tkdnn_ros.messages.results import encode_object_states, encode_objects, encode_obstacles
from tkdnn_ros.perception.fusion import Fusion, warm_up

CELL_M = 0.1
VEHICLES = ("car", "truck", "bus", "train")
STILL_SPEED = 0.3
MOVING_SPEED = 0.7
COLUMNS = {
    "coverage": lambda values: f"{np.mean(values):.1%}",
    "phantoms": lambda values: f"{np.mean(values):.1%}",
    "listed": lambda values: f"{np.mean(values):.1%}",
    "near side, median / p90": lambda values: "{:.2f} / {:.2f} m".format(*np.percentile(values, [50, 90])),
    "vehicles' footprint IoU": lambda values: f"{np.mean(values):.2f}",
    "still things given a speed": lambda values: f"{np.mean(values):.1%}",
    "still things' speed, p99": lambda values: f"{np.percentile(values, 99):.2f} m/s",
    "moving things' error, median / p90": lambda values: "{:.2f} / {:.2f} m/s".format(*np.percentile(values, [50, 90])),
}


class Limits(NamedTuple):
    """What differs indoors. Between the two heights may be a kerb or noise, which is neither ground nor obstacle."""

    reach_m: float
    ground_m: float
    standing_m: float
    least_readings: int
    too_fast: float


INDOORS = Limits(4.5, 0.08, 0.2, 4, 0.3)
OUTDOORS = Limits(30.0, 0.15, 0.5, 2, 1.0)


class Found(NamedTuple):
    """A published object."""

    kind: str
    footprint: object
    velocity: np.ndarray


def kind_of(name):
    return "vehicle" if name in VEHICLES else name


def objects_of(messages):
    if "objects" not in messages:
        return []
    found = []
    velocities = fields_of(messages["object_states"], "vx", "vy")
    for each, velocity in zip(messages["objects"].detections, velocities, strict=True):
        centre = each.bbox.center
        heading = 2 * np.arctan2(centre.orientation.z, centre.orientation.w)
        footprint = cuboid(centre.position.x, centre.position.y, (each.bbox.size.x, each.bbox.size.y, 1), heading)
        found.append(Found(kind_of(each.results[0].hypothesis.class_id), footprint, velocity))
    return found


def has_box(label, messages):
    for each in messages["detections"].detections:
        box = each.bbox
        centre = np.array([box.center.position.x, box.center.position.y])
        size = np.array([box.size_x, box.size_y])
        overlap = np.minimum(centre + size / 2, label.xyxy[2:]) - np.maximum(centre - size / 2, label.xyxy[:2])
        shared = overlap.clip(0).prod()
        union = size.prod() + (label.xyxy[2:] - label.xyxy[:2]).prod() - shared
        best = each.results[0].hypothesis
        if best.score >= 0.5 and kind_of(best.class_id) == label.kind and shared >= union / 2:
            return True
    return False


def footprint_iou(first, second):
    rectangles = [((each.x, each.y), each.size[:2], np.degrees(each.heading)) for each in (first, second)]
    corners = cv2.rotatedRectangleIntersection(*rectangles)[1]
    shared = 0.0 if corners is None else cv2.contourArea(cv2.convexHull(corners))
    return shared / (np.prod(first.size[:2]) + np.prod(second.size[:2]) - shared)


def pair_up(labels, objects, eye):
    """Each label's object, if one of its kind is near enough. Errors of range grow with the range."""
    costs = np.ones((len(labels), len(objects)))
    for row, label in enumerate(labels):
        offset = label.footprint.centre[:2] - eye[:2]
        distance = np.linalg.norm(offset)
        axes = np.array([offset, [-offset[1], offset[0]]]) / distance
        gate = np.array([1 + distance / 7.5, 1]) * (2 if label.kind == "vehicle" else 1)
        for column, found in enumerate(objects):
            if found.kind == label.kind:
                apart = (found.footprint.centre - label.footprint.centre)[:2]
                costs[row, column] = min(np.linalg.norm(axes @ apart / gate), 1)
    pairs = zip(*linear_sum_assignment(costs), strict=True)
    return {row: objects[column] for row, column in pairs if costs[row, column] < 1}


def cells_of(points, least=1):
    cells, counts = np.unique(np.floor(points[:, :2] / CELL_M), axis=0, return_counts=True)
    return (cells[counts >= least] + 0.5) * CELL_M


def is_within(distance, places, others):
    return KDTree(others).query(places, distance_upper_bound=distance + 1e-6)[0] < np.inf


def heights_above_road(points):
    """The road under each half-metre cell is a low quantile of the lowest readings of the cells around it."""
    cells, cell_of = np.unique(np.floor(points[:, :2] * 2), axis=0, return_inverse=True)
    cell_of = cell_of.ravel()
    lowest = np.full(len(cells), np.inf)
    np.minimum.at(lowest, cell_of, points[:, 2])
    around = KDTree(cells).query(cells, 50)[1]
    return points[:, 2] - np.quantile(lowest[around], 0.2, axis=1)[cell_of]


class Judge:
    """Adds the samples of one recording's frames to lists by column."""

    def __init__(self, recording, samples):
        self._recording = recording
        self._samples = samples
        self._limits = INDOORS if recording.locate == "depth" else OUTDOORS

    def obstacles(self, frame, messages):
        recording = self._recording
        limits = self._limits
        points = recording.points(frame)
        points = points[np.linalg.norm(points[:, :2], axis=1) < limits.reach_m + 3]
        heights = points[:, 2] if limits is INDOORS else heights_above_road(points)
        said = fields_of(messages["obstacles"], "x", "y", "z") if "obstacles" in messages else np.zeros((0, 3))
        said = moved(np.linalg.inv(recording.robot[frame]), said)
        is_standing = (heights > limits.standing_m) & (heights < 2) & self._counts(frame, points)
        standing = cells_of(points[is_standing], limits.least_readings)
        self._samples["coverage"].extend(is_within(0.2, standing, said[:, :2]))

        cells = cells_of(said[self._counts(frame, said)])
        is_phantom = is_within(0.3, cells, cells_of(points[heights < limits.ground_m]))
        is_phantom &= ~is_within(0.3, cells, cells_of(points[(heights >= limits.ground_m) & (heights < 3)]))
        in_odom = moved(recording.robot[frame], np.insert(cells, 2, 0, axis=1))
        for label in recording.labels[frame]:
            is_phantom &= label.footprint.distance(in_odom) > 0.3
        self._samples["phantoms"].extend(is_phantom)

    def objects(self, frame, messages):
        recording = self._recording
        objects = objects_of(messages)
        eye = (recording.robot[frame] @ recording.mounts[frame])[:3, 3]
        labels = recording.labels[frame]
        pairs = pair_up(labels, objects, eye)
        for row, label in enumerate(labels):
            if np.linalg.norm((label.footprint.centre - eye)[:2]) < self._limits.reach_m and has_box(label, messages):
                self._samples["listed"].append(row in pairs)
                if row in pairs:
                    self._compare(label, pairs[row], eye)
        still = recording.about["still"]
        for found in objects:
            place = moved(np.linalg.inv(recording.robot[frame]), found.footprint.centre[None])
            if found.kind != "unknown" and (still == "all" or found.kind in still) and self._counts(frame, place)[0]:
                self._note_still(found)

    def _compare(self, label, found, eye):
        speed = np.linalg.norm(label.velocity)
        if speed > MOVING_SPEED:
            self._samples["moving things' error, median / p90"].append(np.linalg.norm(found.velocity - label.velocity))
        if self._recording.about["labels"] != "complete":
            return
        error = found.footprint.distance([eye])[0] - label.footprint.distance([eye])[0]
        self._samples["near side, median / p90"].append(abs(error))
        if speed < STILL_SPEED:
            self._note_still(found)
        if label.kind == "vehicle":
            self._samples["vehicles' footprint IoU"].append(footprint_iou(label.footprint, found.footprint))

    def _note_still(self, found):
        speed = np.linalg.norm(found.velocity)
        self._samples["still things' speed, p99"].append(speed)
        self._samples["still things given a speed"].append(speed > self._limits.too_fast)

    def _counts(self, frame, points):
        """Which points of base_link are in range, and in the picture."""
        recording = self._recording
        projected = moved(np.linalg.inv(recording.mounts[frame]), points) @ recording.matrix.T
        pixels = projected[:, :2] / np.maximum(projected[:, 2:], 1e-6)
        is_in_view = ((pixels >= 0) & (pixels < recording.size)).all(axis=1)
        return is_in_view & (np.linalg.norm(points[:, :2], axis=1) < self._limits.reach_m)


def print_table(heading, columns):
    """A Markdown table of columns that each map the rows' names to text."""
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    print(f"| {heading} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in rows:
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")
    print()


def print_accuracy():
    groups = defaultdict(lambda: defaultdict(list))
    for path in sorted((ROOT / "objects").glob("*/sequence.json")) or sys.exit(f"No recordings in {ROOT / 'objects'}."):
        recording = Recording(path.parent.name)
        judge = Judge(recording, groups[recording.about["group"]])
        with TemporaryDirectory() as folder:
            outputs = recording.replay(Path(folder))
        for frame in range(recording.about.get("first_scored", 0), len(outputs)):
            judge.objects(frame, outputs[frame])
            if recording.locate != "ground":
                judge.obstacles(frame, outputs[frame])
    columns = {
        group: {name: f"{text(each[name])} ({len(each[name])})" if each[name] else "" for name, text in COLUMNS.items()}
        for group, each in groups.items()
    }
    print_table("(samples)", columns)


def crowd_frames(people, sensor=None, cameras=1):
    """A second of a hall at 30 Hz, in which every third person walks. Each camera has a hall of its own."""
    random = np.random.default_rng(0)
    ranges = random.uniform(2.5, 8, people)
    standing = [Person(x, x * random.uniform(-0.7, 0.7)) for x in ranges]
    bodies = [moving(each, random.normal(0, 0.7, 2) * (number % 3 == 0)) for number, each in enumerate(standing)]
    wall = cuboid(9, 0, (0.2, 30, 3))
    front = mount("full depth", 1.0)
    rig = Rig(replace(front, sensor=sensor or front.sensor), rate_hz=30)
    rig.boxes_hidden_bodies = True
    robot = driving(0.5)
    frames = [
        rig.frame("0", time, [*(body(time) for body in bodies), wall], robot(time), robot(time))
        for time in np.arange(30) / 30
    ]
    return [[from_another_camera(frame, number) for number in range(cameras)] for frame in frames]


def from_another_camera(frame, number):
    geometry = frame.geometry
    shift = pose_of((0, 20 * number, 0))
    scan = replace(geometry.scan, pose=shift @ geometry.scan.pose)
    geometry = replace(geometry, pose=shift @ geometry.pose, scan=scan)
    return frame._replace(camera=str(number), geometry=geometry, boxes=replace(frame.boxes, track_id=None))


def time_batches(batches):
    """The milliseconds of each step, for each batch."""
    names = [frame.camera for frame in batches[0]]
    ids = count(1)
    trackers = {name: Tracker(ids=ids) for name in names}
    fusion = Fusion(names, batches[0][0].options, ids)

    def timed(step, function, *arguments):
        start = thread_time()
        result = function(*arguments)
        times[step] += (thread_time() - start) * 1e3
        return result

    for batch in batches:
        times = defaultdict(float)
        for frame in batch:
            boxes = timed("tracks", trackers[frame.camera].update, frame.boxes, frame.stamp_ns / 1e9)
            timed("ground, clusters and objects", fuse, fusion, frame._replace(boxes=boxes))
        scene = timed("the scene", fusion.scene, batch[0].stamp_ns, names)
        for encode in (encode_objects, encode_object_states, encode_obstacles):
            timed("three messages", encode, scene)
        yield {**times, "all": sum(times.values())}


def print_time():
    warm_up()
    scenes = {
        "848x480 depth, 22 boxes": lambda: crowd_frames(22),
        "220 boxes": lambda: crowd_frames(220),
        "10 cameras": lambda: crowd_frames(22, cameras=10),
        "a lidar of 26,000 rays": lambda: crowd_frames(22, Lidar((0, 0, 1.1), 64, (-25, 10), 0.25, 50, 0.015)),
        "260,000 rays": lambda: crowd_frames(22, Lidar((0, 0, 1.1), 128, (-25, 10), 0.05, 50, 0.015)),
    }
    columns = {}
    for name, make in scenes.items():
        batches = make()
        settled = [times for _ in range(5) for times in list(time_batches(batches))[10:]]
        columns[name] = {step: f"{np.median([times[step] for times in settled]):.2f}" for step in settled[0]}
    print_table("median ms of CPU for a batch", columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["accuracy", "time"], help="Run only this part.")
    part = parser.parse_args().part
    if part != "time":
        print_accuracy()
    if part != "accuracy":
        print_time()


if __name__ == "__main__":
    main()
