"""Feeds images, videos and bags to the pipeline."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tkdnn_ros.detections import Detections, class_shares, depth_span
from tkdnn_ros.detector import Detector
from tkdnn_ros.drawing import SEEN
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.geometry.recorded import RecordedGeometry
from tkdnn_ros.pipeline.geometry.shortfalls import Shortfalls
from tkdnn_ros.pipeline.offline import Moment, run_offline
from tkdnn_ros.pipeline.pipeline import Ids, Pipeline
from tkdnn_ros.pipeline.sample import Sample
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.sources import Recording, SourceFrame, recordings


def detect(
    detector: Detector, files: Sequence[Path], cameras: Sequence[str] = (), settings: Settings | None = None
) -> Iterator[Moment]:
    """A moment for each frame of these `input_files`. Each sample's `origin` is its `SourceFrame`."""
    ids, shortfalls = Ids(), Shortfalls()
    for recording in recordings(files, cameras):
        pipeline, feed = Pipeline(detector, recording.cameras, settings, ids=ids), None
        if pipeline.geometry and recording.bag:
            feed = RecordedGeometry(pipeline.geometry, recording.bag, pipeline.settings.resolve).catch_up
        elif pipeline.locator:
            raise TkdnnError("locate needs a bag: images and videos have no CameraInfo and no transforms.")
        enabled = {camera for camera in recording.cameras if pipeline.settings.of_node(camera).enabled}
        moments = run_offline(
            pipeline, (each for each in _samples(recording) if each.camera in enabled), feed=feed, scene_for_each=True
        )
        yield from (moment for moment in shortfalls.noting(moments) if not moment.result.rejection)
    shortfalls.report()


def to_json(moment: Moment) -> dict[str, Any]:
    """One line of `tkdnn detect --json`."""
    item: SourceFrame = moment.result.sample.origin
    line: dict[str, Any] = {"source": item.source, "frame": item.index}
    if item.header:
        line |= {"camera": item.camera, "stamp": item.header.stamp_ns / 1e9, "stamp_ns": item.header.stamp_ns}
    line |= {"width": item.frame.width, "height": item.frame.height}
    values = {output.name: output.to_json(subject) for (output, _), subject in moment.outputs if output.to_json}
    return line | {name: value for name, value in values.items() if value is not None}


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


def _samples(recording: Recording) -> Iterator[Sample]:
    by_name = {camera.name: camera for camera in recording.cameras}
    for item in recording.frames:
        camera = by_name.get(item.camera, recording.cameras[0])
        yield Sample(camera, item.header or Header.at(round(item.time * 1e9)), item.frame, item.time, origin=item)
