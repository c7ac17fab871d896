"""The heads of the tasks that give more than upright boxes.

A YOLO's rows may end in a mask's coefficients, in keypoints or in an angle. Semantic and depth models give a map,
and a model that looks at each box gives a vector.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tkdnn_ros.detections import NO_CLASS
from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.head import (
    Activation,
    Head,
    HeadLevel,
    Map,
    Meaning,
    Nms,
    Tensor,
    TensorView,
    Vector,
    scaling_priors,
)
from tkdnn_ros.models.onnx_export.families import (
    MOST_RANKED_ROWS,
    YOLOV5,
    YOLOV8,
    YOLOV10,
    Export,
    Family,
    decoded_priors,
)
from tkdnn_ros.models.onnx_export.probe import OutputStats, keypoint_shape, was_exported_with_nms

_OF_CLASSES = (Meaning.LOGITS, Meaning.PROBABILITIES, Meaning.CLASSES)


def head_with_extras(
    path: Path, export: Export, task: str, family: Family | None, classes: int, points: tuple[int, int] | None
) -> Head:
    """The head for `segment`, `pose` or `obb`. The numbers of classes and of extras decide between the layouts."""
    table = export.table()
    prototypes = export.prototypes()
    if family not in (None, YOLOV5, YOLOV8, YOLOV10):
        raise TkdnnError(f"{path}: only a YOLO, or an RF-DETR's masks, can be read for the task {task}. Check family.")
    if table is None or (task == "segment") != (prototypes is not None):
        more = ", and the prototypes of masks" if task == "segment" else ""
        raise TkdnnError(
            f"{path}: the task {task} needs one table of boxes{more}, but the outputs are {export.describe_outputs()}. "
            "Check task, or export the model again."
        )
    count = prototypes.shape[0] if prototypes else 1
    point_size = 3
    if task == "pose":
        point_count, point_size = points or keypoint_shape(export.metadata) or _only_points(path, table, classes)
        count = point_count * point_size
    head = _read_table(export, table, family, classes, count, task)
    if head is None:
        raise TkdnnError(
            f"{path}: with {classes} classes and {count} more values for the task {task}, a row has "
            f"{4 + classes + count} values ({5 + classes + count} in YOLOv5, {6 + count} end to end), but the table is "
            f"{list(table.shape)}. Use the class list that the model was trained with, and check task and family."
        )
    layout = Map(prototypes.name, prototypes.shape[0], prototypes.shape[1], prototypes.shape[2]) if prototypes else None
    return replace(head, task=task, extra_count=count, point_size=point_size, map=layout)


def _read_table(
    export: Export, table: OutputStats, family: Family | None, classes: int, count: int, task: str
) -> Head | None:
    first, second = table.shape
    class_ids = tuple(range(classes))
    is_ultralytics = export.is_ultralytics or family in (YOLOV8, YOLOV10)
    is_yolov5 = family is YOLOV5 or (not is_ultralytics and "stride" in export.metadata)
    is_ranked = second == 6 + count and first <= MOST_RANKED_ROWS and not is_yolov5

    def column(number: int) -> TensorView:
        return TensorView(table.name, number, cell_stride=second)

    if first == 4 + classes + count and table.transposed and export.metadata.get("end2end") != "True":
        boxes = TensorView(table.name, 0, second)
        scores = TensorView(table.name, 4 * second, second)
        extras = TensorView(table.name, (4 + classes) * second, second)
        level = HeadLevel(decoded_priors(export, table.transposed), boxes, scores)
        corners = task != "obb" and was_exported_with_nms(export.metadata) and table.transposed.holds_corners
        return Head((level,), class_ids, corners=corners, extras=extras)
    if is_ranked:
        priors = scaling_priors(first, *(export.size if table.is_normalised else (1, 1)))
        level = HeadLevel(priors, column(0), column(4), class_index=column(5))
        return Head((level,), class_ids, corners=task != "obb", nms=Nms.NONE, extras=column(6))
    if second == (4 if is_ultralytics else 5) + classes + count:
        objectness = None if is_ultralytics else column(4)
        level = HeadLevel(decoded_priors(export, table), column(0), column(second - count - classes), objectness)
        return Head((level,), class_ids, extras=column(second - count))
    return None


def _only_points(path: Path, table: OutputStats, classes: int) -> tuple[int, int]:
    """The shape of the keypoints, if the values that are left over fit only one."""
    first, second = table.shape
    if first < second:
        count = first - 4 - classes
    elif first <= MOST_RANKED_ROWS:
        count = second - 6
    else:
        count = 0
    sizes = [size for size in (2, 3) if count > 0 and count % size == 0]
    if len(sizes) != 1:
        raise TkdnnError(
            f"{path}: the file does not say how many keypoints it has. "
            "Name it in a model file, with a line such as `keypoints: [17, 3]`."
        )
    return count // sizes[0], sizes[0]


def depth_head(path: Path, export: Export, declared: Mapping[str, Any]) -> Head:
    """`declared` is the model file's `output`. Depth is in metres only where that, or Ultralytics, says so."""
    layout = _layout(path, _chosen(path, export, declared), declared, {1}, "one plane of depth")
    meaning = _meaning(path, declared, "depth", Meaning.METRES if export.is_ultralytics else Meaning.RELATIVE)
    layout = replace(layout, meaning=meaning, scale=declared.get("scale", 1.0), offset=declared.get("offset", 0.0))
    return Head((), (), task="depth", map=layout)


