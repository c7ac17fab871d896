"""The active node: camera messages in, results out.

intake thread -> [decoder thread of a compressed camera] -> batcher -> GPU thread -> [drawing thread]
"""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from rclpy.node import Node

from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector
from tkdnn_ros.drawing import draw
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame
from tkdnn_ros.messages.cameras import frame_of
from tkdnn_ros.messages.images import ImageMessage, read_image_message
from tkdnn_ros.messages.results import Header, encode_bgr_image, encode_detections, encode_timing
from tkdnn_ros.node.camera_input import CameraInput
from tkdnn_ros.node.camera_output import CameraOutput
from tkdnn_ros.node.intake import Intake
from tkdnn_ros.node.ros_log import Throttle
from tkdnn_ros.node.without_gil import publish_serialized
from tkdnn_ros.options import NodeOptions
from tkdnn_ros.pipeline.batcher import Batcher
from tkdnn_ros.pipeline.dispatcher import Dispatcher
from tkdnn_ros.pipeline.newest import NewestOnly
from tkdnn_ros.pipeline.rate_cap import RateCap

log = logging.getLogger(__name__)

_REJECTION_LOG_PERIOD_S = 5.0


@dataclass(frozen=True)
class _Arrival:
    camera: int
    header: Header
    at: float


@dataclass(frozen=True)
class _Job:
    arrival: _Arrival
    frame: Frame


