"""The detector of coloured squares, exported the way that each ONNX family is.

Each undoes its family's preprocessing and writes its family's layout, so wrong conventions give wrong answers.
The graphs are fixed at batch 1, as exporters leave them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.toy import BGR, CELL, GRID, LABELS
from tkdnn_ros import Detections

SIDE = GRID * CELL
CELLS = GRID * GRID
BEST = 16
SCORE = 1 / (1 + np.exp(-2))
"""Of a cell of pure colour."""
WIDTH, HEIGHT = 256, 128

_ROW, _COLUMN = np.divmod(np.arange(CELLS), GRID)
XYXY = np.column_stack([_COLUMN, _ROW, _COLUMN + 1, _ROW + 1]) * float(CELL)
CXCYWH = np.column_stack([XYXY[:, :2] + CELL / 2, np.full((CELLS, 2), CELL)])


class Graph:
    """`graph.Add(a, b)` adds a node. Arrays and lists among the inputs become constants."""

    def __init__(self):
        self.nodes, self.weights, self.inputs = [], [], []

    def input(self, name, shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value):
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype.kind == "f" else value
        self.weights.append(numpy_helper.from_array(value, f"constant{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            name = f"{operator}{len(self.nodes)}"
            results = [f"{name}_{index}" for index in range(outputs)]
            inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
            self.nodes.append(helper.make_node(operator, inputs, results, name, **attributes))
            return results if outputs > 1 else results[0]

        return add

    def save(self, path, outputs, metadata=None, opset=17, kind=TensorProto.FLOAT, **save_options):
        ends = [helper.make_node("Identity", [source], [name]) for name, source in outputs.items()]
        kinds = {} if "dets" in outputs else {"labels": TensorProto.INT64}
        values = [helper.make_tensor_value_info(name, kinds.get(name, kind), None) for name in outputs]
        graph = helper.make_graph([*self.nodes, *ends], "test", self.inputs, values, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
        helper.set_model_props(model, metadata or {})
        onnx.save(model, path, **save_options)
        return path


def _rows(g, maps, channels=3):
    return g.Transpose(g.Reshape(maps, [1, channels, -1]), perm=[0, 2, 1])


def _each_frame(g, rows, table):
    """A constant table that follows the batch of `rows`."""
    return g.Add(g.Mul(g.ReduceMax(rows, axes=[1, 2]), 0.0), np.asarray(table, float)[None])


def _with_objectness(g, maps, boxes):
    root = g.Sqrt(g.Sigmoid(_rows(g, maps)))
    return g.Concat(_each_frame(g, root, boxes), g.ReduceMax(root, axes=[2]), root, axis=2)


def _best(g, maps, boxes):
    scores = g.Sigmoid(_rows(g, maps))
    score, index = g.TopK(g.Reshape(scores, [1, -1]), [BEST], axis=1, outputs=2)
    cell = g.Div(index, 3)
    return g.Gather(boxes, cell), score, g.Sub(index, g.Mul(cell, 3))


def _ranked(g, maps, boxes):
    boxes, score, label = _best(g, maps, boxes)
    columns = (g.Unsqueeze(column, [2]) for column in (score, g.Cast(label, to=TensorProto.FLOAT)))
    return {"output0": g.Concat(boxes, *columns, axis=2)}


def _yolox(g, maps, decoded=False):
    boxes = CXCYWH if decoded else np.tile([0.5, 0.5, 0, 0], (CELLS, 1))
    finest = _with_objectness(g, maps, boxes)
    return {"output": g.Concat(finest, _each_frame(g, finest, np.zeros((4 * 4 + 2 * 2, 8))), axis=1)}


def _boxes_then_scores(g, maps, boxes):
    scores = g.Sigmoid(_rows(g, maps))
    return g.Concat(_each_frame(g, scores, boxes), scores, axis=2)


def _yolov8(g, maps):
    return {"output0": g.Transpose(_boxes_then_scores(g, maps, CXCYWH), perm=[0, 2, 1])}


def _authors(g, maps):
    boxes, scores, labels = _best(g, maps, XYXY / SIDE)
    sizes = g.Cast(g.input("orig_target_sizes", [1, 2], TensorProto.INT64), to=TensorProto.FLOAT)
    return {"labels": labels, "boxes": g.Mul(boxes, g.Unsqueeze(g.Tile(sizes, [1, 2]), [1])), "scores": scores}


def _logits_and_boxes(g, maps, no_object=False):
    logits = _rows(g, maps)
    boxes = _each_frame(g, logits, CXCYWH / SIDE)
    return {"pred_boxes": boxes, "logits": g.Pad(logits, [0, 0, 0, 0, 0, 1]) if no_object else logits}


def _rfdetr(g, maps):
    """Its spare last slot is sure of itself, and must not be reported."""
    logits = _rows(g, maps)
    return {"dets": _each_frame(g, logits, CXCYWH / SIDE), "labels": g.Pad(logits, [0, 0, 0, 0, 0, 1], 5.0)}


def _scores_boxes(g, maps, scale=SIDE):
    scores = g.Softmax(g.Pad(_rows(g, maps), [0, 0, 1, 0, 0, 0]), axis=2)
    return {"scores": scores, "boxes": _each_frame(g, scores, XYXY / scale)}


def _centernet(g, maps):
    # At stride 4 a cell is 2x2, of which the top left one has the heat.
    heat = g.ConvTranspose(g.Add(maps, 30.0), np.tile([[1.0, 0], [0, 0]], (3, 1, 1, 1)), group=3, strides=[2, 2])
    size, offset = (g.Conv(heat, np.zeros((2, 3, 1, 1)), [value] * 2) for value in (2.0, 1.0))
    return {"reg": offset, "hm": g.Sub(heat, 30.0), "wh": size}


@dataclass(frozen=True)
class Layout:
    family: str
    outputs: Callable
    metadata: dict = field(default_factory=dict)
    letterbox: bool = False
    bgr: bool = False
    mean: tuple = (0, 0, 0)
    std: tuple = (1, 1, 1)
    """Of the input, with white as 1."""


INPUT = "preprocess: {scale: 1/255}"
NAMES = {"stride": "32", "names": str(dict(enumerate(LABELS)))}
ULTRALYTICS = {**NAMES, "task": "detect", "imgsz": f"[{SIDE}, {SIDE}]"}
_YOLOX = {"letterbox": True, "bgr": True, "std": (1 / 255,) * 3}
_SSD = {"mean": (127 / 255,) * 3, "std": (128 / 255,) * 3}
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
LAYOUTS = {
    "yolox": Layout("yolox", _yolox, **_YOLOX),
    "yolox_decoded": Layout("yolox", lambda g, maps: _yolox(g, maps, decoded=True), **_YOLOX),
    "yolov5": Layout("yolov5", lambda g, maps: {"output0": _with_objectness(g, maps, CXCYWH)}, NAMES, letterbox=True),
    "yolov7": Layout(
        "yolov7",
        lambda g, maps: {"output": _with_objectness(g, maps, CXCYWH), "raw": g.Unsqueeze(maps, [1])},
        letterbox=True,
    ),
    "yolov8": Layout("yolov8", _yolov8, ULTRALYTICS, letterbox=True),
    "yolov10": Layout(
        "yolov10", lambda g, maps: _ranked(g, maps, XYXY), {**ULTRALYTICS, "head": "v10Detect"}, letterbox=True
    ),
    "yolo26_for_nms": Layout("yolo26", _yolov8, {**ULTRALYTICS, "head": "Detect", "end2end": "False"}, letterbox=True),
    "rtdetr_older": Layout(
        "rtdetr", lambda g, maps: {"output0": _boxes_then_scores(g, maps, CXCYWH / SIDE)}, ULTRALYTICS
    ),
    "rtdetr_newer": Layout(
        "rtdetr", lambda g, maps: _ranked(g, maps, CXCYWH / SIDE), {**ULTRALYTICS, "head": "RTDETRDecoder"}
    ),
    "rtdetr_authors": Layout("rtdetr", _authors),
    "rtdetr_transformers": Layout("rtdetr", _logits_and_boxes),
    "detr": Layout("detr", lambda g, maps: _logits_and_boxes(g, maps, no_object=True), **IMAGENET),
    "rfdetr": Layout("rfdetr", _rfdetr, **IMAGENET),
    "scores_boxes": Layout("scores_boxes", _scores_boxes, **_SSD),
    "scores_pixel_boxes": Layout("scores_boxes", lambda g, maps: _scores_boxes(g, maps, scale=1), **_SSD),
    "centernet": Layout(
        "centernet", _centernet, letterbox=True, bgr=True, mean=(0.408, 0.447, 0.470), std=(0.289, 0.274, 0.278)
    ),
}


def write_export(folder, name, metadata=None, **save_options):
    """Writes NAME.onnx, and NAME.names unless its metadata has them. An SSD's path is that of a model file."""
    layout, graph = LAYOUTS[name], Graph()
    weights = (24 * np.eye(3) - 12)[:, :: -1 if layout.bgr else 1]
    kernel = np.broadcast_to((weights * layout.std)[:, :, None, None] / CELL**2, (3, 3, CELL, CELL))
    image = graph.input("images", [1, 3, SIDE, SIDE])
    maps = graph.Conv(image, kernel, weights @ layout.mean - 10, strides=[CELL, CELL])
    metadata = layout.metadata if metadata is None else metadata
    if "names" not in metadata:
        (folder / f"{name}.names").write_text("\n".join(LABELS))
    path = graph.save(folder / f"{name}.onnx", layout.outputs(graph, maps), metadata, **save_options)
    is_ssd = layout.mean == _SSD["mean"]
    return write_model_file(path, "preprocess: {scale: 1, mean: 127, std: 128}") if is_ssd else path


def write_model_file(export, lines):
    path = export.with_suffix(".yaml")
    path.write_text(f"version: 1\nfiles: {{onnx: {export.name}}}\n{lines}\n")
    return path


def scene(name, *squares):
    """A wide image with a filled cell for each (colour, column, row from 0 to 3), and what is in it."""
    cell_width = WIDTH // GRID
    cell_height = cell_width if LAYOUTS[name].letterbox else HEIGHT // GRID
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    boxes = np.array([[x, y, x + 1, y + 1] for _, x, y in squares]).reshape(-1, 4) * ([cell_width, cell_height] * 2)
    for (colour, _, _), (x1, y1, x2, y2) in zip(squares, boxes, strict=True):
        image[y1:y2, x1:x2] = BGR[colour]
    class_ids = np.array([LABELS.index(colour) for colour, _, _ in squares])
    return image, Detections(boxes, np.full(len(squares), SCORE), class_ids, LABELS)