def semantic_head(
    path: Path, export: Export, declared: Mapping[str, Any], labels: tuple[str, ...]
) -> tuple[Head, tuple[str, ...]]:
    """The head, and its class names. A model of one class gains `background` before it."""
    if len(labels) > NO_CLASS:
        raise TkdnnError(f"{path}: a class map holds at most {NO_CLASS} classes, not {len(labels)}. Train with fewer.")
    if declared.keys() & {"scale", "offset"}:
        raise TkdnnError(f"{path}: scale and offset under output are for depth. Leave them out.")
    output = _chosen(path, export, declared)
    layout = _layout(path, output, declared, {1, len(labels)}, f"a plane for each of its {len(labels)} classes, or one")
    if layout.channels == 1 and output.is_whole:
        usual = Meaning.CLASSES
    else:
        usual = Meaning.PROBABILITIES if output.is_activated else Meaning.LOGITS
    meaning = _meaning(path, declared, "semantic", usual)
    if len(labels) == 1:
        labels = ("background", *labels)
    # One plane holds any class numbers, or the score of one class against the background.
    fits = layout.channels == 1 if meaning is Meaning.CLASSES else max(layout.channels, 2) == len(labels)
    if not fits:
        raise TkdnnError(
            f"{path}: {output.name} {list(output.shape)} cannot hold the {meaning.name.lower()} of {len(labels)} "
            "classes. Check the class list, and `values` under `output` in the model file."
        )
    return Head((), tuple(range(len(labels))), task="semantic", map=replace(layout, meaning=meaning)), labels


def embedding_head(path: Path, export: Export, declared: Mapping[str, Any]) -> Head:
    output, vector = _vector(path, export, declared, "embed", {"name"})
    if output.is_activated and output.sums_to_one:
        raise TkdnnError(
            f"{path}: {output.name} holds probabilities, as a classifier gives them, and no embedding. "
            "Export the features before the classifier, as a re-identification model gives them in eval mode."
        )
    return Head((), (), task="embed", vector=vector)


def classifier_head(path: Path, export: Export, declared: Mapping[str, Any], labels: tuple[str, ...]) -> Head:
    """A softmax follows the network, unless that gives probabilities itself."""
    output, vector = _vector(path, export, declared, "classify", {"name", "values"})
    if vector.size != len(labels):
        raise TkdnnError(
            f"{path}: it has {vector.size} classes, but there are {len(labels)} names. "
            "Use the class list that the model was trained with."
        )
    if not output.is_activated:
        fitting = [Meaning.LOGITS]
    elif output.sums_to_one:
        fitting = [Meaning.PROBABILITIES]
    else:  # a sigmoid for each class, or logits that happen to be small
        fitting = [Meaning.LOGITS, Meaning.PROBABILITIES]
    meaning = declared.get("values", fitting[0] if len(fitting) == 1 else None)
    if meaning not in fitting:
        raise TkdnnError(
            f"{path}: {output.name} runs from {output.lowest:.3g} to {output.highest:.3g}. Say what it holds in a "
            f"model file: under `output`, set `values` to {' or '.join(each.name.lower() for each in fitting)}."
        )
    activation = Activation.SOFTMAX if meaning is Meaning.LOGITS else Activation.NONE
    return Head((), tuple(range(len(labels))), score_activation=activation, task="classify", vector=vector)


