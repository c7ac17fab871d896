"""The generated drive, held to its truth with nothing but what its bag says, read by another library."""

import json

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.bags import decode_with_mcap
from tkdnn_ros import Detector
from tkdnn_ros.cli.main import main
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.yaml_files import read_parameters
from tkdnn_ros.tools.drive import START_NS, World, truth, write_drive

CAMERAS = ("left", "right")


def stamp_of(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


class Recording:
    def __init__(self, folder):
        self.topics = decode_with_mcap(folder / "bag")
        self.people = json.loads((folder / "truth.json").read_text())["people"]
        self.mounts = {each.child_frame_id: each for each in self.messages("/tf_static")[0].transforms}
        self.odometry = [message.transforms[0] for message in self.messages("/tf")]

    def messages(self, topic):
        return [message for _, message in self.topics[topic]]

    def to_odom(self, message, points):
        frame = message.header.frame_id
        while frame != "base_link":
            points = self._apply(self.mounts[frame], points)
            frame = self.mounts[frame].header.frame_id
        after = next(index for index, each in enumerate(self.odometry) if stamp_of(each) > stamp_of(message))
        first = self.odometry[after - 1]
        second = self.odometry[after]
        share = (stamp_of(message) - stamp_of(first)) / (stamp_of(second) - stamp_of(first))
        return (1 - share) * self._apply(first, points) + share * self._apply(second, points)

    def from_odom(self, message, points):
        origin, *axes = self.to_odom(message, np.vstack([np.zeros(3), np.eye(3)]))
        return (points - origin) @ (axes - origin).T

    def boxes(self, camera, image):
        """The bounds of each body's projection, nearest first, even where they leave the image."""
        info = self.messages(f"/{camera}/color/camera_info")[0]
        boxes = []
        ball = np.random.default_rng(0).normal(size=(1500, 3))
        ball /= np.linalg.norm(ball, axis=1)[:, None]
        for name, (centre, _) in truth(stamp_of(image)).items():
            width, _, height = self.people[name]["size"]
            skin = centre + ball * width / 2 + np.sign(ball[:, 2:]) * [0, 0, (height - width) / 2]
            seen = self.from_odom(image, skin) @ np.reshape(info.k, (3, 3)).T
            pixels = seen[:, :2] / seen[:, 2:] + 0.5
            boxes.append((seen[:, 2].mean(), name, np.array([*pixels.min(axis=0), *pixels.max(axis=0)])))
        return {name: box for _, name, box in sorted(boxes)}

    def errors(self, message, points):
        """For the ground and for each body, how far outside it each point lies."""
        points = self.to_odom(message, points)
        errors = {"ground": points[:, 2]}
        for name, (centre, _) in truth(stamp_of(message)).items():
            width, _, height = self.people[name]["size"]
            offsets = np.abs(points - centre)
            offsets[:, 2] = (offsets[:, 2] - (height - width) / 2).clip(0)
            errors[name] = np.linalg.norm(offsets, axis=1) - width / 2
        return errors

    @staticmethod
    def _apply(stamped, points):
        turn = stamped.transform.rotation
        shift = stamped.transform.translation
        return Rotation.from_quat([turn.x, turn.y, turn.z, turn.w]).apply(points) + np.array(
            [shift.x, shift.y, shift.z]
        )


@pytest.fixture(scope="module")
def recording(drive):
    return Recording(drive)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_model_finds_each_figure_where_the_truth_projects(drive, recording, backend, request):
    options = request.getfixturevalue("gpu_options") if backend == "gpu" else {"backend": "cpu"}
    checked = 0
    with Detector(drive / "model.yaml", max_batch=2, **options) as detector:
        for images in list(zip(*(recording.messages(f"/{name}/color/image_raw") for name in CAMERAS), strict=False))[
            ::2
        ]:
            rgb = [np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3) for image in images]
            results = detector.detect([cv2.cvtColor(each, cv2.COLOR_RGB2BGR) for each in rgb])
            for camera, image, found in zip(CAMERAS, images, results, strict=True):
                near, far = recording.boxes(camera, image).values()
                in_view = [box for box in (near, far) if box[2] > 0 and box[0] < image.width]
                assert len(found) <= len(in_view) and set(found.class_name) <= {"person"}
                for box in (near,) if near[0] < far[2] and far[0] < near[2] else (near, far):
                    if box[0] > 0 and box[2] < image.width:
                        assert np.abs(found.xyxy - box).max(axis=1).min() < 1.2
                        checked += 1
    assert checked > 70


