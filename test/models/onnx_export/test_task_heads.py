"""How exports for masks, keypoints, oriented boxes, class maps and depth are recognised, described or refused."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from support import toy_tasks
from support.toy_onnx import INPUT, NAMES, ULTRALYTICS, scene, write_model_file
from support.toy_tasks import BOX_TASKS, FAR, NEAR, TASKS, class_logits, metres, write_dense, write_task
from tkdnn_ros import Detector, TkdnnError

WIDE, WIDE_SQUARES = scene("yolov8", ("red", 1, 0), ("green", 4, 2), ("blue", 6, 3))
STRETCHED, SQUARES = scene("rfdetr", ("red", 1, 0), ("green", 4, 2), ("blue", 6, 3))
SPOTS = ([8, 40, 56, 100], [48, 144, 208, 20])
"""The rows and columns of the stretched squares' centres, and of some background."""
NHWC = [0, 2, 3, 1]


def detect(path, image, lines="", **options):
    """With `lines`, through a model file that holds them, and states the input."""
    if lines:
        path = write_model_file(path, lines if "preprocess" in lines else f"{lines}\n{INPUT}")
    with Detector(path, backend="cpu", model_dir=path.parent, **options) as run:
        (found,) = run.detect([image])
    return found[np.argsort(found.class_id)]


@pytest.mark.parametrize("task", TASKS)
def test_without_metadata_the_task_is_asked_for(tmp_path, task):
    path = write_task(tmp_path, task, metadata={})
    with pytest.raises(TkdnnError, match=r"[Ss]et task"):
        detect(path, WIDE)
    found = detect(path, WIDE, "keypoints: [2, 3]" if task == "pose" else "", task=task)
    column = {"segment": "mask", "pose": "keypoints", "obb": "xywhr", "semantic": "class_map"}.get(task, task)
    assert len(getattr(found, column)) == (3 if task in BOX_TASKS else len(WIDE))
    assert not found.depth_is_metric


@pytest.mark.parametrize("task", ["pose", "obb"])
def test_a_family_does_not_make_extra_values_pass_for_classes(tmp_path, task):
    with pytest.raises(TkdnnError, match="For keypoints or oriented boxes, set task"):
        detect(write_task(tmp_path, task, metadata={}), WIDE, family="yolov8")


def test_keypoints_may_have_two_values_and_six_values_could_be_either(tmp_path):
    flat = detect(write_task(tmp_path, "pose", metadata={**ULTRALYTICS, "task": "pose", "kpt_shape": "[3, 2]"}), WIDE)
    assert flat.keypoints.shape == (3, 3, 3) and (flat.keypoints[..., 2] == 1).all()
    np.testing.assert_allclose(flat.keypoints[:, 0, :2], WIDE_SQUARES.xyxy[:, :2] + 16, atol=1e-3)
    with pytest.raises(TkdnnError, match="how many keypoints"):
        detect(write_task(tmp_path, "pose", metadata={}), WIDE, task="pose")


@pytest.mark.parametrize(("task", "layout"), [("segment", "raw"), ("segment", "yolov5"), ("pose", "end2end")])
def test_the_task_detect_gives_the_boxes_alone(tmp_path, task, layout):
    found = detect(write_task(tmp_path, task, layout), WIDE, task="detect")
    np.testing.assert_allclose(found.xyxy, WIDE_SQUARES.xyxy, atol=1e-3)
    assert found.mask is None and found.keypoints is None


def test_rfdetrs_masks_load_by_name_and_are_not_cut_to_their_boxes(tmp_path):
    path = toy_tasks.write_rfdetr_masks(tmp_path)
    expected = np.zeros((3, *STRETCHED.shape[:2]), bool)
    for mask, (x1, y1, x2, y2) in zip(expected, SQUARES.xyxy, strict=True):
        mask[y1:y2, x1 : x2 + 32] = True
    found = np.asarray(detect(path, STRETCHED).mask)
    assert (found <= expected).all() and (found.sum(axis=(1, 2)) > 0.98 * 64 * 16).all()  # the corners are rounded
    assert detect(path, STRETCHED, task="detect").mask is None


