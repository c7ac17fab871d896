"""Graphs as exporters write them become float32 networks with the batch first, and keep their results.

An export with NMS inside, or with its scores quantised away, gives the boxes of the plain one.
"""

import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from support import toy_tasks
from support.boxes import assert_same_boxes
from support.data import coco_images
from support.toy_onnx import LAYOUTS, ULTRALYTICS, Graph, scene, write_export
from tkdnn_ros import Detector, TkdnnError
from tkdnn_ros.backends.cpu import CpuRunner
from tkdnn_ros.models.onnx_export.load import load_network
from tkdnn_ros.options import Options
from tkdnn_ros.perception.matching import match_boxes
from tkdnn_ros.system.onnx_runtime import import_onnxruntime

EXTERNAL = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 100}

SQUARES = (("red", 1, 0), ("blue", 6, 3))


def values(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def run(network, **inputs):
    graph = network.make_graph()
    onnx.checker.check_model(graph, full_check=True)
    assert {value.type.tensor_type.elem_type for value in (*graph.graph.input, *graph.graph.output)} == {1}
    return CpuRunner(network, Options()).run(inputs)


def run_file(path, **inputs):
    return onnxruntime.InferenceSession(str(path)).run(None, inputs)[0]


def operators(network):
    return [node.op_type for node in network.make_graph().graph.node]


def single(folder, make, shape=(1, 4, 6, 6), **save_options):
    g = Graph()
    return g.save(folder / "net.onnx", {"y": make(g, g.input("x", shape))}, **save_options)


def relu(g, x):
    return g.Relu(x)


BATCHABLE = {
    "lenet": lambda g, x: g.Gemm(g.Reshape(g.Relu(g.Conv(x, values(2, 4, 3, 3))), [1, 32]), values(32, 10)),
    "inferred width": lambda g, x: g.Reshape(x, [1, 4, -1], allowzero=1),
    "heads in the batch": lambda g, x: g.Reshape(g.Softmax(g.Reshape(x, [4, 36])), [1, 144]),
    "resize to a size": lambda g, x: g.Resize(x, "", "", [1, 4, 12, 12]),
    "reshaped weights": lambda g, x: g.Add(x, g.Reshape(values(4), [1, 4, 1, 1])),
}
FIXED = {
    "statistics over the batch": lambda g, x: g.Sub(x, g.ReduceMean(x)),
    "faint scores that mix": lambda g, x: g.Concat(
        g.Mul(x, 600.0), g.Mul(g.ReduceMax(x, axes=[0]), g.Mul(x, 1e-5)), axis=1
    ),
    "constant beside the frame": lambda g, x: g.Concat(x, values(1, 2, 6, 6), axis=1),
    "sequence first": lambda g, x: g.Reshape(g.Transpose(x, perm=[1, 0, 2, 3]), [1, 144]),
    "never varies": lambda g, x: g.Mul(x, 0.0),
}


@pytest.mark.parametrize("name", BATCHABLE)
def test_frees_a_fixed_batch(tmp_path, name):
    path = single(tmp_path, BATCHABLE[name])
    frames = values(5, 4, 6, 6)
    network = load_network(path)
    assert network.batchable
    expected = np.concatenate([run_file(path, x=frame[None]) for frame in frames])
    np.testing.assert_allclose(run(network, x=frames)["y"], expected, atol=1e-4)


@pytest.mark.parametrize("name", FIXED)
def test_keeps_batch_1_where_the_trial_proves_no_more(tmp_path, name):
    path = single(tmp_path, FIXED[name])
    frame = values(1, 4, 6, 6)
    network = load_network(path)
    assert not network.batchable
    np.testing.assert_allclose(run(network, x=frame)["y"], run_file(path, x=frame), atol=1e-5)


def test_a_batch_that_is_declared_variable_is_tried_too(tmp_path):
    assert not load_network(single(tmp_path, FIXED["statistics over the batch"], ("N", 4, 6, 6))).batchable


def test_frees_a_batch_of_four(tmp_path):
    network = load_network(single(tmp_path, lambda g, x: g.Reshape(x, [4, 2, -1]), (4, 6)))
    assert network.inputs == {"x": (6,)}
    np.testing.assert_array_equal(run(network, x=values(3, 6))["y"], values(3, 6).reshape(3, 2, 3))


def test_an_lstm_with_the_sequence_first_gains_a_batch_axis(tmp_path):
    g = Graph()
    steps = g.input("steps", [5, "batch", 3])
    state = g.input("state", [1, "batch", 2])
    hidden = g.LSTM(steps, values(1, 8, 3), values(1, 8, 2), "", "", state, hidden_size=2)
    path = g.save(tmp_path / "lstm.onnx", {"hidden": hidden, "total": g.ReduceSum(hidden, keepdims=0)})
    network = load_network(path)
    steps = values(5, 1, 3)
    state = values(1, 1, 2)
    assert network.inputs == {"steps": (5, 1, 3), "state": (1, 2)}
    outputs = run(network, steps=steps[None], state=state)
    expected = run_file(path, steps=steps, state=state)
    np.testing.assert_allclose(outputs["hidden"], expected[None], atol=1e-6)
    np.testing.assert_allclose(outputs["total"], [expected.sum()], atol=1e-5)


def test_whole_numbers_go_in_and_out_as_floats(tmp_path):
    g = Graph()
    embedded = g.Gather(np.eye(3)[::-1], g.input("words", ["N", 4], TensorProto.INT64))
    network = load_network(g.save(tmp_path / "net.onnx", {"labels": g.ArgMax(embedded, axis=2, keepdims=0)}))
    assert run(network, words=np.float32([[0, 1, 2, 2]]))["labels"].tolist() == [[2, 1, 0, 0]]


def test_half_precision_becomes_float32(tmp_path):
    g = Graph()
    half = g.Cast(g.input("x", [1, 2], TensorProto.FLOAT16), to=TensorProto.FLOAT16)
    scaled = g.Mul(half, g.Constant(value=helper.make_tensor("gain", TensorProto.FLOAT16, [], [1000.0])))
    g.nodes.reverse()  # converters to half precision leave their nodes out of order
    network = load_network(g.save(tmp_path / "half.onnx", {"y": scaled}, kind=TensorProto.FLOAT16))
    assert run(network, x=np.float32([[1, 1000]]))["y"].tolist() == [[1e3, 1e6]]  # FP16 would overflow


def test_removes_no_ops_and_keeps_the_names(tmp_path):
    g = Graph()
    x = g.input("x", [1, 4])
    middle = g.Concat(g.Relu(g.Identity(g.Dropout(x, outputs=2)[0])), axis=1)
    path = g.save(tmp_path / "net.onnx", {"y": g.Concat(middle, x, axis=1), "relu": g.Dropout(middle)})
    network = load_network(path)
    assert operators(network) == ["Relu", "Concat"]
    outputs = run(network, x=np.float32([[-1, 2, -3, 4]]))
    assert (outputs["y"].tolist(), outputs["relu"].tolist()) == ([[0, 2, 0, 4, -1, 2, -3, 4]], [[0, 2, 0, 4]])


def test_keeps_the_copy_that_a_second_output_needs(tmp_path):
    g = Graph()
    x = g.input("x", [1, 2])
    both = g.Relu(x)
    outputs = run(load_network(g.save(tmp_path / "net.onnx", {"a": both, "b": both, "c": x})), x=np.float32([[-1, 2]]))
    assert {name: tensor.tolist() for name, tensor in outputs.items()} == {"a": [[0, 2]], "b": [[0, 2]], "c": [[-1, 2]]}


NEWER = {
    "split": lambda g, x: g.Sub(*g.Split(x, axis=1, num_outputs=2, outputs=2)),
    "resize": lambda g, x: g.Resize(x, "", [1.0, 1, 2, 2], antialias=0, keep_aspect_ratio_policy="stretch"),
    "reduce": lambda g, x: g.ReduceMean(x, [2, 3], noop_with_empty_axes=0),
    "grid sample": lambda g, x: g.GridSample(x, g.Reshape(x, [1, 8, 9, 2]), mode="linear"),
    "mish": lambda g, x: g.Mish(x),
    "gelu": lambda g, x: g.Gelu(x),
}


@pytest.mark.parametrize("name", NEWER)
def test_converts_down_to_opset_17(tmp_path, name):
    path = single(tmp_path, NEWER[name], opset=20)
    frame = values(1, 4, 6, 6)
    network = load_network(path)
    assert network.make_graph().opset_import[0].version == 17
    np.testing.assert_allclose(run(network, x=frame)["y"], run_file(path, x=frame), atol=1e-5)


def test_names_the_opset_17_export_where_it_cannot_convert(tmp_path, caplog):
    path = single(tmp_path, lambda g, x: g.Split(x, axis=2, num_outputs=2, outputs=2)[0], (1, 4, 5, 6), opset=18)
    assert run(load_network(path), x=values(1, 4, 5, 6))["y"].shape == (1, 4, 3, 6)
    assert "opset=17" in caplog.text


def test_a_variable_size_comes_from_the_option_or_else_the_metadata(tmp_path):
    path = single(tmp_path, relu, ("batch", 3, "height", "width"), metadata={"imgsz": "[32, 64]"})
    assert load_network(path).inputs == {"x": (3, 32, 64)}
    assert load_network(path, (48, 16)).inputs == {"x": (3, 16, 48)}


@pytest.mark.parametrize(
    ("shape", "size", "phrase"),
    [
        ((1, 3, "height", "width"), None, "Set input_size"),
        ((1, 3, 32, 64), (32, 64), "fixed at 64x32"),
        ((1, "steps", 3), None, "Export it at one size"),
        ((1, 8), (32, 32), "no image"),
        ((1, 3, 10**6, 10**6), None, "too large"),
    ],
)
def test_refuses_sizes_that_cannot_be(tmp_path, shape, size, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        load_network(single(tmp_path, relu, shape), size)


def test_refuses_an_output_of_varying_size(tmp_path):
    path = single(tmp_path, lambda g, x: g.Compress(x, g.Reshape(g.Greater(x, 0.5), [-1])))
    with pytest.raises(TkdnnError, match="depends on the image"):
        load_network(path)


def test_names_a_custom_operator(tmp_path):
    with pytest.raises(TkdnnError, match=r"'DCNv20' \(DCNv2\) is no standard"):
        load_network(single(tmp_path, lambda g, x: g.DCNv2(x)))


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"<html>404", "half"])
def test_refuses_what_is_no_onnx_file(tmp_path, content):
    path = single(tmp_path, BATCHABLE["lenet"])
    path.write_bytes(path.read_bytes()[:900] if content == "half" else content)
    with pytest.raises(TkdnnError, match=r"net\.onnx.*download it again"):
        load_network(path)


