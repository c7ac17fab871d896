"""Models load without onnxruntime, which is the oracle for what stands in for it."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from support.cli import assert_refused, tkdnn_process
from support.toy_onnx import LAYOUTS, write_export
from tkdnn_ros.models import evaluate
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.onnx_export.normalise import probe_onnx
from tkdnn_ros.system.files import photographs_dir

IMAGE = (2, 4, 9, 11)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 2, 1]}


@pytest.fixture
def break_onnxruntime(monkeypatch):
    return lambda: monkeypatch.setattr(evaluate, "onnxruntime_problem", lambda: "crashes")


def one_node(operator, shapes, opset=17, **settings):
    random = np.random.default_rng(0)
    feed = {f"x{number}": random.normal(0, 0.7, shape).astype(np.float32) for number, shape in enumerate(shapes)}
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in feed.items()]
    node = helper.make_node(operator, list(feed), ["y"], **settings)
    graph = helper.make_graph([node], "one", inputs, [onnx.ValueInfoProto(name="y")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), [feed]


@pytest.mark.parametrize(
    ("operator", "shapes", "settings"),
    [
        ("Conv", [IMAGE, (6, 4, 3, 2), (6,)], WINDOW),
        ("Conv", [IMAGE, (6, 2, 3, 3)], {"group": 2, "dilations": [2, 3]}),
        ("Conv", [(2, 4, 9), (6, 4, 3)], {}),
        ("MaxPool", [IMAGE], WINDOW),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("AveragePool", [IMAGE], WINDOW),
        ("AveragePool", [IMAGE], {**WINDOW, "count_include_pad": 1}),
        ("GridSample", [IMAGE, (2, 5, 6, 2)], {}),
        ("GridSample", [IMAGE, (2, 5, 6, 2)], {"align_corners": 1, "mode": "bilinear"}),
        ("GridSample", [IMAGE, (2, 5, 6, 2)], {"mode": "nearest"}),
    ],
)
def test_numpy_computes_what_onnxruntime_does(break_onnxruntime, operator, shapes, settings):
    case = one_node(operator, shapes, **settings)
    (expected,) = evaluate.evaluate(*case)
    break_onnxruntime()
    (actual,) = evaluate.evaluate(*case)
    assert actual["y"].dtype == np.float32
    np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-5)


def test_a_model_that_is_too_new_for_onnxruntime_runs_too():
    model, feeds = one_node("Relu", [IMAGE])
    model.ir_version = 99
    np.testing.assert_array_equal(evaluate.evaluate(model, feeds)[0]["y"], feeds[0]["x0"].clip(0))


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_family_is_read_alike_without_onnxruntime(break_onnxruntime, tmp_path, name):
    def read(folder):
        model, _ = load_model({"model": path, "family": LAYOUTS[name].family, "model_dir": tmp_path / folder})
        return model.network.make_graph(), model.network.digest, model.head.score_activation, model.head.corners

    path = write_export(tmp_path, name)
    expected = read("with")
    break_onnxruntime()
    assert read("without") == expected


def test_a_trained_export_is_probed_alike_without_onnxruntime(break_onnxruntime, data):
    path = data / "models" / "ultraface-RFB-320.onnx"
    expected = probe_onnx(path, None)
    break_onnxruntime()
    actual = probe_onnx(path, None)
    assert actual.batchable == expected.batchable
    for ours, theirs in zip(actual.outputs, expected.outputs, strict=True):
        assert (ours.lowest, ours.highest) == pytest.approx((theirs.lowest, theirs.highest), abs=1e-4)


@pytest.mark.parametrize(
    "source",
    ["import os; os.abort()", "import os; InferenceSession = lambda *_, **__: os.abort()"],
    ids=["import", "session"],
)
def test_an_abort_costs_only_the_cpu_backend_which_names_the_fix(tmp_path, source):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime/__init__.py").write_text(source)
    (tmp_path / "onnxruntime/datasets.py").write_text("get_example = str")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    path = write_export(tmp_path, "yolov8")
    program = (
        "import json, sys; from tkdnn_ros.models.load import load_model; "
        "model, _ = load_model({'model': sys.argv[1], 'model_dir': sys.argv[2]}); "
        "print(json.dumps([model.network.batchable, len(model.network.make_graph().graph.output)]))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program, path, tmp_path / "gpu"], env=environment)
    assert json.loads(loaded) == [True, 1]
    result = tkdnn_process(
        "detect", path, photographs_dir(), "--backend=cpu", "--model-dir", tmp_path / "cpu", env=environment
    )
    assert_refused(result, "onnxruntime crashes (Aborted)", "pip install", "nvpmodel")
