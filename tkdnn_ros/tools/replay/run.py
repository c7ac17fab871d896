"""Feeds a bag's frames to the pipeline, and writes its outputs to a new bag."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from time import perf_counter
from typing import Any

from tkdnn_ros.bags.frames.bag_frames import BagFrames
from tkdnn_ros.bags.frames.cameras import find_cameras, picture_types
from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.bags.results.provenance import Provenance, read_provenance
from tkdnn_ros.bags.results.writer import writing_bag
from tkdnn_ros.bags.types import typestore
from tkdnn_ros.detector import Detector
from tkdnn_ros.drawing import draw
from tkdnn_ros.messages.topics import DEFAULT_NODE
from tkdnn_ros.models.load import load_model
from tkdnn_ros.options import MAX_BATCH
from tkdnn_ros.pipeline.offline import Moment, run_offline
from tkdnn_ros.pipeline.outputs import When, recorded_topics
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Sample
from tkdnn_ros.system.staging import Staging
from tkdnn_ros.tools.replay.job import CameraSummary, Job, Summary, staged
from tkdnn_ros.tools.replay.video import writing_video
from tkdnn_ros.tools.shared.progress import Report

_BATCHES_AHEAD = 2  # with one, the GPU would wait for an upload that starts only once the results are written


def replay(job: Job, options: Mapping[str, Any], progress: Report = lambda *_: None) -> Summary:
    """Runs a job with a `Detector`'s options. As in the node, `max_batch` is the number of cameras unless given."""
    with Bag(job.bag) as bag, Staging() as staging:
        scratch = staged(job, bag, staging)
        cameras = find_cameras(bag, job.cameras, job.camera_names)
        model, settled = load_model(options, {"max_batch": min(len(cameras), MAX_BATCH)})
        lent = (_BATCHES_AHEAD + 1) * settled.max_batch + 1  # to the pipeline, and the frame that was written last
        with (
            closing(BagFrames(bag, cameras, job.window, lent, job.with_images)) as frames,
            Detector.from_model(model, settled) as detector,
        ):
            pipeline = Pipeline(detector, cameras)
            typestore()  # loading the message types is start-up too
            began = perf_counter()
            samples = (
                Sample(each.camera, each.header, each.frame, each.message.time_ns / 1e9, each.skipped, each.message)
                for each in frames.borrow(detector.backend)
            )
            summaries = _write(scratch, bag, pipeline, run_offline(pipeline, samples, _BATCHES_AHEAD), progress)
            seconds = perf_counter() - began
        began = perf_counter()
    seconds += perf_counter() - began  # the outputs' way to the disk counts, and the freeing of the engine does not
    for summary in summaries.values():
        summary.skipped, summary.skip_reason = frames.skipped[summary.topic], frames.reasons.get(summary.topic, "")
    count = sum(summary.frames for summary in summaries.values())
    return Summary(job.output, detector.identity, summaries, count, seconds, count / seconds, bag.warnings, bag.damage)


def _write(
    job: Job, bag: Bag, pipeline: Pipeline, moments: Iterable[Moment], progress: Report
) -> dict[str, CameraSummary]:
    cameras = pipeline.cameras
    summaries = {camera.name: CameraSummary(camera.topic) for camera in cameras}
    counts = [bag.topics[camera.topic].count for camera in cameras]
    total = round(sum(counts) * _share(job.window, bag.seconds))
    with ExitStack() as stack:
        mosaic = None
        if job.video:
            fps = (max(counts) - 1) / bag.seconds if bag.seconds else 1
            mosaic = stack.enter_context(writing_video(job.video, list(summaries), fps))
        writer = stack.enter_context(writing_bag(job.output))
        for topic in recorded_topics(cameras):
            writer.add_topic(topic.name(DEFAULT_NODE), topic.output.type, latched=topic.output.when is When.MODEL)
        for name, message_type in picture_types(bag, [each.topic for each in cameras if job.with_images]).items():
            writer.add_topic(name, message_type)
        for done, (result, outputs) in enumerate(moments, 1):
            camera, message = result.sample.camera, result.sample.origin
            if job.with_images:
                writer.write(camera.topic, message.time_ns, message.cdr())
            for topic, subject in outputs:
                writer.write(topic.name(DEFAULT_NODE), message.time_ns, topic.output.encode(subject))
            if mosaic:
                mosaic.add(camera.name, draw(result.sample.frame(), result.detections))
            summaries[camera.name].frames += 1
            summaries[camera.name].boxes += len(result.detections)
            progress("frames", done, max(done, total))
        progress("frames", done, done)
        writer.describe(_provenance(job, bag, pipeline))
    return summaries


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
        options=asdict(detector.options),
        damage=[*read_provenance(bag).damage, *bag.damage],  # an output with its images can be replayed again
    )