def test_refuses_a_file_whose_names_are_damaged(tmp_path):
    path = single(tmp_path, relu)
    path.write_bytes(path.read_bytes().replace(b"Relu", b"Rel\xff"))
    with pytest.raises(TkdnnError, match="damaged"):
        load_network(path)


def test_external_weights_are_read_and_count_in_the_digest(tmp_path):
    path = single(tmp_path, BATCHABLE["lenet"], **EXTERNAL)
    frame = values(1, 4, 6, 6)
    network = load_network(path, cache_dir=tmp_path)
    np.testing.assert_allclose(run(network, x=frame)["y"], run_file(path, x=frame), atol=1e-5)

    weights = tmp_path / "weights.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert load_network(path, cache_dir=tmp_path).digest != network.digest
    weights.write_bytes(bytes(10))
    with pytest.raises(TkdnnError, match=r"weights\.data.*cut short"):
        load_network(path)
    weights.unlink()
    with pytest.raises(TkdnnError, match=r"weights\.data.*missing"):
        load_network(path, cache_dir=tmp_path)


@pytest.mark.parametrize("absolute", [False, True])
def test_external_weights_must_be_in_the_models_folder(tmp_path, absolute):
    model = onnx.load(single(tmp_path, BATCHABLE["lenet"], **EXTERNAL), load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(tmp_path / "weights.data") if absolute else "../weights.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(TkdnnError, match="outside its own folder"):
        load_network(tmp_path / "inner" / "net.onnx")


def test_a_warm_start_neither_parses_nor_runs_the_file(tmp_path):
    given = {"model": str(write_export(tmp_path, "yolov8")), "model_dir": str(tmp_path / "cache")}
    script = f"import sys; from tkdnn_ros.models.load import load_model; load_model({given}); print(*sys.modules)"

    def imports_onnx():
        modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
        return not {"onnx", "onnxruntime"}.isdisjoint(modules.split())

    assert [imports_onnx(), imports_onnx()] == [True, False]


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path):
    path = single(tmp_path, BATCHABLE["lenet"])
    cache = tmp_path / "cache"
    cold, warm = (load_network(path, cache_dir=cache) for _ in range(2))
    [saved] = cache.rglob("*.json")
    saved.write_text('{"inputs": 3')
    damaged = load_network(path, cache_dir=cache)
    shutil.rmtree(cache)
    cache.write_text("a file, where the folder should be")
    for network in (warm, damaged, load_network(path, cache_dir=cache)):
        assert (network.digest, network.inputs, network.make_graph()) == (cold.digest, cold.inputs, cold.make_graph())


