"""The error of `locate` on KITTI's labelled boxes, and its time. The exit status is 1 if a target is missed.

    python benchmarks/ranging.py

The error is in depth, against the centre of the labelled 3-D box. The shipped class sizes are used.
"""

import gzip
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support.data import ROOT
from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel
from tkdnn_ros.perception.class_sizes import class_sizes
from tkdnn_ros.perception.depth_image import DepthImage
from tkdnn_ros.perception.ranging import CloudSource, DepthSource, locate

# The class that a COCO detector gives each of KITTI's. A cyclist's box is a rider and a bicycle: no one class fits.
COCO_NAMES = {"Car": "car", "Van": "car", "Truck": "truck", "Pedestrian": "person", "Cyclist": "cyclist"}
TRACKING_NAMES = {1: "car", 4: "person"}
KITTI_CAMERA_HEIGHT_M = 1.65
HONEST = (0.90, 0.99)  # "about 95%"


def read_calibration(path):
    rows = (line.split() for line in path.read_text().splitlines() if line.strip())
    return {name.rstrip(":"): np.array(numbers, float) for name, *numbers in rows}


def camera_of(projection, width, height, distortion=()):
    k = projection.reshape(3, 4)[:, :3]
    info = CameraInfo("camera", width, height, "plumb_bob", distortion, (*k.flat,), (*np.eye(3).flat,), (*projection,))
    return CameraModel.of(info, width, height, is_rectified=not distortion)


def ground_of(up, height):
    forward = np.array([0, 0, 1.0]) - up[2] * np.asarray(up)
    forward /= np.linalg.norm(forward)
    return np.vstack([np.column_stack([forward, np.cross(up, forward), up, -height * np.asarray(up)]), [0, 0, 0, 1]])


def rows_of(located, depth):
    """For each object: its true depth, the error, and the standard deviation that was claimed."""
    return np.column_stack([depth, located.position[:, 2] - depth, np.sqrt(located.covariance[:, 2, 2])])


def with_sensor(kind, has_sizes=True):
    for folder in sorted((ROOT / "geometry" / "kitti_object").iterdir()):
        calibration = read_calibration(folder / "calib.txt")
        disparity = cv2.imread(str(folder / "disparity.png"), cv2.IMREAD_UNCHANGED) / 256
        camera = camera_of(calibration["P2"], *disparity.shape[::-1])
        if kind == "lidar":
            points = np.frombuffer(gzip.decompress((folder / "velodyne.bin.gz").read_bytes()), "<f4").reshape(-1, 4)
            pose = calibration["R0_rect"].reshape(3, 3) @ calibration["Tr_velo_to_cam"].reshape(3, 4)
            source = CloudSource(points[:, :3], np.vstack([pose, [0, 0, 0, 1]]))
        else:
            with np.errstate(divide="ignore"):
                depth = (calibration["P2"][3] - calibration["P3"][3]) / disparity
            source = DepthSource(DepthImage("camera", depth.astype(np.float32)), camera, np.eye(4))
        labels = [line.split() for line in (folder / "label.txt").read_text().splitlines()]
        labels = [label for label in labels if label[0] != "DontCare"]
        numbers = np.array([label[1:] for label in labels], float)
        sizes = class_sizes(None, [COCO_NAMES[label[0]] if has_sizes else "" for label in labels])
        # The ground is where the camera's mount puts it, as on a robot, and not the plane fitted to each frame.
        ground = ground_of([0, -1, 0], KITTI_CAMERA_HEIGHT_M)
        yield rows_of(locate(numbers[:, 3:7], sizes, camera, ground, source), numbers[:, 12])


def is_plain(truth):
    """The objects of the simple methods' figures: not truncated, at most partly hidden, with their feet in view."""
    return (truth[:, 9] == 0) & (truth[:, 10] <= 1) & (truth[:, 3] + truth[:, 5] < 368)


def detected(truth, folder):
    """The rows of the truth that the sequence's detector found, with its box in place of the labelled one."""
    found = np.loadtxt(folder / "det.txt.gz", delimiter=",")
    for row in truth:
        boxes = found[(found[:, 0] == row[0]) & (found[:, 7] == row[7]), 2:6]
        sides = np.minimum(boxes[:, :2] + boxes[:, 2:], row[2:4] + row[4:6]) - np.maximum(boxes[:, :2], row[2:4])
        shared = sides.clip(0).prod(axis=1)
        iou = shared / (boxes[:, 2:].prod(axis=1) + row[4:6].prod() - shared)
        if (iou > 0.5).any():
            yield [*row[:2], *boxes[iou.argmax()], *row[6:]]


def with_one_camera(is_wanted, is_detected=False):
    for folder in sorted((ROOT / "tracking" / "kitti").iterdir()):
        about = dict(line.split("=") for line in (folder / "seqinfo.ini").read_text().split()[1:])
        camera = camera_of(read_calibration(folder / "calib.txt")["P2"], int(about["imWidth"]), int(about["imHeight"]))
        truth = np.loadtxt(folder / "gt.txt.gz", delimiter=",")
        truth = truth[np.isin(truth[:, 7], list(TRACKING_NAMES)) & (truth[:, 16] < 30)]
        truth = truth[is_wanted(truth)]
        if is_detected:
            truth = np.array(list(detected(truth, folder)))
        xyxy = np.hstack([truth[:, 2:4], truth[:, 2:4] + truth[:, 4:6]])
        sizes = class_sizes(None, [TRACKING_NAMES[number] for number in truth[:, 7]])
        yield rows_of(locate(xyxy, sizes, camera, ground_of([0, -1, 0], KITTI_CAMERA_HEIGHT_M), None), truth[:, 16])


