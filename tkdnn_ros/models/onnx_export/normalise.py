"""From an ONNX file to a `Network`'s graph.

`probe_onnx` runs the file on noise, to learn its outputs and which rewrites keep them. `make_graph` repeats those.
"""

import copy
import graphlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import external_data_helper as external

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.evaluate import EvaluationError, Tensors, evaluate
from tkdnn_ros.models.graph_builder import BATCH, IR_VERSION, OPSET
from tkdnn_ros.models.onnx_export import rewrite, walk
from tkdnn_ros.models.onnx_export.probe import (
    EXPORT_WITHOUT_NMS,
    OnnxProbe,
    OutputStats,
    Shape,
    image_size,
    weight_file,
)

log = logging.getLogger(__name__)

_MAX_BYTES = 2**31 - 2**24
"""A little under what one protobuf message holds."""

_FRAMES = 3
_NEARLY_ALL = 0.98


def probe_onnx(path: Path, input_size: Shape | None) -> OnnxProbe:
    """Runs the file, and tries it at opset 17 and with a variable batch."""
    model, weight_files = _read_onnx(path)
    takes_channels_last = _tidy(model, path, input_size)
    takes_integers = any(value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for value in model.graph.input)
    rewrite.cast_to_float32(model.graph)

    inputs = rewrite.input_shapes(model.graph)
    feeds = _noise(inputs)
    results = _run_as_exported(model, path, feeds)
    outputs = {name: tensor.shape for name, tensor in results[0].items()}
    for name, shape in outputs.items():
        if 0 in shape or any(result[name].shape != shape for result in results):
            raise TkdnnError(f"{path}: the size of the output {name!r} depends on the image. {EXPORT_WITHOUT_NMS}")

    lowered = False
    if walk.opset(model) > OPSET:
        candidate = copy.deepcopy(model)
        rewrite.lower_opset(candidate)
        if lowered := _reproduces(candidate, feeds, results):
            model = candidate

    firsts = {shape[:1] for shape in (*inputs.values(), *outputs.values())}
    batchable = len(firsts) == 1 and () not in firsts
    if batchable:
        # On noise a class map is often all background, and a classifier sure of one class. The scores behind vary.
        has_scores = _never_varies(results) and rewrite.show_class_scores(model.graph)
        expected = run_finite(model, feeds) if has_scores else results
        rewrite.free_batch(model.graph)
        batchable = _reproduces_in_batches(model, feeds, expected)

    def per_frame(shape: Shape) -> Shape:
        return shape[1:] if batchable or shape[:1] == (1,) else shape

    return OnnxProbe(
        metadata=_metadata(model),
        weight_files=weight_files,
        operators=sorted({node.op_type for node in walk.all_nodes(model.graph)}),
        inputs={name: per_frame(shape) for name, shape in inputs.items()},
        takes_integers=takes_integers,
        outputs=[_describe(name, per_frame(shape), results) for name, shape in outputs.items()],
        unbatched_outputs=[name for name, shape in outputs.items() if per_frame(shape) == shape],
        lowered=lowered,
        batchable=batchable,
        takes_channels_last=takes_channels_last,
    )


def make_graph(path: Path, input_size: Shape | None, probe: OnnxProbe) -> onnx.ModelProto:
    """The file's graph, with the rewrites that the probe found to hold."""
    model, _ = _read_onnx(path)
    _tidy(model, path, input_size)
    rewrite.cast_to_float32(model.graph)
    if probe.lowered:
        rewrite.lower_opset(model)
    elif (version := walk.opset(model)) > OPSET:
        log.warning("%s stays at opset %d, which TensorRT 8 may refuse. If so, export it with opset=17.", path, version)
    outputs = {output.name: output.shape for output in probe.outputs}
    if probe.batchable:
        rewrite.free_batch(model.graph)
    else:
        rewrite.add_batch_axis(model.graph, {name: outputs[name] for name in probe.unbatched_outputs})
    rewrite.declare(model.graph, probe.inputs | outputs, BATCH if probe.batchable else 1)
    walk.keep_outputs(model.graph, outputs)
    return model


