"""Feeds a bag's frames and geometry to the pipeline."""

from collections.abc import Mapping
from contextlib import closing
from time import perf_counter
from typing import Any

from tkdnn_ros.backends.choose import decoder_name
from tkdnn_ros.bags.cameras import find_cameras
from tkdnn_ros.bags.frames import BagFrames
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.types import typestore
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE
from tkdnn_ros.models.load import load_model
from tkdnn_ros.options import MAX_BATCH, Options, parse_options, view_count
from tkdnn_ros.pipeline.geometry.recorded import RecordedGeometry
from tkdnn_ros.pipeline.geometry.shortfalls import Shortfalls
from tkdnn_ros.pipeline.offline import run_offline
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Sample
from tkdnn_ros.pipeline.settings import Settings, detector_options
from tkdnn_ros.system.staging import Staging
from tkdnn_ros.tools.replay.job import Job, Summary, staged
from tkdnn_ros.tools.replay.output import write_outputs
from tkdnn_ros.tools.shared.reports import ProgressCallback

_BATCHES_AHEAD = 2  # with one, the GPU would wait for an upload that starts only once the results are written


def replay(job: Job, options: Mapping[str, Any], progress: ProgressCallback = lambda *_: None) -> Summary:
    """Runs a job with a node's parameters. As in the node, `max_batch` has room for all cameras unless given."""
    settings, shortfalls = Settings(options, job.node), Shortfalls()
    with Bag(job.bag) as bag, Staging() as staging:
        scratch = staged(job, bag, staging)
        cameras = [camera for camera in _cameras(job, bag, settings) if settings.of_node(camera).enabled]
        if not cameras:
            raise TkdnnError("no camera is enabled. Check enabled in the parameter file.")
        settings.check(cameras)
        shared = parse_options(Options, detector_options(options))
        views = sum(view_count(settings.applied(shared, camera).tiles) for camera in cameras)
        model, settled = load_model(detector_options(options), {"max_batch": min(views, MAX_BATCH)})
        lent = (_BATCHES_AHEAD + 1) * settled.max_batch + 2  # to the pipeline, the frame written last, and the next
        has_jpeg = any(bag.topics[camera.topic].type == COMPRESSED_IMAGE for camera in cameras)
        leave_jpeg = has_jpeg and decoder_name(settled) != "cpu"
        with (
            closing(BagFrames(bag, cameras, job.window, lent, job.with_images, leave_jpeg)) as frames,
            Detector.from_model(model, settled) as detector,
        ):
            pipeline = Pipeline(detector, cameras, settings)
            if has_jpeg:  # on any topic, and before several threads ask for it
                detector.jpeg_decoder()
            typestore()  # loading the message types is start-up too
            began = perf_counter()
            samples = (
                Sample(each.camera, each.header, each.frame, each.message.time_ns / 1e9, each.skipped, each.message)
                for each in frames.borrow(detector.backend, pipeline.jpeg_decoder)
            )
            geometry = pipeline.geometry
            recorded = RecordedGeometry(geometry, bag, settings.resolve, job.window) if geometry else None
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
