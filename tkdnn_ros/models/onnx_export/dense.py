"""The heads of semantic and depth models, which give a value for each pixel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tkdnn_ros.detections import NO_CLASS
from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.head import Head, Map, Meaning
from tkdnn_ros.models.head_values import Floats
from tkdnn_ros.models.onnx_export.families.family import Export
from tkdnn_ros.models.onnx_export.survey import Output

_OF_CLASSES = (Meaning.LOGITS, Meaning.PROBABILITIES, Meaning.CLASSES)


def depth_head(path: Path, export: Export, told: Mapping[str, Any]) -> Head:
    """`told` is the model file's `output`. Depth is in metres only where that, or Ultralytics, says so."""
    layout = _layout(path, _chosen(path, export, told), told, {1}, "one plane of depth")
    meaning = _meaning(path, told, "depth", Meaning.METRES if "task" in export.metadata else Meaning.RELATIVE)
    layout = replace(layout, meaning=meaning, scale=told.get("scale", 1.0), offset=told.get("offset", 0.0))
    return Head((), (), task="depth", map=layout)


def semantic_head(
    path: Path, export: Export, told: Mapping[str, Any], labels: tuple[str, ...]
) -> tuple[Head, tuple[str, ...]]:
    """The head, and its class names. A model of one class gains `background` before it."""
    if len(labels) > NO_CLASS:
        raise TkdnnError(f"{path}: a class map holds at most {NO_CLASS} classes, not {len(labels)}. Train with fewer.")
    if told.keys() & {"scale", "offset"}:
        raise TkdnnError(f"{path}: scale and offset under output are for depth. Leave them out.")
    output = _chosen(path, export, told)
    layout = _layout(path, output, told, {1, len(labels)}, f"a plane for each of its {len(labels)} classes, or one")
    if layout.channels == 1 and output.is_whole:
        usual = Meaning.CLASSES
    else:
        usual = Meaning.PROBABILITIES if output.is_activated else Meaning.LOGITS
    meaning = _meaning(path, told, "semantic", usual)
    if len(labels) == 1:
        labels = ("background", *labels)
    if layout.channels > 1 if meaning is Meaning.CLASSES else max(layout.channels, 2) != len(labels):
        raise TkdnnError(
            f"{path}: {output.name} {list(output.shape)} cannot hold the {meaning.name.lower()} of {len(labels)} "
            "classes. Check the class list, and `values` under `output` in the model file."
        )
    return Head((), tuple(range(len(labels))), task="semantic", map=replace(layout, meaning=meaning)), labels


def map_problem(results: Sequence[Mapping[str, Floats]], head: Head) -> str:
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


def _chosen(path: Path, export: Export, told: Mapping[str, Any]) -> Output:
    outputs = {output.name: output for output in export.outputs}
    if "name" in told and told["name"] not in outputs:
        raise TkdnnError(f"{path}: there is no output {told['name']!r}. {suggest(told['name'], outputs)}")
    if "name" not in told and len(outputs) > 1:
        raise TkdnnError(
            f"{path}: it has several outputs ({export.describe_outputs()}). "
            "Say which one to read, with `output: NAME` in a model file."
        )
    return outputs[told["name"]] if "name" in told else export.outputs[0]


def _layout(path: Path, output: Output, told: Mapping[str, Any], channels: set[int], wanted: str) -> Map:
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
        each for name, each in readings.items() if each.channels in channels and told.get("layout", name) == name
    ]
    if len(fitting) == 1:
        return fitting[0]
    fix = "Set `layout` under `output` in a model file." if fitting else "Check task, layout and the class list."
    raise TkdnnError(f"{path}: it must give {wanted}, but {output.name} is {list(output.shape)}. {fix}")


def _meaning(path: Path, told: Mapping[str, Any], task: str, usual: Meaning) -> Meaning:
    choices = [each for each in Meaning if (each in _OF_CLASSES) == (task == "semantic")]
    if (meaning := told.get("values", usual)) not in choices:
        names = " or ".join(each.name.lower() for each in choices)
        raise TkdnnError(f"{path}: the values of a {task} model cannot be {meaning.name.lower()}. Give {names}.")
    return meaning
