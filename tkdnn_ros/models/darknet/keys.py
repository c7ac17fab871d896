"""Which keys of a layer's section are read, which serve only training, and which would change the result."""

import logging

from tkdnn_ros.errors import suggest
from tkdnn_ros.models.darknet.cfg import Section

log = logging.getLogger(__name__)

_READ = {
    "convolutional": "filters size stride groups pad padding batch_normalize activation",
    "maxpool": "size stride padding",
    "route": "layers groups group_id",
    "shortcut": "from activation",
    "upsample": "stride",
    "reorg": "stride",
    "scale_channels": "from scale_wh activation",
    "sam": "from activation",
    "yolo": "classes anchors mask num scale_x_y new_coords nms_kind beta_nms",
    "region": "classes anchors num softmax",
}

# Each with the value at which it does nothing. None has no such value.
_UNSUPPORTED: dict[str, dict[str, str | None]] = {
    "convolutional": {
        "dilation": "1",
        "share_index": None,
        **dict.fromkeys(("antialiasing", "binary", "xnor", "bin_output", "flipped", "coordconv", "cbn"), "0"),
        **dict.fromkeys(("sway", "rotate", "stretch", "stretch_sway", "dontload", "dontloadscales"), "0"),
    },
    "maxpool": {"maxpool_depth": "0", "antialiasing": "0", "maxpool_zero_nonmax": "0"},
    "shortcut": {"weights_type": "none", "alpha": "1", "beta": "1"},
    "upsample": {"scale": "1"},
    "reorg": {"reverse": "0", "flatten": "0", "extra": "0"},
    "yolo": {"embedding_layer": None, "map": None, "yolo_point": "center"},
    "region": {"coords": "4", "classfix": "0", "background": "0", "tree": None, "map": None},
}

_FOR_TRAINING = """
    absolute angle assisted_excitation bias_match burnin_update class_scale clip cls_normalizer coord_scale
    counters_per_class delta_normalizer dets_for_show dets_for_track dont_update dot dropblock dropblock_size_abs
    dropblock_size_rel focal_loss grad_centr ignore_thresh iou_loss iou_normalizer iou_thresh iou_thresh_kind jitter
    label_smooth_eps learning_rate log mask_scale max max_delta noobject_scale obj_normalizer object_scale
    objectness_smooth onlyforward out_channels probability random rescore resize reverse show_details sim_thresh sqrt
    stopbackward stream thresh track_ciou_norm track_history_size train_only_bn truth_thresh wait_stream
    weights_normalization
"""


def check_keys(section: Section) -> None:
    read = _READ.get(section.kind, "").split()
    neutral = dict(_UNSUPPORTED.get(section.kind, {}))
    if section.kind in ("convolutional", "maxpool"):
        neutral |= dict.fromkeys(("stride_x", "stride_y"), section.values.get("stride", "1"))
    for key, value in section.values.items():
        if key in neutral:
            if value not in (neutral[key], f"{neutral[key]}.0"):
                raise section.error(
                    f"{key}={value} is not supported, and the boxes would be wrong without it. "
                    "Train without it, or export the network to ONNX.",
                    key,
                )
        elif key not in read and key not in _FOR_TRAINING.split():
            # Darknet skipped it in training too, so the weights fit the layer without it.
            advice = suggest(key, read) if read else "Remove it."
            log.warning("%s", section.error(f"{key} is no key of Darknet's, and is skipped. {advice}", key))
