"""A second model, which looks at each box: `embed` and `classify`."""

from dataclasses import replace

import cv2
import numpy as np
import onnxruntime
import pytest

from support.toy import LABELS
from support.toy_crops import CLASSIFIER, PURE, write_classifier, write_colours, write_embedder
from support.toy_onnx import INPUT, Graph, scene, write_export, write_model_file
from tkdnn_ros.backends.cpu import CpuRunner, preprocess_frame
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.head import read_vectors
from tkdnn_ros.models.load import load_crop_model, load_model
from tkdnn_ros.options import Options
from tkdnn_ros.precision.lower import write_calibration
from tkdnn_ros.system.files import photographs_dir
from tkdnn_ros.tools.agreement import vector_agreement
from tkdnn_ros.tools.calibrate import DEFAULT_GOAL
from tkdnn_ros.tools.calibrate.workflow import calibrate
from tkdnn_ros.tools.samples import cut_boxes, generated_frames
from tkdnn_ros.tools.verify.matrix import Request, _Subject

NAMED = f"task: classify\nlabels: [red, green, blue]\n{INPUT}"


def load(path, task, **detector):
    return load_crop_model(path, task, Options(**{"backend": "cpu", "precision": "fp32", **detector}), max_batch=4)


def vectors(model, options, images):
    inputs = np.stack([preprocess_frame(Frame.from_array(image), model.preprocess) for image in images])
    return read_vectors(CpuRunner(model.network, options).run({model.input_name: inputs}), model.head)


RED, BLUE = (np.full((20, 10, 3), colour, np.uint8) for colour in [(0, 0, 255), (255, 0, 0)])


@pytest.mark.parametrize(
    ("ending", "lines", "metadata", "expected"),
    [
        ("softmax", "", CLASSIFIER, PURE),
        ("softmax", NAMED, None, PURE),
        ("logits", NAMED, None, PURE),
        ("planes", NAMED, None, PURE),
        ("sigmoid", f"{NAMED}\noutput: {{values: probabilities}}", None, 1 / (1 + np.exp([-3, 1, 1]))),
    ],
)
def test_a_classifier_gives_probabilities_in_a_batch(tmp_path, ending, lines, metadata, expected):
    model, options = load(write_colours(tmp_path, ending, lines, metadata), "classify")
    assert model.labels == tuple(LABELS)
    assert model.network.batchable
    assert vectors(model, options, [RED, BLUE]) == pytest.approx(np.array([expected, expected[::-1]]), abs=1e-5)


def test_a_classifier_that_is_sure_of_noise_still_batches(tmp_path):
    assert load(write_colours(tmp_path, "sure", NAMED), "classify")[0].network.batchable


def test_ultralytics_classifier_gets_the_centre_of_a_box(tmp_path):
    preprocess = load(write_colours(tmp_path, "softmax", metadata=CLASSIFIER), "classify")[0].preprocess
    assert preprocess.region(100, 50, 40, 120) == (100, 90, 40, 40)
    assert preprocess.region(100, 50, 120, 40) == (140, 50, 40, 40)
    assert load(write_colours(tmp_path, lines=NAMED), "classify")[0].preprocess.region(100, 50, 40, 120) == (
        100,
        50,
        40,
        120,
    )


def test_an_embedding_has_length_one(tmp_path):
    model, options = load(write_embedder(tmp_path), None)
    assert vectors(model, options, [RED]) == pytest.approx(np.repeat([[1, -1, -1]], 4, axis=1) / 12**0.5, abs=1e-5)


def test_a_vector_that_is_not_finite_becomes_zeros(tmp_path):
    head = load(write_colours(tmp_path, lines=f"task: embed\n{INPUT}"), "embed")[0].head
    raw = np.array([[3, 4, 0], [np.nan, 1, 1], [np.inf, 1, 1], [0, 0, 0]], np.float32)
    assert read_vectors({"output0": raw}, head) == pytest.approx(np.array([[0.6, 0.8, 0], *[[0, 0, 0]] * 3]))