def _vector(
    path: Path, export: Export, declared: Mapping[str, Any], task: str, keys: set[str]
) -> tuple[OutputStats, Vector]:
    """The output to read. `keys` are those under the model file's `output` that the task has a use for."""
    if needless := sorted(declared.keys() - keys):
        raise TkdnnError(f"{path}: {needless[0]} under output has no meaning for the task {task}. Leave it out.")
    output = _chosen(path, export, declared)
    size = math.prod(output.shape)
    if size < 2 or size not in output.shape:
        raise TkdnnError(
            f"{path}: the task {task} needs one row of at least 2 values for each image, "
            f"but {output.name} is {list(output.shape)}. Check task, or export the model with its pooling and its head."
        )
    return output, Vector(output.name, size)


def map_problem(results: Sequence[Mapping[str, Tensor]], head: Head) -> str:
    """Why the outputs for some photographs cannot be what the head takes them for, or nothing."""
    layout = head.map
    assert layout is not None
    values = np.stack([outputs[layout.output] for outputs in results])
    span = f"its values run from {values.min():.3g} to {values.max():.3g}"
    fix = "Check `values` under `output` in a model file"
    if layout.meaning is Meaning.CLASSES:
        if not np.isin(values, (*head.class_ids, NO_CLASS)).all():
            return f"{span}, and are not all numbers of its {head.class_count} classes. {fix}, and the class list."
    elif layout.meaning is Meaning.PROBABILITIES and not -0.01 <= values.min() <= values.max() <= 1.01:
        return f"{span}, and not from 0 to 1 as probabilities do. {fix}."
    elif head.task == "depth" and (values * layout.scale + layout.offset < 0).mean() > 0.5:
        return f"{span}, and most give a negative depth. {fix}, with `scale` and `offset`."
    return ""


def _chosen(path: Path, export: Export, declared: Mapping[str, Any]) -> OutputStats:
    outputs = {output.name: output for output in export.outputs}
    if "name" in declared and declared["name"] not in outputs:
        raise TkdnnError(f"{path}: there is no output {declared['name']!r}. {suggest(declared['name'], outputs)}")
    if "name" not in declared and len(outputs) > 1:
        raise TkdnnError(
            f"{path}: it has several outputs ({export.describe_outputs()}). "
            "Say which one to read, with `output: NAME` in a model file."
        )
    return outputs[declared["name"]] if "name" in declared else export.outputs[0]


def _layout(path: Path, output: OutputStats, declared: Mapping[str, Any], channels: set[int], wanted: str) -> Map:
    """The one reading of the output's shape that has a fitting number of channels."""
    readings = {}
    match output.shape:
        case (height, width):
            return Map(output.name, 1, height, width)
        case (first, second, third):
            readings = {
                "nchw": Map(output.name, first, second, third),
                "nhwc": Map(output.name, third, first, second, is_channels_last=True),
            }
    fitting = [
        each for name, each in readings.items() if each.channels in channels and declared.get("layout", name) == name
    ]
    if len(fitting) == 1:
        return fitting[0]
    fix = "Set `layout` under `output` in a model file." if fitting else "Check task, layout and the class list."
    raise TkdnnError(f"{path}: it must give {wanted}, but {output.name} is {list(output.shape)}. {fix}")


def _meaning(path: Path, declared: Mapping[str, Any], task: str, usual: Meaning) -> Meaning:
    choices = [each for each in Meaning if (each in _OF_CLASSES) == (task == "semantic")]
    if (meaning := declared.get("values", usual)) not in choices:
        names = " or ".join(each.name.lower() for each in choices)
        raise TkdnnError(f"{path}: the values of a {task} model cannot be {meaning.name.lower()}. Give {names}.")
    return meaning
