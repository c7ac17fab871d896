"""Which family an export is of, and which task it is for.

Shapes alone never decide. Several families share a layout, and [56, 8400] is a pose model or a detector of 52 classes.
"""

import re
from collections.abc import Collection
from pathlib import Path

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.head import Head, Nms
from tkdnn_ros.models.model import ALL_TASKS, check_task
from tkdnn_ros.models.onnx_export.families import (
    FAMILIES,
    MOST_RANKED_ROWS,
    RFDETR,
    Export,
    Family,
    rfdetr_mask_map,
)
from tkdnn_ros.models.onnx_export.probe import EXPORT_YOLOV7

_SPELLINGS = {
    "yolov11": "yolo11",
    "yolov12": "yolo12",
    "yolov26": "yolo26",
    "rt_detr": "rtdetr",
    "rf_detr": "rfdetr",
    "d_fine": "dfine",
}

_HAS_BOXES_TOO = ("segment", "pose")
"""The tasks whose exports also run as plain detectors."""


class NoDetectorError(TkdnnError):
    """The file is a sound network, but of no family."""


def named_family(name: str) -> Family:
    plain = name.lower().replace("-", "_")
    name = _SPELLINGS.get(plain, plain)
    if name == "deimv2":
        sizes = ", ".join(each for each in FAMILIES if each.startswith("deimv2_"))
        raise TkdnnError(
            "family deimv2 needs its size, which decides how the input is normalised, and the file does not say it. "
            f"Set family to one of {sizes}."
        )
    if name not in FAMILIES:
        raise TkdnnError(f"family cannot be {name!r} for an ONNX file. {suggest(name, FAMILIES)}")
    return FAMILIES[name]


def _refuse_feature_maps(path: Path, export: Export) -> None:
    ranks = [len(output.shape) for output in export.outputs]
    if len(ranks) > 1 and set(ranks) == {4}:
        raise TkdnnError(
            f"{path}: it gives raw feature maps, as YOLOv7 does without --grid, and the anchors are not in the file. "
            f"Export it again: `{EXPORT_YOLOV7}`."
        )


def identify(path: Path, export: Export, asked: Family | None) -> Family:
    """The family of a detector, by the user's word or else its own. It refuses to guess."""
    _refuse_feature_maps(path, export)
    stated = _stated_family(export)
    # Its exporter writes no metadata, but no other gives these names to such outputs.
    is_rfdetr = RFDETR.head(export) is not None
    family = asked
    if family is None and stated:
        family = FAMILIES[stated]
    if family is None and is_rfdetr:
        family = RFDETR
    outputs = export.describe_outputs()
    choices = ", ".join(_fitting(export))
    if family is None:
        if not choices:
            raise NoDetectorError(
                f"{path}: its outputs ({outputs}) fit no family of detectors. "
                f"For a semantic or depth model, set task. Else export one of these, with no post-processing: "
                f"{', '.join(FAMILIES)}."
            )
        raise TkdnnError(
            f"{path}: the file does not say its family, and its outputs ({outputs}) fit: {choices}. "
            f"Set the family option to the one that it was trained as, out of {', '.join(FAMILIES)}. "
            "If it gives more than upright boxes, set task."
        )
    if stated and stated not in family.names and {stated, family.names[0]} != {"yolov8", "yolov10"}:
        raise TkdnnError(f"{path}: its metadata says {stated}, but family is {family.names[0]}. Leave family out.")
    if family.head(export) is None:
        fix = f"They fit: {choices}." if choices else "Export it again, with no post-processing."
        raise TkdnnError(f"{path}: {family.names[0]} gives {family.layout}, but the outputs are {outputs}. {fix}")
    return family


def _stated_family(export: Export) -> str | None:
    """The family that the metadata of Ultralytics' exporters gives away."""
    metadata = export.metadata
    table = export.table()
    if table is None:
        return None
    if "task" not in metadata and "head" not in metadata:
        rows_first = table.shape[0] > table.shape[1] and not (table.shape[1] == 6 and table.last_column_whole)
        return "yolov5" if {"stride", "names"} <= metadata.keys() and rows_first else None
    if re.search("rt-?detr", metadata.get("head") or metadata.get("description", ""), re.IGNORECASE):
        return "rtdetr"
    if table.shape[1] == 6 and table.last_column_whole and table.shape[0] <= MOST_RANKED_ROWS:
        is_plain = "head" in metadata or not table.is_normalised
        return "yolov10" if is_plain else None
    # Before `head` was written, a renamed RT-DETR shows only in its rows of normalised boxes.
    if "head" not in metadata and table.is_normalised and table.shape[1] < table.shape[0] <= MOST_RANKED_ROWS:
        return "rtdetr"
    return "yolov8"


def _fitting(export: Export) -> list[str]:
    """The families that can read the outputs, and of those the likely ones, if any is."""
    heads = {name: head for name, family in FAMILIES.items() if (head := family.head(export))}
    likely = [name for name, head in heads.items() if _is_likely(head, export)]
    return likely or list(heads)


def _is_likely(head: Head, export: Export) -> bool:
    is_ranked = head.rows <= MOST_RANKED_ROWS and head.levels[0].class_index is not None
    if is_ranked and head.nms is not Nms.NONE:
        return False
    if export.labels:
        return head.class_count == len(export.labels)
    return head.class_count <= head.rows


def task_of(path: Path, export: Export, asked: str | None, usable: Collection[str]) -> str:
    """The task that the file was made for, by its own word or else the user's."""
    stated = _stated_task(export)
    if stated is not None and stated not in ALL_TASKS:
        raise NoDetectorError(f"{path}: its task is {stated}, which cannot run. Export one of: {', '.join(usable)}.")
    check_task(path, stated or asked, usable)
    if stated and asked not in (None, stated) and not (asked == "detect" and stated in _HAS_BOXES_TOO):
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


def _stated_task(export: Export) -> str | None:
    metadata = export.metadata
    if "task" in metadata:
        return metadata["task"]
    if "kpt_shape" in metadata:
        return "pose"
    # These two exporters write no task, but give a second output for masks alone.
    is_yolov5 = {"stride", "names"} <= metadata.keys() and export.prototypes()
    return "segment" if is_yolov5 or rfdetr_mask_map(export) else None