def indoors():
    folder = ROOT / "geometry" / "sunrgbd" / "000001"
    tilt, k = (row.reshape(3, 3).T for row in np.loadtxt(folder / "calib.txt"))
    pixels = cv2.imread(str(folder / "depth.png"), cv2.IMREAD_UNCHANGED)
    camera = camera_of(np.column_stack([k, np.zeros(3)]).ravel(), *pixels.shape[::-1])
    names, *_ = zip(*(line.split() for line in (folder / "label.txt").read_text().splitlines()), strict=True)
    labels = np.loadtxt(folder / "label.txt", usecols=range(1, 11))
    to_optical = tilt @ np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
    ground = ground_of(to_optical[2], -np.median(labels[:, 6] - labels[:, 9]))
    xyxy = np.hstack([labels[:, :2], labels[:, :2] + labels[:, 2:4]])
    source = DepthSource(DepthImage("camera", pixels), camera, np.eye(4))
    yield rows_of(locate(xyxy, class_sizes(None, names), camera, ground, source), (labels[:, 4:7] @ to_optical)[:, 2])


def report(name, frames, median_m=np.inf, close_share=0.0, honest=(0, 1)):
    """Prints one line, and says whether its targets are met. An object with no position counts as a miss."""
    depth, error, sigma = np.vstack(list(frames)).T
    error = np.where(np.isnan(error), np.inf, abs(error))
    median, close, covered = np.median(error), np.mean(error <= 0.1 * depth), np.mean(error <= 2 * sigma)
    is_met = median <= median_m and close >= close_share and honest[0] <= covered <= honest[1]
    verdict = "" if median_m == np.inf else "met" if is_met else "MISSED"
    print(f"{name:32}{len(depth):8}{median:9.2f} m{close:12.1%}{covered:16.1%}{np.nanmedian(sigma):12.2f} m  {verdict}")
    return is_met


def milliseconds(kind):
    """The CPU time of a frame with 20 boxes from a raw 720p camera: the median of the quietest of ten rounds."""
    random = np.random.default_rng(0)
    projection = np.array([900.0, 0, 640, 0, 0, 900, 360, 0, 0, 0, 1, 0])
    camera, beside = camera_of(projection, 1280, 720, (-0.1, 0.05, 0.001, 0.001, 0)), np.eye(4)
    beside[0, 3] = 0.05
    image = DepthImage("depth", random.integers(2000, 6000, (720, 1280), np.uint16))
    source = {
        "depth beside the camera": DepthSource(image, camera_of(projection, 1280, 720), beside),
        "depth aligned to the raw picture": DepthSource(image, camera, np.eye(4)),
        "a cloud of 65,536 points": CloudSource(np.asfortranarray(random.normal(0, 5, (65536, 3)), "f4"), beside),
        "the ground": None,
    }[kind]
    sizes, ground, times = class_sizes(None, ["person", "car", "chair", ""] * 5), ground_of([0, -1, 0], 1.0), []
    for _ in range(1000):
        corner = random.uniform(0, [1000, 350], (20, 2))
        xyxy = np.hstack([corner, corner + random.uniform(40, [280, 370], (20, 2))])
        start = time.process_time()
        locate(xyxy, sizes, camera, ground, source)
        times.append(time.process_time() - start)
    return 1000 * np.median(np.reshape(times, (10, -1)), axis=1).min()


def main():
    if not (ROOT / "geometry").is_dir():
        sys.exit(f"{ROOT} has no folder geometry. Set TKDNN_TEST_DATA to the test data.")
    print(f"{'':32} objects     median  within 10%  within 2 sigma  median sigma")
    met = [
        # Of 33 objects, an honest covariance holds all in one trial of five, so only too few is a miss.
        report("lidar", with_sensor("lidar"), 0.35, 0.88, (HONEST[0], 1)),
        report("stereo", with_sensor("stereo"), 1.0, 0, (HONEST[0], 1)),
        report("one camera, under 30 m", with_one_camera(is_plain), 0.7, 0.9, HONEST),
    ]
    report("  from a detector's boxes", with_one_camera(is_plain, is_detected=True))
    report("  with the cut and hidden too", with_one_camera(lambda truth: truth[:, 9] >= 0))
    report("  cut by the border alone", with_one_camera(lambda truth: truth[:, 9] > 0))
    report("lidar, no class sizes", with_sensor("lidar", has_sizes=False))
    report("stereo, no class sizes", with_sensor("stereo", has_sizes=False))
    report("Kinect, furniture", indoors())
    for kind, limit in [
        ("depth beside the camera", 2),
        ("depth aligned to the raw picture", 2),
        ("a cloud of 65,536 points", None),
        ("the ground", 2),
    ]:
        taken = milliseconds(kind)
        met.append(limit is None or taken <= limit)
        print(f"20 objects, {kind:33}{taken:6.2f} ms  {'' if limit is None else 'met' if met[-1] else 'MISSED'}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