def best_class(g, maps):
    return g.Cast(g.ArgMax(class_logits(g, maps), axis=1, keepdims=0), to=TensorProto.FLOAT)


def like_shelfnet(g, maps):
    """The main head, and two that only help in training."""
    return {"aux16": g.Neg(class_logits(g, maps)), "main": class_logits(g, maps), "aux32": g.Relu(maps)}


@pytest.mark.parametrize(
    ("outputs", "lines", "confidence"),
    [
        (lambda g, maps: {"out": class_logits(g, maps)}, "", 225),
        (lambda g, maps: {"out": g.MaxPool(class_logits(g, maps), kernel_shape=[2, 2], strides=[2, 2])}, "", 225),
        (lambda g, maps: {"out": g.Transpose(class_logits(g, maps), perm=NHWC)}, "", 225),
        (lambda g, maps: {"out": g.Softmax(class_logits(g, maps), axis=1)}, "", 225),
        (lambda g, maps: {"out": best_class(g, maps)}, "", 0),
        (lambda g, maps: {"out": g.Unsqueeze(best_class(g, maps), [3])}, "output: {values: classes}", 0),
        (like_shelfnet, "output: main", 225),
    ],
    ids=["logits", "coarse", "nhwc", "probabilities", "classes", "nhwc classes", "several"],
)
def test_each_form_of_class_map_gives_the_same_classes(tmp_path, outputs, lines, confidence):
    """225 is the softmax of the logit 2 against the background's 0."""
    found = detect(write_dense(tmp_path, outputs), STRETCHED, f"task: semantic\n{lines}")
    assert found.class_map[SPOTS].tolist() == [1, 2, 3, 0]
    assert (0 if found.confidence is None else found.confidence[40, 144]) == confidence


def test_a_class_map_that_is_blank_on_noise_still_runs_in_batches(tmp_path):
    path = write_dense(tmp_path, lambda g, maps: {"out": best_class(g, maps)})
    with Detector(
        write_model_file(path, INPUT), task="semantic", backend="cpu", model_dir=tmp_path, max_batch=2
    ) as detector:
        blank, found = detector.detect([0 * STRETCHED, STRETCHED])
    assert found.timing.batch_size == 2
    assert found.class_map[SPOTS].tolist() == [1, 2, 3, 0] and not blank.class_map.any()


def test_an_nhwc_input_is_fed_as_such(tmp_path):
    path = write_dense(tmp_path, lambda g, maps: {"out": class_logits(g, maps)}, is_channels_last=True)
    assert detect(path, STRETCHED, "task: semantic").class_map[SPOTS].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("form", ["logits", "probabilities", "ultralytics"])
def test_one_class_stands_against_a_background(tmp_path, form):
    def outputs(g, maps):
        red = g.Slice(class_logits(g, maps), [1], [2], [1])
        if form == "ultralytics":
            return {"out": g.Cast(g.Greater(g.Squeeze(red, [1]), 0.0), to=TensorProto.FLOAT)}
        return {"out": red if form == "logits" else g.Sigmoid(red)}

    path = write_dense(tmp_path, outputs, names=["red"])
    if form == "ultralytics":
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"task": "semantic", "names": "{0: 'red'}"})
        onnx.save(model, path)
    found = detect(path, STRETCHED, "task: semantic\npreprocess: {resize: stretch, scale: 1/255}")
    assert found.labels == ("background", "red") and found.class_map[SPOTS].tolist() == [1, 0, 0, 0]
    assert found.confidence[8, 48] == 225


def like_monodepth2(g, maps):
    """Four scales of a sigmoid s, for which the depth is 1 / (0.01 + 9.99 s)."""
    finest = g.Div(g.Sub(g.Reciprocal(metres(g, maps)), 0.01), 9.99)
    return {f"disp{n}": g.AveragePool(finest, kernel_shape=[2**n] * 2, strides=[2**n] * 2) for n in (3, 2, 1, 0)}


