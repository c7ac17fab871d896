"""D-FINE, DEIM and DEIMv2, which are exported as RT-DETR is by its authors. Only their inputs differ."""

from tkdnn_ros.models.detr.head import detr_preprocess
from tkdnn_ros.models.onnx_export.families.family import Family
from tkdnn_ros.models.onnx_export.families.rtdetr import authors_head
from tkdnn_ros.models.preprocess import Preprocess

_PLAIN = ("dfine", "deim", "deimv2_atto", "deimv2_femto", "deimv2_pico", "deimv2_n")
_NORMALISED = ("deimv2_s", "deimv2_m", "deimv2_l", "deimv2_x")
"""Their backbones are vision transformers, which take ImageNet's mean and std."""

FAMILIES = tuple(
    Family(
        (name,),
        "labels [N], boxes [N, 4] and scores [N]",
        detr_preprocess if name in _NORMALISED else Preprocess,
        authors_head,
    )
    for name in (*_PLAIN, *_NORMALISED)
)
