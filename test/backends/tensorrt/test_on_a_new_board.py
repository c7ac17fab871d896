"""What a first start on another board may meet. A process of its own has none of the state that other tests leave."""

import json
import os
import re
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest

from support.cli import assert_refused, flags, tkdnn_process
from support.toy_onnx import scene, write_export
from tkdnn_ros.models.graph_builder import GraphBuilder

pytestmark = pytest.mark.gpu

WITH_WRONG_WEIGHTS = """
import sys, numpy
from onnx import numpy_helper
from tkdnn_ros.backends.tensorrt import runner
from tkdnn_ros.cli.main import main

def lower(*arguments, honest=runner.lower, **more):
    graph = honest(*arguments, **more)
    kernel = max(graph.graph.initializer, key=lambda tensor: numpy.prod(tensor.dims))
    kernel.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(kernel), kernel.name))
    return graph

runner.lower = lower
sys.exit(main(sys.argv[1:]))
"""
LOADING_AN_ENGINE = """
import sys
from pathlib import Path
from tkdnn_ros.backends.choose import open_runner
from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.models.onnx_export.load import load_network
from tkdnn_ros.options import Options

if sys.argv[2] == "without":
    compat.load_plugins = lambda trt: None
path = Path(sys.argv[1])
options = Options(precision="fp32", optimization_level=0, engine_dir=path.parent, allow_build=sys.argv[2] == "with")
runner = open_runner(load_network(path), options)
runner.close()
print(repr(runner.entry.unchecked))
"""


def python(program, *arguments):
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)


def test_a_wrong_engine_is_refused_and_not_kept(toy_model, gpu_options, tmp_path):
    result = python(WITH_WRONG_WEIGHTS, "build", toy_model, *flags({**gpu_options, "engine_dir": tmp_path}))
    assert_refused(result, "built a wrong fp16 engine for toy", "Try precision fp32")
    assert re.search(r"TensorRT \d+\.\d+\S* on .*sm_\d+, \d+ multiprocessors, up to \d+ GiB", result.stderr)
    assert not list(tmp_path.glob("*.engine"))


def test_an_onnx_model_runs_and_is_checked_though_onnxruntime_aborts(gpu_options, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    picture, expected = scene("yolov8", ("green", 2, 1))
    cv2.imwrite(str(tmp_path / "scene.png"), picture)
    options = flags({**gpu_options, "engine_dir": tmp_path, "model_dir": tmp_path})
    model = write_export(tmp_path, "yolov8")
    result = tkdnn_process("detect", model, tmp_path / "scene.png", "--json", *options, env=environment)
    assert result.returncode == 0, result.stderr
    assert "onnxruntime crashes" in result.stderr and "unchecked" not in result.stderr
    (box,) = json.loads(result.stdout)["detections"]
    np.testing.assert_allclose([box["xyxy"]], expected.xyxy, atol=0.5)


def test_a_standard_operator_that_needs_a_plugin_loads(tmp_path):
    graph = GraphBuilder("regions", {"maps": (4, 16, 16)})
    boxes, frame = graph.constant("boxes", np.float32([[1, 2, 12, 9]])), graph.integers("frame", 0)
    graph.node("RoiAlign", "pooled", "maps", boxes, frame, output_height=3, output_width=3, sampling_ratio=2)
    onnx.save(graph.finish({"pooled": (4, 3, 3)}), tmp_path / "regions.onnx")
    loaded = python(LOADING_AN_ENGINE, tmp_path / "regions.onnx", "with")
    if "libnvinfer_vc_plugin" in loaded.stderr:
        pytest.skip("this TensorRT lacks the library that its parser opens for RoiAlign, as the wheel of 8.6.0 does")
    assert (loaded.returncode, loaded.stdout) == (0, "''\n"), loaded.stderr
    assert "is refused by TensorRT" in python(LOADING_AN_ENGINE, tmp_path / "regions.onnx", "without").stderr


def test_tensorrts_warning_about_another_device_is_shown(caplog):
    from tkdnn_ros.backends.tensorrt import compat

    trt = compat.import_tensorrt()
    for warning in ("Using an engine plan file across different models of devices is not recommended", "A trifle"):
        compat.logger(trt).log(trt.ILogger.WARNING, warning)
    (shown,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "different models of devices" in shown