def test_each_person_passes_through_the_overlap_and_one_is_briefly_hidden(recording):
    whole = {name: {} for name in recording.people}
    hidden = []
    for camera in CAMERAS:
        for image in recording.messages(f"/{camera}/color/image_raw"):
            boxes = recording.boxes(camera, image)
            second = (stamp_of(image) - START_NS) / 1e9
            for name, box in boxes.items():
                assert 3 < np.linalg.norm(recording.from_odom(image, truth(stamp_of(image))[name][0])) < 8.1
                if box[0] > 0 and box[2] < image.width:
                    whole[name].setdefault(camera, []).append(second)
            near, far = boxes.values()
            if 0 < near[0] < far[0] + 5 and far[2] - 5 < near[2] < image.width:
                hidden.append(second)
    for seconds in whole.values():
        first, then = sorted(seconds.values())
        assert first[0] < 0.1 < 0.5 < then[0] < first[-1] - 0.5 and first[-1] < 5.5 and then[-1] > 5.9
    assert min(hidden) > 3 and 0.2 < max(hidden) - min(hidden) < 0.5


@pytest.mark.parametrize("camera", CAMERAS)
def test_depth_is_noisy_has_holes_and_lies_on_the_ground_and_the_bodies(recording, camera):
    inverse = np.linalg.inv(np.reshape(recording.messages(f"/{camera}/depth/camera_info")[0].k, (3, 3)))
    on_bodies = []
    for image in recording.messages(f"/{camera}/depth/image_rect_raw")[::12]:
        metres = np.frombuffer(image.data, "<u2").reshape(image.height, image.width) / 1000
        assert 0.02 < (metres[-40:] == 0).mean() < 0.1
        rows, columns = np.nonzero(metres)
        points = np.column_stack([columns, rows, np.ones_like(rows)]) @ inverse.T * metres[rows, columns, None]
        errors = np.array(list(recording.errors(image, points).values()))
        nearest = np.abs(errors).argmin(axis=0)
        relative = errors[nearest, np.arange(len(points))] / points[:, 2] ** 2
        assert np.abs(relative).max() < 0.02
        on_bodies += list(relative[nearest > 0])
    assert len(on_bodies) > 2000 and abs(np.median(on_bodies)) < 0.0004 and 0.001 < np.std(on_bodies) < 0.004


def test_the_lidar_sees_the_ground_and_both_bodies(recording):
    for cloud in recording.messages("/lidar/points")[::20]:
        errors = np.abs(list(recording.errors(cloud, np.frombuffer(cloud.data, "<f4").reshape(-1, 3).copy()).values()))
        assert errors.min(axis=0).max() < 0.1 and np.bincount(errors.argmin(axis=0), minlength=3).min() > 20


def test_the_sensors_are_out_of_step_and_the_transforms_outlast_them(recording):
    images = [topic for topic in recording.topics if "image" in topic]
    stamps = [stamp_of(message) for topic in images for message in recording.messages(topic)]
    assert len(images) == 4 and len(set(stamps)) == len(stamps)
    assert stamp_of(recording.odometry[0]) < min(stamps) and max(stamps) < stamp_of(recording.odometry[-1])
    assert all(0 < time - stamp_of(message) < 40e6 for topic in images for time, message in recording.topics[topic])


def test_the_verb_writes_parameters_that_name_its_own_files_and_topics(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["drive", "my: drive", "--json"]) == 0
    paths = {key: tmp_path / path for key, path in json.loads(capsys.readouterr().out).items()}
    parameters = read_parameters(paths["params_file"])
    metadata = (paths["bag"] / "metadata.yaml").read_text()
    assert parameters["model"] == str(paths["model"]) and "/lidar/points" not in metadata
    for topic in (*parameters["cameras"], *(parameters[f"camera.{name}.depth"] for name in CAMERAS)):
        assert f"name: {topic}\n" in metadata
    answers = json.loads(paths["truth"].read_text())
    for name, (position, velocity) in truth(answers["stamp_ns"] + 2 * 10**9).items():
        person = answers["people"][name]
        assert np.allclose(position, person["position"] + 2 * velocity) and np.allclose(velocity, person["velocity"])


def test_a_users_files_are_kept_and_a_senseless_length_is_refused(tmp_path):
    (tmp_path / "params.yaml").write_text("mine")
    with pytest.raises(TkdnnError, match=r"params\.yaml exists already"):
        write_drive(tmp_path)
    with pytest.raises(TkdnnError, match=r"from 0\.1 to 60 s"):
        write_drive(tmp_path / "new", seconds=float("nan"))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("params.yaml", "mine")]


def test_a_robot_that_is_told_to_stop_stands_and_then_goes_on_along_the_same_way():
    second = 10**9
    world = World()
    world.command(START_NS + second, stop=True)
    world.command(START_NS + 3 * second, stop=False)
    for now_s, driven_s in ((1, 1), (2, 1), (3, 1), (5, 3)):
        expected = World().robot_pose(START_NS + driven_s * second)
        np.testing.assert_array_equal(world.robot_pose(START_NS + now_s * second), expected)
