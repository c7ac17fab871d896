"""Every frame of a bag through the detector, into a bag of the node's topics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from pathlib import Path
from time import perf_counter
from typing import Any

from tkdnn_ros.bags.frames.bag_frames import BagFrame, BagFrames
from tkdnn_ros.bags.frames.cameras import find_cameras, picture_types
from tkdnn_ros.bags.frames.reader_process import ReaderProcess
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.results.provenance import Provenance, read_provenance
from tkdnn_ros.bags.results.replacing import refuse_all_but_one_bag, refuse_input
from tkdnn_ros.bags.results.writer import BagWriter, writing_bag
from tkdnn_ros.bags.types import typestore
from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector
from tkdnn_ros.drawing import draw
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import Header, encode_detections, encode_label_info, encode_timing
from tkdnn_ros.messages.topics import (
    DEFAULT_NODE,
    DETECTIONS,
    LABEL_INFO,
    TIMING,
    detections_topic,
    label_info_topic,
    timing_topic,
)
from tkdnn_ros.models.load import load_model
from tkdnn_ros.options import MAX_BATCH
from tkdnn_ros.system.staging import Guard, Staging, refuse_to_replace
from tkdnn_ros.tools.replay.video import check_video_name, refuse_all_but_our_video, writing_video
from tkdnn_ros.tools.shared.progress import Report

_BATCHES_AHEAD = 2  # with one, the GPU would wait for an upload that starts only once the results are written


@dataclass(frozen=True)
class Job:
    bag: Path
    output: Path
    cameras: Sequence[str] = ()
    """Image topics; empty for all."""
    camera_names: Sequence[str] = ()
    window: Window = WHOLE
    with_images: bool = False
    video: Path | None = None
    overwrite: bool = False


@dataclass
class CameraSummary:
    topic: str
    frames: int = 0
    boxes: int = 0
    skipped: int = 0
    """Bad frames."""
    skip_reason: str = ""


@dataclass(frozen=True)
class Summary:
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


def replay(job: Job, options: Mapping[str, Any], progress: Report = lambda *_: None) -> Summary:
    """`options` are a `Detector`'s. As in the node, `max_batch` is the number of cameras unless it is given."""
    with Bag(job.bag) as bag, Staging() as staging:
        staged = _stage(job, bag, staging)
        cameras = find_cameras(bag, job.cameras, job.camera_names)
        frames = BagFrames(bag, cameras, job.window)
        model, settled = load_model(options, {"max_batch": min(len(cameras), MAX_BATCH)})
        held = (_BATCHES_AHEAD + 1) * settled.max_batch + 1  # by `Detector.stream`, and the frame that was written last
        with (
            closing(ReaderProcess(bag, [each.topic for each in cameras], job.window, held, job.with_images)) as reader,
            Detector.from_model(model, settled) as detector,
        ):
            typestore()  # loading the message types is start-up too
            began = perf_counter()
            summaries = _run(staged, bag, cameras, frames.among(reader.decoded(detector.backend)), detector, progress)
    seconds = perf_counter() - began
    for summary in summaries.values():
        summary.skipped, summary.skip_reason = frames.skipped[summary.topic], frames.reasons.get(summary.topic, "")
    count = sum(summary.frames for summary in summaries.values())
    return Summary(job.output, detector.identity, summaries, count, seconds, count / seconds, bag.warnings, bag.damage)


def _stage(job: Job, bag: Bag, staging: Staging) -> Job:
    """The job, with the scratch paths of its outputs."""

    def guard(if_overwriting: Guard) -> Guard:
        def check(path: Path) -> None:
            refuse_input(path, bag)
            (if_overwriting if job.overwrite else refuse_to_replace)(path)

        return check

    if job.video:
        check_video_name(job.video)
        if job.video.resolve().is_relative_to(job.output.resolve()):
            raise TkdnnError(f"the video {job.video} would be part of the bag {job.output}. Put it beside the bag.")
    output = staging.add(job.output, guard(refuse_all_but_one_bag))
    return replace(job, output=output, video=job.video and staging.add(job.video, guard(refuse_all_but_our_video)))


def _run(
    job: Job,
    bag: Bag,
    cameras: list[Camera],
    frames: Iterable[BagFrame],
    detector: Detector,
    progress: Report,
) -> dict[str, CameraSummary]:
    summaries = {camera.name: CameraSummary(camera.topic) for camera in cameras}
    counts = [bag.topics[camera.topic].count for camera in cameras]
    total = round(sum(counts) * _share(job.window, bag.seconds))
    with ExitStack() as stack:
        mosaic = None
        if job.video:
            fps = (max(counts) - 1) / bag.seconds if bag.seconds else 1
            mosaic = stack.enter_context(writing_video(job.video, list(summaries), fps))
        writer = stack.enter_context(writing_bag(job.output))
        add_result_topics(writer, DEFAULT_NODE, cameras)
        for topic, message_type in picture_types(bag, [each.topic for each in cameras if job.with_images]).items():
            writer.add_topic(topic, message_type)
        for done, (item, detections) in enumerate(detector.stream(frames, attrgetter("frame"), _BATCHES_AHEAD), 1):
            if done == 1:
                header = Header(item.header.sec, item.header.nanosec, "")
                labels = encode_label_info(header, detector.labels, detector.options.threshold)
                writer.write(label_info_topic(DEFAULT_NODE), item.message.time_ns, labels)
            if job.with_images:
                writer.write(item.camera.topic, item.message.time_ns, item.message.cdr())
            _write_result(writer, item, detections)
            if mosaic:
                mosaic.add(item.camera.name, draw(item.frame, detections))
            summaries[item.camera.name].frames += 1
            summaries[item.camera.name].boxes += len(detections)
            progress("frames", done, max(done, total))
        progress("frames", done, done)
        writer.describe(_provenance(job, bag, cameras, detector))
    return summaries


def add_result_topics(writer: BagWriter, node: str, cameras: Sequence[Camera]) -> None:
    writer.add_topic(label_info_topic(node), LABEL_INFO, latched=True)
    for camera in cameras:
        writer.add_topic(detections_topic(node, camera.name), DETECTIONS)
        writer.add_topic(timing_topic(node, camera.name), TIMING)


def _write_result(writer: BagWriter, item: BagFrame, detections: Detections) -> None:
    name, time_ns, stages = item.camera.name, item.message.time_ns, detections.timing
    writer.write(detections_topic(DEFAULT_NODE, name), time_ns, encode_detections(item.header, detections))
    # Offline, a frame's wait says nothing about the detector, and its age nothing at all.
    total_ms = stages.upload_ms + stages.device_ms
    timing = encode_timing(
        item.header, name, detections, queue_ms=0, total_ms=total_ms, age_ms=math.nan, dropped=item.skipped
    )
    writer.write(timing_topic(DEFAULT_NODE, name), time_ns, timing)


def _share(window: Window, seconds: float) -> float:
    """About how much of a bag of this length lies in the window."""
    return max(0, min(seconds - window.start, window.duration or seconds)) / seconds if seconds else 1


def _provenance(job: Job, bag: Bag, cameras: list[Camera], detector: Detector) -> Provenance:
    return Provenance(
        made_by="replay",
        source=str(job.bag),
        cameras={camera.name: camera.topic for camera in cameras},
        start=job.window.start,
        duration=job.window.duration,
        identity={**detector.identity, "model_digest": detector.model.network.digest},
        options=asdict(detector.options),
        damage=[*read_provenance(bag).damage, *bag.damage],  # an output with its images can be replayed again
    )
