"""`tkdnn eval` for masks, keypoints, oriented boxes and class maps, on models whose answers are known."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from support import toy_tasks
from support.cli import assert_refused, tkdnn
from support.toy import LABELS
from support.toy_onnx import HEIGHT, WIDTH, scene
from tkdnn_ros import Detector
from tkdnn_ros.tools.evaluate.metrics import depth_errors

IMAGE, SQUARES = scene("yolov8", ("red", 1, 0), ("green", 4, 2), ("blue", 7, 3))
SIZE = np.array([WIDTH, HEIGHT])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return {task: toy_tasks.write_task(folder, task) for task in toy_tasks.TASKS}


@pytest.fixture
def run(models, tmp_path):
    """Evaluates a task's model on IMAGE, which is `a.png`."""
    (tmp_path / "images").mkdir()
    (tmp_path / "labels").mkdir()
    cv2.imwrite(str(tmp_path / "images" / "a.png"), IMAGE)

    def evaluate(task, labels, *more):
        options = ("--backend=cpu", "--threshold=0.3", "--model-dir", models[task].parent)
        return tkdnn("eval", models[task], tmp_path / "images", labels, *options, *more)

    return evaluate


def report_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def by_class(result, figure):
    return {entry["name"]: entry[figure] for entry in report_of(result)["classes"]}


def write_coco(folder, more, scale=1):
    """A label for each square, with the entries of `more`."""
    boxes = np.hstack([SQUARES.xyxy[:, :2], SQUARES.xyxy[:, 2:] - SQUARES.xyxy[:, :2]]) * scale
    content = {
        "info": {},
        "images": [{"id": 1, "file_name": "a.png", "width": WIDTH * scale, "height": HEIGHT * scale}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(LABELS)],
        "annotations": [
            {"id": number + 1, "image_id": 1, "category_id": number, "bbox": box, "iscrowd": 0, **own}
            for number, (box, own) in enumerate(zip(boxes.tolist(), more, strict=True))
        ],
    }
    (folder / "coco.json").write_text(json.dumps(content))
    return folder / "coco.json"