def _tidy(model: onnx.ModelProto, path: Path, input_size: Shape | None) -> bool:
    """Makes the rewrites that need no trial, and returns whether the input was NHWC."""
    graph = model.graph
    notes = _metadata(model)
    # Old exports list their weights as inputs too, which IR version 3 demands.
    weights = {tensor.name for tensor in graph.initializer}
    walk.keep(graph.input, lambda value: value.name not in weights)
    if not graph.input:
        raise TkdnnError(f"{path}: the network has no input. Export it again.")
    if walk.opset(model) <= OPSET:
        model.ir_version = IR_VERSION
    try:
        walk.sort_nodes(graph)
        walk.to_float32(graph)
        rewrite.spare_scores(graph)
        walk.remove_no_ops(graph)
    except (graphlib.CycleError, ValueError, IndexError) as error:
        raise TkdnnError(f"{path}: the graph is damaged. Export it again. {error}") from error
    rewrite.cut_before_nms(graph, notes, path)
    if notes.get("task") == "semantic" and len(graph.output) == 1:
        rewrite.expose_logits(graph)
    was_channels_last = rewrite.put_channels_first(graph)
    rewrite.fix_input_sizes(graph, path, input_size, image_size(notes))
    return was_channels_last


def _run_as_exported(model: onnx.ModelProto, path: Path, feeds: list[Tensors]) -> list[Tensors]:
    try:
        return run_finite(model, feeds)
    except EvaluationError as error:
        for node in walk.all_nodes(model.graph):
            if not walk.is_standard(node):
                raise TkdnnError(
                    f"{path}: node {node.name or node.output[0]!r} ({node.op_type}) is no standard ONNX operator, "
                    "and plugins are not loaded. Export the model again with standard operators."
                ) from error
        sizes = ", ".join("x".join(map(str, shape)) for shape in rewrite.input_shapes(model.graph).values())
        raise TkdnnError(
            f"{path}: the network does not run on an input of {sizes}. Use an input_size that its strides "
            f"divide, such as a multiple of 32, or export it again with opset=17. {error}"
        ) from error


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _read_onnx(path: Path) -> tuple[onnx.ModelProto, list[str]]:
    """The model with all its weights, and the names of the files beside it that held some of them."""
    _check_size(path, path.stat().st_size)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise TkdnnError(
            f"{path}: this is no ONNX file, or it is cut short. Export or download it again; "
            "in a Git checkout, run `git lfs pull`."
        ) from error
    if not model.graph.node or not model.graph.output:
        raise TkdnnError(f"{path}: there is no network in this file. Export or download it again.")

    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    outside = [tensor for tensor in walk.all_tensors(model.graph) if external.uses_external_data(tensor)]
    try:
        places = [external.ExternalDataInfo(tensor) for tensor in outside]
        files = {name: weight_file(path, name) for name in sorted({place.location for place in places})}
        _check_size(path, sum(file.stat().st_size for file in {path, *files.values()}))
        for tensor, place in zip(outside, places, strict=True):
            tensor.raw_data = _read_bytes(files[place.location], place.offset or 0, place.length)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    except ValueError as error:
        raise TkdnnError(f"{path}: its list of weight files is damaged. Export it again. {error}") from error
    return model, list(files)


def _read_bytes(path: Path, offset: int, length: int | None) -> bytes:
    if offset + (length or 0) > path.stat().st_size:
        raise TkdnnError(f"{path}: the weight file is cut short, or belongs to another export. Copy it again.")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def _check_size(path: Path, size: int) -> None:
    if size > _MAX_BYTES:
        raise TkdnnError(f"{path}: the model takes {size / 2**30:.1f} GiB, and the limit is 2. Use a smaller one.")


def _noise(shapes: Mapping[str, Shape]) -> list[Tensors]:
    """Each frame has its own colour and brightness, so that an operator which mixes frames shows."""
    random = np.random.default_rng(0)

    def tinted(shape: Shape, frame: int) -> NDArray[np.float32]:
        channel = np.indices(shape, sparse=True)[1] if len(shape) > 1 else 0
        gain = np.where(channel % _FRAMES == frame, 1, 0.2) * (1 - frame / 4)
        return np.asarray(random.random(shape) * gain, np.float32)

    return [{name: tinted(shape, frame) for name, shape in shapes.items()} for frame in range(_FRAMES)]


