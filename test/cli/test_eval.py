import json
import math
import re
import shutil

import cv2
import numpy as np
import pytest

from support import toy
from support.cli import assert_refused, tkdnn
from support.data import reference_ap
from tkdnn_ros import Detector
from tkdnn_ros.models.load import load_model

SEEN = {"a": [("red", 1, 1), ("green", 4, 2)], "b": [("red", 6, 5)], "empty": []}
# The model cannot see the second green square: AP is 1 for red, and 51 of 101 recall points for green.
LABELLED = {**SEEN, "b": [("red", 6, 5), ("green", 0, 7)]}
AP = {"red": 1, "green": 51 / 101}


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for name, squares in SEEN.items():
        cv2.imwrite(str(tmp_path / "images" / f"{name}.png"), toy.picture(*squares))
    return tmp_path / "images"


def write_coco(folder, names, scale=1, more=()):
    """`names` renames the colours."""
    ids = {"green": 0, "red": 17, "other": 5}
    squares = [(name, square) for name, squares in LABELLED.items() for square in squares] + list(more)
    content = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 320 * scale, "height": 240 * scale} for n in SEEN],
        "categories": [{"id": number, "name": names.get(colour, colour)} for colour, number in ids.items()],
        "annotations": [
            {"image_id": name, "category_id": ids[colour], "bbox": [scale * v for v in (40 * x, 30 * y, 40, 30)]}
            for name, (colour, x, y) in squares
        ],
    }
    (folder / "coco.json").write_text(json.dumps(content))
    return folder / "coco.json"


def write_text_labels(folder, order):
    for name in ("a", "b"):
        lines = (f"{order.index(c)} {(x + 0.5) / 8} {(y + 0.5) / 8} 0.125 0.125\r\n" for c, x, y in LABELLED[name])
        (folder / f"{name}.txt").write_bytes(("\ufeff" + "".join(lines) + "\r\n").encode())
    return folder


