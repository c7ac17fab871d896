"""An export with NMS inside, or with its scores quantised away, gives the boxes of the plain one."""

import cv2
import onnx
import pytest

from support import toy_tasks
from support.boxes import assert_same_boxes
from support.data import coco_images
from support.toy_onnx import LAYOUTS, ULTRALYTICS, Graph, scene, write_export
from tkdnn_ros import Detector, TkdnnError
from tkdnn_ros.perception.matching import match_boxes
from tkdnn_ros.system.onnx_runtime import import_onnxruntime

SQUARES = (("red", 1, 0), ("blue", 6, 3))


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