def write_lines(folder, rows):
    (folder / "labels" / "a.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return folder / "labels"


def rectangle(x1, y1, x2, y2):
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def turned(xywhr, more_degrees=0):
    x, y, width, height, angle = xywhr
    return cv2.boxPoints(((x, y), (width, height), np.degrees(angle) + more_degrees))


def text_runs(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {**rle, "counts": rle["counts"].decode()}


def listed_runs(mask):
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(changes, prepend=0, append=mask.size).tolist()}


# Red's label is its mask. Green's has 16 of 22 rows in common with it, an IoU of 0.73, and blue's is the other half.
OUTLINES = [rectangle(32, 0, 48, 32), rectangle(128, 64, 160, 86), rectangle(224, 96, 240, 128)]
MASK_AP = {"red": 1, "green": 0.5, "blue": 0}


@pytest.mark.parametrize("form", ["polygons", "text_runs", "listed_runs", "yolo", "cvat"])
def test_masks_score_the_same_in_each_form_of_label_at_any_size(run, tmp_path, form):
    doubled = 2 * np.array(OUTLINES)
    masks = np.zeros((3, 2 * HEIGHT, 2 * WIDTH), bool)
    for mask, (x1, y1, _, _, x2, y2, _, _) in zip(masks, doubled, strict=True):
        mask[y1:y2, x1:x2] = True
    if form == "yolo":
        labels = write_lines(tmp_path, ([n, *(each / np.tile(SIZE, 4))] for n, each in enumerate(OUTLINES)))
    elif form == "cvat":
        points = (";".join(f"{x},{y}" for x, y in each.reshape(-1, 2)) for each in doubled)
        shapes = "".join(f'<polygon label="{name}" points="{at}"/>' for name, at in zip(LABELS, points, strict=True))
        labels = tmp_path / "cvat.xml"
        labels.write_text(f'<annotations><image name="a.png" width="512" height="256">{shapes}</image></annotations>')
    else:
        outlines = (
            doubled[:, None].tolist()
            if form == "polygons"
            else map(text_runs if form == "text_runs" else listed_runs, masks)
        )
        labels = write_coco(tmp_path, [{"segmentation": each} for each in outlines], scale=2)
    assert by_class(run("segment", labels, "--json"), "mask_AP") == pytest.approx(MASK_AP)


@pytest.mark.parametrize(("task", "prefix", "kind"), [("segment", "mask_", "segm"), ("pose", "keypoint_", "keypoints")])
def test_the_figures_are_those_of_pycocotools_on_detects_json(run, models, tmp_path, task, prefix, kind):
    points = toy_tasks.expected_keypoints(SQUARES) + np.array([0, 20, 34])[:, None, None] * [1, 0, 0]
    more = [
        {"segmentation": [outline], "area": 1500, "keypoints": own.ravel().tolist(), "num_keypoints": 2}
        for outline, own in zip(OUTLINES, points, strict=True)
    ]
    labels = write_coco(tmp_path, more)
    report = report_of(run(task, labels, "--json"))
    with Detector(models[task], backend="cpu", model_dir=models[task].parent) as detector:
        found = [
            {"image_id": 1, "category_id": box["class_id"], "score": box["score"]}
            | ({"segmentation": box["mask"]} if task == "segment" else {"keypoints": np.ravel(box["keypoints"])})
            for box in detector.detect([IMAGE])[0].to_json()
        ]
    truth = COCO(labels)
    oracle = COCOeval(truth, truth.loadRes(found), kind)
    oracle.params.kpt_oks_sigmas = np.full(2, 1 / 2)
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert report["AP"] == pytest.approx(1) and 0.3 < oracle.stats[0] < 0.95
    assert [report[prefix + name] for name in ("AP", "AP50", "AP75")] == pytest.approx(oracle.stats[:3])
    assert ("sigma 1/2" in " ".join(report["notes"])) == (task == "pose")


@pytest.mark.parametrize("values", [2, 3])
def test_yolos_keypoints_count_only_where_they_are_labelled(run, tmp_path, values):
    points = toy_tasks.expected_keypoints(SQUARES) / [*SIZE, 1]
    points[..., 2] = 2
    points[0, 1], points[1, :, 0], points[2] = (0, 0, 0), 0.01, (0, 0, 0)  # half labelled, far off, not labelled
    points = points if values == 3 else np.where(points[..., 2:] > 0, points[..., :2], -1)
    boxes = np.hstack([(SQUARES.xyxy[:, :2] + 16) / SIZE, np.tile(32 / SIZE, (3, 1))])
    labels = write_lines(tmp_path, ([n, *boxes[n], *points[n].flat] for n in range(3)))
    result = run("pose", labels, "--json", "--plot", tmp_path / "curves.svg")
    assert by_class(result, "keypoint_AP") == pytest.approx({"red": 1, "green": 0, "blue": None})
    assert "OKS" in (tmp_path / "curves.svg").read_text()


@pytest.mark.parametrize("form", ["dota", "yolo", "coco"])
def test_an_oriented_box_with_the_right_bounds_and_the_wrong_angle_is_wrong(run, tmp_path, form):
    red, green, blue = toy_tasks.expected_xywhr(SQUARES)
    corners = [turned(red), turned(green * [1, 1, 1, 1, -1]), turned(blue, 180)]
    if form == "coco":
        labels = write_coco(tmp_path, [{"segmentation": [each.ravel().tolist()]} for each in corners])
    elif form == "yolo":
        labels = write_lines(tmp_path, ([n, *(each / SIZE).flat] for n, each in enumerate(corners)))
    else:
        rows = [[*each.flat, name, 0] for each, name in zip(corners, LABELS, strict=True)]
        unseen = [*rectangle(100, 10, 120, 20), "red", 1]
        labels = write_lines(tmp_path, [["\ufeffimagesource:GoogleEarth\r"], ["gsd:null"], *rows, unseen, []])
    assert by_class(run("obb", labels, "--json"), "AP50") == pytest.approx({"red": 1, "green": 0, "blue": 1})


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_the_mean_iou_of_class_maps_leaves_unlabelled_pixels_out(run, models, tmp_path, mode):
    truth = toy_tasks.expected_class_map(IMAGE)
    truth[64:96, 112:128] = 2
    truth[:, 200:] = 255
    image = Image.fromarray(truth.astype(np.uint16)) if mode == "I;16" else Image.fromarray(truth).convert(mode)
    if mode == "P":
        image.putpalette(np.random.default_rng(0).integers(0, 255, 768).tolist())
    image.save(tmp_path / "labels" / "a.png")
    with Detector(models["semantic"], backend="cpu", model_dir=models["semantic"].parent) as detector:
        ours = detector.detect([IMAGE])[0].class_map[:, :200]
        theirs = truth[:, :200]
    ious = [((ours == n) & (theirs == n)).sum() / ((ours == n) | (theirs == n)).sum() for n in range(3)]
    result = run("semantic", tmp_path / "labels", "--json")
    assert by_class(result, "IoU") == pytest.approx(dict(zip(toy_tasks.CLASSES, ious, strict=False)))
    report = report_of(result)
    assert (report["mIoU"], report["pixel_accuracy"]) == pytest.approx((np.mean(ious), (ours == theirs).mean()))
    assert 0.5 < ious[2] < 0.7 and any("21.9% of the pixels" in note for note in report["notes"])


def test_polygons_are_painted_on_background_with_the_smaller_on_top(run, tmp_path):
    outlines = [rectangle(32, 0, 64, 32), rectangle(0, 0, 160, 96), rectangle(224, 96, 256, 128)]
    labels = write_coco(tmp_path, [{"segmentation": [each]} for each in outlines])
    pixels = {"red": 1024, "green": 160 * 96 - 1024, "blue": 1024, "background": WIDTH * HEIGHT - 160 * 96 - 1024}
    assert by_class(run("semantic", labels, "--json"), "pixels") == pixels
    assert "mIoU" in run("semantic", labels).stdout
    assert_refused(run("semantic", labels, "--plot", tmp_path / "curves.png"), "no precision-recall curve")


@pytest.mark.parametrize(
    ("task", "label", "phrase"),
    [
        ("segment", {}, "gives masks, but 3 of the 3 labels are plain boxes"),
        ("obb", {"segmentation": []}, "gives oriented boxes, but"),
        ("semantic", {}, "gives class maps, but"),
        ("pose", {}, "gives 2 keypoints, but the labels have none"),
        ("pose", {"keypoints": [1, 1, 2] * 17}, "the labels have 17"),
        ("pose", {"keypoints": [0] * 6}, "have no keypoint"),
        ("pose", {"keypoints": [float("nan")] * 6}, "keypoints hold NaN"),
        ("depth", {}, "is a depth model"),
        ("segment", {"segmentation": [[1, 2, 3]]}, "no list of x, y pairs"),
        ("segment", {"segmentation": [[0, 0, 9, 9]]}, "under 3 points"),
        ("segment", {"segmentation": [[0, 0, 9, 9, 1e9, 0]]}, "far outside"),
        ("segment", {"segmentation": {"size": [9, 9], "counts": [81]}}, "not one of 256x128"),
        ("segment", {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [9, 10**6]}}, "not one of 256x128"),
        ("segment", {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [9, 9]}}, "do not fill it"),
        ("segment", {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "99"}}, "do not fill it"),
    ],
)
def test_labels_that_the_task_cannot_be_scored_on_are_refused(run, tmp_path, task, label, phrase):
    assert_refused(run(task, write_coco(tmp_path, [label] * 3)), phrase)


