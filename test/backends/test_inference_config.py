"""Views, tiles, masks and thresholds by class, against pictures that were cut and turned beforehand."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from support import bags, toy
from support.cli import assert_refused, tkdnn
from tkdnn_ros import Detections, Detector, TkdnnError
from tkdnn_ros.images.view import View
from tkdnn_ros.perception.tiles import merge_tiles
from tkdnn_ros.system.files import photographs_dir
from tkdnn_ros.system.yaml_files import warn_of_unknown

SQUARES = ("red", 1, 2), ("green", 6, 5), ("blue", 3, 0)
PICTURE = toy.picture(*SQUARES)


@pytest.fixture(params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def detector(request, toy_model, gpu_options):
    with Detector(toy_model, **{**gpu_options, "backend": request.param}, max_batch=5) as made:
        yield made


def found(detector, picture, **options):
    detector.update(**options)
    boxes = detector.detect([picture])[0]
    return sorted(zip(boxes.class_name, boxes.xyxy.round().tolist(), strict=True))


def marked(picture, name):
    rows, columns = np.nonzero((picture == toy.BGR[name]).all(axis=2))
    return name, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_turned_crop_gives_the_boxes_where_the_squares_are_in_the_frame(detector, turn):
    mounted = np.rot90(PICTURE, turn // 90)
    frame = np.pad(mounted, ((30, 7), (50, 11), (0, 0)), constant_values=40)
    crop = f"50,30,{mounted.shape[1]},{mounted.shape[0]}"
    assert found(detector, frame, rotate=turn, crop=crop) == [marked(frame, name) for name in sorted(toy.BGR)]


def test_tiles_find_what_is_too_small_for_the_whole_view(detector):
    frame = np.zeros((480, 640, 3), np.uint8)
    frame[240:, 320:] = PICTURE
    assert found(detector, frame) == []
    assert found(detector, frame, tiles="2x2", tile_overlap=0) == [marked(frame, name) for name in sorted(toy.BGR)]
    assert found(detector, frame, rotate=180) == [marked(frame, name) for name in sorted(toy.BGR)]


@pytest.mark.parametrize("overlap", [0, 0.2])
def test_an_object_across_any_tile_borders_comes_out_whole_and_once(overlap):
    random = np.random.default_rng(1)
    views = [View(), *View().tiles(3840, 2160, (4, 3), overlap)]
    regions = np.array([view.region(3840, 2160) for view in views], np.float32)
    regions[:, 2:] += regions[:, :2]
    for _ in range(200):
        size = random.uniform(60, 1500, 2)
        corner = random.uniform(0, (3840, 2160) - size)
        truth = np.concatenate([corner, corner + size]).astype(np.float32)
        parts = []
        for number, region in enumerate(regions):
            piece = np.concatenate([np.maximum(truth[:2], region[:2]), np.minimum(truth[2:], region[2:])])
            count = int(number > 0 and (piece[2:] > piece[:2]).all())  # the whole view misses it
            parts.append(
                Detections(piece[None][:count], random.random(count, np.float32), np.zeros(count, np.int32), ("a",))
            )
        merged = merge_tiles(parts, regions, 0.45, False, np.zeros(1, np.float32))
        assert len(merged) == 1 and merged.xyxy[0] == pytest.approx(truth, abs=20)


@pytest.mark.parametrize(
    ("whole", "piece", "threshold", "kept"),
    [(0.5, 0.8, 0.3, [0.5]), (0.25, 0.4, 0.3, [0.4, 0.25]), (0.15, 0.2, 0.3, [0.15])],
)
def test_a_reported_piece_gives_way_only_to_a_whole_box_that_is_reported(whole, piece, threshold, kept):
    regions = np.float32([[0, 0, 1000, 500], [0, 0, 500, 500]])
    parts = [
        Detections(np.float32([[400, 100, right, 200]]), np.float32([score]), np.zeros(1, np.int32), ("a",))
        for right, score in ((800, whole), (500, piece))
    ]
    assert merge_tiles(parts, regions, 0.45, False, np.float32([threshold])).score == pytest.approx(kept)


def test_a_mask_that_was_painted_over_a_photograph_is_refused(toy_model, tmp_path):
    """Its sky and its lamps would be ignored too."""
    photograph = cv2.imread(str(photographs_dir() / "astronaut.jpg"))
    photograph[-100:] = 255
    cv2.imwrite(str(tmp_path / "mask.png"), photograph)
    with pytest.raises(TkdnnError, match="not black and white"):
        Detector(toy_model, backend="cpu", ignore=tmp_path / "mask.png")


@pytest.mark.parametrize("form", ["L.png", "1.png", "P.png", "RGBA.png", "I;16.png", "RGB.jpg", "half.png"])
def test_a_mask_drops_what_lies_mostly_on_white_however_it_is_saved(detector, tmp_path, form):
    white = np.zeros((240, 320), np.uint8)
    white[:, :66] = white[:, 266:] = 255  # most of the red square, and a third of the green
    mode, path = form.split(".")[0], tmp_path / form
    special = {
        "RGBA": lambda: Image.fromarray(np.dstack([np.full((240, 320, 3), 255, np.uint8), white])),
        "I;16": lambda: Image.fromarray(white.clip(2).astype(np.uint16) * 257),
        "half": lambda: Image.fromarray(white[::2, ::2]),
    }
    special.get(mode, lambda: Image.fromarray(white).convert(mode))().save(path)
    assert [name for name, _ in found(detector, PICTURE, ignore=path, max_detections=2)] == ["blue", "green"]


def test_a_class_has_its_own_threshold(detector):
    dim = PICTURE.copy()
    dim[(toy.BGR["red"] == PICTURE).all(axis=2)] = (0, 0, 175)
    assert [name for name, _ in found(detector, dim, threshold=0.8)] == ["blue", "green"]
    assert [name for name, _ in found(detector, dim, class_thresholds="red = 0.1, blue=1")] == ["green", "red"]


def test_agnostic_nms_keeps_one_box_for_a_cell_of_two_classes(detector):
    picture = toy.picture()
    picture[:30, :40] = (0, 250, 255)
    assert [name for name, _ in found(detector, picture, threshold=1e-4) if _ == [0, 0, 40, 30]] == ["green", "red"]
    assert [name for name, _ in found(detector, picture, agnostic_nms=True) if _ == [0, 0, 40, 30]] == ["red"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rotate": 45}, "0 or 90"),
        ({"crop": "1,2,3"}, "X,Y,WIDTH,HEIGHT"),
        ({"tiles": "9x9"}, "up to 7"),
        ({"class_thresholds": "gren=0.2"}, "Did you mean 'green'"),
        ({"class_thresholds": "green=20"}, "NAME=SCORE"),
        ({"ignore": "missing.png"}, "cannot read the image"),
    ],
)
def test_bad_settings_are_refused(toy_model, options, words):
    with pytest.raises(TkdnnError, match=words):
        Detector(toy_model, backend="cpu", **options)


def test_replay_as_the_node_and_a_misfit_costs_one_camera_alone(toy_model, tmp_path):
    drive = bags.write_bag(tmp_path / "drive", bags.toy_drive(range(60)))
    cv2.imwrite(str(tmp_path / "mask.png"), np.tri(50, dtype=np.uint8) * 255)
    parameters = {
        "cameras": [bags.FRONT, bags.REAR],
        "camera_names": ["bow", "stern"],
        "camera": {"stern": {"ignore": str(tmp_path / "mask.png")}},
    }
    (tmp_path / "robot.yaml").write_text(json.dumps({"/boat/eyes": {"ros__parameters": parameters}}))
    flags = ("--params-file", tmp_path / "robot.yaml", "--node=/boat/eyes", "--as-node", "--backend=cpu")
    assert_refused(tkdnn("replay", toy_model, drive, "-o", tmp_path / "out", *flags), "Camera stern", "50x50")
    topics = bags.decode_with_mcap(tmp_path / "out")
    assert len(topics["/boat/eyes/bow/detections"]) == 60 and "/boat/eyes/stern/detections" not in topics


def test_class_thresholds_written_as_a_mapping_get_the_right_form(caplog):
    warn_of_unknown(["camera.a.class_thresholds.person"])
    assert "such as person=0.25,car=0.5" in caplog.text
