"""A second model from Python, on both backends. The oracle is OpenCV's resize and plain arithmetic, or onnxruntime."""

import inspect
import re
import textwrap

import cv2
import numpy as np
import pytest

import tkdnn_ros
from support import toy, toy_crops, toy_tasks
from support.toy_onnx import Graph
from tkdnn_ros import Attribute, CropModel, Detector, Frame, StreamTracker, TkdnnError
from tkdnn_ros.errors import ClosedError

NOISE = cv2.resize(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8), (320, 240))
TURNS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


@pytest.fixture(scope="module", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def backend(request, gpu_options):
    return gpu_options if request.param == "tensorrt" else {"backend": "cpu"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    return {"reid_model": toy_crops.write_embedder(folder), "classifier": toy_crops.write_classifier(folder)}


@pytest.fixture(scope="module")
def detector(toy_model, files, backend):
    with Detector(toy_model, max_batch=2, reid_classes="red", **files, **backend) as opened:
        yield opened


def stripes(bgr):
    rgb = cv2.resize(bgr, (16, 32))[..., ::-1] / 255
    means = 2 * rgb.reshape(toy_crops.STRIPES, -1, 3).mean(axis=1).T.ravel() - 1
    return means / np.linalg.norm(means)


def random_boxes(count, width=320, height=240):
    random = np.random.default_rng(count)
    starts = random.integers(0, (width - 20, height - 20), (count, 2))
    return np.hstack([starts, np.minimum(starts + random.integers(2, 150, (count, 2)), (width, height))])


@pytest.mark.parametrize("count", [0, 1, 5, 17, 150])
def test_any_number_of_boxes_are_embedded_in_order(detector, count):
    boxes = random_boxes(count)
    expected = [stripes(NOISE[top:bottom, left:right]) for left, top, right, bottom in boxes]
    np.testing.assert_allclose(detector.reid.embed(NOISE, boxes), np.reshape(expected, (count, 12)), atol=0.02)


@pytest.mark.parametrize("rotate", TURNS)
def test_a_crop_is_turned_upright(detector, rotate):
    expected = stripes(cv2.rotate(NOISE[30:90, 40:200], TURNS[rotate]))
    np.testing.assert_allclose(detector.reid.embed(NOISE, [[40, 30, 200, 90]], rotate), [expected], atol=0.02)


def test_a_box_is_clipped_to_the_image_and_has_at_least_a_pixel(detector):
    found = detector.reid.embed(NOISE, [[-30, 200.4, 50.6, 900], [320, 240, 320, 240]])
    np.testing.assert_allclose(found, [stripes(NOISE[200:, :51]), stripes(NOISE[-1:, -1:].repeat(2, 1))], atol=0.02)


def test_a_frame_in_a_cameras_own_encoding_gives_the_crops_of_its_colours(detector):
    frame = Frame.from_buffer(NOISE[..., 1:].tobytes(), 320, 240, 640, "yuyv")
    boxes = random_boxes(3)
    np.testing.assert_array_equal(detector.reid.embed(frame, boxes), detector.reid.embed(frame.to_bgr(), boxes))


@pytest.mark.parametrize("rotate", [0, 90])
def test_an_ultralytics_classifier_sees_the_central_square(detector, rotate):
    image = np.full((40, 200, 3), toy.BGR["blue"], np.uint8)
    image[:, 80:120] = toy.BGR["red"]
    assert detector.classifier.labels == toy.LABELS
    found = detector.classifier.classify(image, [[0, 0, 200, 40]], rotate)
    np.testing.assert_allclose(found, [toy_crops.PURE], atol=0.005)


def test_detect_gives_each_box_its_attribute_though_later_batches_have_run(detector):
    images = [toy.picture((toy.LABELS[number % 3], number % 8, 2)) for number in range(11)]
    pending = [detector.submit([image, image[::-1].copy()]) for image in images]
    for image in images:
        image[:] = 0  # the caller's memory is free once `submit` returns
    for number, each in enumerate(pending):
        expected = Attribute(toy.LABELS[number % 3], pytest.approx(toy_crops.PURE[0], abs=0.005))
        assert [found.attribute.tolist() for found in each.result()] == [[expected]] * 2


def test_turned_and_tiled_frames_in_pinned_memory_have_attributes(detector):
    buffer = detector.pinned_buffer(240, 320, 3)
    buffer[:] = toy.picture(("red", 1, 1), ("blue", 6, 5))
    detector.update(rotate=90, tiles="1x2")
    try:
        (found,) = detector.detect([buffer])
    finally:
        detector.update(rotate=0, tiles="1x1")
    assert {"red", "blue"} == set(found.class_name)
    assert [box["attribute"]["class_name"] for box in found.to_json()] == found.class_name


def test_only_the_classifier_classes_are_classified(toy_model, files):
    with Detector(toy_model, backend="cpu", classifier=files["classifier"], classifier_classes="blue") as detector:
        found, empty = detector.detect([toy.picture(("red", 1, 1), ("blue", 6, 5)), toy.picture()])
    attributes = {box["class_name"]: box["attribute"] for box in found.to_json()}
    assert attributes == {"red": None, "blue": {"class_name": "blue", "score": round(toy_crops.PURE[0], 5)}}
    assert empty.to_json() == []
    with pytest.raises(ClosedError):
        detector.classifier.classify(NOISE, [[0, 0, 9, 9]])


def test_osnet_gives_what_onnxruntime_does(data, backend, tmp_path):
    import onnxruntime

    image = cv2.VideoCapture(str(data / "video" / "vtest.avi")).read()[1]
    boxes = random_boxes(6, *image.shape[1::-1])
    session = onnxruntime.InferenceSession(data / "reid" / "osnet_x0_25.onnx", providers=["CPUExecutionProvider"])
    (given,) = session.get_inputs()
    rgb = np.stack([cv2.resize(image[y0:y1, x0:x1, ::-1], (128, 256)) for x0, y0, x1, y1 in boxes])
    inputs = ((rgb / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(0, 3, 1, 2).astype(np.float32)
    size = given.shape[0] if isinstance(given.shape[0], int) else 1
    expected = np.array([session.run(None, {given.name: each[None].repeat(size, 0)})[0][0] for each in inputs[:2]])
    with CropModel(data / "reid" / "osnet_x0_25.yaml", max_batch=4, model_dir=tmp_path, **backend) as osnet:
        found = osnet.embed(image, boxes)
    assert ((found[:2] * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)).min() > 0.999


@pytest.mark.parametrize(
    ("boxes", "phrase"),
    [
        ([1, 2, 3, 4], "shape"),
        ([["a"] * 4], "no table of numbers"),
        ([[0, 0, np.nan, 9]], "no box in the 320x240 image"),
        ([[0, 0, np.inf, 9]], "no box"),
        ([[50, 50, 20, 90]], "no box"),
        ([[400, 0, 450, 90]], "no box"),
    ],
)
def test_bad_boxes_are_refused(detector, boxes, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        detector.reid.embed(NOISE, boxes)


def test_a_model_is_refused_for_the_other_task(detector):
    with pytest.raises(TkdnnError, match="is embed, so it cannot classify"):
        detector.reid.classify(NOISE, [[0, 0, 9, 9]])


def test_a_wrong_second_model_or_class_is_refused_with_the_cause(toy_model, files):
    embedder, classifier = files.values()
    cases = [
        ({"reid_model": classifier, "reid_classes": "red"}, "this one's is classify. Give it as classifier"),
        ({"classifier": embedder}, "this one's is embed. Give it as reid_model"),
        ({"classifier": toy_model}, "classifier needs a model whose task is classify"),
        ({"reid_model": embedder}, "reid_classes: toy has no class 'person'"),
        ({"classifier": classifier, "classifier_classes": "gren"}, "classifier_classes: toy has no class.*green"),
    ]
    for options, phrase in cases:
        with pytest.raises(TkdnnError, match=phrase):
            Detector(toy_model, backend="cpu", **options)


def test_a_model_with_no_boxes_takes_no_second_model(files, tmp_path):
    with pytest.raises(TkdnnError, match=r"classifier: .* is a depth model, which has no boxes"):
        Detector(toy_tasks.write_task(tmp_path, "depth"), backend="cpu", classifier=files["classifier"])


def test_a_box_for_which_the_classifier_gives_nan_has_no_attribute_and_a_warning(toy_model, tmp_path, caplog):
    g = Graph()
    means = g.Reshape(g.GlobalAveragePool(g.input("images", [1, 3, 16, 16])), [1, 3])
    logits = g.Sqrt(g.Mul(g.Sub([0.99, 2.0, 2.0], means), [9.0, 1.0, 1.0]))  # NaN for a pure red
    path = g.save(tmp_path / "fragile.onnx", {"output0": g.Softmax(logits, axis=1)}, toy_crops.CLASSIFIER)
    with Detector(toy_model, backend="cpu", classifier=path) as detector:
        (found,) = detector.detect([toy.picture(("red", 1, 1), ("blue", 6, 5))])
    assert {box["class_name"]: bool(box["attribute"]) for box in found.to_json()} == {"red": False, "blue": True}
    assert "fragile gave NaN or infinity" in caplog.text


@pytest.mark.parametrize(
    "public",
    [Attribute, CropModel, CropModel.embed, CropModel.classify, CropModel.close, StreamTracker, StreamTracker.update],
    ids=lambda public: public.__qualname__,
)
def test_the_example_runs(public, toy_model, files, tmp_path):
    image = toy.picture(("red", 1, 1))
    cv2.imwrite(str(tmp_path / "street.png"), image)
    example = textwrap.dedent(inspect.getdoc(public).split("Example:\n")[1])
    example = example.replace('"yolox_s"', f'"{toy_model}", reid_classes="red", backend="cpu"')
    example = example.replace('CropModel("osnet.yaml"', 'CropModel("osnet.yaml", backend="cpu"')
    example = re.sub(
        r"street\.\w+", str(tmp_path / "street.png"), example.replace("osnet.yaml", str(files["reid_model"]))
    )
    with Detector(toy_model, backend="cpu", reid_classes="red", **files) as detector:
        names = {name: getattr(tkdnn_ros, name) for name in tkdnn_ros.__all__}
        names |= {"cv2": cv2, "detector": detector, "reid": detector.reid, "classifier": detector.classifier}
        names |= {"image": image, "front_bgr": image, "rear_bgr": image, "found": detector.detect([image])[0]}
        exec(example, names)
