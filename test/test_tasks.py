"""Masks, keypoints, oriented boxes, class maps and depth through `Detector`, on models whose answers are known."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from support import toy_tasks
from support.toy_onnx import scene
from support.toy_tasks import BOX_TASKS, FAR, NEAR, TASKS, write_task
from tkdnn_ros import Detections, Detector, TkdnnError, Tracker
from tkdnn_ros.images.masks import Masks, Patch
from tkdnn_ros.models.load import load_model
from tkdnn_ros.perception.matching import bounds, corners
from tkdnn_ros.perception.tiles import merge_tiles
from tkdnn_ros.precision.lower import fp32_share

PICTURE, SQUARES = scene("yolov8", ("red", 1, 0), ("green", 4, 2), ("blue", 7, 3))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return {task: write_task(folder, task) for task in TASKS}


@pytest.fixture(params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def detect(request, tmp_path_factory):
    options = {"backend": "cpu", "model_dir": tmp_path_factory.getbasetemp()}
    if request.param == "tensorrt":
        options = {**options, **request.getfixturevalue("gpu_options"), "backend": "tensorrt", "precision": "fp32"}

    def run(model, *pictures, **more):
        with Detector(model, **options, **more) as detector:
            return [found[np.argsort(found.class_id)] for found in detector.detect(pictures)]

    return run


def assert_right(found, task):
    if task == "semantic":
        is_wrong = found.class_map != toy_tasks.expected_class_map(PICTURE)
        assert not cv2.erode(is_wrong.view(np.uint8), np.ones((5, 5))).any()  # an input pixel is 4 of the frame's
        assert is_wrong.mean() < 0.02 and found.labels == toy_tasks.CLASSES
    elif task == "depth":
        np.testing.assert_allclose(found.depth[[16, 80, 112, 100], [48, 144, 240, 20]], [NEAR] * 3 + [FAR], atol=1e-3)
        assert found.depth_is_metric and found.depth.shape == PICTURE.shape[:2]
    elif task == "obb":
        np.testing.assert_allclose(found.xywhr, toy_tasks.expected_xywhr(SQUARES), atol=1e-3)
        np.testing.assert_allclose(found.xyxy[1], [127.08, 67.06, 160.92, 92.94], atol=0.01)
    else:
        np.testing.assert_allclose(found.xyxy, SQUARES.xyxy, atol=1e-3)
    if task == "segment":
        np.testing.assert_array_equal(found.mask, toy_tasks.expected_masks(PICTURE, SQUARES))
    if task == "pose":
        np.testing.assert_allclose(found.keypoints, toy_tasks.expected_keypoints(SQUARES), atol=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_an_export_runs_by_its_name_alone_in_a_batch_of_mixed_frames(detect, models, task):
    dark, found = detect(models[task], np.zeros((90, 31), np.uint8), PICTURE, max_batch=2)
    assert_right(found, task)
    assert found.timing.batch_size == 2 and len(dark) == 0
    assert dark.to_json() == []


@pytest.mark.parametrize(
    ("task", "layout"),
    [(task, layout) for task in BOX_TASKS for layout in ("end2end", "rows")] + [("segment", "yolov5")],
)
def test_the_other_layouts_give_the_same(detect, tmp_path, task, layout):
    assert_right(*detect(write_task(tmp_path, task, layout), PICTURE), task)


@pytest.mark.parametrize("rotate", [90, 180, 270])
@pytest.mark.parametrize("task", TASKS)
def test_a_turned_crop_gives_the_upright_result_in_the_frames_pixels(detect, models, task, rotate):
    turned = np.rot90(PICTURE, rotate // 90)
    frame = np.pad(turned, [(7, 3), (13, 5), (0, 0)], constant_values=(0, 200))
    (upright,) = detect(models[task], PICTURE)
    (found,) = detect(models[task], frame, rotate=rotate, crop=(13, 7, *turned.shape[1::-1]))

    def in_frame(pixels, outside):
        return np.pad(np.rot90(pixels, rotate // 90), [(7, 3), (13, 5)], constant_values=outside)

    def moved(points):
        width, height = PICTURE.shape[1::-1]
        x, y = np.moveaxis(points, -1, 0)
        x, y = {90: (y, width - x), 180: (width - x, height - y), 270: (height - y, x)}[rotate]
        return np.stack([x + 13, y + 7], axis=-1)

    if task == "segment":
        np.testing.assert_array_equal(found.mask, [in_frame(mask, False) for mask in upright.mask])
    elif task == "pose":
        np.testing.assert_allclose(found.keypoints[..., :2], moved(upright.keypoints[..., :2]), atol=1e-3)
    elif task == "obb":
        apart = np.linalg.norm(corners(found.xywhr)[:, :, None] - moved(corners(upright.xywhr))[:, None], axis=-1)
        assert len(found) == 3 and apart.min(axis=1).max() < 1e-3
    elif task == "semantic":
        np.testing.assert_array_equal(found.class_map, in_frame(upright.class_map, 255))
        np.testing.assert_array_equal(found.confidence, in_frame(upright.confidence, 0))
    else:
        np.testing.assert_array_equal(found.depth, in_frame(upright.depth, np.nan))


def test_tiles_give_masks_of_what_the_whole_view_cannot_see(detect, models):
    frame = np.zeros((256, 512, 3), np.uint8)
    frame[128:, 256:] = PICTURE
    (found,) = detect(models["segment"], frame, tiles="2x2", tile_overlap=0)
    expected = np.pad(toy_tasks.expected_masks(PICTURE, SQUARES), [(0, 0), (128, 0), (256, 0)])
    np.testing.assert_array_equal(found.mask, expected)


def in_two_tiles(xyxy, **columns):
    """Merges a box of the left tile and one of the right, which share x from 90 to 110."""
    boxes = Detections(np.float32(xyxy), np.float32([0.9, 0.8]), np.zeros(2, np.int32), ("ship",), **columns)
    regions = np.float32([[0, 0, 200, 100], [0, 0, 110, 100], [90, 0, 200, 100]])
    return merge_tiles([boxes[:0], boxes[:1], boxes[1:]], regions, 0.45, False, np.float32([0.3]))


def test_an_object_across_two_tiles_gets_the_mask_and_the_best_points_of_both():
    patches = [Patch.of(np.ones((10, 70), bool), left, top) for left, top in ((40, 40), (90, 50))]
    points = np.float32([[[50, 45, 0.9], [110, 45, 0.1]], [[90, 55, 0.2], [150, 55, 0.7]]])
    found = in_two_tiles([[40, 40, 110, 60], [90, 40, 160, 60]], mask=Masks(patches, 100, 200), keypoints=points)
    assert found.xyxy.tolist() == [[40, 40, 160, 60]]
    assert found.mask[0, 40:50, 40:110].all() and found.mask[0, 50:60, 90:160].all() and found.mask[0].sum() == 1400
    np.testing.assert_allclose(found.keypoints, [[[50, 45, 0.9], [150, 55, 0.7]]])


@pytest.mark.parametrize("gap", [0, 12], ids=["one ship", "two side by side"])
def test_slanted_pieces_are_joined_only_if_they_touch(gap):
    along = np.array([np.cos(0.4), np.sin(0.4)])
    xywhr = np.float32([[*([100, 50] - 25 * along), 70, 10, 0.4], [*([100, 50 + gap] + 25 * along), 70, 10, 0.4]])
    found = in_two_tiles(bounds(xywhr), xywhr=xywhr)
    expected = xywhr if gap else np.float32([[100, 50, 120, 10, 0.4]])
    np.testing.assert_allclose(np.sort(corners(found.xywhr), axis=1), np.sort(corners(expected), axis=1), atol=0.01)


def test_each_pixel_of_a_class_map_comes_from_the_nearest_tile(detect, models):
    frame = cv2.resize(np.random.default_rng(0).integers(0, 2, (6, 9, 3), np.uint8) * 255, (224, 180), interpolation=0)
    (found,) = detect(models["semantic"], frame, tiles="2x2", tile_overlap=0.25)
    for left, columns in ((0, slice(0, 112)), (96, slice(112, 224))):
        for top, rows in ((0, slice(0, 90)), (77, slice(90, 180))):
            (alone,) = detect(models["semantic"], frame, crop=(left, top, 128, 103))
            np.testing.assert_array_equal(found.class_map[rows, columns], alone.class_map[rows, columns])
    assert set(np.unique(found.class_map)) == {0, 1, 2, 3}


def test_unwanted_classes_and_ignored_pixels_have_no_class_and_no_depth(detect, models, tmp_path):
    cv2.imwrite(
        str(tmp_path / "body.png"), np.pad(np.zeros((32, 48), np.uint8), [(0, 0), (0, 16)], constant_values=255)
    )
    (found,) = detect(models["semantic"], PICTURE, classes="red,blue", ignore=tmp_path / "body.png")
    assert set(np.unique(found.class_map)) == {1, 255}
    assert found.confidence[16, 48] == round(255 / (1 + np.exp(-2))) and not found.confidence[:, 100:].any()
    (found,) = detect(models["depth"], PICTURE, ignore=tmp_path / "body.png")
    np.testing.assert_array_equal(np.isnan(found.depth).all(axis=0), np.arange(256) >= 192)


@pytest.mark.parametrize(
    ("task", "options", "phrase"),
    [
        ("depth", {"tiles": "2x1"}, "tiles: depth is a depth model"),
        ("semantic", {"class_thresholds": "red=0.5"}, "class_thresholds: semantic is a semantic model"),
    ],
)
def test_a_pair_that_makes_no_sense_is_refused_by_name(models, tmp_path, task, options, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        Detector(models[task], backend="cpu", model_dir=tmp_path, **options)


def test_json_holds_each_column(detect, models):
    masks, poses, oriented = (detect(models[task], PICTURE)[0].to_json() for task in BOX_TASKS)
    decoded = [coco_mask.decode(box["mask"]) for box in masks]
    np.testing.assert_array_equal(decoded, toy_tasks.expected_masks(PICTURE, SQUARES))
    assert poses[0]["keypoints"] == [[48, 16, 0.9], [40, 8, 0.2]]
    assert oriented[0]["xywhr"] == [48, 16, 32, 12, 0.5]


def test_tracks_keep_each_mask_with_its_box(detect, models):
    tracker, (found,) = Tracker(), detect(models["segment"], PICTURE)
    for stamp in (0, 0.1, 0.2):
        tracked = tracker.update(found[::-1], stamp)
    assert (tracked.track_id >= 0).all()
    assert_right(tracked[np.argsort(tracked.class_id)], "segment")


@pytest.mark.parametrize(("task", "share"), [("depth", 0.1), ("semantic", 0)])
def test_only_a_depth_model_starts_in_fp32(tmp_path, task, share):
    model, options = load_model({"model": write_task(tmp_path, task), "model_dir": tmp_path, "precision": "fp16"})
    assert fp32_share(model.network, options) == share
