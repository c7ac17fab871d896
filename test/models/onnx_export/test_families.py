"""Each family's layout, from images to boxes."""

import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

from support import toy_onnx
from support.boxes import assert_same_boxes
from support.cli import flags, tkdnn
from support.data import REPOSITORY, coco_ap, coco_images
from support.toy import LABELS
from support.toy_onnx import (
    BEST,
    CXCYWH,
    IMAGENET,
    LAYOUTS,
    SIDE,
    XYXY,
    Graph,
    Layout,
    _each_frame,
    _rows,
    _with_objectness,
    scene,
    write_export,
)
from tkdnn_ros import Detections, Detector, TkdnnError

SCENES = [[("red", 1, 0), ("blue", 6, 3)], [], [("green", 0, 2), ("green", 3, 2), ("red", 7, 1)]]


def assert_finds_the_squares(path, name, score=0.005, **options):
    images, expected = zip(*(scene(name, *squares) for squares in SCENES), strict=True)
    with Detector(path, model_dir=path.parent, **options) as detector:
        assert detector.labels == LABELS
        for found, wanted in zip(detector.detect(images), expected, strict=True):
            assert_same_boxes(found, wanted, pixels=0.2, score=score)
        return detector.model


@pytest.mark.parametrize("name", LAYOUTS)
def test_finds_the_squares_in_one_batch(tmp_path, name):
    path = write_export(tmp_path, name)
    model = assert_finds_the_squares(path, name, family=LAYOUTS[name].family, backend="cpu", max_batch=3)
    assert model.network.batchable


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if layout.metadata])
def test_metadata_gives_the_family_and_the_labels(tmp_path, name):
    assert_finds_the_squares(write_export(tmp_path, name), name, backend="cpu")


@pytest.mark.parametrize("first", ["BACKGROUND", "__background__"])
def test_a_class_list_may_start_with_the_background(tmp_path, first):
    path = write_export(tmp_path, "scores_boxes")
    path.with_suffix(".names").write_text("\n".join([first, *LABELS]))
    assert_finds_the_squares(path, "scores_boxes", family="scores_boxes", backend="cpu")


def test_scores_have_no_background_where_each_channel_is_named(tmp_path):
    path = write_export(tmp_path, "scores_boxes")
    path.with_suffix(".names").write_text("\n".join(["black", *LABELS]))
    with Detector(path, family="scores_boxes", backend="cpu", model_dir=tmp_path) as detector:
        [found] = detector.detect([scene("scores_boxes", ("red", 1, 1))[0]])
    assert sorted(found.class_name) == ["black"] * 63 + ["red"]


def test_centernet_takes_an_old_opset(tmp_path):
    path = write_export(tmp_path, "centernet", opset=9)
    assert_finds_the_squares(path, "centernet", family="centernet", backend="cpu")


def test_outputs_that_the_head_does_not_read_are_not_computed(tmp_path):
    model = assert_finds_the_squares(write_export(tmp_path, "yolov7"), "yolov7", family="yolov7", backend="cpu")
    graph = model.network.make_graph().graph
    assert [output.name for output in graph.output] == ["output"]
    assert "Unsqueeze" not in {node.op_type for node in graph.node}


@pytest.mark.parametrize(("last", "expected"), [(1.0, {"dog": 0.75}), (0.5, {"cat": 0.75, "dog": 0.5})])
def test_tells_rt_detrs_layouts_apart_with_two_classes(tmp_path, last, expected):
    """Both have six columns then: a score and a class, or two scores."""
    g = Graph()
    nothing = g.Reshape(g.Mul(g.ReduceMax(g.input("images", [1, 1, 32, 32])), 0.0), [1, 1, 1])
    metadata = {"task": "detect", "head": "RTDETRDecoder", "names": "{0: 'cat', 1: 'dog'}"}
    path = g.save(tmp_path / "two.onnx", {"output0": g.Add(nothing, [[[0.5, 0.5, 0.2, 0.4, 0.75, last]]])}, metadata)
    with Detector(path, backend="cpu", model_dir=tmp_path) as detector:
        [found] = detector.detect([np.zeros((100, 200), np.uint8)])
    assert dict(zip(found.class_name, found.score, strict=True)) == expected
    np.testing.assert_allclose(found.xyxy[0], [80, 30, 120, 70], atol=1e-3)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8", "yolov10", "rtdetr_newer", "rtdetr_authors", "centernet"])
