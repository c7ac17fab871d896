"""Warms up, runs all kinds of input through `Fusion`, and prints what the named modules had to compile for that."""

import sys
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
from numba.core.dispatcher import Dispatcher

from support.ray_cast import Body, Chair, Person, cuboid, pose_of
from support.rig import CLASSES, Rig, driving, fuse, mount, moving
from tkdnn_ros.images.masks import Masks, Patch
from tkdnn_ros.images.view import IgnoreMask
from tkdnn_ros.perception import fusion, tracker
from tkdnn_ros.perception.frame_view import ImageRegion
from tkdnn_ros.perception.fusion import Classes
from tkdnn_ros.perception.scans import DepthImage

BODIES = [
    moving(Person(1.2, -0.8), (0, 1)),
    Chair(2, -1),
    moving(cuboid(3, 1.5, (0.5, 0.5, 0.8)), (0.5, 0)),
    Body(3, 0.6, (0.3, 0.3, 0.3), lift=1.2, name="gadget"),
]


def signatures(modules):
    functions = [
        each for name in modules for each in vars(import_module(name)).values() if isinstance(each, Dispatcher)
    ]
    return {f"{each.__module__}.{each.__name__}{signature}" for each in functions for signature in each.signatures}


def run_scenes():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mask.png"
        cv2.imwrite(str(path), np.tri(90, 160, -50, np.uint8) * 255)
        region = ImageRegion((40, 20, 1200, 700), IgnoreMask(path))
    for options in ({}, {"obstacle_horizon_s": 1.0, "obstacle_source": "objects", "obstacle_range_m": 8.0}):
        rig = Rig("depth", mount("lidar16", region=region), mount("ground", yaw=20), **options)
        rig.run(0.8, BODIES, driving(0.5, 0.2))
        rig.reload(Classes(CLASSES.labels[::-1], CLASSES.sizes[::-1]))
        rig.run(0.3, BODIES[:1], believed=lambda _: pose_of((5, 5, 0), yaw=40))
        rig.run(0.1)


def run_layouts():
    rig = Rig("depth", "lidar16")
    frame = rig.frame("0", 0, BODIES[1:2], np.eye(4), np.eye(4))
    scan = frame.geometry.scan
    pixels = scan.image.pixels
    images = [DepthImage("", each) for each in (pixels.astype(">u2"), np.float32(pixels / 1000), pixels[:, ::-1])]
    images += [DepthImage("", (pixels / 1000).astype(">f4")), DepthImage("", pixels, (10_000.0, -100.0))]
    scans = [replace(scan, image=image) for image in images]
    cloud = rig.frame("1", 0, [], np.eye(4), np.eye(4)).geometry.scan
    scans += [replace(cloud, points=points) for points in (np.tile(cloud.points, (30, 1)), cloud.points[::2])]
    masks = Masks([Patch.of(np.ones((100, 100), bool), *frame.boxes.xyxy[0, :2].astype(int))], 720, 1280)
    for each in scans:
        boxes = replace(frame.boxes, mask=masks)
        fuse(rig.fusion, frame._replace(geometry=replace(frame.geometry, scan=each), boxes=boxes))


if __name__ == "__main__":
    fusion.warm_up()
    tracker.warm_up()
    before = signatures(sys.argv[1:])
    run_scenes()
    run_layouts()
    for signature in sorted(signatures(sys.argv[1:]) - before):
        print(signature)
