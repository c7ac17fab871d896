"""Runs the pipeline on a recording, where no frame is dropped and no clock runs."""

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.outputs import ModelState, Topic, When
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Result, Sample
from tkdnn_ros.pipeline.steps import Step

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry.locator import Locator

_START_S = 0.3  # until then, it is no fault that a camera has not looked yet


class Moment(NamedTuple):
    """A frame's result, and all that the node would publish for it: each topic with what it encodes."""

    result: Result
    outputs: list[tuple[Topic, object]]


def run_offline(
    pipeline: Pipeline,
    samples: Iterable[Sample],
    ahead: int = 1,
    feed: Step | None = None,
    scene_for_each: bool = False,
) -> Iterator[Moment]:
    """A moment for each sample, in order. `feed` gives the pipeline's geometry what a result needs.

    A scene comes for each batch that the node would form, or with `scene_for_each` for each usable frame.
    """
    locator = pipeline.locator
    pipeline.steps = [*filter(None, [feed]), *pipeline.steps]
    if locator:
        pipeline.steps += [locator.place, _Scenes(locator).add]
        if len(locator.cameras) > 1 and not scene_for_each:
            samples = _in_batches(samples, locator.cameras, pipeline.settings.node_options.batch_timeout_ms / 1e3)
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
        if result.located:
            outputs += [(topic, result) for topic in pipeline.due(When.LOCATED, sample.camera)]
        if result.scene:
            outputs += [(topic, result.scene) for topic in of_scene]
        yield Moment(result, outputs)


def _in_batches(samples: Iterable[Sample], cameras: Collection[str], timeout_s: float) -> Iterator[Sample]:
    """Marks where the node's batches of these cameras would end: at the timeout, or when a camera comes again."""
    batch: dict[str, float] = {}
    held: Sample | None = None
    try:
        for sample in samples:
            name = sample.camera.name
            if name in batch or sample.time - min(batch.values(), default=sample.time) > timeout_s:
                batch.clear()
            if held:
                held.ends_batch = not batch
                yield held
            if name in cameras:
                batch[name] = sample.time
            held = sample
    except Exception:  # the frames before a damaged one still count
        if held:
            yield held
        raise
    if held:
        yield held


class _Scenes:
    """The step that gives a scene to the last result of each batch with a usable frame."""

    def __init__(self, locator: "Locator") -> None:
        self._locator = locator
        self._has_news = False
        self._started_at: float | None = None

    def add(self, result: Result) -> None:
        now = result.sample.time
        self._started_at = now if self._started_at is None else self._started_at
        self._has_news |= result.located is not None
        if not (self._has_news and result.sample.ends_batch):
            return
        self._has_news = False
        result.scene = self._locator.scene(now)
        if result.scene is None and now - self._started_at > _START_S:
            missing = self._locator.freshness.missing(now)
            reasons = " ".join(f"Camera {name}: {why}" for name, why in missing.items())
            result.problem = GeometryError("withheld", f"no objects, since a required camera had not looked. {reasons}")
