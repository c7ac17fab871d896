"""An ONNX file as a `Model`, or as a bare `Network` with no head."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import IGNORED, Head
from tkdnn_ros.models.labels import read_labels, without_background
from tkdnn_ros.models.model import CROP_TASKS, Model, ModelSpec, Network
from tkdnn_ros.models.onnx_export.families import RFDETR, YOLOV8, Export, Family, rfdetr_mask_map
from tkdnn_ros.models.onnx_export.identify import NoDetectorError, identify, named_family, task_of
from tkdnn_ros.models.onnx_export.probe import (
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
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.options import format_value
from tkdnn_ros.system.files import sha256_of

if TYPE_CHECKING:
    import onnx

_Labels = tuple[str, ...]


def load_onnx(spec: ModelSpec) -> Model:
    """Finds out what the file is, and how to feed and read it."""
    path = spec.files["onnx"]
    asked = named_family(spec.family) if spec.family else None
    network, probe = _probed_network(spec)
    channels, height, width = _image_shape(path, probe)
    labels = spec.labels or class_names(probe.metadata) or _labels_beside(path)
    export = Export((width, height), probe.outputs, probe.metadata, probe.operators, labels)
    task = task_of(path, export, spec.task, spec.usable_tasks)

    family = None
    if task in ("semantic", "depth"):
        preprocess, head, labels = _read_dense(spec, export, task)
    elif task in CROP_TASKS:
        preprocess, head, labels = _read_vector(spec, export, task)
    elif probe.takes_channels_last:
        raise NoDetectorError(
            f"{path}: a detector takes one picture of floats, as [3 or 1, height, width], but this takes "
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
    return Model(network, preprocess, head, labels, is_input_known=spec.states_input or is_described)


def _read_boxes(spec: ModelSpec, export: Export, task: str, asked: Family | None) -> tuple[Family, Head, _Labels]:
    path = spec.files["onnx"]
    own_labels = class_names(export.metadata)
    if task == "detect" or rfdetr_mask_map(export):
        family = identify(path, export, asked)
        if family is not RFDETR and RFDETR.head(export) and not spec.states_input:
            raise TkdnnError(
                f"{path}: it has RF-DETR's outputs, but family is {spec.family}, which takes another input or reads "
                f"the classes otherwise. Leave family out. If it is no RF-DETR: {STATE_INPUT}"
            )
        head = family.head(export)
        assert head is not None  # identify has tried it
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
    if not (export.is_ultralytics or spec.states_input):
        raise TkdnnError(f"{path}: the file does not say how its input is made. {STATE_INPUT}")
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
            f"{path}: a detector takes one picture of floats, as [3 or 1, height, width], but this takes "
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