def run_finite(model: onnx.ModelProto, feeds: Sequence[Tensors]) -> list[Tensors]:
    """The outputs for each feed, without NaN or infinity."""
    results = evaluate(model, feeds)
    return [{name: _finite(tensor) for name, tensor in tensors.items()} for tensors in results]


def _reproduces(model: onnx.ModelProto, feeds: Sequence[Tensors], expected: Sequence[Tensors]) -> bool:
    return _gives(model, feeds, expected, _tolerances(expected))


def _reproduces_in_batches(model: onnx.ModelProto, feeds: Sequence[Tensors], expected: Sequence[Tensors]) -> bool:
    """Whether frames give `expected` alone and together. Results that never vary would prove nothing."""
    frames = [_first_frame(tensors) for tensors in feeds]
    results = [_first_frame(tensors) for tensors in expected]
    if _never_varies(results):
        return False
    return _gives(model, [frames[0], _stacked(frames)], [results[0], _stacked(results)], _tolerances(results))


def _never_varies(results: Sequence[Tensors]) -> bool:
    tolerances = _tolerances(results)
    return all(_same(results[0], other, tolerances) for other in results[1:])


def _describe(name: str, shape: Shape, results: Sequence[Tensors]) -> OutputStats:
    """What one output's values were like."""
    values = np.stack([np.atleast_1d(tensors[name]) for tensors in results])
    transposed = _statistics(name, shape[::-1], values.swapaxes(-1, -2)) if len(shape) == 2 else None
    return replace(_statistics(name, shape, values), transposed=transposed)


def _statistics(name: str, shape: Shape, values: NDArray[np.float32]) -> OutputStats:
    first = values[..., 0]
    last = values[..., -1]
    return OutputStats(
        name,
        shape,
        lowest=float(values.min()),
        highest=float(values.max()),
        is_whole=bool((values == np.floor(values)).all()),
        sums_to_one=bool(np.allclose(values.reshape(-1, max(1, math.prod(shape))).sum(axis=1), 1, atol=0.01)),
        first_column_peak=float(first.max()),
        last_column_whole=bool((last == np.floor(last)).all()),
        first_column_lowest=float(first.min()),
        last_column_peak=float(last.max()),
        holds_corners=values.shape[-1] >= 4 and bool((values[..., 2:4] > values[..., :2]).mean() > _NEARLY_ALL),
    )


def _gives(model: onnx.ModelProto, feeds: Sequence[Tensors], expected: Sequence[Tensors], tolerances: Tensors) -> bool:
    try:
        return all(
            _same(ours, theirs, tolerances) for ours, theirs in zip(run_finite(model, feeds), expected, strict=True)
        )
    except EvaluationError:
        return False


def _tolerances(results: Sequence[Tensors]) -> Tensors:
    """For each value, room for rounding. On noise, scores are tiny, so it stays well under what frames differ by."""
    spreads = {name: np.ptp([tensors[name] for tensors in results], axis=0) for name in results[0]}
    # A keypoint near 0 is a difference of pixel coordinates, and has their rounding.
    peaks = {name: np.abs(tensor).max(initial=1) for name, tensor in results[0].items()}
    return {name: np.clip(spread / 20, 2e-7, 1e-4 * peaks[name]) for name, spread in spreads.items()}


def _same(first: Tensors, second: Tensors, tolerances: Tensors) -> bool:
    return all(
        tensor.shape == second[name].shape
        and (np.abs(tensor - second[name]) <= 1e-3 * np.abs(tensor) + tolerances[name]).all()
        for name, tensor in first.items()
    )


def _finite(tensor: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.nan_to_num(tensor, posinf=1e30, neginf=-1e30))


def _first_frame(tensors: Tensors) -> Tensors:
    return {name: tensor[:1] for name, tensor in tensors.items()}


def _stacked(frames: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([frame[name] for frame in frames]) for name in frames[0]}
