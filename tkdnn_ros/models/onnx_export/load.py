"""An ONNX file as a `Model`, or as a bare `Network` with no head: which family it is of, and which task it is for.

Shapes alone never decide. Several families share a layout, and [56, 8400] is a pose model or a detector of 52 classes.
"""

import hashlib
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.head import IGNORED, Head, Nms
from tkdnn_ros.models.labels import read_labels, without_background
from tkdnn_ros.models.model import ALL_TASKS, CROP_TASKS, Model, ModelSpec, Network, Preprocess, check_task
from tkdnn_ros.models.onnx_export.families import (
    FAMILIES,
    MOST_RANKED_ROWS,
    RFDETR,
    YOLOV8,
    Export,
    Family,
    rfdetr_mask_map,
)
from tkdnn_ros.models.onnx_export.probe import (
    EXPORT_YOLOV7,
    PROBE_VERSION,
    STATE_INPUT,
    OnnxProbe,
    Shape,
    class_names,
    read_probe,
    weight_file,
    write_probe,
)
from tkdnn_ros.models.onnx_export.task_heads import (
    classifier_head,
    depth_head,
    embedding_head,
    head_with_extras,
    semantic_head,
)
from tkdnn_ros.options import format_value
from tkdnn_ros.system.files import sha256_of

if TYPE_CHECKING:
    import onnx

_Labels = tuple[str, ...]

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


def load_onnx(spec: ModelSpec) -> Model:
    """Finds out what the file is, and how to feed and read it."""
    path = spec.files["onnx"]
    asked = named_family(spec.family) if spec.family else None
    network, probe = _probed_network(spec)
    channels, height, width = _image_shape(path, probe)
    labels = spec.labels or class_names(probe.metadata) or _labels_beside(path)
    export = Export((width, height), probe.outputs, probe.metadata, probe.operators, labels)
    task = _task_of(path, export, spec.task, spec.usable_tasks)

    family = None
    if task in ("semantic", "depth"):
        preprocess, head, labels = _read_dense(spec, export, task)
    elif task in CROP_TASKS:
        preprocess, head, labels = _read_vector(spec, export, task)
    elif probe.takes_channels_last:
        raise NoDetectorError(
            f"{path}: a detector takes one image of floats, as [3 or 1, height, width], but this takes "
            f"[{height}, {width}, {channels}]. Export it with such an input. For a semantic or depth model, set task."
        )
    else:
        family, head, labels = _read_boxes(spec, export, task, asked)
        preprocess = family.preprocess(width, height)
    if channels == 1:
        preprocess = replace(preprocess, channels="gray", mean=preprocess.mean[:1], std=preprocess.std[:1])
    network = _fitted(network, family, export, head)
    network = replace(network, decoded_outputs=head.decoded_outputs)
    is_described = export.is_ultralytics and not (family and asked)
    is_input_known = spec.states_input or is_described
    if not is_input_known and task in ("depth", *CROP_TASKS):  # no photograph could tell
        raise TkdnnError(f"{path}: the file does not say how its input is made. {STATE_INPUT}")
    return Model(network, preprocess, head, labels, is_input_known=is_input_known)


def _read_boxes(spec: ModelSpec, export: Export, task: str, asked: Family | None) -> tuple[Family, Head, _Labels]:
    path = spec.files["onnx"]
    own_labels = class_names(export.metadata)
    if task == "detect" or rfdetr_mask_map(export):
        family = _identify(path, export, asked)
        if family is not RFDETR and RFDETR.head(export) and not spec.states_input:
            raise TkdnnError(
                f"{path}: it has RF-DETR's outputs, but family is {spec.family}, which takes another input or reads "
                f"the classes otherwise. Leave family out. If it is no RF-DETR: {STATE_INPUT}"
            )
        head = family.head(export)
        assert head is not None  # _identify has tried it
        head = replace(head, task=task, map=rfdetr_mask_map(export))
    else:
        family = YOLOV8  # every YOLO takes the same input
        head = head_with_extras(path, export, task, asked, len(own_labels or _labels(path, export)), spec.keypoints)
    if spec.task == "detect":
        head = replace(head, task="detect", extras=None, extra_count=0, map=None)

    labels = _labels(path, export)
    if head.class_ids[:1] == (IGNORED,):
        labels = without_background(labels)
    # A head that gives each box's class as a number does not show how many there are.
    classes = len(own_labels) if own_labels and head.levels[0].class_index else head.class_count
    if len(labels) != classes:
        raise TkdnnError(
            f"{path}: as {family.names[0]} it has {classes} classes, but there are {len(labels)} names. "
            "Use the class list that the model was trained with, and check the family. "
            "For keypoints or oriented boxes, set task."
        )
    return family, head, labels


