"""Runs every frame of a bag through the detector, and writes the node's topics to a new bag."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from tkdnn_ros.bags.cameras import find_cameras, image_types
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.results_writer import (
    BagWriter,
    Provenance,
    read_provenance,
    refuse_all_but_one_bag,
    refuse_input,
    writing_bag,
)
from tkdnn_ros.drawing import draw
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cameras import TF_STATIC, Camera
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.messages.topics import DEFAULT_NODE
from tkdnn_ros.pipeline.offline import OfflineRun, OfflineRunner, RecordedGeometry
from tkdnn_ros.pipeline.outputs import When, recorded_topics
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.sources import BagSource
from tkdnn_ros.system.files import Guard, Staging, refuse_to_replace
from tkdnn_ros.system.terminal import Throttle
from tkdnn_ros.tools.replay_video import check_video_name, refuse_all_but_our_video, writing_video
from tkdnn_ros.tools.reports import ProgressCallback

_BATCHES_AHEAD = 2  # with one, the GPU would wait for an upload that starts only once the results are written

_PROGRESS_PERIOD_S = 0.05


@dataclass(frozen=True)
class Job:
    """What `replay` is asked to do: a recording, the part of it to run, and where the results go.

    Args:
        bag: A ROS 2 bag's folder, or a .mcap, .db3 or ROS 1 .bag file.
        output: A new folder, or a new .mcap file.
        cameras: Image topics; empty for all.
        camera_names: A name for each camera's results.
        window: The stretch of the bag to run.
        with_images: Whether the frames are copied into the output too.
        video: A video file to draw the results into.
        overwrite: Whether earlier outputs are replaced, once the run has succeeded.
        node: The full name of the node whose parameters are used.
        as_node: Whether the results get that node's topics, for the cameras in its parameters.

    Example:
        job = Job(Path("drive"), Path("baseline"), window=Window(0, 60))
    """

    bag: Path
    output: Path
    cameras: Sequence[str] = ()
    camera_names: Sequence[str] = ()
    window: Window = WHOLE
    with_images: bool = False
    video: Path | None = None
    overwrite: bool = False
    node: str = DEFAULT_NODE
    as_node: bool = False


@dataclass
class CameraSummary:
    """What became of one camera's frames."""

    topic: str
    frames: int = 0
    boxes: int = 0
    skipped: int = 0
    """Bad frames."""
    skip_reason: str = ""
    located: int = 0
    """The frames that gave objects in metres."""


@dataclass(frozen=True)
class Summary:
    """What a replay did."""

    output: Path
    identity: dict[str, str]
    cameras: dict[str, CameraSummary]
    frames: int
    seconds: float
    """From the end of start-up, which includes loading the model, until the output is on disk."""
    fps: float
    warnings: list[str]
    damage: list[str]
    """Those of the warnings that mean lost messages."""


def replay(job: Job, options: Mapping[str, Any], progress: ProgressCallback = lambda *_: None) -> Summary:
    """Runs every frame of a bag through the pipeline, and writes the node's topics to a new bag.

    Args:
        job: The bag, and where the results go.
        options: A node's parameters. As in the node, `max_batch` has room for all cameras unless it is given.
        progress: Is called now and then with the word "frames", how many are done, and how many there are.

    Returns:
        A `Summary` of the frames, boxes and bad frames of each camera, and of the time taken.

    Raises:
        TkdnnError: If the bag, the model or an option is at fault, or if a camera gave no results or no objects.

    Example:
        summary = replay(Job(Path("drive"), Path("baseline")), {"model": "yolox_s", "track": True})
        print(summary.frames, summary.fps)
    """
    runner = OfflineRunner(options, job.node, _BATCHES_AHEAD, borrows=True)
    with Bag(job.bag) as bag, Staging() as staging:
        scratch = _staged(job, bag, staging)
        source = BagSource(bag, _cameras(job, bag, runner.settings), job.window, keep_data=job.with_images)
        with closing(source), closing(runner), runner.running(source) as run:
            typestore()  # loading the message types is start-up too
            began = perf_counter()
            summaries = _write_outputs(scratch, bag, run, runner.settings, progress)
            seconds = perf_counter() - began
        began = perf_counter()
    seconds += perf_counter() - began  # the outputs' way to the disk counts, and the freeing of the engine does not
    runner.errors.report()
    assert source.reader is not None
    for summary in summaries.values():
        summary.skipped = source.reader.skipped[summary.topic]
        summary.skip_reason = source.reader.reasons.get(summary.topic, "")
    count = sum(summary.frames for summary in summaries.values())
    identity = run.pipeline.detector.identity
    return Summary(job.output, identity, summaries, count, seconds, count / seconds, bag.warnings, bag.damage)