def test_the_boxes_alone_can_be_scored(run, tmp_path):
    report = report_of(run("segment", write_coco(tmp_path, [{}] * 3), "--task=detect", "--json"))
    assert report["AP"] == pytest.approx(1) and "mask_AP" not in report


@pytest.mark.parametrize(
    ("pixels", "phrase"),
    [
        (IMAGE, "is in colours"),
        (np.full((HEIGHT, WIDTH), 7, np.uint8), "no class 7 among 4"),
        (np.ones((WIDTH, HEIGHT), np.uint8), "its image is 256x128"),
        (IMAGE.max(axis=2), "255 means unlabelled"),
    ],
)
def test_an_image_that_is_no_class_map_is_refused(run, tmp_path, pixels, phrase):
    cv2.imwrite(str(tmp_path / "labels" / "a.png"), pixels)
    assert_refused(run("semantic", tmp_path / "labels"), phrase)


def test_a_bad_line_is_refused_with_its_number(run, tmp_path):
    assert_refused(run("obb", write_lines(tmp_path, [["gsd:1"], [1, 2, 3, 4, "red", 0]])), "a.txt:2", "as in DOTA")
    assert_refused(run("pose", write_lines(tmp_path, [[0, *[0.5] * 9]])), "a.txt:1", "and 2 keypoints")


@pytest.mark.parametrize(("suffix", "unit"), [(".png", 0.001), (".png", 1 / 256), (".npy", 1)])
def test_metric_depth_is_scored_on_the_measured_pixels(run, models, tmp_path, suffix, unit):
    with Detector(models["depth"], backend="cpu", model_dir=tmp_path) as detector:
        truth = detector.detect([IMAGE])[0].depth.copy()
    truth[: HEIGHT // 2] = 0
    truth[:, : WIDTH // 4] *= 2
    path = tmp_path / "labels" / f"a{suffix}"
    np.save(path, truth) if suffix == ".npy" else cv2.imwrite(str(path), np.rint(truth / unit).astype(np.uint16))
    report = report_of(run("depth", path.parent, "--json", "--depth-unit", unit))
    assert report["delta1"] == 0.75 and report["AbsRel"] == pytest.approx(0.5 / 4, abs=0.002)
    assert "0.7500" in run("depth", path.parent, "--depth-unit", unit).stdout


def test_depth_of_an_unknown_scale_is_scaled_and_a_hole_counts_as_wrong(tmp_path):
    truth = np.array([[2.0, 4, 6, 8]])
    errors = depth_errors(np.float32([[10, 20, 45, np.nan]]), False, truth, tmp_path)
    assert errors == pytest.approx({"AbsRel": 0.5 / 3, "RMSE": 3**0.5, "delta1": 0.5, "scale": 0.2})


@pytest.mark.parametrize(
    ("pixels", "phrase"),
    [
        (np.ones((HEIGHT, WIDTH), np.uint8), "no depth map"),
        (np.ones((WIDTH, HEIGHT), np.uint16), "the image's shape"),
        (np.zeros((HEIGHT, WIDTH), np.uint16), "0 means unmeasured"),
    ],
)
def test_a_depth_map_that_cannot_be_the_truth_is_refused(run, tmp_path, pixels, phrase):
    cv2.imwrite(str(tmp_path / "labels" / "a.png"), pixels)
    assert_refused(run("depth", tmp_path / "labels"), phrase)
