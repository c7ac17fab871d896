"""How CenterNet is fed, and how the outputs of `peaks.append_peaks` are read."""

from tkdnn_ros.models.head import Head, Level, Nms, View, grid_priors
from tkdnn_ros.models.preprocess import Preprocess

STRIDE = 4
SCORES = "peak_scores"
BOXES = "peak_boxes"
_MOST_PEAKS = 100


def centernet_preprocess(size: tuple[int, int]) -> Preprocess:
    return Preprocess(
        *size, resize="letterbox", channels="bgr", mean=(0.408, 0.447, 0.470), std=(0.289, 0.274, 0.278), pad=0.0
    )


def centernet_head(size: tuple[int, int], classes: int) -> Head:
    columns, rows = (side // STRIDE for side in size)
    priors = grid_priors(columns, rows, (STRIDE, STRIDE), [(STRIDE, STRIDE)])
    boxes, scores = (View(name, channel_stride=columns * rows) for name in (BOXES, SCORES))
    levels = (Level(priors, boxes, scores),)
    return Head(levels, tuple(range(classes)), nms=Nms.NONE, max_candidates=_MOST_PEAKS, signed_outputs=(SCORES,))
