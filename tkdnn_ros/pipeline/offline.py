"""The offline runner, for `replay` and `detect`: it feeds a recording to the pipeline, and drops no frame."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from tkdnn_ros.backends.jpeg import decoder_name
from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.bags.storage import Message
from tkdnn_ros.detector import Detector, overlapped
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame_source import FrameSource, SourceContext
from tkdnn_ros.messages.cameras import GEOMETRY_TIMEOUT_S, TF_STATIC, GeometryTopic
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import CAMERA_INFO, DEFAULT_NODE, TRANSFORMS
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options
from tkdnn_ros.perception.objects import Scene
from tkdnn_ros.pipeline.batch import Batch, FrameResult, Ids
from tkdnn_ros.pipeline.outputs import ModelState, OutputTopic, When
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.sources import BagSource, ImageSource

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry import Geometry

log = logging.getLogger(__name__)

_START_S = 0.3  # until then, it is no fault that a camera has not looked yet
_LEAD_S = 1.0  # a stretch's first frames need the messages just before it


class FrameOutputs(NamedTuple):
    """A frame's result, and all that the node would publish for it: each topic with what it encodes."""

    result: FrameResult
    outputs: list[tuple[OutputTopic, object]]
    scene: Scene | None = None
    """Its batch's, with the batch's last frame."""


class OfflineRun(NamedTuple):
    """One source on its way through a pipeline."""

    pipeline: Pipeline
    geometry: "RecordedGeometry | None"
    frames: Iterator[FrameOutputs]
    """In the source's order. The work is done as they are taken."""


class OfflineRunner:
    """Runs sources, one after the other, with a node's parameters. It loads the model for the first, so close it.

    `ahead` batches are on the backend while the caller handles results. With `borrows`, frames stay in the source's
    memory, which the backend pins until the runner is closed. A scene comes for each batch that the node would form,
    or with `scene_for_each` for each usable frame.
    """

    def __init__(
        self,
        parameters: Mapping[str, Any],
        node: str = DEFAULT_NODE,
        ahead: int = 1,
        borrows: bool = False,
        scene_for_each: bool = False,
    ) -> None:
        self.settings = Settings(parameters, node)
        self.errors = ErrorSummary()
        self._ahead = ahead
        self._borrows = borrows
        self._scene_for_each = scene_for_each
        self._ids = Ids()
        self._loaded: tuple[Model, Options] | None = None
        self._detector: Detector | None = None

    @contextmanager
    def running(self, source: FrameSource) -> Iterator[OfflineRun]:
        """Starts a source, and a pipeline for those of its cameras that are enabled."""
        settings = self.settings
        settings.check(source.cameras)
        arguments = settings.model_arguments(source.cameras)
        source.cameras = list(filter(settings.is_enabled, source.cameras))
        if not source.cameras:
            raise TkdnnError("no camera is enabled. Check enabled in the parameter file.")
        self._loaded = self._loaded or load_model(*arguments)
        model, options = self._loaded
        config = replace(settings.resolve(model, options, source.cameras), are_stills=isinstance(source, ImageSource))
        if config.locating and not isinstance(source, BagSource):
            raise TkdnnError("locate needs a bag: images and videos have no CameraInfo and no transforms.")
        batched = config.locating if len(config.locating) > 1 and not self._scene_for_each else []
        held = (self._ahead + 1) * options.max_batch + 2  # by the backend, with the frame written last and the next
        if batched:
            held += len(source.cameras)
        has_jpeg = source.has_jpeg
        source.start(held if self._borrows else 0, leave_jpeg=has_jpeg and decoder_name(options) != "cpu")
        self._detector = self._detector or Detector.from_model(model, options)
        pipeline = Pipeline(self._detector, config, self._ids)
        if has_jpeg:
            pipeline.open_jpeg_decoder()
        geometry = None
        if pipeline.geometry and isinstance(source, BagSource):
            geometry = RecordedGeometry(pipeline.geometry, source.bag, settings.full_topic, source.window)
        context = SourceContext(pipeline.jpeg_decoder, pinner=self._detector.backend if self._borrows else None)
        with ExitStack() as stack:
            frames = stack.enter_context(closing(source.frames(context)))
            results = overlapped(frames, pipeline.submit, options.max_batch, self._ahead)
            batches = _node_batches(results, batched, config.node.batch_timeout_ms / 1e3)
            outputs = stack.enter_context(closing(self._run(pipeline, batches, geometry)))
            yield OfflineRun(pipeline, geometry, outputs)

    def close(self) -> None:
        """Frees the engine."""
        if self._detector:
            self._detector.close()

    def _run(
        self, pipeline: Pipeline, batches: Iterable[list[FrameResult]], geometry: "RecordedGeometry | None"
    ) -> Generator[FrameOutputs, None, None]:
        started_at = None
        for results in batches:
            now = results[-1].frame.time
            if geometry:
                geometry.catch_up(now)
            batch, frames = _run_stages(pipeline, results, now)
            if started_at is None:
                started_at = results[0].frame.time
                state = ModelState(Header.at(results[0].frame.header.stamp_ns), pipeline.detector)
                frames[0].outputs[:0] = [(topic, state) for topic in pipeline.due(When.MODEL)]
            if batch.withheld and now - started_at > _START_S:
                results[-1].problem = batch.withheld
            for frame in frames:
                self.errors.note(frame)
                yield frame