def test_osnet_gives_the_embeddings_of_onnxruntime(data):
    images = [cv2.imread(str(path)) for path in sorted(photographs_dir().glob("*.jpg"))]
    resized = np.stack([cv2.resize(image, (128, 256))[..., ::-1] for image in images])
    inputs = ((resized / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    session = onnxruntime.InferenceSession(data / "reid/osnet_x0_25.onnx")
    [expected] = session.run(None, {"input": inputs.astype(np.float32)})
    model, options = load(data / "reid/osnet_x0_25.yaml", "embed")
    assert model.network.batchable
    assert vectors(model, options, images) == pytest.approx(
        expected / np.linalg.norm(expected, axis=1, keepdims=True), abs=1e-5
    )


@pytest.mark.parametrize(
    ("task", "ending", "lines", "metadata", "phrase"),
    [
        ("embed", "softmax", "", CLASSIFIER, "reid_model needs .* embed, but this one's is classify. .* as classifier"),
        ("classify", "logits", f"task: embed\n{INPUT}", None, "this one's is embed. Give it as reid_model"),
        ("embed", "logits", "", None, "names none. Give a model file with `task` and"),
        ("embed", "logits", "task: embed", None, "does not say how its input is made"),
        ("embed", "softmax", f"task: embed\n{INPUT}", None, "holds probabilities"),
        ("embed", "table", f"task: embed\n{INPUT}", None, r"one row .* is \[2, 3\]"),
        ("embed", "logits", f"task: embed\nlabels: [a]\n{INPUT}", None, "an embedding has no classes"),
        ("embed", "logits", f"task: embed\nnms: iou\n{INPUT}", None, "nms has no meaning"),
        ("classify", "logits", f"task: classify\n{INPUT}", None, "does not name its classes"),
        ("classify", "softmax", "labels: [a, b]", CLASSIFIER, "3 classes, but there are 2 names"),
        ("classify", "sigmoid", NAMED, None, "set `values` to logits or probabilities"),
        ("classify", "softmax", f"{NAMED}\noutput: {{values: logits}}", None, "set `values` to probabilities"),
        ("classify", "logits", f"{NAMED}\noutput: {{scale: 2}}", None, "scale under output has no meaning"),
    ],
)
def test_a_wrong_task_shape_or_class_list_is_refused(tmp_path, task, ending, lines, metadata, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        load(write_colours(tmp_path, ending, lines, metadata), task)


def test_a_detector_is_no_second_model(tmp_path):
    with pytest.raises(TkdnnError, match=r"this one's is detect. Give it as model"):
        load(write_export(tmp_path, "yolov8"), "embed")


def test_a_second_model_is_no_detector(tmp_path):
    with pytest.raises(TkdnnError, match=r"finds no boxes .* Give it as reid_model"):
        load_model({"model": write_colours(tmp_path, lines=f"task: embed\n{INPUT}")})
    path = write_model_file(write_export(tmp_path, "yolov8"), "preprocess: {resize: centre_crop}")
    with pytest.raises(TkdnnError, match="centre_crop would hide"):
        load_model({"model": path})


def test_calibration_measures_the_distance_between_vectors_and_verify_holds_to_it(tmp_path):
    path = write_embedder(tmp_path)
    crops = generated_frames(6)
    result = calibrate(*load(path, "embed"), crops, DEFAULT_GOAL)
    assert result.agreement.measure == "embedding_match" and 0 < result.agreement.loss < 0.02

    def verified(calibration):
        write_calibration(tmp_path / "scales.json", calibration)
        request = Request({"backend": "cpu", "calibration": tmp_path / "scales.json"}, ["int8"], [2], crops)
        return _Subject(str(path), request).verify("int8")[0]  # `verify` would start a process

    sound = verified(result.calibration)
    assert sound.status == "pass" and sound.to_json()["vectors"]["embedding_match"] > 0.98
    clipped = {name: scale / 4 for name, scale in result.calibration.scales.items()}
    assert "vectors: embedding match is" in verified(replace(result.calibration, scales=clipped)).reason


@pytest.mark.parametrize(("side", "kept"), [(3, 0), (7, 1)])
def test_a_wide_first_convolution_stays_in_float(tmp_path, side, kept):
    g = Graph()
    stem = g.Conv(g.input("images", [1, 3, 16, 16]), np.ones((3, 3, side, side)))
    same = np.eye(3)[:, :, None, None]
    features = g.GlobalAveragePool(g.Conv(g.Conv(stem, same), same))
    path = write_model_file(g.save(tmp_path / "stem.onnx", {"features": features}), f"task: embed\n{INPUT}")
    result = calibrate(*load(path, "embed"), generated_frames(2), DEFAULT_GOAL)
    assert result.calibration.float_layers == (stem,) * kept


def test_vectors_cost_half_their_distance(tmp_path):
    embedder = load(write_colours(tmp_path, lines=f"task: embed\n{INPUT}"), "embed")[0].head
    classifier = load(write_classifier(tmp_path), "classify")[0].head
    pair = [{"output0": np.float32(values)} for values in ([1, 0, 0], [0.6, 0.4, 0])]
    assert vector_agreement([pair], classifier).loss == pytest.approx(0.4)
    assert vector_agreement([pair], embedder).loss == pytest.approx(np.sin(np.arctan2(0.4, 0.6) / 2))


def test_boxes_are_cut_from_a_turned_frame_upright(tmp_path):
    image, squares = scene("rfdetr", ("red", 1, 2))
    frame = Frame.from_array(np.ascontiguousarray(np.rot90(image)))
    [crop] = cut_boxes([frame], write_export(tmp_path, "rfdetr"), {"rotate": 90, "labels": "the second model's"})
    left, top, right, bottom = squares.xyxy[0].astype(int)
    np.testing.assert_array_equal(crop.to_bgr(), image[top:bottom, left:right])


@pytest.mark.parametrize(
    ("detector", "lines", "precision"),
    [
        ("fp32", "", "fp32"),
        ("int8", "", "fp16"),
        ("int8", "calibration: net.json", "int8"),
        ("fp16", "defaults: {precision: fp32}", "fp32"),
    ],
)
def test_it_takes_the_detectors_precision_where_it_can(tmp_path, detector, lines, precision):
    path = write_colours(tmp_path, lines=f"{NAMED}\n{lines}")
    _, options = load(path, "classify", precision=detector, calibration=tmp_path / "detector.json", device=1)
    assert (options.precision, options.device, options.max_batch) == (precision, 1, 4)
    assert options.calibration == (tmp_path / "net.json" if "calibration" in lines else None)