@pytest.mark.parametrize(
    ("outputs", "output", "is_metric"),
    [
        (lambda g, maps: {"out": metres(g, maps)}, "", False),
        (lambda g, maps: {"out": g.Squeeze(metres(g, maps), [1])}, "{values: metres}", True),
        (lambda g, maps: {"out": g.Transpose(metres(g, maps), perm=NHWC)}, "{values: metres, layout: nhwc}", True),
        (lambda g, maps: {"out": g.Mul(metres(g, maps), 1000.0)}, "{values: metres, scale: 1/1000}", True),
        (lambda g, maps: {"out": g.Reciprocal(metres(g, maps))}, "{values: inverse}", False),
        (like_monodepth2, "{name: disp0, values: inverse_metres, scale: 9.99, offset: 0.01}", True),
    ],
    ids=["relative", "two axes", "nhwc", "millimetres", "inverse", "monodepth2"],
)
def test_each_form_of_depth_gives_the_same_distances(tmp_path, outputs, output, is_metric):
    found = detect(write_dense(tmp_path, outputs), STRETCHED, f"task: depth\noutput: {output}")
    np.testing.assert_allclose(found.depth[SPOTS], [NEAR] * 3 + [FAR], rtol=1e-3)
    assert found.depth_is_metric == is_metric


@pytest.mark.parametrize(
    ("lines", "phrase"),
    [
        ("task: semantic", "several outputs"),
        ("task: semantic\noutput: mian", "no output 'mian'.*main"),
        ("task: semantic\noutput: aux32", "a plane for each of its 4 classes"),
        ("task: semantic\noutput: {name: main, layout: nhwc}", "Check task, layout"),
        ("task: semantic\noutput: {name: main, values: metres}", "cannot be metres"),
        ("task: semantic\noutput: {name: main, values: classes}", "cannot hold the classes"),
        ("task: semantic\noutput: {name: main, values: probabilities}", "not from 0 to 1"),
        ("task: semantic\noutput: {name: main, scale: 2}", "are for depth"),
        ("task: semantic\noutput: main\nnms: iou", "nms has no meaning"),
        ("task: semantic\noutput: main\nkeypoints: [17, 3]", "keypoints has no meaning"),
        ("task: depth\noutput: main", "one plane of depth"),
        ("task: segment", "needs one table of boxes"),
        ("task: pose\nkeypoints: [17, 4]", "2 or 3 values"),
        ("task: semantics", "semantic"),
    ],
)
def test_a_model_file_that_does_not_fit_its_export_is_refused(tmp_path, lines, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        detect(write_dense(tmp_path, like_shelfnet), STRETCHED, lines)


def test_class_numbers_past_the_class_list_are_refused(tmp_path):
    with pytest.raises(TkdnnError, match="not all numbers of its 4 classes"):
        detect(write_dense(tmp_path, lambda g, maps: {"out": g.Add(best_class(g, maps), 4.0)}), WIDE, task="semantic")


@pytest.mark.parametrize(
    ("task", "metadata", "lines", "phrase"),
    [
        ("segment", None, "task: pose", "says that its task is segment"),
        ("obb", None, "task: detect", "says that its task is obb"),
        ("obb", None, "preprocess: {resize: stretch}", "need a letterbox"),
        ("obb", {**ULTRALYTICS, "task": "classify"}, "", "its task is classify"),
        ("pose", None, "keypoints: [17, 3]", "a row has 58 values"),
        ("pose", None, "output: output0", "output has no meaning"),
        ("segment", NAMES, "family: yolox", "only a YOLO"),
        ("depth", None, "output: {scale: -1}", "negative depth"),
    ],
)
def test_what_contradicts_an_export_is_refused(tmp_path, task, metadata, lines, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        detect(write_task(tmp_path, task, metadata=metadata), WIDE, lines)
