"""Runs the pipeline on a recording, where no frame is dropped and no clock runs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.outputs import ModelState, Topic, When
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Result, Sample
from tkdnn_ros.pipeline.steps import Step


class Moment(NamedTuple):
    """A frame's result, and all that the node would publish for it: each topic with what it encodes."""

    result: Result
    outputs: list[tuple[Topic, object]]


def run_offline(
    pipeline: Pipeline, samples: Iterable[Sample], ahead: int = 1, feed: Step | None = None
) -> Iterator[Moment]:
    """A moment for each sample, in order. `feed` gives the pipeline's geometry what a result needs."""
    pipeline.steps = [*filter(None, [feed]), *pipeline.steps, *([pipeline.locator.place] if pipeline.locator else [])]
    of_scene = pipeline.due(When.SCENE)
    of_camera = {
        each.name: pipeline.due(When.FIRST, each) + pipeline.due(When.AFTER, each) for each in pipeline.cameras
    }
    for number, result in enumerate(pipeline.stream(samples, ahead)):
        sample = result.sample
        outputs: list[tuple[Topic, object]] = []
        if number == 0:
            state = ModelState(Header.at(sample.header.stamp_ns), pipeline.detector)
            outputs += [(topic, state) for topic in pipeline.due(When.MODEL)]
        if not result.rejection:
            outputs += [(topic, result) for topic in of_camera[sample.camera.name]]
        if result.scene:
            outputs += [(topic, result.scene) for topic in of_scene]
        yield Moment(result, outputs)