def _run_stages(pipeline: Pipeline, results: list[FrameResult], now: float) -> tuple[Batch, list[FrameOutputs]]:
    """Does for one batch what the live runner's threads do. No result has a deadline, so none is held back."""
    batch = Batch([result for result in results if not result.rejection], lambda: now)
    pipeline.run_early_stages(batch)
    pipeline.after_boxes(batch)
    outputs: dict[FrameResult, list[tuple[OutputTopic, object]]] = {result: [] for result in results}
    for result in batch.results:
        camera = result.frame.camera
        published = copy(result) if pipeline.has_late_stages else result  # as it is when its boxes go out
        topics = pipeline.due(When.FIRST, camera) + pipeline.due(When.AFTER, camera)
        outputs[result] += [(topic, published) for topic in topics]
    if len(batch.results) > 1:  # so that they are worked on side by side
        batch.coming = batch.results
    pipeline.run_late_stages(batch)
    pipeline.after_objects(batch)
    for result in batch.results:
        outputs[result] += [(topic, result) for topic in pipeline.due(When.LAST, result.frame.camera)]
    last = results[-1]
    if batch.scene:
        outputs[last] += [(topic, batch.scene) for topic in pipeline.due(When.OBJECTS) + pipeline.due(When.SCENE)]
    return batch, [FrameOutputs(each, outputs[each], batch.scene if each is last else None) for each in results]


def _node_batches(
    results: Iterable[FrameResult], cameras: Collection[str], timeout_s: float
) -> Iterator[list[FrameResult]]:
    """The batches that a node would form. One of `cameras` opens one, until the timeout or a camera comes again."""
    batch: dict[str, FrameResult] = {}
    opened_at = 0.0
    try:
        for result in results:
            frame = result.frame
            name = frame.camera.name
            if batch and (name in batch or frame.time - opened_at > timeout_s):
                yield list(batch.values())
                batch = {}
            if batch:
                batch[name] = result
            elif name in cameras:
                batch[name] = result
                opened_at = frame.time
            else:
                yield [result]
    except Exception:  # the frames before a damaged one still count
        if batch:
            yield list(batch.values())
        raise
    if batch:
        yield list(batch.values())


