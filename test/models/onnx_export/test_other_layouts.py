"""Exports that other tools have changed: each is read rightly, or refused with the cause."""

import cv2
import numpy as np
import onnx
import pytest

from support import toy_onnx
from support.boxes import assert_same_boxes
from support.toy_onnx import CXCYWH, SIDE, XYXY, Graph, Layout, _each_frame, _rows, _with_objectness
from tkdnn_ros import Detector, TkdnnError

_TO_CORNERS = [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]


def changed(source, folder, make_outputs):
    """The export with nodes added after its output, and without its metadata."""
    model, graph = onnx.load(source), Graph()
    outputs = make_outputs(graph, graph.Cast(model.graph.output[0].name, to=1))
    model.graph.node.extend([*graph.nodes, *(onnx.helper.make_node("Identity", [b], [a]) for a, b in outputs.items())])
    model.graph.initializer.extend(graph.weights)
    del model.graph.output[:], model.metadata_props[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in outputs)
    onnx.save(model, folder / "changed.onnx")
    return folder / "changed.onnx"


def deepstream(g, table, outputs):
    rows = g.Transpose(table, perm=[0, 2, 1])
    boxes, scores = g.Slice(rows, [0], [4], [2]), g.Slice(rows, [4], [84], [2])
    best, index = g.TopK(scores, [1], axis=2, outputs=2)
    classes = g.Cast(index, to=1)
    if outputs == 3:
        return {"boxes": boxes, "scores": best, "classes": classes}
    return {"output": g.Concat(g.MatMul(boxes, np.array(_TO_CORNERS, float)), best, classes, axis=2)}


def in_fractions(g, table):
    return g.Div(table, np.array([640.0] * 4 + [1] * 80)[:, None])


CHANGES = {
    "DeepStream, one output": ("yolov10", lambda g, table: deepstream(g, table, 1)),
    "DeepStream, three outputs": ("yolov8", lambda g, table: deepstream(g, table, 3)),
    "fractions": ("yolov8", lambda g, table: {"out": in_fractions(g, table)}),
    "transposed": ("yolov8", lambda g, table: {"out": g.Transpose(table, perm=[0, 2, 1])}),
}


@pytest.fixture(scope="module")
def street(data, tmp_path_factory):
    picture = cv2.VideoCapture(str(data / "video/vtest.avi")).read()[1]
    with Detector(data / "tasks/yolov8n.onnx", backend="cpu", model_dir=tmp_path_factory.mktemp("plain")) as plain:
        return picture, plain.detect([picture])[0]


@pytest.mark.parametrize(("family", "change"), CHANGES.values(), ids=CHANGES)
def test_a_changed_yolov8_gives_the_plain_exports_boxes(data, street, tmp_path, family, change):
    path, (picture, expected) = changed(data / "tasks/yolov8n.onnx", tmp_path, change), street
    with Detector(
        path, family=family, labels=data / "models/coco.names", backend="cpu", model_dir=tmp_path
    ) as detector:
        assert len(expected) > 3
        assert_same_boxes(detector.detect([picture])[0], expected, pixels=0.01, score=1e-5)


def best_class(g, maps, boxes):
    scores = g.Sigmoid(_rows(g, maps))
    columns = g.ReduceMax(scores, axes=[2]), g.Cast(g.ArgMax(scores, axis=2), to=1)
    return {"output": g.Concat(_each_frame(g, scores, boxes), *columns, axis=2)}


def load(folder, monkeypatch, family, outputs, **options):
    monkeypatch.setitem(toy_onnx.LAYOUTS, "odd", Layout(family, outputs, letterbox=True))
    return Detector(toy_onnx.write_export(folder, "odd"), family=family, backend="cpu", model_dir=folder, **options)