def _read_dense(spec: ModelSpec, export: Export, task: str) -> tuple[Preprocess, Head, _Labels]:
    path = spec.files["onnx"]
    if task == "depth":
        return Preprocess(*export.size), depth_head(path, export, spec.output), ()
    preprocess = Preprocess(*export.size, resize="letterbox" if export.is_ultralytics else "stretch")
    return preprocess, *semantic_head(path, export, spec.output, _labels(path, export))


def _read_vector(spec: ModelSpec, export: Export, task: str) -> tuple[Preprocess, Head, _Labels]:
    path = spec.files["onnx"]
    if task == "classify":
        labels = _labels(path, export)
        head = classifier_head(path, export, spec.output, labels)
    elif spec.labels:
        raise TkdnnError(f"{spec.labels_origin}: an embedding has no classes. Leave labels out, or check task.")
    else:
        labels = ()
        head = embedding_head(path, export, spec.output)
    width, height = export.size
    # Ultralytics crops the centre for a square input, and stretches the image to any other.
    is_cropped = export.is_ultralytics and width == height
    return Preprocess(width, height, "centre_crop" if is_cropped else "stretch"), head, labels


def _labels(path: Path, export: Export) -> _Labels:
    if export.labels is None:
        raise TkdnnError(
            f"{path}: the file does not name its classes. "
            f"List them, one a line, in {path.stem}.names beside it, or use the labels option."
        )
    return export.labels


def _image_shape(path: Path, probe: OnnxProbe) -> Shape:
    shape, *others = probe.inputs.values()
    if not others and len(shape) == 4 and shape[1] in (1, 3):
        raise NoDetectorError(f"{path}: the export is fixed at batch {shape[0]}. Export it again with batch=1.")
    if others or len(shape) != 3 or shape[0] not in (1, 3) or probe.takes_integers:
        inputs = ", ".join(f"{name} {list(sizes)}" for name, sizes in probe.inputs.items())
        raise NoDetectorError(
            f"{path}: a detector takes one image of floats, as [3 or 1, height, width], but this takes "
            f"{inputs}{' of whole numbers' if probe.takes_integers else ''}. Export it with such an input."
        )
    return shape


def _labels_beside(path: Path) -> _Labels | None:
    names = path.with_suffix(".names")
    return read_labels(names) if names.exists() else None


def _fitted(network: Network, family: Family | None, export: Export, head: Head) -> Network:
    """The network with just the outputs that the head reads."""
    read = head.outputs
    if read == {output.name for output in export.outputs}:
        return network

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.onnx_export.walk import keep_outputs

        model = network.make_graph()
        if family and family.amend:
            family.amend(model, export)
        keep_outputs(model.graph, read)
        return model

    return replace(network, digest=_extend_digest(network.digest, " ".join(sorted(read))), make_graph=make_graph)


def load_network(path: Path, input_size: tuple[int, int] | None = None, cache_dir: Path | None = None) -> Network:
    """It may have several inputs, of any rank. With a `cache_dir`, only the first load runs it."""
    return _probed_network(ModelSpec(path.stem, {"onnx": path}, input_size=input_size, cache_dir=cache_dir))[0]


def _probed_network(spec: ModelSpec) -> tuple[Network, OnnxProbe]:
    path = spec.files["onnx"]
    try:
        digest = spec.sha256("onnx")
        probe = _cached_probe(spec, digest)
        for name in probe.weight_files:
            digest = _extend_digest(digest, sha256_of(weight_file(path, name)))
    except OSError as error:
        raise TkdnnError(
            f"{error.filename or path}: cannot read the model: {error.strerror}. Check the path."
        ) from error

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.onnx_export import normalise

        return normalise.make_graph(path, spec.input_size, probe)

    return Network(spec.name, digest, probe.inputs, make_graph, probe.batchable), probe


def _extend_digest(digest: str, more: str) -> str:
    return hashlib.sha256(f"{digest} {more}".encode()).hexdigest()


def _cached_probe(spec: ModelSpec, digest: str) -> OnnxProbe:
    path = spec.files["onnx"]
    name = f"{digest}-{format_value(spec.input_size) or 'own'}.v{PROBE_VERSION}.json"
    saved = spec.cache_dir and spec.cache_dir / "surveys" / name
    probe = read_probe(saved) if saved else None
    if probe is None or not all((path.parent / file).is_file() for file in probe.weight_files):
        from tkdnn_ros.models.onnx_export.normalise import probe_onnx

        try:
            probe = probe_onnx(path, spec.input_size)
            if saved:
                write_probe(probe, saved)
        except (TypeError, UnicodeDecodeError) as error:  # protobuf hands out bytes for a name that is not text
            raise TkdnnError(f"{path}: the file is damaged. Export or download it again. {error}") from error
    return probe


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


def _identify(path: Path, export: Export, asked: Family | None) -> Family:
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


def _task_of(path: Path, export: Export, asked: str | None, usable: Collection[str]) -> str:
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
