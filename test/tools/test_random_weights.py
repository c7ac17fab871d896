import shutil
from itertools import islice

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from support.data import coco_images
from tkdnn_ros import Detector, TkdnnError
from tkdnn_ros.backends.cpu import preprocess_frame
from tkdnn_ros.frame import Frame
from tkdnn_ros.sources import read_frames
from tkdnn_ros.tools.random_weights import with_random_weights
from tkdnn_ros.tools.samples import sample_image


def convolution(filters, size, stride=1, activation="leaky", norm=1):
    keys = f"filters={filters}\nsize={size}\nstride={stride}\npad=1\nactivation={activation}\nbatch_normalize={norm}"
    return f"[convolutional]\n{keys}\n"


@pytest.fixture
def small(tmp_path):
    """Options that name a residual network with two classes, no weights and no class list."""
    residual = convolution(32, 3, activation="mish") + "[shortcut]\nfrom=-2\n"
    (tmp_path / "small.cfg").write_text(
        "[net]\nwidth=192\nheight=128\n"
        + convolution(32, 3, 2) * 3
        + residual * 12
        + convolution(21, 1, activation="linear", norm=0)
        + "[yolo]\nanchors=10,14,20,20,30,16\nclasses=2\n"
    )
    return {"model": tmp_path / "small.cfg", "model_dir": tmp_path / "models", "backend": "cpu", "max_detections": 1000}


def largest_activation(model, picture):
    graph = model.network.make_graph()
    graph.graph.output.extend(
        onnx.ValueInfoProto(name=n.name) for n in graph.graph.node if n.op_type in ("Conv", "Add")
    )
    tensor = preprocess_frame(Frame.from_array(picture), model.preprocess)[None]
    outputs = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {model.input_name: tensor})
    return max(np.abs(output).max() for output in outputs)


def test_a_cfg_alone_runs_and_its_boxes_follow_the_picture(small):
    with Detector(**with_random_weights(small)) as detector:
        assert detector.labels == ("class0", "class1")
        first, second = detector.detect([sample_image(10), sample_image(11)])
        assert largest_activation(detector.model, sample_image(12)) < 200
    assert 10 <= len(first) <= 100 and 10 <= len(second) <= 100
    distance_to_nearest = np.abs(first.xyxy[:, None] - second.xyxy).max(axis=2).min(axis=1)
    assert np.median(distance_to_nearest) > 20


def test_the_weights_are_the_same_each_time_and_made_once(small, tmp_path):
    path = with_random_weights(small)["weights"]
    made = path.stat().st_mtime_ns
    assert with_random_weights(small)["weights"].stat().st_mtime_ns == made
    assert with_random_weights({**small, "model_dir": tmp_path / "other"})["weights"].read_bytes() == path.read_bytes()
    assert with_random_weights({**small, "input_size": "96x96"})["weights"] != path


def test_a_model_keeps_its_own_class_list(small):
    small["model"].with_suffix(".names").write_text("door\nstair\n")
    with Detector(**with_random_weights(small)) as detector:
        assert detector.labels == ("door", "stair")


def test_only_darknet_models_can_have_random_weights(tmp_path):
    with pytest.raises(TkdnnError, match="no Darknet model"):
        with_random_weights({"model": "detr_r50", "model_dir": tmp_path})


@pytest.mark.parametrize(
    ("name", "cfg", "photographs"),
    [
        ("yolo4tiny", "yolov4-tiny.cfg", 8),
        pytest.param("yolo4tiny", "yolov4-tiny.cfg", 65, marks=pytest.mark.slow),
        pytest.param("yolo3", "yolov3.cfg", 65, marks=pytest.mark.slow),
        pytest.param("yolo4", "yolov4.cfg", 65, marks=pytest.mark.slow),
    ],
)
def test_real_pictures_give_a_realistic_number_of_boxes(data, tmp_path, name, cfg, photographs):
    shutil.copy(data / "cfg" / "darknet" / cfg, tmp_path)
    given = {"model": name, "model_dir": tmp_path, "input_size": 416, "backend": "cpu", "max_detections": 1000}
    video = islice(read_frames([data / "video" / "vtest.avi"]), 0, 60, 30)
    pictures = [cv2.resize(item.frame.to_bgr(), (1920, 1080)) for item in video]
    pictures += [cv2.imread(str(path)) for path in coco_images()[:photographs]]
    with Detector(**with_random_weights(given)) as detector:
        assert detector.labels[0] == "person"
        results = detector.detect(pictures)
        assert largest_activation(detector.model, pictures[0]) < 200
    counts = [len(result) for result in results]
    assert min(counts) >= 10 and max(counts) <= 100, counts
    sides = (results[0].xyxy[:, 2:] - results[0].xyxy[:, :2]) / (1920, 1080)
    assert sides.min() > 0.01 and np.median(sides) < 0.6
