"""Each family's layout, from pictures to boxes."""

import cv2
import numpy as np
import pytest

from support.boxes import assert_same_boxes
from support.cli import flags, tkdnn
from support.toy import LABELS
from support.toy_onnx import BEST, LAYOUTS, Graph, scene, write_export
from tkdnn_ros import Detector

SCENES = [[("red", 1, 0), ("blue", 6, 3)], [], [("green", 0, 2), ("green", 3, 2), ("red", 7, 1)]]


def assert_finds_the_squares(path, name, score=0.005, **options):
    pictures, expected = zip(*(scene(name, *squares) for squares in SCENES), strict=True)
    with Detector(path, model_dir=path.parent, **options) as detector:
        assert detector.labels == LABELS
        for found, wanted in zip(detector.detect(pictures), expected, strict=True):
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
    path, options = write_export(tmp_path, name), {**gpu_options, "family": LAYOUTS[name].family}
    # More squares than a ranked head keeps, each of another brightness, so that no tie decides which those are.
    random = np.random.default_rng(0)
    picture = sum(
        (scene(name, (random.choice(LABELS), cell % 8, cell // 8))[0] * (1 - rank / 100)).astype(np.uint8)
        for rank, cell in enumerate(random.permutation(32)[: BEST + 4])
    )
    cv2.imwrite(str(tmp_path / "squares.png"), picture)
    arguments = ("--precision=fp16", "--batch=1", "--images", tmp_path / "squares.png", f"--model-dir={tmp_path}")
    result = tkdnn("verify", path, *arguments, *flags(options))
    print(result.stdout)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
    assert_finds_the_squares(path, name, score=0.01, **options)
