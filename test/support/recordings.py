"""The real recordings in the test data's objects/, as bags and as truth. Their README describes the files."""

import gzip
import json
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import yaml
from rosbags.rosbag2 import Reader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from support import bags
from support import geometry_messages as wire
from support.data import ROOT
from support.ray_cast import cuboid, moved
from tkdnn_ros.tools.replay import Job, replay

PICTURES = "/front/image_rect/compressed"
_GIVEN_CLASSES = ["car", "person"]
_SCAN_TOPICS = {"depth": "/depth/image_rect_raw", "cloud": "/lidar/points"}


class Label(NamedTuple):
    """A labelled thing in one frame."""

    kind: str
    footprint: object
    velocity: np.ndarray
    xyxy: np.ndarray


def _pose(values):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat(values[3:]).as_matrix()
    pose[:3, 3] = values[:3]
    return pose


def _intrinsics(values):
    width, height, fx, fy, cx, cy = values
    return (width, height), np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1.0]])


class Recording:
    """One folder. `robot` has each frame's base_link in odom, and `mounts` its camera in base_link."""

    def __init__(self, name):
        self.folder = ROOT / "objects" / name
        self.about = json.loads((self.folder / "sequence.json").read_text())
        self.locate = self.about["locate"]
        self.size, self.matrix = _intrinsics(self.about["camera"])
        table = np.loadtxt(self.folder / "poses.txt")
        self.stamps = [bags.EPOCH_NS + round(seconds * 1e9) for seconds in table[:, 0]]
        self.robot = [_pose(row[1:8]) for row in table]
        self.mounts = [_pose(row[8:]) for row in table]
        self.labels = [[] for _ in table]
        for frame, _, kind, *numbers in self._lines("labels.txt"):
            x, y, length, width, yaw, *rest = map(float, numbers)
            footprint = cuboid(x, y, (length, width, 1), yaw)
            self.labels[int(frame)].append(Label(kind, footprint, np.array(rest[:2]), np.array(rest[2:])))

    def points(self, frame):
        """What the sensor measured, in base_link."""
        points = self._scan(frame)
        if self.locate == "depth":
            rows, columns = np.nonzero(points)
            inverse = np.linalg.inv(_intrinsics(self.about["depth_camera"])[1])
            points = (
                np.column_stack([columns, rows, np.ones_like(rows)]) @ inverse.T * points[rows, columns, None] / 1e3
            )
        return moved(self.mounts[frame] @ _pose(self.about["sensor_pose"]), points)

    def entries(self, frames=None):
        """The topic, time and message of all that the robot sent. Each frame's picture comes last."""
        sensor = [("camera", "sensor", _pose(self.about["sensor_pose"]))] if self.locate != "ground" else []
        for frame, stamp in enumerate(self.stamps[:frames]):
            links = [("odom", "base_link", self.robot[frame]), ("base_link", "camera", self.mounts[frame]), *sensor]
            yield "/tf", stamp, wire.transforms(links, stamp)
            header = wire.header("sensor", stamp)
            if self.locate == "depth":
                yield "/depth/camera_info", stamp, wire.camera_info(header, *_intrinsics(self.about["depth_camera"]))
                yield _SCAN_TOPICS["depth"], stamp, wire.image(header, self._scan(frame))
            elif self.locate == "cloud":
                yield _SCAN_TOPICS["cloud"], stamp, wire.cloud(header, self._scan(frame))
            header = wire.header("camera", stamp)
            yield "/front/camera_info", stamp, wire.camera_info(header, self.size, self.matrix)
            yield PICTURES, stamp, wire.new("sensor_msgs/CompressedImage", header, *self._picture(frame))

    def options(self, folder):
        """The least that a user would set. The model's files may be written to the folder."""
        model = ROOT / "tasks" / "yolov8n.onnx" if "picture" in self.about else self._write_model(folder)
        options = {"model": str(model), "model_dir": str(folder), "backend": "cpu", "locate": self.locate}
        return options | ({self.locate: _SCAN_TOPICS[self.locate]} if self.locate in _SCAN_TOPICS else {})

    def replay(self, folder, frames=None):
        """For each frame, the messages of `replay` by their topics' last names."""
        bags.write_bag(folder / "in", self.entries(frames))
        replay(Job(folder / "in", folder / "out"), self.options(folder))
        outputs = {stamp: {} for stamp in self.stamps[:frames]}
        store = get_typestore(Stores.EMPTY)
        with Reader(folder / "out") as reader:
            for connection in reader.connections:
                store.register(get_types_from_msg(connection.msgdef.data, connection.msgtype))
            for connection, _, data in reader.messages():
                name = connection.topic.rpartition("/")[2]
                if name in ("detections", "objects", "object_states", "obstacles"):
                    message = store.deserialize_cdr(data, connection.msgtype)
                    outputs[wire.stamp_ns_of(message)][name] = message
        return list(outputs.values())

    def _lines(self, name):
        path = self.folder / name
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def _path(self, key, frame):
        return self.folder / self.about[key].format(frame).replace("$DATA", str(ROOT.resolve()))

    def _scan(self, frame):
        path = self._path("scan", frame)
        if self.locate == "depth":
            return cv2.imread(str(path), cv2.IMREAD_ANYDEPTH)
        if path.suffix == ".gz":
            with gzip.open(path) as file:
                return np.frombuffer(file.read(), "<f4").reshape(-1, 4)[:, :3]
        return np.cumsum(np.load(path)["steps"], axis=1).T / 100

    def _picture(self, frame):
        """Where only boxes were recorded, it is a ramp of greys whose first two pixels hold the frame's number."""
        if "picture" in self.about:
            return "jpeg", np.fromfile(self._path("picture", frame), np.uint8)
        width, height = self.size
        pixels = np.tile(np.uint8(40 + (np.arange(width) // 8 + frame) % 160), (height, 1))
        pixels[0, :2] = divmod(frame, 256)
        return "png", cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR))[1].ravel()

    def _write_model(self, folder):
        """A model that looks up the recorded boxes by the frame's number."""
        rows = [[] for _ in self.stamps]
        for frame, name, score, *xyxy in self._lines("boxes.txt"):
            scores = [min(float(score), 1.0) * (name == each) for each in _GIVEN_CLASSES]
            rows[int(frame)].append([*scores, *np.divide(np.array(xyxy, float), self.size * 2).clip(0, 1)])
        slots = max(map(len, rows))
        table = np.float32([each + [[0] * 6] * (slots - len(each)) for each in rows])
        width, height = self.size
        model = onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 17]>
            recorded (float[n, 3, {height}, {width}] image) => (float[n, {slots}, 2] scores, float[n, {slots}, 4] boxes)
            <int64[2] first = {{0, 1}}, float[2] weights = {{256, 1}}>
            {{
                flat = Flatten(image)
                digits = Gather<axis = 1>(flat, first)
                number = MatMul(digits, weights)
                bounded = Min(number, last)
                frame = Cast<to = 7>(bounded)
                scores = Gather(all_scores, frame)
                boxes = Gather(all_boxes, frame)
            }}""")
        constants = {"all_scores": table[..., :2], "all_boxes": table[..., 2:], "last": np.float32([len(table) - 1])}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in constants.items())
        onnx.save(model, folder / "recorded.onnx")
        entry = {"version": 1, "family": "scores_boxes", "files": {"onnx": "recorded.onnx"}, "labels": _GIVEN_CLASSES}
        entry["preprocess"] = {"scale": 1, "mean": [0, 0, 0], "std": [1, 1, 1]}
        (folder / "recorded.yaml").write_text(yaml.safe_dump(entry))
        return folder / "recorded.yaml"