def detect(path, name="yolov8", **options):
    with Detector(path, backend="cpu", model_dir=path.parent, **options) as detector:
        return detector.detect([scene(name, *SQUARES)[0]])[0]


def ending_in(path, make_output):
    """A copy of the export, in which more nodes follow its first output."""
    model = onnx.load(path)
    g = Graph()
    g.nodes += model.graph.node
    g.weights += model.graph.initializer
    model.graph.output[0].name = make_output(g, model.graph.output[0].name)
    model.graph.node.extend(g.nodes[len(model.graph.node) :])
    model.graph.initializer.extend(g.weights[len(model.graph.initializer) :])
    onnx.save(model, path.with_name("ended.onnx"))
    return path.with_name("ended.onnx")


def masked_nms(g, table):
    """As Ultralytics does it. Its threshold passes nothing, so only a cut before that finds the squares."""
    rows = g.Squeeze(g.Transpose(table, perm=[0, 2, 1]), [0])
    best = g.ReduceMax(g.Slice(rows, [4], [7], [1]), axes=[1], keepdims=0)
    sure = g.Squeeze(g.NonZero(g.Greater(best, 0.99)), [0])
    boxes = g.Gather(g.Slice(rows, [0], [4], [1]), sure)
    scores = g.Gather(best, sure)
    joined = g.Concat(boxes, g.Unsqueeze(scores, [1]), axis=1)
    kept = g.NonMaxSuppression(g.Unsqueeze(g.Slice(joined, [0], [4], [1]), [0]), g.Unsqueeze(scores, [0, 1]), [300])
    return g.Gather(joined, g.Gather(kept, 2, axis=1))


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_nms_is_cut_off(tmp_path, task):
    plain = write_export(tmp_path, "yolov8") if task == "detect" else toy_tasks.write_task(tmp_path, task)
    expected = detect(plain)
    found = detect(ending_in(plain, masked_nms))
    assert len(expected) == 2 and found.to_json() == expected.to_json()


