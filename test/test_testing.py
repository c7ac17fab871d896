import json

import pytest

from support import bags
from support.cli import flags, tkdnn
from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.testing import assert_no_regression
from tkdnn_ros.tools.replay import Job, replay


def test_it_repeats_the_baselines_cut_and_fails_with_the_reason(toy_model, tmp_path):
    drive, baseline = bags.write_bag(tmp_path / "drive", bags.toy_drive(range(6))), tmp_path / "baseline"
    with pytest.raises(TkdnnError, match="Make it: tkdnn replay"):
        assert_no_regression(toy_model, drive, baseline)
    job = Job(drive, baseline, [bags.REAR, bags.FRONT], ["stern", "bow"], Window(0.1, 0.3))
    replay(job, {"model": toy_model, "backend": "cpu"})

    cameras = assert_no_regression(toy_model, str(drive), str(baseline), backend="cpu").cameras
    assert {name: (each.paired_frames, each.added_frames) for name, each in cameras.items()} == {
        "stern": (3, 0),
        "bow": (3, 0),
    }
    with pytest.raises(AssertionError, match=r"stern: 3 of 3 boxes missed.*blue 3"):
        assert_no_regression(toy_model, drive, baseline, backend="cpu", classes="red", html=tmp_path / "report.html")
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
    assert_no_regression(toy_model, drive, baseline, backend="cpu", classes="red", max_missed=1)


def detection_bytes(path):
    bag = Bag(path)
    return [(each.topic, each.data) for each in bag.messages([name for name in bag.topics if "detections" in name])]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def test_fp16_passes_against_fp32_and_another_model_fails(data, gpu_options, tmp_path, backend):
    """The CPU runs fp16 as FP32, so there it shows only the rest."""
    options = {**gpu_options, "backend": backend, "max_batch": 4}
    frames, step = (6, 20) if backend == "cpu" else (397, 2)
    drive = bags.write_bag(tmp_path / "drive", bags.video_drive(data / "video/vtest.avi", frames, step=step))
    model = data / "models/yolo-fastest-1.1.cfg"
    for name, precision in (("fp32", "fp32"), ("fp16", "fp16"), ("again", "fp16")):
        summary = replay(Job(drive, tmp_path / name), {"model": model, "precision": precision, **options})
        assert summary.frames == 2 * frames
        assert summary.identity["precision"] == ("fp32" if backend == "cpu" else precision)
    assert detection_bytes(tmp_path / "fp16") == detection_bytes(tmp_path / "again")

    same = tkdnn("compare", tmp_path / "fp32", tmp_path / "fp16")
    print(same.stdout)
    assert same.returncode == 0

    other = (data / "models/yolo-fastest-1.1-xl.cfg", drive, "-o", tmp_path / "other")
    assert tkdnn("replay", *other, *flags({"backend": "cpu", "duration": 2})).returncode == 0
    different = tkdnn("compare", tmp_path / "other", tmp_path / "fp32")
    assert different.returncode == 1 and "boxes missed" in different.stdout and "frames missing" not in different.stdout


def test_a_robots_parameter_file_holds_for_the_baselines_node(toy_model, tmp_path):
    drive, baseline = bags.write_bag(tmp_path / "drive", bags.toy_drive(range(4))), tmp_path / "baseline"
    robot = tmp_path / "robot.yaml"

    def write_robot(**more):
        parameters = {"backend": "cpu", "cameras": [bags.FRONT, bags.REAR], "camera_names": ["bow", "stern"], **more}
        robot.write_text(json.dumps({"/boat/eyes": {"ros__parameters": parameters}}))

    write_robot(camera={"stern": {"classes": "green"}})
    as_node = ("--params-file", robot, "--node=/boat/eyes", "--as-node", "--track")
    assert tkdnn("replay", toy_model, drive, "-o", baseline, *as_node).returncode == 0
    cameras = assert_no_regression(toy_model, drive, baseline, params_file=robot).cameras
    assert (cameras["bow"].boxes.matched, cameras["stern"].boxes.matched) == (4, 0) and cameras["bow"].ids is not None
    write_robot()
    with pytest.raises(AssertionError, match=r"stern: 4 of 4 boxes extra"):
        assert_no_regression(toy_model, drive, baseline, params_file=robot)


def test_a_baselines_objects_are_checked_with_or_without_its_parameter_file(drive, tmp_path):
    arguments, robot = (drive / "model.yaml", drive / "bag", tmp_path / "baseline"), drive / "params.yaml"
    as_node = ("--params-file", robot, "--as-node", "--duration=0.6", "--backend=cpu")
    assert tkdnn("replay", *arguments[:2], "-o", arguments[2], *as_node).returncode == 0
    for given in ({}, {"params_file": robot}):
        objects = assert_no_regression(*arguments, backend="cpu", **given).objects
        assert objects.same > 0 and objects.changed == 0
    with pytest.raises(AssertionError, match="objects"):
        assert_no_regression(*arguments, backend="cpu", params_file=robot, target_frame="base_link")