def evaluate(*arguments):
    result = tkdnn("eval", *arguments, "--backend=cpu", "--threshold=0.3", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    return report, {entry["name"]: entry["AP"] for entry in report["classes"]}


def test_coco_labels_made_at_another_size_with_a_class_that_matches_nothing(toy_model, images, tmp_path):
    report, by_class = evaluate(toy_model, images, write_coco(tmp_path, {}, scale=2, more=[("a", ("other", 3, 3))]))
    assert by_class == pytest.approx(AP)
    assert report["AP"] == report["AP50"] == pytest.approx(sum(AP.values()) / 2) and report["AP_small"] is None
    assert report["unmatched"] == {"annotations": ["other"], "model": ["blue"]}


def test_darknets_spellings_match_cocos(toy_model, images, tmp_path):
    (tmp_path / "darknet.names").write_text("tvmonitor\ntraffic_light\nsofa\n")
    coco = write_coco(tmp_path, {"red": "tv", "green": "Traffic light"})
    _, by_class = evaluate(toy_model, images, coco, "--labels", tmp_path / "darknet.names")
    assert by_class == pytest.approx({"tv": AP["red"], "Traffic light": AP["green"]})


def test_text_labels_in_the_models_order(toy_model, images):
    report, by_class = evaluate(toy_model, images, write_text_labels(images, toy.LABELS))
    assert by_class == pytest.approx(AP) and report["images"] == 3
    assert any("1 of the 3 images have no label file" in note for note in report["notes"])


def test_text_labels_with_their_own_class_list(toy_model, images, tmp_path):
    (tmp_path / "classes.txt").write_text("green\nred\n")
    assert evaluate(toy_model, images, write_text_labels(tmp_path, ["green", "red"]))[1] == pytest.approx(AP)


def test_finding_nothing_scores_zero(toy_model, images, tmp_path):
    for path in images.iterdir():
        cv2.imwrite(str(path), toy.picture())
    assert evaluate(toy_model, images, write_coco(tmp_path, {}))[0]["AP"] == 0


def test_the_table_and_the_plot_keep_names_as_text(toy_model, images, tmp_path):
    name = r"_[b]$\oops$"
    (tmp_path / "odd.names").write_text(f"{name}\ngreen\nblue\n")
    coco = write_coco(tmp_path, {"red": name})
    plot = tmp_path / "curves.png"
    result = tkdnn("eval", toy_model, images, coco, "--backend=cpu", "--labels", tmp_path / "odd.names", "--plot", plot)
    assert [name, "2", "1.000", "1.000"] in [line.split() for line in result.stdout.splitlines()]
    assert cv2.imread(str(plot)).std() > 0


@pytest.mark.parametrize(("line", "phrase"), [("0 60 45 40 30", "fractions"), ("3 .5 .5 .1 .1", "no class 3")])
def test_a_bad_text_label_is_refused_with_its_line(toy_model, images, line, phrase):
    (images / "a.txt").write_text(f"\n{line}\n")
    assert_refused(tkdnn("eval", toy_model, images, images, "--backend=cpu"), "a.txt:2", phrase)


def test_annotations_that_cannot_be_scored_are_refused(toy_model, images, tmp_path):
    coco = write_coco(tmp_path, {"red": "cat", "green": "dog"})
    assert_refused(tkdnn("eval", toy_model, images, coco, "--backend=cpu"), "no labelled class", "dog")
    (tmp_path / "other").mkdir()
    assert_refused(tkdnn("eval", toy_model, tmp_path / "other", coco), "no box belongs to an image")
    coco.write_text("[]")
    assert_refused(tkdnn("eval", toy_model, images, coco), "not COCO detection JSON")


@pytest.mark.slow
def test_a_trained_model_gets_the_reference_ap(data):
    coco = (data / "coco" / "images", data / "coco" / "instances.json")
    report = json.loads(
        tkdnn("eval", data / "models" / "yolo-fastest-1.1.cfg", *coco, "--backend=cpu", "--json").stdout
    )
    assert report["AP"] == pytest.approx(reference_ap("yolo-fastest-1.1"), abs=0.0005)
    assert report["unmatched"] == {"annotations": [], "model": []}


def polygon(x, y):
    """A diamond whose bounds are a cell, in fractions."""
    return [(x + 0.5) / 8, y / 8, (x + 1) / 8, (y + 0.5) / 8, (x + 0.5) / 8, (y + 1) / 8, x / 8, (y + 0.5) / 8]


@pytest.mark.parametrize(
    ("folder", "labels", "class_file", "classes"),
    [
        ("images/val", "labels/val", "data.yaml", "path: .\nnames:\n  0: green\n  1: red\n"),
        ("valid/images", "valid/labels", "data.yaml", "nc: 2\nnames: ['green', 'red']\nroboflow: {version: 1}"),
        ("valid", "valid", "valid/_darknet.labels", "green\nred"),
        ("obj_train_data", "obj_train_data", "obj.names", "green\nred"),
    ],
    ids=["Ultralytics", "Roboflow", "Roboflow for Darknet", "CVAT"],
)
def test_a_data_set_has_its_own_class_list_and_polygons(
    toy_model, images, tmp_path, folder, labels, class_file, classes
):
    root = tmp_path / "set"
    shutil.copytree(images, root / folder)
    (root / labels).mkdir(parents=True, exist_ok=True)
    (root / class_file).write_text(classes)
    for name, squares in LABELLED.items():
        lines = (" ".join(map(str, [int(colour == "red"), *polygon(x, y)])) for colour, x, y in squares)
        (root / labels / f"{name}.txt").write_text("\n".join(lines))
    (root / "val.txt").write_text("".join(f"./{folder}/{name}.png\n" for name in SEEN))
    forms = [(folder, labels), ("val.txt", labels)] + [(folder, class_file)] * class_file.endswith(".yaml")
    for first, second in forms:
        assert evaluate(toy_model, root / first, root / second)[1] == pytest.approx(AP)


def test_cvats_xml_with_polygons_and_turned_boxes(toy_model, images, tmp_path):
    def shape(colour, x, y):
        if colour == "red":
            points = ";".join(f"{320 * a},{240 * b}" for a, b in zip(*[iter(polygon(x, y))] * 2, strict=True))
            return f'<polygon label="red" points="{points}"/>'
        edges = f'xtl="{40 * x + 5}" ytl="{30 * y - 5}" xbr="{40 * x + 35}" ybr="{30 * y + 35}"'
        return f'<box label="green" {edges} rotation="90"/>'

    elements = (
        f'<image name="default/{name}.png" width="320" height="240">{"".join(shape(*each) for each in squares)}</image>'
        for name, squares in LABELLED.items()
    )
    (tmp_path / "annotations.xml").write_text(f"<annotations>{''.join(elements)}</annotations>")
    assert evaluate(toy_model, images, tmp_path / "annotations.xml")[1] == pytest.approx(AP)


@pytest.mark.parametrize(
    "change", [{"bbox": [0, math.nan, 9, 9]}, {"area": math.inf}, {"bbox": [0, 0, -9, 9]}], ids=str
)
def test_a_coco_label_that_is_no_number_is_refused(toy_model, images, tmp_path, change):
    content = json.loads((path := write_coco(tmp_path, {})).read_text())
    content["annotations"][0] |= change
    path.write_text(json.dumps(content))
    assert_refused(tkdnn("eval", toy_model, images, path, "--backend=cpu"), "are no label")


@pytest.mark.parametrize("view", [["--crop=320,0,320,240"], ["--tiles=2x2", "--tile-overlap=0"]])
def test_a_crop_or_tiles_find_what_is_too_small_for_the_whole_image(toy_model, tmp_path, view):
    frame = np.pad(toy.picture(("red", 1, 1)), ((0, 240), (320, 0), (0, 0)))
    (tmp_path / "images").mkdir()
    cv2.imwrite(str(tmp_path / "images/a.png"), frame)
    (tmp_path / "a.txt").write_text(f"0 {380 / 640} {45 / 480} {40 / 640} {30 / 480}")
    assert evaluate(toy_model, tmp_path / "images", tmp_path)[1] == {"red": 0}
    assert evaluate(toy_model, tmp_path / "images", tmp_path, *view)[1] == pytest.approx({"red": 1})


def test_rotate_gives_images_on_their_side_the_upright_ap(data, tmp_path):
    """The toy model sees the same whichever way is up, so this takes a trained one."""
    model = data / "models/yolo-fastest-1.1.cfg"
    upright = cv2.VideoCapture(str(data / "video/vtest.avi")).read()[1]
    with Detector(model, backend="cpu", classes="person") as detector:
        boxes = detector.detect([upright])[0].xyxy / np.tile(upright.shape[1::-1], 2)
    lines = (f"0 {(y1 + y2) / 2} {1 - (x1 + x2) / 2} {y2 - y1} {x2 - x1}\n" for x1, y1, x2, y2 in boxes)
    (tmp_path / "a.txt").write_text("".join(lines))
    (tmp_path / "images").mkdir()
    cv2.imwrite(str(tmp_path / "images/a.png"), np.rot90(upright))
    assert evaluate(model, tmp_path / "images", tmp_path)[1]["person"] < 0.2
    assert evaluate(model, tmp_path / "images", tmp_path, "--rotate=90")[1] == pytest.approx({"person": 1})


def test_precision_recall_and_the_images_with_most_misses(toy_model, images, tmp_path):
    cv2.imwrite(str(images / "empty.png"), toy.picture(("red", 2, 2), ("blue", 5, 5)))  # no label, and no category
    more = [("empty", ("green", 0, 0)), ("empty", ("red", 7, 7)), ("a", ("other", 3, 3))]
    arguments = (toy_model, images, write_coco(tmp_path, {}, more=more))
    report, _ = evaluate(*arguments)
    point = report["operating_point"]
    assert [point[key] for key in ("right", "missed", "false", "precision", "recall")] == [3, 3, 1, 3 / 4, 3 / 6]
    assert {each["name"]: each["recall"] for each in point["classes"]} == {"green": 1 / 3, "red": 2 / 3}
    assert [(each["image"], each["missed"]) for each in point["most_missed"]] == [
        (str(images / "empty.png"), 2),
        (str(images / "b.png"), 1),
    ]
    assert report["identity"]["model_digest"] == load_model({"model": toy_model})[0].network.digest
    shown = tkdnn("eval", *arguments, "--backend=cpu").stdout
    assert re.search(r"At threshold 0.3.*all classes +3 +3 +1 +0.750 +0.500.*empty.png +0 +2 +1", shown, re.DOTALL)


def test_the_threshold_is_the_model_files_while_ap_covers_the_whole_curve(toy_model, images, tmp_path):
    files = f"{{cfg: '{toy_model}', weights: '{toy_model.with_suffix('.weights')}'}}"
    (tmp_path / "strict.yaml").write_text(f"version: 1\nfiles: {files}\ndefaults: {{threshold: 1}}")
    result = tkdnn("eval", tmp_path / "strict.yaml", images, write_coco(tmp_path, {}), "--backend=cpu", "--json")
    report = json.loads(result.stdout)
    point = report["operating_point"]
    assert report["AP"] > 0.7 and [point[key] for key in ("threshold", "recall", "precision")] == [1, 0, None]