class RecordedGeometry:
    """Feeds a `Geometry` from a bag, always as far past a frame as the node would wait."""

    def __init__(self, geometry: "Geometry", bag: Bag, full_topic: Callable[[str], str], window: Window) -> None:
        self._geometry = geometry
        self._inputs: dict[str, GeometryTopic] = {}
        """Those that the bag has, by their topic in it."""
        for each in geometry.inputs:
            topic = full_topic(each.topic)
            if each.type == TRANSFORMS and topic not in bag.topics:  # a robot in a namespace often remaps them into it
                topic = full_topic(each.topic.lstrip("/"))
            if topic not in bag.topics:
                geometry.refuse(each, "the bag has no such topic.")
            elif bag.topics[topic].type != each.type:
                geometry.refuse(each, f"it carries {bag.topics[topic].type}, not {each.type}.")
            else:
                self._inputs[topic] = each
        self._messages = self._read(bag.reopened(), window) if self._inputs else iter(())
        self._next = next(self._messages, None)
        self._kept_topics: set[str] = set()
        self._kept: deque[Message] = deque()

    def catch_up(self, now: float) -> None:
        """Adds all that a batch of this time could have waited for."""
        while (message := self._next) and message.time_ns / 1e9 <= now + GEOMETRY_TIMEOUT_S:
            source = self._inputs[message.topic]
            try:
                self._geometry.add(source, message.checked_cdr())
                if message.topic in self._kept_topics:
                    self._kept.append(message)
            except BadFrameError as error:
                self._geometry.refuse(source, str(error))
            self._next = next(self._messages, None)

    def keep(self, with_ranges: bool) -> dict[str, GeometryTopic]:
        """Has `kept_until` give the transforms and CameraInfo, and depth and clouds if asked. Returns those topics."""
        kept = {
            name: each for name, each in self._inputs.items() if with_ranges or each.type in (TRANSFORMS, CAMERA_INFO)
        }
        self._kept_topics = set(kept)
        return kept

    def kept_until(self, time_ns: float) -> Iterator[Message]:
        """The kept messages that were recorded up to a time, each once."""
        while self._kept and self._kept[0].time_ns <= time_ns:
            yield self._kept.popleft()

    def _read(self, bag: Bag, window: Window) -> Iterator[Message]:
        start = max(0.0, window.start - _LEAD_S)
        duration = window.duration and window.start - start + window.duration + GEOMETRY_TIMEOUT_S
        lasting = [name for name, each in self._inputs.items() if each == TF_STATIC or each.type == CAMERA_INFO]
        earlier = bag.messages(lasting, Window(0, start)) if start and lasting else ()
        return chain(earlier, bag.messages(self._inputs, Window(start, duration)))


class ErrorSummary:
    """Counts the frames that gave no boxes or no objects, by camera and cause."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}
        self._located: set[str] = set()
        self._has_scene = False
        self._rejections: dict[str, str] = {}

    def note(self, frame: FrameOutputs) -> None:
        """Counts one frame."""
        result = frame.result
        camera = result.frame.camera.name
        if result.located:
            self._located.add(camera)
        if frame.scene:
            self._has_scene = True
        if problem := result.problem:
            self._counts[camera, problem.cause] += 1
            self._first.setdefault((camera, problem.cause), str(problem))
        if result.rejection:
            self._rejections.setdefault(camera, f"Camera {camera}: {result.rejection}")

    def report(self) -> None:
        """Warns of each cause. Raises `TkdnnError` if a view did not fit, or no frame of a camera was placed."""
        failures = []
        for (camera, cause), count in self._counts.items():
            line = f"Camera {camera}, in {count} frames: {self._first[camera, cause]}"
            if camera in self._located:
                log.warning("%s", line)
            else:
                failures.append(line)
        if self._rejections:
            raise TkdnnError(
                "\n".join(["some frames gave no result. The others are complete.", *self._rejections.values()])
            )
        if self._located and not self._has_scene and not failures:
            raise TkdnnError(
                "the boxes are complete, but there are no objects, since the required cameras never all looked at one "
                "time. Check that each has frames, or set camera.NAME.required to false."
            )
        if failures:
            raise TkdnnError("\n".join(["the boxes are complete, but a camera gave no objects at all.", *failures]))