class Pipeline:
    """Runs once, from `start` to `stop`."""

    def __init__(
        self,
        node: Node,
        detector: Detector,
        inputs: Sequence[CameraInput],
        outputs: Sequence[CameraOutput],
        options: NodeOptions,
    ) -> None:
        self._inputs = inputs
        self._outputs = outputs
        self._options = options
        self._ros_clock = node.get_clock()
        self._rate_caps = [RateCap() for _ in inputs]
        self._rejection_log = Throttle(_REJECTION_LOG_PERIOD_S)
        self._batcher: Batcher[_Job] = Batcher(len(inputs), detector.options.max_batch, options.batch_timeout_ms / 1e3)
        self._dispatcher = Dispatcher(
            self._batcher,
            lambda job: self._is_fresh(job.arrival),
            lambda jobs: detector.submit([job.frame for job in jobs]),
            self._publish,
        )
        self._decoders: dict[int, NewestOnly[tuple[_Arrival, ImageMessage]]] = {
            number: NewestOnly(lambda item: self._decode(*item))
            for number, camera in enumerate(inputs)
            if camera.compressed
        }
        self._painters: list[NewestOnly[tuple[_Job, Detections]]] = [
            NewestOnly(lambda item: self._paint(*item)) for _ in inputs
        ]
        self._intake = Intake(node, inputs, self._receive)
        self._threads = ThreadPoolExecutor(1 + len(self._decoders) + len(self._painters), "pipeline")
        self._loops: list[Future[None]] = []

    def start(self, gpu_thread: Executor, fail: Callable[[BaseException], None]) -> None:
        """`fail` gets any error that ends one of the threads."""

        def check(loop: Future[None]) -> None:
            if error := loop.exception():
                fail(error)

        helpers: list[NewestOnly[Any]] = [*self._decoders.values(), *self._painters]
        self._loops = [
            self._threads.submit(self._intake.run),
            gpu_thread.submit(self._dispatcher.run),
            *(self._threads.submit(helper.run) for helper in helpers),
        ]
        for loop in self._loops:
            loop.add_done_callback(check)

    def update(self, options: NodeOptions) -> None:
        self._options = options
        self._dispatcher.set_timeout(options.batch_timeout_ms / 1e3)

    def stop(self) -> None:
        """When it returns, nothing more is published, and every frame has been counted."""
        self._intake.stop()
        wait(self._loops[:1])
        left = [job.arrival for job in self._dispatcher.stop()]
        left += [item[0] for decoder in self._decoders.values() if (item := decoder.stop())]
        for arrival in left:
            self._count(arrival, "dropped_inactive")
        for painter in self._painters:
            painter.stop()
        wait(self._loops)
        self._threads.shutdown()
        if any(loop.exception() for loop in self._loops):  # it took the frames in its hands along
            for tally in (camera.tally for camera in self._inputs):
                tally.count(
                    "dropped_inactive", tally["received"] - tally["processed"] - tally["rejected"] - tally.dropped
                )

    def _receive(self, camera: int, data: memoryview) -> None:
        source = self._inputs[camera]
        try:
            message = read_image_message(data, source.type_name)
        except BadFrameError as error:
            self._reject(source, error)
            return
        arrival = _Arrival(camera, message.header, source.heard_at)
        if source.compressed:
            if self._is_wanted(arrival) and self._decoders[camera].offer((arrival, message)):
                self._count(arrival, "dropped_busy")
        # A raw frame is checked first, so that a bad one does not use up the rate of the good ones.
        elif (frame := self._read(arrival, message)) and self._is_wanted(arrival):
            self._enqueue(_Job(arrival, frame))

    def _decode(self, arrival: _Arrival, message: ImageMessage) -> None:
        if frame := self._read(arrival, message):
            self._enqueue(_Job(arrival, frame))

    def _read(self, arrival: _Arrival, message: ImageMessage) -> Frame | None:
        camera = self._inputs[arrival.camera]
        try:
            frame = frame_of(message, camera.topic)
        except BadFrameError as error:
            self._reject(camera, error)
            return None
        camera.picture = f"{frame.width}x{frame.height} {frame.encoding}"
        return frame

    def _enqueue(self, job: _Job) -> None:
        if unwanted := self._dispatcher.offer(job.arrival.camera, job):
            self._count(job.arrival, "dropped_inactive" if unwanted is job else "dropped_busy")

    def _reject(self, camera: CameraInput, error: BadFrameError) -> None:
        camera.rejection = str(error)
        camera.tally.count("rejected")
        if self._rejection_log.allows(camera.name):
            log.warning("Camera %s: rejected a frame (%d so far): %s", camera.name, camera.tally["rejected"], error)

    def _is_wanted(self, arrival: _Arrival) -> bool:
        """Counts the frame as dropped if it is not."""
        if not self._is_fresh(arrival):
            return False
        if not self._rate_caps[arrival.camera].admits(arrival.at, self._options.max_rate_hz):
            self._count(arrival, "dropped_rate")
            return False
        return True

    def _is_fresh(self, arrival: _Arrival) -> bool:
        """Counts the frame as dropped if it is not."""
        limit_ms = self._options.max_frame_age_ms
        if limit_ms and self._age_ms(arrival) > limit_ms:
            self._count(arrival, "dropped_age")
            return False
        return True

    def _publish(self, jobs: list[_Job], results: list[Detections], left_at: float) -> None:
        # All the boxes go first: a planner waits for them, and nobody waits for the rest.
        times = []
        for job, detections in zip(jobs, results, strict=True):
            arrival = job.arrival
            self._outputs[arrival.camera].detections.publish(encode_detections(arrival.header, detections))
            times.append(((time.monotonic() - arrival.at) * 1e3, self._age_ms(arrival)))
        for job, detections, (total_ms, age_ms) in zip(jobs, results, times, strict=True):
            arrival = job.arrival
            camera, output = self._inputs[arrival.camera], self._outputs[arrival.camera]
            camera.tally.count_processed(total_ms, age_ms)
            if detections.non_finite:
                camera.tally.count("non_finite", detections.non_finite)
            timing = encode_timing(
                arrival.header,
                camera.name,
                detections,
                queue_ms=(left_at - arrival.at) * 1e3,
                total_ms=total_ms,
                age_ms=age_ms,
                dropped=camera.tally.dropped,
            )
            output.timing.publish(timing)
            if output.annotated.get_subscription_count():
                self._painters[arrival.camera].offer((job, detections))

    def _paint(self, job: _Job, detections: Detections) -> None:
        picture = encode_bgr_image(job.arrival.header, draw(job.frame, detections))
        publish_serialized(self._outputs[job.arrival.camera].annotated, picture)

    def _age_ms(self, arrival: _Arrival) -> float:
        return arrival.header.age_ms(self._ros_clock.now().nanoseconds)

    def _count(self, arrival: _Arrival, event: str) -> None:
        self._inputs[arrival.camera].tally.count(event)