READ = {
    "v5 in fractions": ("yolov5", lambda g, maps: {"out": _with_objectness(g, maps, CXCYWH / SIDE)}),
    "v5 with corners": ("yolov5", lambda g, maps: {"out": _with_objectness(g, maps, XYXY)}),
    "DeepStream's v5": ("yolov5", lambda g, maps: best_class(g, maps, XYXY)),
    "DeepStream's v8, in fractions": ("yolov8", lambda g, maps: best_class(g, maps, XYXY / SIDE)),
    "transposed v8": ("yolov8", lambda g, maps: {"out": toy_onnx._boxes_then_scores(g, maps, CXCYWH)}),
}


@pytest.mark.parametrize(("family", "outputs"), READ.values(), ids=READ)
def test_another_layout_gives_the_known_boxes(tmp_path, monkeypatch, family, outputs):
    with load(tmp_path, monkeypatch, family, outputs) as detector:
        picture, expected = toy_onnx.scene("odd", ("red", 1, 0), ("blue", 6, 3))
        assert_same_boxes(detector.detect([picture])[0], expected)


def logits(g, maps):
    rows = _rows(g, maps)
    return {"out": g.Transpose(g.Concat(_each_frame(g, rows, CXCYWH), rows, axis=2), perm=[0, 2, 1])}


def scores_and(boxes):
    def outputs(g, maps):
        scores = g.Sigmoid(_rows(g, maps))
        return {"scores": scores, "boxes": _each_frame(g, scores, boxes)}

    return outputs


def every_row_is_sure(g, maps):
    return best_class(g, g.Add(maps, 30.0), np.tile([8.0, 8, 40, 40], (len(XYXY), 1)))


OFFSETS = np.random.default_rng(0).normal(0, 0.5, XYXY.shape)
REFUSED = {
    "logits": ("yolov8", logits, "scores run from -"),
    "offsets as corners": ("scores_boxes", scores_and(OFFSETS), "still offsets"),
    "centres as corners": ("scores_boxes", scores_and(CXCYWH), "negative size"),
    "cell offsets": (
        "yolov5",
        lambda g, maps: {"out": _with_objectness(g, maps, np.abs(OFFSETS) + 0.3)},
        "still offsets",
    ),
    "another scale": ("yolov5", lambda g, maps: {"out": _with_objectness(g, maps, CXCYWH * 255)}, "another scale"),
    "no NMS": ("yolov10", every_row_is_sure, "had no NMS"),
}


@pytest.mark.parametrize(("family", "outputs", "cause"), REFUSED.values(), ids=REFUSED)
def test_outputs_that_cannot_be_right_are_refused_each_time(tmp_path, monkeypatch, family, outputs, cause):
    for _ in range(2):
        with pytest.raises(TkdnnError, match=cause):
            load(tmp_path, monkeypatch, family, outputs)


def test_a_class_list_that_is_too_short_for_the_class_numbers_is_refused(tmp_path, monkeypatch):
    (tmp_path / "two.names").write_text("red\ngreen")

    def always_the_third(g, maps):
        return best_class(g, g.Add(maps, np.array([0.0, 0, 30])[:, None, None]), XYXY)

    with pytest.raises(TkdnnError, match="class number 2, but there are only 2 names"):
        load(tmp_path, monkeypatch, "yolov8", always_the_third, labels=tmp_path / "two.names")


def test_weights_come_through_a_link_only_where_the_model_is_linked_with_them(tmp_path):
    source, install = tmp_path / "src", tmp_path / "install"
    source.mkdir(), install.mkdir()
    model = toy_onnx.write_export(source, "yolov8", save_as_external_data=True, location="w.bin", size_threshold=512)
    for name in (model.name, "w.bin"):
        (install / name).symlink_to(source / name)
    options = {"backend": "cpu", "model_dir": tmp_path}
    with Detector(install / model.name, **options) as detector:
        picture, expected = toy_onnx.scene("yolov8", ("red", 1, 1))
        assert_same_boxes(detector.detect([picture])[0], expected)
    (source / "w.bin").rename(tmp_path / "secret.bin")
    (source / "w.bin").symlink_to(tmp_path / "secret.bin")
    for path in (model, install / model.name):  # its survey is cached by now
        with pytest.raises(TkdnnError, match="outside its own folder"):
            Detector(path, **options)
