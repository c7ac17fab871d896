"""MobileNetV2-SSD-Lite, with or without its softmax and box decoding in the graph."""

from tkdnn_ros.models.head import Head
from tkdnn_ros.models.onnx_export.families import scores_boxes
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.ssd.head import ssd_export_head, ssd_preprocess

_PRIOR_COUNTS = {(300, 300): 3000, (512, 512): 8190}


def _head(export: Export) -> Head | None:
    if "Exp" in export.operators:  # only the decoding of sizes has one
        return scores_boxes.FAMILY.head(export)
    pair = export.scores_and_boxes()
    if pair is None or pair[0].shape[0] != _PRIOR_COUNTS.get(export.size):
        return None
    scores, locations = pair
    return ssd_export_head(scores.name, locations.name, export.size, scores.shape[1] - 1, "Softmax" in export.operators)


FAMILY = Family(
    ("ssd",),
    "scores [N, 1+C] and boxes [N, 4], where undecoded boxes need N = 3000 at 300x300 or 8190 at 512x512",
    lambda width, height: ssd_preprocess((width, height)),
    _head,
)