def test_passes_verify_in_fp16(tmp_path, gpu_options, name):
    path = write_export(tmp_path, name)
    options = {**gpu_options, "family": LAYOUTS[name].family}
    # More squares than a ranked head keeps, each of another brightness, so that no tie decides which those are.
    random = np.random.default_rng(0)
    image = sum(
        (scene(name, (random.choice(LABELS), cell % 8, cell // 8))[0] * (1 - rank / 100)).astype(np.uint8)
        for rank, cell in enumerate(random.permutation(32)[: BEST + 4])
    )
    cv2.imwrite(str(tmp_path / "squares.png"), image)
    arguments = ("--precision=fp16", "--batch=1", "--images", tmp_path / "squares.png", f"--model-dir={tmp_path}")
    result = tkdnn("verify", path, *arguments, *flags(options))
    print(result.stdout)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
    assert_finds_the_squares(path, name, score=0.01, **options)


# RF-DETR, D-FINE, DEIM and DEIMv2: their inputs, their class slots, and what is refused.


COCO = REPOSITORY / "config" / "models" / "coco.names"


def detect(path, images, **options):
    with Detector(path, backend="cpu", model_dir=path.parent, **options) as detector:
        return detector.detect(images)


def assert_finds_squares(path, name, **options):
    image, expected = scene(name, ("red", 1, 0), ("blue", 6, 3))
    assert_same_boxes(detect(path, [image], **options)[0], expected, pixels=0.2, score=0.005)


def with_output(monkeypatch, folder, name, extra):
    layout = LAYOUTS[name]
    more = replace(layout, outputs=lambda g, maps: {**layout.outputs(g, maps), extra: g.Relu(maps)})
    monkeypatch.setitem(LAYOUTS, name, more)
    return write_export(folder, name)


def rfdetr_sure_of(folder, slots, sure):
    """An RF-DETR that gives a box for each of the `sure` slots."""
    g = Graph()
    nothing = g.Reshape(g.Mul(g.ReduceMax(g.input("input", [1, 3, 32, 32])), 0.0), [1, 1, 1])
    logits = np.where(np.arange(slots) == np.array(sure)[:, None], 3.0, -9.0)
    boxes = np.tile([0.5, 0.5, 0.2, 0.4], (len(sure), 1))
    return g.save(folder / "rf.onnx", {"dets": g.Add(nothing, boxes), "labels": g.Add(nothing, logits)})


def test_trained_deimv2_reproduces_the_references_boxes_and_ap(data, tmp_path):
    reference = json.loads((data / "tasks" / "reference" / "deimv2_atto.json").read_text())
    options = {"family": "deimv2_atto", "labels": COCO, "threshold": 0.001, "max_batch": 4, "model_dir": tmp_path}
    with Detector(data / "tasks" / "deimv2_atto.onnx", backend="cpu", **options) as detector:
        results = {path.name: boxes for path, boxes in detector.stream(coco_images(), lambda p: cv2.imread(str(p)))}
        labels = detector.labels
    assert coco_ap(results.values()) == pytest.approx(reference["coco"]["box"]["AP"], abs=0.002)
    for name, boxes in reference["samples"].items():
        xyxy, score, label = ([box[key] for box in boxes] for key in ("xyxy", "score", "label"))
        expected = Detections(np.array(xyxy), np.array(score), np.array(list(map(labels.index, label))), labels)
        assert_same_boxes(results[name][results[name].score > 0.4], expected, pixels=0.1, score=0.001)


@pytest.mark.parametrize(
    ("family", "normalisation"),
    [(name, {}) for name in ("D-FINE", "deim", "deimv2_atto", "deimv2_femto", "deimv2_pico", "DEIMv2-N")]
    + [(f"deimv2_{size}", IMAGENET) for size in "smlx"],
)
def test_each_size_gets_its_own_input(tmp_path, monkeypatch, family, normalisation):
    monkeypatch.setitem(LAYOUTS, "sized", replace(LAYOUTS["rtdetr_authors"], **normalisation))
    assert_finds_squares(write_export(tmp_path, "sized"), "sized", family=family)


def test_deimv2_is_asked_for_its_size(tmp_path):
    with pytest.raises(TkdnnError, match=r"needs its size.*deimv2_atto, .*deimv2_x"):
        detect(write_export(tmp_path, "rtdetr_authors"), [], family="DEIMv2")


def test_rfdetr_is_known_by_the_names_of_its_outputs(tmp_path, caplog):
    assert_finds_squares(write_export(tmp_path, "rfdetr"), "rfdetr")
    assert not caplog.text


def test_the_same_shapes_under_other_names_are_not_taken_for_rfdetr(tmp_path):
    with pytest.raises(TkdnnError, match="does not say its family"):
        detect(write_export(tmp_path, "detr"), [])


def test_rfdetr_runs_as_another_family_only_with_its_input_stated(tmp_path):
    (tmp_path / "rf.names").write_text("a\nb\n")
    path = rfdetr_sure_of(tmp_path, 2, [0])
    with pytest.raises(TkdnnError, match="has RF-DETR's outputs, but family is rtdetr"):
        detect(path, [], family="rtdetr")
    detect(toy_onnx.write_model_file(path, toy_onnx.INPUT), [], family="rtdetr")


@pytest.mark.parametrize(
    ("slots", "names", "sure", "expected"),
    [
        (91, None, [0, 1, 12, 13, 90], ["person", "stop sign", "toothbrush"]),
        (91, range(90), [0, 12, 90], ["0", "12"]),
        (81, None, [0, 79, 80], ["person", "toothbrush"]),
        (3, "abc", [0, 2], ["a", "c"]),
    ],
)
def test_rfdetrs_slots_follow_the_class_list(tmp_path, slots, names, sure, expected):
    (tmp_path / "rf.names").write_text("\n".join(map(str, names)) if names else COCO.read_text())
    [found] = detect(rfdetr_sure_of(tmp_path, slots, sure), [np.zeros((100, 200), np.uint8)])
    assert sorted(found.class_name) == expected
    np.testing.assert_allclose(found.xyxy[0], [80, 30, 120, 70], atol=1e-3)


def test_rfdetr_refuses_a_class_list_of_another_length(tmp_path):
    with pytest.raises(TkdnnError, match="as rfdetr it has 4 classes, but there are 80 names"):
        detect(rfdetr_sure_of(tmp_path, 5, [0]), [], labels=COCO)


@pytest.mark.parametrize(
    ("name", "extra", "family", "phrase"),
    [("rfdetr", "keypoints", "rfdetr", "keypoints is of no"), ("rtdetr_authors", "masks", "dfine", "masks is of no")],
)
def test_other_tasks_are_refused_by_name(tmp_path, monkeypatch, name, extra, family, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        detect(with_output(monkeypatch, tmp_path, name, extra), [], family=family)


# Exports that other tools have changed: each is read rightly, or refused with the cause.


_TO_CORNERS = [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]


def changed(source, folder, make_outputs):
    """The export with nodes added after its output, and without its metadata."""
    model = onnx.load(source)
    graph = Graph()
    outputs = make_outputs(graph, graph.Cast(model.graph.output[0].name, to=1))
    model.graph.node.extend([*graph.nodes, *(onnx.helper.make_node("Identity", [b], [a]) for a, b in outputs.items())])
    model.graph.initializer.extend(graph.weights)
    del model.graph.output[:], model.metadata_props[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in outputs)
    onnx.save(model, folder / "changed.onnx")
    return folder / "changed.onnx"


def deepstream(g, table, outputs):
    rows = g.Transpose(table, perm=[0, 2, 1])
    boxes = g.Slice(rows, [0], [4], [2])
    scores = g.Slice(rows, [4], [84], [2])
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
    image = cv2.VideoCapture(str(data / "video/vtest.avi")).read()[1]
    with Detector(data / "tasks/yolov8n.onnx", backend="cpu", model_dir=tmp_path_factory.mktemp("plain")) as plain:
        return image, plain.detect([image])[0]


@pytest.mark.parametrize(("family", "change"), CHANGES.values(), ids=CHANGES)
def test_a_changed_yolov8_gives_the_plain_exports_boxes(data, street, tmp_path, family, change):
    path = changed(data / "tasks/yolov8n.onnx", tmp_path, change)
    image, expected = street
    with Detector(
        path, family=family, labels=data / "models/coco.names", backend="cpu", model_dir=tmp_path
    ) as detector:
        assert len(expected) > 3
        assert_same_boxes(detector.detect([image])[0], expected, pixels=0.01, score=1e-5)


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
        image, expected = toy_onnx.scene("odd", ("red", 1, 0), ("blue", 6, 3))
        assert_same_boxes(detector.detect([image])[0], expected)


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
    source = tmp_path / "src"
    install = tmp_path / "install"
    source.mkdir(), install.mkdir()
    model = toy_onnx.write_export(source, "yolov8", save_as_external_data=True, location="w.bin", size_threshold=512)
    for name in (model.name, "w.bin"):
        (install / name).symlink_to(source / name)
    options = {"backend": "cpu", "model_dir": tmp_path}
    with Detector(install / model.name, **options) as detector:
        image, expected = toy_onnx.scene("yolov8", ("red", 1, 1))
        assert_same_boxes(detector.detect([image])[0], expected)
    (source / "w.bin").rename(tmp_path / "secret.bin")
    (source / "w.bin").symlink_to(tmp_path / "secret.bin")
    for path in (model, install / model.name):  # its survey is cached by now
        with pytest.raises(TkdnnError, match="outside its own folder"):
            Detector(path, **options)
