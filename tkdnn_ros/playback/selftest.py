"""The steps of the self-test. Each runs in a process of its own, and returns what it found or raises.

Their model is a small Darknet detector with known answers: it finds the red, green and blue cells of an 8x8 grid.
"""

import struct
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx

from tkdnn_ros.backends.cpu import postprocess, preprocess_frame
from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import ENCODINGS, Frame, Pixels
from tkdnn_ros.models.evaluate import evaluate
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.perception.matching import match_boxes
from tkdnn_ros.precision.int8 import INT8_MAX
from tkdnn_ros.precision.lower import Calibration, write_calibration
from tkdnn_ros.sources import SourceFrame

_SCORE_LIMITS = {"fp32": 1e-4, "fp16": 5e-3, "int8": 3e-2}
_MOST_GREY_LEVELS = 3  # the kernel rounds as OpenCV does on x86-64, and OpenCV for Arm has other code
_SCENES = 6
_NODE_FRAMES = 120
_WARM_UP_FRAMES = 20

WIDTH = 1920
HEIGHT = 1080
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


def check_engine(options: Mapping[str, Any], precision: str) -> str:
    """Builds an engine, and runs scenes with known boxes through it, alone and in batches."""
    given = {**options, "precision": precision}
    if precision == "int8":
        given["calibration"] = Path(options["model"]).with_suffix(".json")
        _calibrate(load_model(options)[0], given["calibration"])
    images, expected = zip(*map(scene, range(_SCENES)), strict=True)
    start = time.monotonic()
    with Detector(**given) as detector:
        seconds = time.monotonic() - start
        alone = [detector.detect([image])[0] for image in images]
        error = max(
            require_same(found, wanted, _SCORE_LIMITS[precision], f"batch {found.timing.batch_size}")
            for found, wanted in zip([*alone, *detector.detect(images)], expected * 2, strict=True)
        )
    return (
        f"right at batch 1 and 2, with scores within {error:.1g}; ready in {seconds:.0f} s; "
        f"inference takes {np.median([found.timing.inference_ms for found in alone]):.2f} ms"
    )


def check_kernels(options: Mapping[str, Any], frame_memory: str) -> str:
    """Holds the CUDA kernels to their numpy twins, on the very tensors that they wrote and read."""
    random = np.random.default_rng(0)
    worst = 0.0
    boxes = 0
    frames = [_noise(random, name, *shape) for name in ENCODINGS for shape in ((1920, 1080, 0), (334, 518, 7))]
    for colours in random.integers(0, 256, (_SCENES, GRID, GRID, 3), np.uint8):
        frames.append(Frame.from_array(cv2.resize(colours, (640, 480), interpolation=cv2.INTER_NEAREST)))
    with Detector(**options, precision="fp32", frame_memory=frame_memory, threshold=0.001, nms_iou=0.1) as detector:
        model = detector.model
        runner: Any = detector.backend.runner  # a TensorRtRunner
        for frame in frames:
            what = f"{frame.width}x{frame.height} {frame.encoding}"
            (found,) = detector.detect([frame])
            with runner.gpu.current():
                tensors = {name: tensor.download(1)[0] for name, tensor in runner.tensors.items()}
            levels = 255 * float(np.abs(tensors[model.input_name] - preprocess_frame(frame, model.preprocess)).max())
            if not levels <= _MOST_GREY_LEVELS + 0.5:
                raise TkdnnError(f"preprocessing of {what} is off by {levels:.0f} grey levels")
            twin = postprocess(tensors, model, detector.nms_config, frame)
            require_same(found, twin, 1e-5, f"decoding and NMS of {what}")
            worst = max(worst, levels)
            boxes = boxes + len(twin)
    if not boxes:
        raise TkdnnError("the engine gave no boxes to compare")
    return f"{len(ENCODINGS)} encodings are within {worst:.0f} grey levels of OpenCV, and {boxes} boxes equal numpy's"


def check_node(options: Mapping[str, Any], precision: str) -> str:
    """Sends two 1080p cameras through the real node, on loopback. Each pair of frames waits for its boxes."""
    from tkdnn_ros.playback.demo import run_demo

    scenes = [scene(number) for number in range(_SCENES)]
    frames = (SourceFrame("scene", at, Frame.from_array(scenes[at % _SCENES][0])) for at in range(_NODE_FRAMES))
    totals = []
    arrivals = []
    with closing(run_demo(frames, {**options, "precision": precision})) as results:
        for received in results:
            expected = scenes[received.item.index % _SCENES][1]
            require_same(received.detections, expected, _SCORE_LIMITS[precision], received.camera)
            totals.append(received.timing["total_ms"])
            arrivals.append(time.monotonic())
    median, high = np.percentile(totals[_WARM_UP_FRAMES:], [50, 95])
    round_trip = np.median(np.diff(arrivals[_WARM_UP_FRAMES::2])) * 1e3
    return (
        f"{len(totals)} frames of 1080p came back right; total_ms is {median:.1f} (p50) and {high:.1f} (p95); "
        f"a round trip of two frames takes {round_trip:.0f} ms"
    )


def _noise(random: np.random.Generator, encoding: str, width: int, height: int, padding: int) -> Frame:
    layout = ENCODINGS[encoding]
    step = width * layout.pixel_bytes + padding
    return Frame.from_buffer(random.bytes(int(step * height * layout.plane_ratio)), width, height, step, encoding)


def write_model(folder: Path) -> Path:
    """Writes the cfg, weights and names, and returns the cfg. Three channels carry each cell's mean colour."""
    first = np.zeros((_CHANNELS, 3, 8, 8))
    second = np.zeros((_CHANNELS, _CHANNELS, 3, 3))
    third = np.zeros((_CHANNELS, _CHANNELS, 4, 4))
    head = np.zeros((8, _CHANNELS))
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


def _calibrate(model: Model, path: Path) -> None:
    """Writes INT8 scales from the peaks on one scene. Unlike `tkdnn calibrate`, it does without onnxruntime."""
    graph = model.network.make_graph()
    del graph.graph.output[:]
    graph.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in graph.graph.node)
    inputs = {model.input_name: preprocess_frame(Frame.from_array(scene(0)[0]), model.preprocess)[None]}
    tensors = {**inputs, **evaluate(graph, [inputs])[0]}
    scales = {name: float(np.abs(tensor).max()) / INT8_MAX for name, tensor in tensors.items()}
    write_calibration(path, Calibration(model.name, model.network.digest, scales, _FLOAT_LAYERS))


def scene(number: int) -> tuple[Pixels, Detections]:
    """A 1080p image with a square of each colour, and their boxes. Neighbouring numbers differ."""
    cell = np.array([WIDTH, HEIGHT]) // GRID
    places = np.array([(1 + (number + colour) % 6, 1 + 2 * colour) for colour in range(3)])
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for colour, (left, top) in enumerate(places * cell):
        image[top : top + cell[1], left : left + cell[0], 2 - colour] = 255
    boxes = np.hstack([(places - 0.25) * cell, (places + 1.25) * cell]).astype(np.float32)
    return image, Detections(boxes, np.full(3, _SCORE, np.float32), np.arange(3, dtype=np.int32), _LABELS)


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
