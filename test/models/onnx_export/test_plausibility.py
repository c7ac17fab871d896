"""An export whose input is in doubt gets the right one, or does not run."""

import cv2
import numpy as np
import onnx
import pytest

from support.boxes import assert_same_boxes
from support.data import REPOSITORY
from support.toy_onnx import LAYOUTS, Graph, write_export, write_model_file
from support.toy_tasks import write_task
from tkdnn_ros import Detector, TkdnnError
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.onnx_export import plausibility

COCO = REPOSITORY / "config" / "models" / "coco.names"


def load(path, folder, **options):
    return load_model({"model": path, "model_dir": folder, **options})[0]


def with_outputs(source, path, make_outputs):
    model = onnx.load(source)
    g = Graph()
    outputs = make_outputs(g, model.graph.output.pop().name)
    model.graph.node.extend([*g.nodes, *(onnx.helper.make_node("Identity", [b], [a]) for a, b in outputs.items())])
    model.graph.initializer.extend(g.weights)
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in outputs)
    del model.metadata_props[:]
    onnx.save(model, path)
    return path


def test_atto_named_as_size_s_gives_attos_boxes_and_is_tried_once(data, tmp_path, caplog, monkeypatch):
    image = cv2.VideoCapture(str(data / "video/vtest.avi")).read()[1]

    def boxes(family):
        options = {"family": family, "labels": COCO, "backend": "cpu", "model_dir": tmp_path}
        with Detector(data / "tasks/deimv2_atto.onnx", **options) as detector:
            assert detector.model.network.preprocess == detector.model.preprocess
            return detector.detect([image])[0]

    expected = boxes("deimv2_atto")
    assert len(expected) > 3 and "gets RGB" not in caplog.text
    assert_same_boxes(boxes("deimv2_s"), expected, pixels=0, score=0)
    monkeypatch.delattr(plausibility, "_best_inputs")
    assert_same_boxes(boxes("deimv2_s"), expected, pixels=0, score=0)
    assert caplog.text.count("gets RGB from 0 to 1") == 2


@pytest.mark.parametrize(("stride", "right", "wrong"), [(2, "deimv2_n", "deimv2_s"), (16, "deimv2_m", "dfine")])
def test_a_size_that_the_backbone_contradicts_is_refused_where_no_trial_can_tell(tmp_path, stride, right, wrong):
    g = Graph()
    stem = g.Conv(g.input("images", [1, 3, 64, 64]), np.zeros((3, 3, stride, stride)), [-9.0] * 3, strides=[stride] * 2)
    path = g.save(tmp_path / "own.onnx", LAYOUTS["rtdetr_authors"].outputs(g, g.Resize(stem, "", "", [1, 3, 8, 8])))
    path.with_suffix(".names").write_text("pallet\nforklift\nrack")
    load(path, tmp_path, family=right)
    with pytest.raises(TkdnnError, match=f"backbone is not that of {wrong}"):
        load(path, tmp_path, family=wrong)


@pytest.mark.slow
def test_yolov8_in_yolo_nas_layout_gets_its_own_input(data, tmp_path):
    def two_tables(g, table):
        centres, scores = g.Split(g.Transpose(table, perm=[0, 2, 1]), [4, 80], axis=2, outputs=2)
        to_corners = [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]
        return {"boxes": g.MatMul(centres, to_corners), "scores": scores}

    path = with_outputs(data / "tasks/yolov8n.onnx", tmp_path / "two.onnx", two_tables)
    levels = load(path, tmp_path, family="scores_boxes", labels=COCO).preprocess.levels()
    np.testing.assert_allclose(levels[:, [0, 255]], [[0, 1]] * 3)


def test_an_ssd_whose_graph_takes_another_range_is_given_that(data, tmp_path):
    model = onnx.load(data / "models/ultraface-RFB-320.onnx")
    for node in model.graph.node:
        node.input[:] = ["scaled" if name == "input" else name for name in node.input]
    # A grey network has no doubt between RGB and BGR, which no trial could settle.
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    g = Graph()
    g.Identity(g.Div(g.Sub("input", np.full((3, 1, 1), 127.0)), 128.0))
    g.nodes[-1].output[0] = "scaled"
    model.graph.node.extend(g.nodes)
    model.graph.initializer.extend(g.weights)
    onnx.save(model, tmp_path / "faces.onnx")
    (tmp_path / "faces.names").write_text("face")
    levels = load(tmp_path / "faces.onnx", tmp_path, family="scores_boxes").preprocess.levels()
    assert levels[:, [0, 255]].tolist() == [[0, 255]]


@pytest.mark.parametrize("names", ["black\nred\ngreen\nblue", "red\ngreen\nblue"], ids=["plain", "background"])
def test_scores_and_boxes_that_know_no_subject_need_their_input_stated(tmp_path, names):
    path = write_export(tmp_path, "scores_boxes").with_suffix(".onnx")
    path.with_suffix(".names").write_text(names)
    for model in (path, write_model_file(path, "preprocess: {resize: letterbox}")):
        with pytest.raises(TkdnnError, match=r"input is in doubt.*preprocess: "):
            load(model, tmp_path, family="scores_boxes")


def test_deeplab_gets_the_input_that_it_was_trained_on(data, tmp_path, caplog):
    model = load(data / "tasks/deeplabv3_mnv2_257.onnx", tmp_path, task="semantic")
    np.testing.assert_allclose(model.preprocess.levels()[:, [0, 255]], [[-1, 1]] * 3, atol=0.01)
    assert "gets RGB from -1 to 1" in caplog.text


@pytest.mark.parametrize(
    ("task", "names"), [("depth", ""), ("semantic", "road\nsky\npole\ncar"), ("semantic", "person\ncat\ncup\ncar")]
)
def test_a_map_that_shows_no_subject_needs_its_input_stated(tmp_path, task, names):
    """In the last case, one class covers nearly all of each photograph."""
    path = write_task(tmp_path, task, metadata={}).with_suffix(".onnx")
    path.with_suffix(".names").write_text(names or "none")
    with pytest.raises(TkdnnError, match="Give its training's input"):
        load(path, tmp_path, task=task)
