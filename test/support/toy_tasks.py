"""The detector of coloured squares, exported for each other task as Ultralytics does it. Its answers are known:

segment   a red square's mask is its left half, a green one's its top half, and a blue one's its right half
pose      two points: the square's centre with the score 0.9, and a quarter of the way from its top left with 0.2
obb       a box around the centre, as wide as the square and 3/8 as high, turned by ANGLE
semantic  each pixel is background, or has its square's colour
depth     NEAR metres on a square, and FAR elsewhere

`toy_onnx.scene("yolov8", ...)` draws images for all of them.
"""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.toy import CELL, GRID, LABELS
from support.toy_onnx import (
    BEST,
    CELLS,
    CXCYWH,
    INPUT,
    LAYOUTS,
    NAMES,
    SIDE,
    ULTRALYTICS,
    XYXY,
    Graph,
    _each_frame,
    _rows,
    write_export,
    write_model_file,
)

ANGLE, NEAR, FAR = 0.5, 2.0, 10.0
CLASSES = ("background", *LABELS)
BOX_TASKS = ("segment", "pose", "obb")
TASKS = (*BOX_TASKS, "semantic", "depth")

_FIRST_HALF = np.tile(np.where(np.arange(SIDE) % CELL < CELL / 2, 1.0, -1.0), (SIDE, 1))
_PROTOTYPES = np.stack([_FIRST_HALF, _FIRST_HALF.T])
_COEFFICIENTS = np.array([[1.0, 0], [0, 1], [-1, 0]])
_POINTS = np.column_stack([CXCYWH[:, :2], np.full(CELLS, 0.9), XYXY[:, :2] + CELL / 4, np.full(CELLS, 0.2)])


def colour_maps(g, image):
    """For each cell and colour, the logit 2 if the cell is purely of it, and far less if not."""
    kernel = np.broadcast_to((24 * np.eye(3) - 12)[:, :, None, None] / CELL**2, (3, 3, CELL, CELL))
    return g.Conv(image, kernel, [-10.0] * 3, strides=[CELL, CELL])


def class_logits(g, maps):
    """A plane for each of CLASSES, at the input's size."""
    return g.Resize(g.Pad(maps, [0, 1, 0, 0, 0, 0, 0, 0]), "", [1.0, 1, CELL, CELL], mode="nearest")


def metres(g, maps):
    is_square = g.Clip(g.Div(g.Add(g.ReduceMax(maps, axes=[1]), 10.0), 12.0), 0.0, 1.0)
    return g.Resize(g.Add(g.Mul(is_square, NEAR - FAR), FAR), "", [1.0, 1, CELL, CELL], mode="nearest")


def write_task(folder, task, layout="raw", metadata=None):
    """Writes TASK.onnx, and TASK.names unless its metadata has them. `layout` is raw, end2end, rows or yolov5.

    For a class map or depth with no metadata, the path is that of a model file which states the input.
    """
    g, kind = Graph(), TensorProto.FLOAT
    maps = colour_maps(g, g.input("images", [1, 3, SIDE, SIDE]))
    own = NAMES if layout == "yolov5" else {**ULTRALYTICS, "task": task, "end2end": str(layout == "end2end")}
    if task == "semantic":
        kind, own["names"] = TensorProto.UINT8, str(dict(enumerate(CLASSES)))
        outputs = {"output0": g.Cast(g.ArgMax(class_logits(g, maps), axis=1, keepdims=0), to=kind)}
    elif task == "depth":
        outputs = {"output0": metres(g, maps)}
    else:
        outputs = {"output0": _table(g, maps, task, layout)}
    if task == "segment":
        outputs["output1"] = g.Add(g.Mul(g.ReduceMax(maps, axes=[1, 2, 3]), 0.0), _PROTOTYPES[None])
    if task == "pose":
        own = {**own, "kpt_shape": "[2, 3]"}
    metadata = own if metadata is None else metadata
    if "names" not in metadata:
        (folder / f"{task}.names").write_text("\n".join(CLASSES if task == "semantic" else LABELS))
    path = g.save(folder / f"{task}.onnx", outputs, metadata, kind=kind)
    return path if metadata or task in BOX_TASKS else write_model_file(path, INPUT)


