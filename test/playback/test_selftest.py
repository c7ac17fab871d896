import json

import pytest

from support.cli import tkdnn
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.playback.selftest import check_engine, write_model
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu


@pytest.fixture
def options(tmp_path):
    return {"model": str(write_model(tmp_path)), "backend": "cpu", "max_batch": 2, "model_dir": tmp_path}


def self_test(folder, *arguments):
    folders = ("--engine-dir", folder / "engines", "--model-dir", folder / "models")
    result = tkdnn("selftest", "--json", "-o", folder / "report.txt", *folders, *arguments)
    assert [path.name for path in folder.iterdir()] == ["report.txt"]
    statuses = {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    return result.returncode, statuses, (folder / "report.txt").read_text()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_model_gives_its_known_answers(options, precision):
    assert check_engine(options, precision).startswith("right at batch 1 and 2")


def test_wrong_boxes_fail_the_step(options, tmp_path):
    (tmp_path / "squares.names").write_text("green\nred\nblue\n")
    with pytest.raises(TkdnnError, match="2 of 3 boxes missed, 2 extra"):
        check_engine(options, "fp32")


@pytest.mark.skipif(has_nvidia_gpu(), reason="needs a machine with no GPU")
def test_no_gpu_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr("tkdnn_ros.tools.doctor.examine", lambda _: [])  # the doctor has its own tests, and is slow
    status, statuses, report = self_test(tmp_path)
    assert (status, statuses["fp32 engine"], statuses["other precisions, kernels, node"]) == (1, "problem", "skipped")
    assert "there is no NVIDIA GPU" in report and "Problems: fp32 engine" in report


@pytest.mark.slow
@pytest.mark.ros
def test_on_the_cpu(tmp_path):
    status, statuses, report = self_test(tmp_path, "--backend=cpu")
    assert (status, statuses["node"], statuses["fp16 engine, kernels"]) == (0, "ok", "skipped"), report


@pytest.mark.gpu
@pytest.mark.ros
def test_on_the_gpu(tmp_path):
    status, _, report = self_test(tmp_path, "--optimization-level=0")
    print(report)
    assert (status, report.splitlines()[-1]) == (0, "Problems: none. Not tried: nothing.")
