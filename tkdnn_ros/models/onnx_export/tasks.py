"""Which task an export is for. Shapes cannot tell: [56, 8400] is a pose model, or a detector of 52 classes."""

from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.onnx_export.families import rfdetr
from tkdnn_ros.models.onnx_export.families.family import Export
from tkdnn_ros.models.onnx_export.identify import NoDetectorError
from tkdnn_ros.options import TASKS

HAS_BOXES_TOO = ("segment", "pose")
"""The tasks whose exports also run as plain detectors."""


def task_of(path: Path, export: Export, asked: str | None) -> str:
    """The task that the file was made for, by its own word or else the user's."""
    stated = _stated(export)
    if stated is not None and stated not in TASKS:
        raise NoDetectorError(f"{path}: its task is {stated}, which cannot run. Export one of: {', '.join(TASKS)}.")
    if stated and asked not in (None, stated) and not (asked == "detect" and stated in HAS_BOXES_TOO):
        raise TkdnnError(f"{path}: the file says that its task is {stated}, but task is {asked}. Leave task out.")
    if stated or asked not in (None, "detect"):
        return str(stated or asked)
    for name in (output.name for output in export.outputs):
        if name == "keypoints" or ("mask" in name and not export.prototypes()):
            raise NoDetectorError(
                f"{path}: its output {name} is of no segmentation or pose layout that can be read. Export a YOLO, "
                "an RF-DETR with masks, or the boxes alone. For a class map, set task to semantic."
            )
    if export.prototypes() and not asked:
        raise TkdnnError(
            f"{path}: the file does not say its task, and it may have the prototypes of masks. "
            "Set task to segment, or to detect for the boxes alone."
        )
    return "segment" if export.prototypes() else "detect"


def _stated(export: Export) -> str | None:
    metadata = export.metadata
    if "task" in metadata:
        return metadata["task"]
    if "kpt_shape" in metadata:
        return "pose"
    # These two exporters write no task, but give a second output for masks alone.
    is_yolov5 = {"stride", "names"} <= metadata.keys() and export.prototypes()
    return "segment" if is_yolov5 or rfdetr.mask_map(export) else None
