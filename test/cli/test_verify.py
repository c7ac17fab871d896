import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from support import deep_toy, headless
from support.calibrations import write_scales
from support.cli import assert_refused, flags, tkdnn
from support.darknet import needs_opencv_darknet
from support.exported import write_darknet_export
from support.ros import wait_for


def cells_of(result):
    cells = json.loads(result.stdout)["cells"]
    return {(Path(cell["model"]).stem, cell["precision"], cell["batch"]): cell for cell in cells}


def verify(*arguments):
    return tkdnn("verify", *arguments, "--backend=cpu")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number, picture in enumerate(deep_toy.pictures(5)):
        cv2.imwrite(str(folder / f"{number}.png"), picture)
    return folder


def test_the_matrix_goes_on_after_a_broken_model(toy_model, images, tmp_path):
    result = verify(tmp_path / "<gone>.cfg", toy_model, "--images", images, "--json", "--junit", tmp_path / "out.xml")
    cells = cells_of(result)
    assert result.returncode == 1 and len(cells) == 12
    assert cells["<gone>", "fp32", 1]["status"] == "fail" and "cannot read" in cells["<gone>", "fp32", 1]["reason"]
    assert cells["toy", "fp32", 4]["status"] == "pass" and cells["toy", "fp32", 1]["boxes"]["expected"] == 15
    assert cells["toy", "fp16", 1]["status"] == "skipped" and "TensorRT" in cells["toy", "fp16", 1]["reason"]
    assert "tkdnn calibrate" in cells["toy", "int8", 4]["reason"]
    suite = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["12", "6", "4"]


@pytest.mark.slow
def test_the_matrix_goes_on_after_a_process_dies(toy_model, tmp_path):
    stuck = tmp_path / "stuck.cfg"
    os.mkfifo(stuck)  # holds the child where the test can find it
    command = [sys.executable, "-m", "tkdnn_ros.cli", "verify", stuck, toy_model, "--precision=fp32", "--backend=cpu"]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, text=True) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")

        def workers():
            return [
                pid
                for pid in children.read_text().split()
                if b"_serve_calls" in Path(f"/proc/{pid}/cmdline").read_bytes()
            ]

        try:
            wait_for(workers, "the child process")
            os.kill(int(workers()[0]), signal.SIGKILL)
            cells = json.loads(process.communicate(timeout=300)[0])["cells"]
        finally:
            process.kill()
    assert [cell["status"] for cell in cells] == ["fail", "fail", "pass", "pass"]
    assert "crashed" in cells[0]["reason"]


def test_a_ruinous_calibration_fails_and_the_table_says_why(images, tmp_path):
    cfg = deep_toy.write_model(tmp_path, loudness=1000)
    scales = write_scales({"model": cfg}, deep_toy.pictures(2), tmp_path / "scales.json")
    result = verify(cfg, "--images", images, "--precision=fp32,int8", "--batch=1", "--calibration", scales)
    assert result.returncode == 1
    assert "15 of the reference's 15 are missing" in result.stdout and "1 passed, 1 failed, 0 skipped" in result.stdout


def test_random_weights_need_nothing_but_a_cfg(tmp_path):
    cfg = tmp_path / "alone.cfg"
    cfg.write_text(deep_toy.write_model(tmp_path).read_text())
    result = verify(cfg, "--random-weights", "--precision=fp32,int8", "--model-dir", tmp_path, "--json")
    cells = cells_of(result)
    assert [cell["status"] for cell in cells.values()] == ["pass"] * 4
    assert cells["alone", "fp32", 1]["boxes"]["expected"] > 0 and cells["alone", "int8", 1]["tensor_error"] > 0


def assert_headless_networks_pass(folder, precision, options):
    networks = headless.write_lenet(folder), headless.write_lstm(folder)
    result = tkdnn("verify", *networks, f"--precision={precision}", "--model-dir", folder, "--json", *flags(options))
    assert result.returncode == 0, result.stdout + result.stderr
    cells = cells_of(result)
    assert [(cell["status"], cell["boxes"]) for cell in cells.values()] == [("pass", None)] * 4
    assert cells["lstm", precision, 4]["batch_error"] is not None


def test_networks_with_no_head(tmp_path):
    assert_headless_networks_pass(tmp_path, "fp32", {"backend": "cpu"})


@needs_opencv_darknet
def test_tkdnns_debug_tensors_are_checked(toy_model, tmp_path):
    layers = write_darknet_export(toy_model, toy_model.with_suffix(".weights"), tmp_path)
    arguments = (toy_model, "--weights", layers, "--precision=fp32", "--batch=1")
    assert "agrees with tkDNN's exported" in verify(*arguments).stdout
    debug = tmp_path / "debug" / "layer1_out.bin"
    np.fromfile(debug, "<f4")[::-1].tofile(debug)
    assert "fail: exported tensors: debug/layer1_out.bin" in verify(*arguments).stdout


@pytest.mark.parametrize(
    ("flag", "phrase"),
    [
        ("--precision=fp8", "fp32 or fp16"),
        ("--batch=0", "--batch"),
        ("--frames=0", "--frames"),
        ("--images=x", "no such"),
    ],
)
def test_bad_arguments_are_refused(toy_model, flag, phrase):
    assert_refused(verify(toy_model, flag), phrase)


def test_with_no_usable_model_the_input_is_bad(tmp_path):
    assert_refused(verify(tmp_path / "gone.cfg"), "gone.cfg")


@pytest.mark.gpu
def test_networks_with_no_head_through_tensorrt(tmp_path, gpu_options):
    assert_headless_networks_pass(tmp_path, "fp16", gpu_options)


@pytest.mark.gpu
def test_a_trained_model_passes_through_tensorrt(data, gpu_options):
    cfg, images = data / "models" / "yolo-fastest-1.1.cfg", data / "coco" / "images"
    result = tkdnn("verify", cfg, "--images", images, "--precision=fp32,fp16", "--json", *flags(gpu_options))
    cells = cells_of(result).values()
    assert [cell["status"] for cell in cells] == ["pass"] * 4, result.stdout
    assert all(cell["engine_ms"] > 0 and cell["boxes"]["expected"] > 50 for cell in cells)
