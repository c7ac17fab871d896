"""An ONNX detector, as a `Model`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import IGNORED, Head
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.models.onnx_export.families.family import Export, Family
from tkdnn_ros.models.onnx_export.families.scores_boxes import without_background
from tkdnn_ros.models.onnx_export.identify import NoDetectorError, identify, named_family, refuse_other_tasks
from tkdnn_ros.models.onnx_export.metadata import class_names
from tkdnn_ros.models.onnx_export.network import extend_digest, surveyed_network
from tkdnn_ros.models.onnx_export.survey import Shape, Survey
from tkdnn_ros.models.spec import ModelSpec

if TYPE_CHECKING:
    import onnx


def load_onnx(spec: ModelSpec) -> Model:
    path = spec.files["onnx"]
    asked = named_family(spec.family) if spec.family else None
    network, survey = surveyed_network(spec)
    channels, height, width = _picture_shape(path, survey)
    own_labels = class_names(survey.metadata)
    labels = spec.labels or own_labels or _labels_beside(path)

    export = Export((width, height), survey.outputs, survey.metadata, survey.operators, labels)
    refuse_other_tasks(path, export)
    family = identify(path, export, asked)
    head = family.head(export)
    assert head is not None  # identify has tried it

    if labels is None:
        raise TkdnnError(
            f"{path}: the file does not name its classes. "
            f"List them, one a line, in {path.stem}.names beside it, or use the labels option."
        )
    if head.class_ids[0] == IGNORED:
        labels = without_background(labels)
    # A head that gives each box's class as a number does not show how many there are.
    classes = len(own_labels) if own_labels and head.levels[0].class_index else head.class_count
    if len(labels) != classes:
        raise TkdnnError(
            f"{path}: as {family.names[0]} it has {classes} classes, but there are {len(labels)} names. "
            "Use the class list that the model was trained with, and check the family. "
            "A segmentation or pose export cannot run."
        )
    preprocess = family.preprocess(width, height)
    if channels == 1:
        preprocess = replace(preprocess, channels="gray", mean=preprocess.mean[:1], std=preprocess.std[:1])
    network = replace(_fitted(network, family, export, head), decoded_outputs=head.decoded_outputs)
    return Model(network, preprocess, head, labels)


def _picture_shape(path: Path, survey: Survey) -> Shape:
    shape, *others = survey.inputs.values()
    if not others and len(shape) == 4 and shape[1] in (1, 3):
        raise NoDetectorError(f"{path}: the export is fixed at batch {shape[0]}. Export it again with batch=1.")
    if others or len(shape) != 3 or shape[0] not in (1, 3) or survey.takes_integers:
        inputs = ", ".join(f"{name} {list(sizes)}" for name, sizes in survey.inputs.items())
        raise NoDetectorError(
            f"{path}: a detector takes one picture of floats, as [3 or 1, height, width], but this takes "
            f"{inputs}{' of whole numbers' if survey.takes_integers else ''}. Export it with such an input."
        )
    return shape


def _labels_beside(path: Path) -> tuple[str, ...] | None:
    names = path.with_suffix(".names")
    return read_labels(names) if names.exists() else None


def _fitted(network: Network, family: Family, export: Export, head: Head) -> Network:
    """The network with just the outputs that the head reads."""
    views = (view for level in head.levels for view in (level.boxes, level.scores, level.objectness, level.class_index))
    read = {view.output for view in views if view}
    if read == {output.name for output in export.outputs}:
        return network

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.onnx_export.simplify import keep_outputs

        model = network.make_graph()
        if family.amend:
            family.amend(model, export)
        keep_outputs(model.graph, read)
        return model

    return replace(network, digest=extend_digest(network.digest, " ".join(sorted(read))), make_graph=make_graph)