def _staged(job: Job, bag: Bag, staging: Staging) -> Job:
    """The job, with the scratch paths of its outputs. It refuses a place where writing would lose something."""

    def guard(if_overwriting: Guard) -> Guard:
        def check(path: Path) -> None:
            refuse_input(path, bag)
            if job.overwrite:
                if_overwriting(path)
            else:
                refuse_to_replace(path)

        return check

    if job.video:
        check_video_name(job.video)
        if job.video.resolve().is_relative_to(job.output.resolve()):
            raise TkdnnError(f"the video {job.video} would be part of the bag {job.output}. Put it beside the bag.")
    output = staging.add(job.output, guard(refuse_all_but_one_bag))
    return replace(job, output=output, video=job.video and staging.add(job.video, guard(refuse_all_but_our_video)))


def _cameras(job: Job, bag: Bag, settings: Settings) -> list[Camera]:
    if not job.as_node or job.camera_names:
        return find_cameras(bag, job.cameras, job.camera_names)
    listed = [each for each in settings.listed_cameras if not job.cameras or each.topic in job.cameras]
    if not listed:
        raise TkdnnError("--as-node found no camera to run. Set cameras in the parameter file, and check --cameras.")
    return find_cameras(bag, [each.topic for each in listed], [each.name for each in listed])


def _write_outputs(
    job: Job, bag: Bag, run: OfflineRun, settings: Settings, progress: ProgressCallback
) -> dict[str, CameraSummary]:
    pipeline = run.pipeline
    node = settings.node if job.as_node else DEFAULT_NODE
    summaries = {camera.name: CameraSummary(camera.topic) for camera in pipeline.cameras}
    counts = [bag.topics[camera.topic].count for camera in pipeline.cameras]
    total = round(sum(counts) * _share(job.window, bag.seconds))
    with ExitStack() as stack:
        mosaic = None
        if job.video:
            fps = (max(counts) - 1) / bag.seconds if bag.seconds else 1
            from_above = bool(pipeline.config.locating)
            mosaic = stack.enter_context(writing_video(job.video, list(summaries), fps, from_above))
        # Masks and class maps shrink to almost nothing. Depth and photographs would only cost time.
        is_compressible = pipeline.detector.model.head.task in ("segment", "semantic") and not job.with_images
        writer = stack.enter_context(writing_bag(job.output, is_compressible))
        _add_topics(writer, job, bag, run, node)
        reports = Throttle(_PROGRESS_PERIOD_S)
        for done, (result, outputs, scene) in enumerate(run.frames, 1):
            camera = result.frame.camera
            message = result.frame.message
            assert message is not None
            if run.geometry:
                _copy_geometry(run.geometry, writer, message.time_ns)
            if job.with_images:
                writer.write(camera.topic, message.time_ns, message.cdr())
            for topic, subject in outputs:
                if (data := topic.output.encode(subject)) is not None:
                    writer.write(topic.name(node), message.time_ns, data)
            if mosaic:
                mosaic.add(camera.name, draw(result.frame.decoded(), result.detections), scene)
            summary = summaries[camera.name]
            summary.frames += not result.rejection
            summary.boxes += len(result.detections)
            summary.located += result.located is not None
            if reports.allows():
                progress("frames", done, max(done, total))
        if run.geometry:
            _copy_geometry(run.geometry, writer, math.inf)
        progress("frames", done, done)
        writer.describe(_provenance(job, bag, pipeline, settings))
    return summaries


def _add_topics(writer: BagWriter, job: Job, bag: Bag, run: OfflineRun, node: str) -> None:
    """Adds the results' topics, and beside objects the transforms and CameraInfo that a viewer needs."""
    pipeline = run.pipeline
    locates = bool(pipeline.config.locating)
    for topic in recorded_topics(pipeline.cameras, locates, pipeline.detector.model.head):
        writer.add_topic(topic.name(node), topic.output.type, latched=topic.output.when is When.MODEL)
    if job.with_images:
        for name, message_type in image_types(bag, [camera.topic for camera in pipeline.cameras]).items():
            writer.add_topic(name, message_type)
    if run.geometry and (locates or job.with_images):
        for name, source in run.geometry.keep(job.with_images).items():
            writer.add_topic(name, source.type, latched=source == TF_STATIC)


def _copy_geometry(recorded: RecordedGeometry, writer: BagWriter, until_ns: float) -> None:
    for message in recorded.kept_until(until_ns):
        writer.write(message.topic, message.time_ns, message.cdr())


def _share(window: Window, seconds: float) -> float:
    """About how much of a bag of this length lies in the window."""
    return max(0, min(seconds - window.start, window.duration or seconds)) / seconds if seconds else 1


def _provenance(job: Job, bag: Bag, pipeline: Pipeline, settings: Settings) -> Provenance:
    detector = pipeline.detector
    return Provenance(
        made_by="replay",
        source=str(job.bag),
        cameras={camera.name: camera.topic for camera in pipeline.cameras},
        start=job.window.start,
        duration=job.window.duration,
        identity={**detector.identity, "model_digest": detector.model.network.digest},
        options=asdict(detector.options) | settings.given,
        damage=[*read_provenance(bag).damage, *bag.damage],  # an output with its images can be replayed again
    )