def _table(g, maps, task, layout):
    scores = g.Sigmoid(_rows(g, maps))
    boxes = CXCYWH * [1, 1, 1, 3 / 8] if task == "obb" else XYXY if layout == "end2end" else CXCYWH
    boxes = _each_frame(g, scores, boxes)
    if task == "segment":
        extras = g.MatMul(scores, _COEFFICIENTS)
    else:
        extras = _each_frame(g, scores, _POINTS if task == "pose" else np.full((CELLS, 1), ANGLE))
    if layout == "yolov5":
        return g.Concat(boxes, g.ReduceMax(g.Sqrt(scores), axes=[2]), g.Sqrt(scores), extras, axis=2)
    if layout == "end2end":
        best, number = g.ReduceMax(scores, axes=[2]), g.Cast(g.ArgMax(scores, axis=2), to=TensorProto.FLOAT)
        rows = g.Concat(boxes, best, number, extras, axis=2)
        return g.GatherND(rows, g.TopK(best, [BEST], axis=1, outputs=2)[1], batch_dims=1)
    rows = g.Concat(boxes, scores, extras, axis=2)
    return rows if layout == "rows" else g.Transpose(rows, perm=[0, 2, 1])


def expected_masks(image, squares):
    """For the boxes that `toy_onnx.scene` returns."""
    masks = np.zeros((len(squares), *image.shape[:2]), bool)
    for mask, (x1, y1, x2, y2), name in zip(masks, squares.xyxy.astype(int), squares.class_name, strict=True):
        x, y = (x1 + x2) // 2, (y1 + y2) // 2
        mask[{"red": np.s_[y1:y2, x1:x], "green": np.s_[y1:y, x1:x2], "blue": np.s_[y1:y2, x:x2]}[name]] = True
    return masks


def expected_keypoints(squares):
    corner, size = squares.xyxy[:, None, :2], (squares.xyxy[:, 2:] - squares.xyxy[:, :2])[:, None]
    return np.concatenate([corner + size * [[0.5], [0.25]], np.tile([[0.9], [0.2]], (len(squares), 1, 1))], axis=2)


def expected_xywhr(squares):
    centres, sides = (squares.xyxy[:, :2] + squares.xyxy[:, 2:]) / 2, squares.xyxy[:, 2:] - squares.xyxy[:, :2]
    return np.column_stack([centres, sides * [1, 3 / 8], np.full(len(squares), ANGLE)])


def expected_class_map(image):
    return np.where(image.any(axis=2), 3 - image.argmax(axis=2), 0).astype(np.uint8)


def write_dense(folder, outputs, is_channels_last=False, names=CLASSES):
    """An export with no metadata. `outputs` makes its named outputs from the graph and `colour_maps`."""
    g = Graph()
    if is_channels_last:
        image = g.Transpose(g.input("images", [1, SIDE, SIDE, 3]), perm=[0, 3, 1, 2])
    else:
        image = g.input("images", [1, 3, SIDE, SIDE])
    (folder / "dense.names").write_text("\n".join(names))
    return g.save(folder / "dense.onnx", outputs(g, colour_maps(g, image)))


def write_rfdetr_masks(folder):
    """RF-DETR with a mask for each query: its cell and the one to the right, so it reaches out of the box."""
    layout = LAYOUTS["rfdetr"]
    cells = np.eye(CELLS) + np.eye(CELLS, k=1)
    planes = np.kron(np.where(cells > 0, 1.0, -1.0).reshape(1, CELLS, GRID, GRID), np.ones((4, 4)))

    def outputs(g, maps):
        masks = g.Add(g.Mul(g.ReduceMax(maps, axes=[1, 2, 3]), 0.0), planes)
        return {**layout.outputs(g, maps), "masks": masks}

    with patch.dict(LAYOUTS, rfdetr=replace(layout, outputs=outputs)):
        return write_export(folder, "rfdetr")


def with_a_layer_for_int8(path):
    """Puts a convolution that changes nothing before the head. Its weights are FP16 behind a Cast, to save space."""
    model = onnx.load(path)
    model.graph.node[0].input[0] = "passed_on"
    kernel = numpy_helper.from_array(np.eye(3, dtype=np.float16)[..., None, None], "half_kernel")
    model.graph.initializer.append(kernel)
    model.graph.node.insert(0, helper.make_node("Conv", ["images", "kernel"], ["passed_on"]))
    model.graph.node.insert(0, helper.make_node("Cast", ["half_kernel"], ["kernel"], to=TensorProto.FLOAT))
    onnx.save(model, path)
    return path