def test_oriented_nms_which_has_no_operator_is_cut_off(tmp_path):
    def best_rows(g, table):
        rows = g.Transpose(table, perm=[0, 2, 1])
        _, order = g.TopK(g.ReduceMax(g.Slice(rows, [4], [7], [2]), axes=[2], keepdims=0), [1], axis=1, outputs=2)
        return g.Gather(rows, g.Squeeze(order, [0]), axis=1)

    plain = toy_tasks.write_task(tmp_path, "obb", metadata={**ULTRALYTICS, "task": "obb", "args": "{'nms': True}"})
    found = detect(ending_in(plain, best_rows))
    assert len(found) == 2 and found.to_json() == detect(toy_tasks.write_task(tmp_path, "obb")).to_json()


@pytest.mark.parametrize("name", ["yolov7", "yolox"])
def test_tensorrts_nms_plugin_is_cut_off(tmp_path, name):
    def plugin(g, table):
        scores = g.Mul(g.Slice(table, [4], [5], [2]), g.Slice(table, [5], [8], [2]))
        return g.EfficientNMS_TRT(g.Slice(table, [0], [4], [2]), scores)

    path = ending_in(write_export(tmp_path, name), plugin)
    found = detect(path, name, family=LAYOUTS[name].family, labels=tmp_path / f"{name}.names")
    assert_same_boxes(found, scene(name, *SQUARES)[1], pixels=0.2, score=0.005)


def quantised(data, folder, form):
    """YOLOv8n from onnxruntime's static quantiser, and a photograph with objects."""
    import_onnxruntime()
    from onnxruntime import quantization

    image = cv2.imread(str(coco_images()[0]))
    feeds = iter([{"images": cv2.dnn.blobFromImage(image, 1 / 255, (640, 640), swapRB=True)}])

    class OnePicture(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    path = folder / "int8.onnx"
    quantization.quantize_static(data / "tasks/yolov8n.onnx", path, OnePicture(), quantization.QuantFormat[form])
    return path, image


def test_a_static_quantisation_keeps_its_scores(data, tmp_path):
    path, image = quantised(data, tmp_path, "QDQ")
    results = []
    for model in (data / "tasks/yolov8n.onnx", path):
        with Detector(model, backend="cpu", model_dir=tmp_path) as detector:
            results += detector.detect([image])
    expected, found = results
    sure = expected[expected.score > 0.5]
    assert len(sure) > 1 and match_boxes(sure, found).missed == []


@pytest.mark.slow
def test_one_in_integer_operators_is_refused_with_the_cause(data, tmp_path):
    path, _ = quantised(data, tmp_path, "QOperator")
    with pytest.raises(TkdnnError, match="one scale for boxes and scores"):
        detect(path)


@pytest.mark.parametrize(("step", "score"), [(1 / 4, 0.88), (1 / 16, 0.875)])
def test_only_a_step_that_ruins_the_scores_is_taken_out(tmp_path, step, score):
    def rounded(g, table):
        boxes, scores = g.Split(table, [4, 3], axis=1, outputs=2)
        return g.Concat(boxes, g.DequantizeLinear(g.QuantizeLinear(scores, step), step), axis=1)

    found = detect(ending_in(write_export(tmp_path, "yolov8"), rounded))
    assert found.score.tolist() == pytest.approx([score] * 2, abs=0.002)
