"""Measures what `tiles` and `rotate` do for a trained model, on the CPU.

python benchmarks/tiles.py MODEL COCO_FOLDER VIDEO [--weights FILE]

The folder holds images/ and instances.json. The model must have COCO's classes, in their order.
"""

import argparse
import io
import json
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tkdnn_ros import Detector

WIDTH, HEIGHT = 3840, 2160
LAYOUTS = {"15 to a frame": (5, 3, False), "one enlarged": (1, 1, True)}


def frames(folder, coco, columns, rows, enlarges):
    """Grey 4K frames with a picture at a seeded place in each cell, and the labels in the frame's pixels."""
    random, cell = np.random.default_rng(0), np.array([WIDTH // columns, HEIGHT // rows])
    images = iter(random.permutation(coco["images"]))
    while chosen := list(islice(images, columns * rows)):
        frame, labels = np.full((HEIGHT, WIDTH, 3), 114, np.uint8), []
        for number, image in enumerate(chosen):
            picture = cv2.imread(str(folder / "images" / image["file_name"]))
            scale = min(cell / picture.shape[1::-1]) if enlarges else 1
            picture = cv2.resize(picture, None, fx=scale, fy=scale)
            height, width = picture.shape[:2]
            x, y = cell * divmod(number, rows) + random.integers(0, cell - (width, height), endpoint=True)
            frame[y : y + height, x : x + width] = picture
            labels += [
                {**each, "bbox": list(np.multiply(each["bbox"], scale) + np.array([x, y, 0, 0]))}
                for each in coco["annotations"]
                if each["image_id"] == image["id"]
            ]
        yield frame, labels


def pictures(folder, coco):
    """Each picture by itself, with its labels."""
    for image in coco["images"]:
        labels = [each for each in coco["annotations"] if each["image_id"] == image["id"]]
        yield cv2.imread(str(folder / "images" / image["file_name"])), labels


def average_precision(results, categories):
    """AP and AP50 from pycocotools, for pairs of labels and boxes."""
    ids, truth = sorted(each["id"] for each in categories), COCO()
    labels = [{**each, "image_id": number} for number, (labels, _) in enumerate(results) for each in labels]
    truth.dataset = {"info": {}, "images": [{"id": n} for n in range(len(results))], "categories": categories}
    truth.dataset["annotations"] = labels
    found = [
        {"image_id": number, "category_id": ids[class_id], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for number, (_, boxes) in enumerate(results)
        for (x1, y1, x2, y2), score, class_id in zip(boxes.xyxy.tolist(), boxes.score, boxes.class_id, strict=True)
    ]
    with redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[:2]


def measure_tiles(model, folder):
    coco = json.loads((folder / "instances.json").read_text())
    cases = [("by themselves", "1x1", pictures(folder, coco))]
    cases += [(name, "1x1", frames(folder, coco, *layout)) for name, layout in LAYOUTS.items()]
    cases += [(name, "4x2", frames(folder, coco, *layout)) for name, layout in LAYOUTS.items()]
    cases += [("15 to a frame", "6x4", frames(folder, coco, *LAYOUTS["15 to a frame"]))]
    with Detector(**model, backend="cpu", threshold=0.01, max_detections=1000) as detector:
        for name, tiles, labelled in sorted(cases, key=lambda case: case[:2]):
            detector.update(tiles=tiles)
            results = [(labels, detector.detect([frame])[0]) for frame, labels in labelled]
            ap, ap50 = average_precision(results, coco["categories"])
            print(f"{name}, tiles {tiles}: AP {ap:.3f}, AP50 {ap50:.3f} in {len(results)} frames", flush=True)


def measure_turns(model, video):
    """Whether a turned camera with `rotate` gives the upright boxes, to a thousandth of a pixel, and their scores."""
    capture = cv2.VideoCapture(str(video))
    upright, are_same = [capture.read()[1] for _ in range(20)], True
    with Detector(**model, backend="cpu", classes="person") as detector:
        expected = detector.detect(upright)
        print(f"upright: {sum(map(len, expected))} people")
        for turn in (90, 180, 270):
            mounted = [np.ascontiguousarray(np.rot90(picture, turn // 90)) for picture in upright]
            detector.update(rotate=0)
            without = sum(map(len, detector.detect(mounted)))
            detector.update(rotate=turn)
            found = detector.detect(mounted)
            is_same = all(
                np.array_equal(ours.score, theirs.score)
                and np.allclose(turned(theirs.xyxy, *upright[0].shape[1::-1], turn), ours.xyxy, rtol=0, atol=1e-3)
                for ours, theirs in zip(found, expected, strict=True)
            )
            are_same &= is_same
            verdict = "the same boxes" if is_same else "OTHER BOXES"
            print(f"turned by {turn}: {without} people, and {sum(map(len, found))} with rotate, {verdict}")
    return are_same


def turned(xyxy, width, height, degrees):
    """Where boxes are once their picture has been turned anticlockwise."""
    for _ in range(degrees // 90):
        left, top, right, bottom = xyxy.T
        xyxy, width, height = np.stack([top, width - right, bottom, width - left], axis=1), height, width
    return xyxy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("coco", type=Path)
    parser.add_argument("video", type=Path)
    parser.add_argument("--weights")
    args = parser.parse_args()
    model = {"model": args.model} | ({"weights": args.weights} if args.weights else {})
    measure_tiles(model, args.coco)
    raise SystemExit(0 if measure_turns(model, args.video) else 1)
