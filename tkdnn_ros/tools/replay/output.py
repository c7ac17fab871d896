"""Writes a replay's results: the bag, and the video."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict

from tkdnn_ros.bags.cameras import picture_types
from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.bags.results.provenance import Provenance, read_provenance
from tkdnn_ros.bags.results.writer import BagWriter, writing_bag
from tkdnn_ros.drawing import draw
from tkdnn_ros.messages.topics import DEFAULT_NODE
from tkdnn_ros.pipeline.geometry.recorded import RecordedGeometry
from tkdnn_ros.pipeline.geometry.topics import TF_STATIC
from tkdnn_ros.pipeline.offline import Moment
from tkdnn_ros.pipeline.outputs import When, recorded_topics
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.system.terminal import Throttle
from tkdnn_ros.tools.replay.job import CameraSummary, Job
from tkdnn_ros.tools.replay.video import writing_video
from tkdnn_ros.tools.shared.reports import ProgressCallback

_PROGRESS_PERIOD_S = 0.05


def write_outputs(
    job: Job,
    bag: Bag,
    pipeline: Pipeline,
    moments: Iterable[Moment],
    recorded: RecordedGeometry | None,
    progress: ProgressCallback,
) -> dict[str, CameraSummary]:
    """Writes each moment, and beside objects the transforms and CameraInfo that a viewer needs."""
    cameras, locates, head = pipeline.cameras, pipeline.locator is not None, pipeline.detector.model.head
    node = pipeline.settings.node if job.as_node else DEFAULT_NODE
    summaries = {camera.name: CameraSummary(camera.topic) for camera in cameras}
    counts = [bag.topics[camera.topic].count for camera in cameras]
    total = round(sum(counts) * _share(job.window, bag.seconds))
    with ExitStack() as stack:
        mosaic = None
        if job.video:
            fps = (max(counts) - 1) / bag.seconds if bag.seconds else 1
            mosaic = stack.enter_context(writing_video(job.video, list(summaries), fps, from_above=locates))
        # Masks and class maps shrink to almost nothing. Depth and photographs would only cost time.
        is_compressible = head.task in ("segment", "semantic") and not job.with_images
        writer = stack.enter_context(writing_bag(job.output, is_compressible))
        for topic in recorded_topics(cameras, locates, head):
            writer.add_topic(topic.name(node), topic.output.type, latched=topic.output.when is When.MODEL)
        for name, message_type in picture_types(bag, [each.topic for each in cameras if job.with_images]).items():
            writer.add_topic(name, message_type)
        for name, source in (
            recorded.keep(job.with_images) if recorded and (locates or job.with_images) else {}
        ).items():
            writer.add_topic(name, source.type, latched=source == TF_STATIC)
        reports = Throttle(_PROGRESS_PERIOD_S)
        for done, (result, outputs) in enumerate(moments, 1):
            camera, message = result.sample.camera, result.sample.origin
            if recorded:
                _copy_geometry(recorded, writer, message.time_ns)
            if job.with_images:
                writer.write(camera.topic, message.time_ns, message.cdr())
            for topic, subject in outputs:
                if (data := topic.output.encode(subject)) is not None:
                    writer.write(topic.name(node), message.time_ns, data)
            if mosaic:
                mosaic.add(camera.name, draw(result.sample.frame(), result.detections), result.scene)
            summary = summaries[camera.name]
            summary.frames += not result.rejection
            summary.boxes += len(result.detections)
            summary.located += result.located is not None
            if reports.allows():
                progress("frames", done, max(done, total))
        if recorded:
            _copy_geometry(recorded, writer, math.inf)
        progress("frames", done, done)
        writer.describe(_provenance(job, bag, pipeline))
    return summaries


def _copy_geometry(recorded: RecordedGeometry, writer: BagWriter, until_ns: float) -> None:
    for message in recorded.kept_until(until_ns):
        writer.write(message.topic, message.time_ns, message.cdr())


def _share(window: Window, seconds: float) -> float:
    """About how much of a bag of this length lies in the window."""
    return max(0, min(seconds - window.start, window.duration or seconds)) / seconds if seconds else 1


def _provenance(job: Job, bag: Bag, pipeline: Pipeline) -> Provenance:
    detector = pipeline.detector
    return Provenance(
        made_by="replay",
        source=str(job.bag),
        cameras={camera.name: camera.topic for camera in pipeline.cameras},
        start=job.window.start,
        duration=job.window.duration,
        identity={**detector.identity, "model_digest": detector.model.network.digest},
        options=asdict(detector.options) | pipeline.settings.given,
        damage=[*read_provenance(bag).damage, *bag.damage],  # an output with its images can be replayed again
    )
