"""Runs images, videos, bags and cameras through the pipeline, and puts each result into words, JSON or a drawing."""

import logging
import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tkdnn_ros.detections import Detections, class_shares, depth_span
from tkdnn_ros.drawing import SEEN, draw
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame_source import SourceRequest
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import DEFAULT_NODE
from tkdnn_ros.options import PARAMETERS
from tkdnn_ros.pipeline.offline import FrameOutputs, OfflineRunner
from tkdnn_ros.sources import SourceFrame, claim_source, open_sources
from tkdnn_ros.system.files import replacing

log = logging.getLogger(__name__)

_MARK = b"\xff\xfe\x00\x0btkdnn_ros"  # a JPEG comment
_JFIF_HEADER_BYTES = 20


def detect(
    files: Sequence[Path],
    parameters: Mapping[str, Any],
    cameras: Sequence[str] = (),
    node: str = DEFAULT_NODE,
    borrows: bool = False,
) -> Generator[FrameOutputs, None, None]:
    """The outputs for each frame of these `input_files`, with the parameters of the node of this name.

    With `borrows`, the caller holds one frame at a time, and so a bag's frames need no copy.
    """
    # Each bag's memory would stay pinned to the end.
    runner = OfflineRunner(parameters, node, borrows=borrows and len(files) == 1, scene_for_each=True)
    damage: list[str] = []
    with closing(runner), closing(open_sources(files, cameras, runner.settings.node_options)) as sources:
        for source in sources:
            with runner.running(source) as run:
                yield from (each for each in run.frames if not each.result.rejection)
            damage += source.damage
    runner.errors.report()
    if damage:
        raise TkdnnError("\n".join(["the results are partial. Record or copy the input again.", *damage]))


def detect_camera(
    source: str, parameters: Mapping[str, Any], node: str = DEFAULT_NODE
) -> Generator[FrameOutputs, None, None]:
    """The outputs for each frame of a `source`, until it ends. A fault of the camera raises `TkdnnError`.

    If the parameters open the same source, it has that camera's name and settings.
    """
    url = PARAMETERS["source"].parse(source)
    # No frame waits for later ones: neither to fill a batch, nor for its result to be taken.
    one_by_one = {name: value for name, value in parameters.items() if name != "max_batch"}
    with closing(OfflineRunner(one_by_one, node, ahead=0, scene_for_each=True)) as runner:
        settings = runner.settings
        same = (each for each in settings.listed_cameras if settings.node_options_of(each).source == url)
        camera = next(same, Camera("", "camera"))
        gaps: list[int] = []
        options = replace(settings.node_options_of(camera), source=url)
        opened = claim_source(SourceRequest(camera.topic, camera, options, gaps.append))
        assert opened is not None
        try:
            with closing(opened), runner.running(opened) as run:
                yield from (each for each in run.frames if not each.result.rejection)
        finally:
            if gaps:
                log.warning("%s: %d frames were lost, or came while the detector was busy.", url, sum(gaps))
    runner.errors.report()


def to_json(outputs: FrameOutputs) -> dict[str, Any]:
    """One line of `tkdnn detect --json`. It shows the result as the last stage left it."""
    result = outputs.result
    frame = result.frame
    line: dict[str, Any] = {"source": frame.origin, "frame": frame.index}
    if frame.message or frame.header.frame_id:
        stamp_ns = frame.header.stamp_ns
        line |= {"camera": frame.camera.name, "stamp": stamp_ns / 1e9, "stamp_ns": stamp_ns}
    width, height = result.size
    line |= {"width": width, "height": height}
    for (output, camera), subject in outputs.outputs:
        if output.to_json and (value := output.to_json(result if camera else subject)) is not None:
            line[output.name] = value
    return line


def headline(found: Detections) -> str:
    """A frame's result in a few words."""
    if (shares := class_shares(found)) is not None:
        return ", ".join(f"{name} {share:.1%}" for name, share in shares.items()) or "no class"
    if (span := depth_span(found)) is None:
        return f"{len(found)} found"
    unit = "in metres" if found.depth_is_metric else "of unknown scale"
    return f"depth {unit}: {', '.join(f'{name} {value:.4g}' for name, value in span.items()) or 'none'}"


def remarks(found: Detections) -> list[str]:
    """What a mask, keypoints or an angle add to each box, in a few words."""
    if found.mask is not None:
        return [f"mask of {np.count_nonzero(patch.pixels())} px" for patch in found.mask.patches]
    if found.keypoints is not None:
        return [f"{(points[:, 2] >= SEEN).sum()} of {len(points)} keypoints seen" for points in found.keypoints]
    if found.xywhr is not None:
        return [
            f"{width:.1f} x {height:.1f} at {math.degrees(turn):.1f} deg" for *_, width, height, turn in found.xywhr
        ]
    return []


class Gallery:
    """Saves drawings in a folder. Of the files that are there, it replaces only earlier drawings."""

    def __init__(self, folder: Path, inputs: Sequence[Path] = ()) -> None:
        places = (place for path in inputs for place in (path, path.resolve()))
        if folder.resolve() in {(path if path.is_dir() else path.parent).resolve() for path in places}:
            raise TkdnnError(f"{folder} holds inputs, which drawings could overwrite. Draw into another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._stems: dict[str, str] = {}
        self._taken: set[str] = set()

    def save(self, item: SourceFrame, detections: Detections) -> Path:
        """Draws the boxes on the frame, and returns the file."""
        stem = self._stem(item.source, item.camera.replace("/", "_") or Path(item.source).stem)
        stem += "" if item.is_still else f"_{item.index:06d}"
        path = self._folder / f"{stem}.jpg"
        while path.exists() and not _is_drawing(path):
            path = path.with_suffix(".boxes.jpg")
        image = cv2.imencode(".jpg", draw(item.frame, detections))[1].tobytes()
        with replacing(path) as scratch:
            scratch.write_bytes(image[:_JFIF_HEADER_BYTES] + _MARK + image[_JFIF_HEADER_BYTES:])
        return path

    def _stem(self, source: str, wanted: str) -> str:
        """A file name for a source. Those that share a name, such as left/0.jpg and right/0.jpg, get one each."""
        if source not in self._stems:
            stem = wanted
            number = 1
            while stem in self._taken:
                number += 1
                stem = f"{wanted}-{number}"
            self._stems[source] = stem
            self._taken.add(stem)
        return self._stems[source]


def _is_drawing(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_JFIF_HEADER_BYTES + len(_MARK)).endswith(_MARK)
