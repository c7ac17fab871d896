import importlib.util
import json
import os
import re
import sys

import numpy as np
import pytest

from support.boards import AGX_ORIN, ORIN_NANO, write_board
from support.cameras import needs_gstreamer
from support.cli import assert_refused
from support.cli import tkdnn_process as tkdnn
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu
from tkdnn_ros.system.jetson import read_board
from tkdnn_ros.tools.doctor import check_board, check_cameras, check_gpu, check_ros, run_check


def doctor(folder, *arguments, **environment):
    result = tkdnn("doctor", "--json", "--model-dir", folder / "new", *arguments, env={**os.environ, **environment})
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return {check["name"]: check for check in report["checks"]}


def problems(checks):
    return {name for name, check in checks.items() if check["status"] == "problem"}


def test_a_sound_machine_has_no_problem_and_is_left_as_it_was(tmp_path):
    result = tkdnn("doctor", "--engine-dir", tmp_path / "engines", "--model-dir", tmp_path / "models")
    assert result.returncode == 0, result.stdout
    assert f"ok       numpy: {np.__version__}\n" in result.stdout
    assert ("no NVIDIA GPU" in result.stdout) != has_nvidia_gpu()
    assert ("ok       vision_msgs" in result.stdout) == bool(importlib.util.find_spec("vision_msgs"))
    assert not list(tmp_path.iterdir())


def test_each_problem_is_found_beside_the_others_and_has_its_fix(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    (tmp_path / "rich.py").write_text("import a_missing_part")
    (tmp_path / "a file").touch()
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    checks = doctor(tmp_path, "--engine-dir", tmp_path / "a file" / "engines", PYTHONPATH=path)
    assert problems(checks) == {"onnxruntime", "other libraries", "engine folder"}
    assert "crashes" in checks["onnxruntime"]["detail"]
    assert checks["onnxruntime"]["fix"].startswith(f"{sys.executable} -m pip install onnxruntime")
    assert "a_missing_part" in checks["other libraries"]["detail"]
    assert checks["engine folder"]["fix"].endswith(f"'{tmp_path}/a file/engines'")


def test_a_verb_that_lacks_a_library_points_to_the_doctor(tmp_path, toy_model):
    (tmp_path / "cv2.py").write_text("raise ImportError('no OpenCV here')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = tkdnn("detect", toy_model, tmp_path, env={**os.environ, "PYTHONPATH": path})
    assert_refused(result, "no OpenCV here", "tkdnn doctor")


def test_a_check_reports_the_cause_in_one_line():
    check = run_check("x", "raise RuntimeError('advice') from OSError('libx.so:\\nnot found')", "fix it")
    assert (check.status, check.detail, check.fix) == ("problem", "libx.so: not found", "fix it")


@pytest.mark.ros
@pytest.mark.parametrize(("python", "status"), [(sys.executable, "ok"), ("/other/bin/python3", "problem")])
def test_the_launched_node_must_get_this_python(tmp_path, monkeypatch, python, status):
    (tmp_path / "lib/tkdnn_ros").mkdir(parents=True)
    (tmp_path / "lib/tkdnn_ros/detector").write_text(f"#!{python}\n")
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("FASTRTPS_DEFAULT_PROFILES_FILE", str(tmp_path / "missing.xml"))
    checks = {check.name: check for check in check_ros()}
    assert checks["launched node"].status == status
    assert ("-m colcon build" in checks["launched node"].fix) == (status == "problem")
    assert checks["DDS profile"].status == "problem"


def test_a_jetsons_power_mode(tmp_path):
    fast = check_board(read_board(write_board(tmp_path / "agx", AGX_ORIN)))
    assert [(check.name, check.status) for check in fast] == [("board", "ok"), ("power mode", "ok"), ("clocks", "ok")]
    capped = {check.name: check.fix for check in check_board(read_board(write_board(tmp_path / "nano", ORIN_NANO)))}
    assert (capped["power mode"], capped["clocks"]) == ("sudo nvpmodel -m 2", "sudo jetson_clocks")


@pytest.mark.skipif(has_nvidia_gpu(), reason="needs a machine with no GPU")
def test_a_jetson_whose_gpu_does_not_answer_is_a_problem():
    checks = {check.name: check for check in check_gpu(0, is_jetson=True)}
    assert checks["driver"].status == "problem" and "usermod" in checks["driver"].fix
    assert checks["GPU, CUDA, TensorRT"].status == "skipped"


@pytest.mark.gpu
def test_each_layer_of_a_real_gpu(tmp_path):
    checks = doctor(tmp_path, "--engine-dir", tmp_path)
    for name in ("driver", "nvcc", "pycuda", "TensorRT", "GPU", "CUDA"):
        assert checks[name]["status"] == "ok", checks[name]
    assert re.search(r"sm_\d+", checks["GPU"]["detail"])
    assert problems(doctor(tmp_path, "--engine-dir", tmp_path, "--device", 63)) == {"GPU"}


@pytest.mark.ros
def test_a_missing_message_package_is_a_warning_with_its_apt_name(tmp_path, monkeypatch):
    (tmp_path / "tf2_msgs.py").write_text("raise ImportError('No module named tf2_msgs')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    checks = {check.name: check for check in check_ros()}
    assert [checks[name].status for name in ("tf2_msgs", "visualization_msgs", "std_srvs")] == ["warning", "ok", "ok"]
    assert re.fullmatch(r"sudo apt install ros-\w+-tf2-msgs", checks["tf2_msgs"].fix)


@needs_gstreamer
def test_missing_elements_are_named_with_their_packages(tmp_path, monkeypatch):
    gstreamer, cameras = check_cameras(tmp_path)
    assert (gstreamer.status, cameras.detail) == ("ok", "There is none under /dev/video*.")
    monkeypatch.setenv("GST_PLUGIN_SYSTEM_PATH_1_0", str(tmp_path))
    monkeypatch.setenv("GST_REGISTRY_1_0", str(tmp_path / "registry"))
    (gstreamer,) = check_cameras(tmp_path)
    assert gstreamer.status == "warning" and "rtspsrc (for RTSP)" in gstreamer.detail
    assert gstreamer.fix == "sudo apt install gstreamer1.0-plugins-base gstreamer1.0-plugins-good gstreamer1.0-libav"
