"""Plain scores and corner boxes, as UltraFace and many SSDs give them."""

from tkdnn_ros.models.head import IGNORED, Head, Level, View, scaling_priors
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.ssd.head import ssd_preprocess


def _head(export: Export) -> Head | None:
    pair = export.scores_and_boxes()
    if pair is None or not pair[0].is_activated:
        return None
    scores, boxes = pair
    rows, channels = scores.shape
    priors = scaling_priors(rows, *export.size) if boxes.is_normalised else scaling_priors(rows)
    level = Level(priors, View(boxes.name, cell_stride=4), View(scores.name, cell_stride=channels))
    # The first channel is the background, unless the class list gives it another name.
    has_background = channels > 1 and len(without_background(export.labels or ())) != channels
    class_ids = (IGNORED, *range(channels - 1)) if has_background else tuple(range(channels))
    return Head((level,), class_ids, corners=True)


def without_background(labels: tuple[str, ...]) -> tuple[str, ...]:
    """The class lists of SSDs often start with it."""
    return labels[1:] if labels and labels[0].strip("_").lower() == "background" else labels


FAMILY = Family(
    ("scores_boxes",),
    "scores [N, C] from 0 to 1 and corner boxes [N, 4]",
    lambda width, height: ssd_preprocess((width, height)),
    _head,
)
