import json

import cv2
import pytest

from support import toy
from support.cli import assert_refused, tkdnn


def detect(model, *arguments):
    return tkdnn("detect", model, *arguments, "--backend", "cpu")


def save(path, *squares):
    path.parent.mkdir(exist_ok=True)
    cv2.imencode(".png", toy.picture(*squares))[1].tofile(path)
    return path


def test_json_has_a_line_for_each_frame_and_nothing_else(toy_model, tmp_path):
    first, second = save(tmp_path / "a straße.png", ("green", 1, 2)), save(tmp_path / "b.png")
    result = detect(toy_model, tmp_path, "--json", "--max-batch", 2)
    box = {"class_id": 1, "class_name": "green", "score": pytest.approx(0.964, abs=1e-3), "xyxy": toy.box(1, 2)}
    assert list(map(json.loads, result.stdout.splitlines())) == [
        {"source": str(first), "frame": 0, "width": 320, "height": 240, "detections": [box]},
        {"source": str(second), "frame": 0, "width": 320, "height": 240, "detections": []},
    ]


def test_drawings_of_pictures_with_one_name_do_not_overwrite_each_other(toy_model, tmp_path):
    inputs = [save(tmp_path / side / "0.png", ("red", 4, 4)) for side in ("left", "right")]
    result = detect(toy_model, *inputs, "--draw", tmp_path / "out")
    assert result.stdout.count("red") == 2
    drawings = [cv2.imread(str(path)) for path in (tmp_path / "out").iterdir()]
    assert [drawing[105:118, 160:200].mean() > 50 for drawing in drawings] == [True, True]  # the caption
    assert_refused(detect(toy_model, *inputs, "--draw", tmp_path / "left"), "could overwrite")


@pytest.mark.parametrize("name", ["notes.jpg", "notes.doc", "notes.mp4"])
def test_a_file_that_is_no_picture_is_named_and_earlier_results_stay(toy_model, tmp_path, name):
    (tmp_path / name).write_text("hello")
    result = detect(toy_model, save(tmp_path / "good.png", ("blue", 0, 0)), tmp_path / name)
    assert_refused(result, name)
    assert "blue" in result.stdout


def test_a_missing_input_and_a_bad_option_are_refused(toy_model, tmp_path):
    assert_refused(detect(toy_model, tmp_path / "gone.png"), "gone.png", "no such file")
    assert_refused(detect(toy_model, save(tmp_path / "a.png"), "--nms-iou", 45), "nms_iou", "from 0 to 1")
