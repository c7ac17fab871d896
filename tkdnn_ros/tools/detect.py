"""Feeds images, videos and bags to the pipeline."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.geometry.recorded import RecordedGeometry
from tkdnn_ros.pipeline.geometry.shortfalls import Shortfalls
from tkdnn_ros.pipeline.offline import Moment, run_offline
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Sample
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.sources import Recording, SourceFrame, recordings


def detect(
    detector: Detector, files: Sequence[Path], cameras: Sequence[str] = (), settings: Settings | None = None
) -> Iterator[Moment]:
    """A moment for each frame of these `input_files`. Each sample's `origin` is its `SourceFrame`."""
    ids, shortfalls = itertools.count(1), Shortfalls()
    for recording in recordings(files, cameras):
        pipeline, feed = Pipeline(detector, recording.cameras, settings, ids=ids), None
        if pipeline.geometry and recording.bag:
            feed = RecordedGeometry(pipeline.geometry, recording.bag, pipeline.settings.resolve).catch_up
        elif pipeline.locator:
            raise TkdnnError("locate needs a bag: images and videos have no CameraInfo and no transforms.")
        enabled = {camera for camera in recording.cameras if pipeline.settings.of_node(camera).enabled}
        moments = run_offline(pipeline, (each for each in _samples(recording) if each.camera in enabled), feed=feed)
        yield from (moment for moment in shortfalls.noting(moments) if not moment.result.rejection)
    shortfalls.report()


def to_json(moment: Moment) -> dict[str, Any]:
    """One line of `tkdnn detect --json`."""
    item: SourceFrame = moment.result.sample.origin
    line: dict[str, Any] = {"source": item.source, "frame": item.index}
    if item.header:
        line |= {"camera": item.camera, "stamp": item.header.stamp_ns / 1e9, "stamp_ns": item.header.stamp_ns}
    line |= {"width": item.frame.width, "height": item.frame.height}
    return line | {output.name: output.to_json(subject) for (output, _), subject in moment.outputs if output.to_json}


def _samples(recording: Recording) -> Iterator[Sample]:
    by_name = {camera.name: camera for camera in recording.cameras}
    for item in recording.frames:
        camera = by_name.get(item.camera, recording.cameras[0])
        yield Sample(camera, item.header or Header.at(round(item.time * 1e9)), item.frame, item.time, origin=item)
