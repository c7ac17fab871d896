"""Feeds images, videos and bags to the pipeline."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tkdnn_ros.detector import Detector
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.offline import Moment, run_offline
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Sample
from tkdnn_ros.sources import Recording, SourceFrame, recordings


def detect(detector: Detector, files: Sequence[Path], cameras: Sequence[str] = ()) -> Iterator[Moment]:
    """A moment for each frame of these `input_files`. Each sample's `origin` is its `SourceFrame`."""
    for recording in recordings(files, cameras):
        yield from run_offline(Pipeline(detector, recording.cameras), _samples(recording))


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
