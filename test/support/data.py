"""Where the test data is, and COCO AP on its images."""

import contextlib
import io
import json
import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
ROOT = Path(os.environ.get("TKDNN_TEST_DATA", REPOSITORY.parent / "shared" / "data"))


def coco_images():
    return sorted((ROOT / "coco" / "images").glob("*.jpg"))


def reference_ap(name):
    return json.loads((ROOT / "reference" / "ap.json").read_text())[name]["AP"]


def coco_ap(results):
    """AP straight from pycocotools. `results` holds Detections for each of `coco_images`, in COCO's class order."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(ROOT / "coco" / "instances.json"))
        categories = sorted(truth.cats)
        found = [
            {
                "image_id": int(path.stem),
                "category_id": categories[class_id],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": score,
            }
            for path, boxes in zip(coco_images(), results, strict=True)
            for (x1, y1, x2, y2), score, class_id in zip(
                boxes.xyxy.tolist(), boxes.score.tolist(), boxes.class_id.tolist(), strict=True
            )
        ]
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])
