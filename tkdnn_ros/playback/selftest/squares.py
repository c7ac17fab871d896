"""A small Darknet detector whose answers are known: it finds the cells of an 8x8 grid that are red, green or blue."""

import struct
from pathlib import Path

import numpy as np
import onnx

from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.evaluate import evaluate
from tkdnn_ros.models.model import Model
from tkdnn_ros.perception.matching import match_boxes
from tkdnn_ros.precision.calibration_file import Calibration, write_calibration
from tkdnn_ros.precision.qdq import INT8_MAX

WIDTH, HEIGHT = 1920, 1080
GRID = 8
_LABELS = ("red", "green", "blue")
_SCORE = (1 + np.exp(-4)) ** -2
_CHANNELS = 32  # enough for the tensor cores
_FLOAT_LAYERS = ("layer0/conv", "layer3/conv")  # TensorRT 8.6 found no INT8 kernel for a stride as wide as the first
_CONVOLUTION = "[convolutional]\nfilters={}\nsize={}\nstride={}\npad={}\nactivation={}\n"
_CFG = (
    "[net]\nwidth=256\nheight=256\nchannels=3\n"
    + _CONVOLUTION.format(_CHANNELS, 8, 8, 0, "leaky")
    + _CONVOLUTION.format(_CHANNELS, 3, 1, 1, "leaky")
    + "[shortcut]\nfrom=-2\nactivation=linear\n"
    + _CONVOLUTION.format(_CHANNELS, 4, 4, 0, "leaky")
    + _CONVOLUTION.format(8, 1, 1, 0, "linear")
    # Boxes are half as large again as their cells, so that neighbours overlap and NMS has work.
    + "[yolo]\nmask=0\nanchors=48,48\nclasses=3\nnum=1\n"
)


def write_model(folder: Path) -> Path:
    """Writes the cfg, weights and names, and returns the cfg. Three channels carry each cell's mean colour."""
    first, second = np.zeros((_CHANNELS, 3, 8, 8)), np.zeros((_CHANNELS, _CHANNELS, 3, 3))
    third, head = np.zeros((_CHANNELS, _CHANNELS, 4, 4)), np.zeros((8, _CHANNELS))
    for channel in range(_CHANNELS):  # each colour takes many ways, so that no channel can be wrong unseen
        first[channel, channel % 3] = 0.5 / 64
        second[channel, (channel + 3) % 30, 1, 1] = 1
        third[channel, channel] = 1 / 16
        share = 1 / len(range(channel % 3, _CHANNELS, 3))
        head[4:, channel] = share * np.array([12, *(24 * np.eye(3)[channel % 3] - 12)])
    layers = [(np.zeros(_CHANNELS), kernel) for kernel in (first, second, third)] + [(np.repeat([0, -8], 4), head)]
    values = np.concatenate([part.ravel() for layer in layers for part in layer]).astype("<f4")
    (folder / "squares.weights").write_bytes(struct.pack("<3iq", 0, 2, 0, 0) + values.tobytes())
    (folder / "squares.names").write_text("\n".join(_LABELS))
    (folder / "squares.cfg").write_text(_CFG)
    return folder / "squares.cfg"


def calibrate(model: Model, path: Path) -> None:
    """Writes INT8 scales from the peaks on one scene. Unlike `tkdnn calibrate`, it does without onnxruntime."""
    graph = model.network.make_graph()
    del graph.graph.output[:]
    graph.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in graph.graph.node)
    inputs = {model.input_name: preprocess_frame(Frame.from_array(scene(0)[0]), model.preprocess)[None]}
    tensors = {**inputs, **evaluate(graph, [inputs])[0]}
    scales = {name: float(np.abs(tensor).max()) / INT8_MAX for name, tensor in tensors.items()}
    write_calibration(path, Calibration(model.name, model.network.digest, scales, _FLOAT_LAYERS))


def scene(number: int) -> tuple[Pixels, Detections]:
    """A 1080p picture with a square of each colour, and their boxes. Neighbouring numbers differ."""
    cell = np.array([WIDTH, HEIGHT]) // GRID
    places = np.array([(1 + (number + colour) % 6, 1 + 2 * colour) for colour in range(3)])
    picture = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for colour, (left, top) in enumerate(places * cell):
        picture[top : top + cell[1], left : left + cell[0], 2 - colour] = 255
    boxes = np.hstack([(places - 0.25) * cell, (places + 1.25) * cell]).astype(np.float32)
    return picture, Detections(boxes, np.full(3, _SCORE, np.float32), np.arange(3, dtype=np.int32), _LABELS)


def require_same(found: Detections, expected: Detections, score_limit: float, what: str) -> float:
    """Raises `TkdnnError` unless the boxes are the same. Returns the largest error of a score."""
    matches = match_boxes(expected, found, min_iou=0.99)
    if matches.missed or matches.extra:
        raise TkdnnError(f"{what}: {len(matches.missed)} of {len(expected)} boxes missed, {len(matches.extra)} extra")
    error = max(
        (abs(float(expected.score[ours] - found.score[theirs])) for ours, theirs, _ in matches.pairs), default=0
    )
    if error > score_limit:
        raise TkdnnError(f"{what}: a score is off by {error:.2g}, and the limit is {score_limit:g}")
    return error
