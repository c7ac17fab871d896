"""From an ONNX file to a `Network`'s graph. `examine` finds which rewrites hold, and `make_graph` repeats them."""

import copy
import graphlib
import logging
from pathlib import Path

import numpy as np
import onnx

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.graph_builder import BATCH, IR_VERSION, OPSET
from tkdnn_ros.models.onnx_export import boundary, metadata, simplify, trial, walk
from tkdnn_ros.models.onnx_export.batch import free_batch
from tkdnn_ros.models.onnx_export.opset import lower_opset
from tkdnn_ros.models.onnx_export.read import read_onnx
from tkdnn_ros.models.onnx_export.reexport import WITHOUT_NMS
from tkdnn_ros.models.onnx_export.survey import Shape, Survey

log = logging.getLogger(__name__)


def examine(path: Path, input_size: Shape | None) -> Survey:
    model, weight_files = read_onnx(path)
    takes_channels_last = _tidy(model, path, input_size)
    takes_integers = any(value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for value in model.graph.input)
    boundary.cast_to_float32(model.graph)

    inputs = boundary.input_shapes(model.graph)
    feeds = trial.noise(inputs)
    results = _run_as_exported(model, path, feeds)
    outputs = {name: tensor.shape for name, tensor in results[0].items()}
    for name, shape in outputs.items():
        if 0 in shape or any(result[name].shape != shape for result in results):
            raise TkdnnError(f"{path}: the size of the output {name!r} depends on the picture. {WITHOUT_NMS}")

    lowered = False
    if walk.opset(model) > OPSET:
        candidate = copy.deepcopy(model)
        lower_opset(candidate)
        if lowered := trial.reproduces(candidate, feeds, results):
            model = candidate

    firsts = {shape[:1] for shape in (*inputs.values(), *outputs.values())}
    batchable = len(firsts) == 1 and () not in firsts
    if batchable:
        # On noise a class map is often all background, which proves nothing. The scores behind it vary.
        is_blank = all(np.ptp(tensor) == 0 for result in results for tensor in result.values())
        expected = trial.run(model, feeds) if is_blank and boundary.show_class_scores(model.graph) else results
        free_batch(model.graph)
        batchable = trial.reproduces_in_batches(model, feeds, expected)

    def per_frame(shape: Shape) -> Shape:
        return shape[1:] if batchable or shape[:1] == (1,) else shape

    return Survey(
        metadata=_metadata(model),
        weight_files=weight_files,
        operators=sorted({node.op_type for node in walk.all_nodes(model.graph)}),
        inputs={name: per_frame(shape) for name, shape in inputs.items()},
        takes_integers=takes_integers,
        outputs=[trial.describe(name, per_frame(shape), results) for name, shape in outputs.items()],
        unbatched_outputs=[name for name, shape in outputs.items() if per_frame(shape) == shape],
        lowered=lowered,
        batchable=batchable,
        takes_channels_last=takes_channels_last,
    )


def make_graph(path: Path, input_size: Shape | None, survey: Survey) -> onnx.ModelProto:
    model, _ = read_onnx(path)
    _tidy(model, path, input_size)
    boundary.cast_to_float32(model.graph)
    if survey.lowered:
        lower_opset(model)
    elif (version := walk.opset(model)) > OPSET:
        log.warning("%s stays at opset %d, which TensorRT 8 may refuse. If so, export it with opset=17.", path, version)
    outputs = {output.name: output.shape for output in survey.outputs}
    if survey.batchable:
        free_batch(model.graph)
    else:
        boundary.add_batch_axis(model.graph, {name: outputs[name] for name in survey.unbatched_outputs})
    boundary.declare(model.graph, survey.inputs | outputs, BATCH if survey.batchable else 1)
    simplify.keep_outputs(model.graph, outputs)
    return model


def _tidy(model: onnx.ModelProto, path: Path, input_size: Shape | None) -> bool:
    """Makes the rewrites that need no trial, and returns whether the input was NHWC."""
    graph, notes = model.graph, _metadata(model)
    if metadata.holds_oriented_nms(notes):
        raise TkdnnError(f"{path}: it does NMS inside the graph, where threshold cannot reach it. {WITHOUT_NMS}")
    for node in walk.all_nodes(graph):
        if node.op_type == "NonMaxSuppression" or "NMS" in node.op_type:
            raise TkdnnError(
                f"{path}: node {node.name!r} ({node.op_type}) does NMS inside the graph, "
                f"where threshold and nms_iou cannot reach it. {WITHOUT_NMS}"
            )
    # Old exports list their weights as inputs too, which IR version 3 demands.
    weights = {tensor.name for tensor in graph.initializer}
    walk.keep(graph.input, lambda value: value.name not in weights)
    if not graph.input:
        raise TkdnnError(f"{path}: the network has no input. Export it again.")
    if walk.opset(model) <= OPSET:
        model.ir_version = IR_VERSION
    try:
        simplify.sort_nodes(graph)
        simplify.to_float32(graph)
        simplify.remove_no_ops(graph)
    except (graphlib.CycleError, ValueError, IndexError) as error:
        raise TkdnnError(f"{path}: the graph is damaged. Export it again. {error}") from error
    if notes.get("task") == "semantic" and len(graph.output) == 1:
        boundary.expose_logits(graph)
    was_channels_last = boundary.put_channels_first(graph)
    boundary.fix_input_sizes(graph, path, input_size, metadata.image_size(notes))
    return was_channels_last


def _run_as_exported(model: onnx.ModelProto, path: Path, feeds: list[trial.Tensors]) -> list[trial.Tensors]:
    try:
        return trial.run(model, feeds)
    except trial.TrialError as error:
        for node in walk.all_nodes(model.graph):
            if not walk.is_standard(node):
                raise TkdnnError(
                    f"{path}: node {node.name or node.output[0]!r} ({node.op_type}) is no standard ONNX operator, "
                    "and plugins are not loaded. Export the model again with standard operators."
                ) from error
        sizes = ", ".join("x".join(map(str, shape)) for shape in boundary.input_shapes(model.graph).values())
        raise TkdnnError(
            f"{path}: the network does not run on an input of {sizes}. Use an input_size that its strides "
            f"divide, such as a multiple of 32, or export it again with opset=17. {error}"
        ) from error


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}
