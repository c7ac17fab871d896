"""Feeds a bag's frames and geometry to the pipeline."""

from collections.abc import Mapping
from contextlib import closing
from time import perf_counter
from typing import Any

from tkdnn_ros.bags.frames.bag_frames import BagFrames
from tkdnn_ros.bags.frames.cameras import find_cameras
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.types import typestore
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.models.load import load_model
from tkdnn_ros.options import MAX_BATCH
from tkdnn_ros.pipeline.geometry.recorded import RecordedGeometry
from tkdnn_ros.pipeline.geometry.shortfalls import Shortfalls
from tkdnn_ros.pipeline.offline import run_offline
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Sample
from tkdnn_ros.pipeline.settings import Settings, detector_options
from tkdnn_ros.system.staging import Staging
from tkdnn_ros.tools.replay.job import Job, Summary, staged
from tkdnn_ros.tools.replay.output import write_outputs
from tkdnn_ros.tools.shared.progress import Report

_BATCHES_AHEAD = 2  # with one, the GPU would wait for an upload that starts only once the results are written


def replay(job: Job, options: Mapping[str, Any], progress: Report = lambda *_: None) -> Summary:
    """Runs a job with a node's parameters. As in the node, `max_batch` is the number of cameras unless given."""
    settings, shortfalls = Settings(options, job.node), Shortfalls()
    with Bag(job.bag) as bag, Staging() as staging:
        scratch = staged(job, bag, staging)
        cameras = _cameras(job, bag, settings)
        settings.check(cameras)
        model, settled = load_model(detector_options(options), {"max_batch": min(len(cameras), MAX_BATCH)})
        lent = (_BATCHES_AHEAD + 1) * settled.max_batch + 1  # to the pipeline, and the frame that was written last
        with (
            closing(BagFrames(bag, cameras, job.window, lent, job.with_images)) as frames,
            Detector.from_model(model, settled) as detector,
        ):
            pipeline = Pipeline(detector, cameras, settings)
            typestore()  # loading the message types is start-up too
            began = perf_counter()
            samples = (
                Sample(each.camera, each.header, each.frame, each.message.time_ns / 1e9, each.skipped, each.message)
                for each in frames.borrow(detector.backend)
            )
            recorded = pipeline.geometry and RecordedGeometry(pipeline.geometry, bag, settings.resolve, job.window)
            pipeline_moments = run_offline(pipeline, samples, _BATCHES_AHEAD, recorded.catch_up if recorded else None)
            summaries = write_outputs(scratch, bag, pipeline, shortfalls.noting(pipeline_moments), recorded, progress)
            seconds = perf_counter() - began
        began = perf_counter()
    seconds += perf_counter() - began  # the outputs' way to the disk counts, and the freeing of the engine does not
    shortfalls.report()
    for summary in summaries.values():
        summary.skipped, summary.skip_reason = frames.skipped[summary.topic], frames.reasons.get(summary.topic, "")
    count = sum(summary.frames for summary in summaries.values())
    return Summary(job.output, detector.identity, summaries, count, seconds, count / seconds, bag.warnings, bag.damage)


def _cameras(job: Job, bag: Bag, settings: Settings) -> list[Camera]:
    if not job.as_node or job.camera_names:
        return find_cameras(bag, job.cameras, job.camera_names)
    listed = [each for each in settings.listed_cameras if not job.cameras or each.topic in job.cameras]
    if not listed:
        raise TkdnnError("--as-node found no camera to run. Set cameras in the parameter file, and check --cameras.")
    return find_cameras(bag, [each.topic for each in listed], [each.name for each in listed])
