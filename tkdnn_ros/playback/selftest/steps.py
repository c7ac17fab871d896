"""The steps of the self-test. Each runs in a process of its own, and returns what it found or raises."""

import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tkdnn_ros.backends.cpu.backend import postprocess
from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.encodings import ENCODINGS
from tkdnn_ros.models.load import load_model
from tkdnn_ros.playback.selftest import squares
from tkdnn_ros.sources import SourceFrame

_SCORE_LIMITS = {"fp32": 1e-4, "fp16": 5e-3, "int8": 3e-2}
_MOST_GREY_LEVELS = 3  # the kernel rounds as OpenCV does on x86-64, and OpenCV for Arm has other code
_SCENES = 6
_NODE_FRAMES, _WARM_UP_FRAMES = 120, 20


def engine(options: Mapping[str, Any], precision: str) -> str:
    """Builds an engine, and runs scenes with known boxes through it, alone and in batches."""
    given = {**options, "precision": precision}
    if precision == "int8":
        given["calibration"] = Path(options["model"]).with_suffix(".json")
        squares.calibrate(load_model(options)[0], given["calibration"])
    pictures, expected = zip(*map(squares.scene, range(_SCENES)), strict=True)
    start = time.monotonic()
    with Detector(**given) as detector:
        seconds = time.monotonic() - start
        alone = [detector.detect([picture])[0] for picture in pictures]
        error = max(
            squares.require_same(found, wanted, _SCORE_LIMITS[precision], f"batch {found.timing.batch_size}")
            for found, wanted in zip([*alone, *detector.detect(pictures)], expected * 2, strict=True)
        )
    return (
        f"right at batch 1 and 2, with scores within {error:.1g}; ready in {seconds:.0f} s; "
        f"inference takes {np.median([found.timing.inference_ms for found in alone]):.2f} ms"
    )


def kernels(options: Mapping[str, Any], frame_memory: str) -> str:
    """Holds the CUDA kernels to their numpy twins, on the very tensors that they wrote and read."""
    from tkdnn_ros.backends.tensorrt.run_once import download

    random, worst, boxes = np.random.default_rng(0), 0.0, 0
    frames = [_noise(random, name, *shape) for name in ENCODINGS for shape in ((1920, 1080, 0), (334, 518, 7))]
    for colours in random.integers(0, 256, (_SCENES, squares.GRID, squares.GRID, 3), np.uint8):
        frames.append(Frame.from_array(cv2.resize(colours, (640, 480), interpolation=cv2.INTER_NEAREST)))
    with Detector(**options, precision="fp32", frame_memory=frame_memory, threshold=0.001, nms_iou=0.1) as detector:
        model, runner = detector.model, detector.backend.runner
        for frame in frames:
            what = f"{frame.width}x{frame.height} {frame.encoding}"
            (found,) = detector.detect([frame])
            with runner.gpu.current():  # type: ignore[attr-defined]
                tensors = {name: download(tensor, 1)[0] for name, tensor in runner.tensors.items()}  # type: ignore[attr-defined]
            levels = 255 * float(np.abs(tensors[model.input_name] - preprocess_frame(frame, model.preprocess)).max())
            if not levels <= _MOST_GREY_LEVELS + 0.5:
                raise TkdnnError(f"preprocessing of {what} is off by {levels:.0f} grey levels")
            twin = postprocess(tensors, model, detector.selection, frame)
            squares.require_same(found, twin, 1e-5, f"decoding and NMS of {what}")
            worst, boxes = max(worst, levels), boxes + len(twin)
    if not boxes:
        raise TkdnnError("the engine gave no boxes to compare")
    return f"{len(ENCODINGS)} encodings are within {worst:.0f} grey levels of OpenCV, and {boxes} boxes equal numpy's"


def node(options: Mapping[str, Any], precision: str) -> str:
    """Sends two 1080p cameras through the real node, on loopback. Each pair of frames waits for its boxes."""
    from tkdnn_ros.playback.demo.run import run_demo

    scenes = [squares.scene(number) for number in range(_SCENES)]
    frames = (SourceFrame("scene", at, Frame.from_array(scenes[at % _SCENES][0])) for at in range(_NODE_FRAMES))
    totals, arrivals = [], []
    with closing(run_demo(frames, {**options, "precision": precision})) as results:
        for received in results:
            expected = scenes[received.item.index % _SCENES][1]
            squares.require_same(received.detections, expected, _SCORE_LIMITS[precision], received.camera)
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
