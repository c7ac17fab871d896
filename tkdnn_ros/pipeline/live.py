"""The live runner, for cameras that do not wait. It only schedules: which frames go on, and on which thread.

a source's thread -> [a compressed camera's decoder thread] -> the GPU thread -> [the late thread] -> [a preview thread]
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from threading import Lock
from typing import Protocol

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Pixels
from tkdnn_ros.frame_source import FrameSource, InputFrame, SourceContext
from tkdnn_ros.images.bitstream import packet_kind, video_codec
from tkdnn_ros.messages.cameras import CompressedImage
from tkdnn_ros.options import NodeOptions
from tkdnn_ros.pipeline.batch import Batch, FrameResult, Latency
from tkdnn_ros.pipeline.batching import Batcher, Dispatcher, RateCap, SharedRateCap
from tkdnn_ros.pipeline.outputs import OutputTopic, When
from tkdnn_ros.pipeline.pipeline import PendingResults, Pipeline
from tkdnn_ros.pipeline.queues import DecodeQueue, LateQueue, NewestOnly, Queued
from tkdnn_ros.pipeline.stats import CameraStats
from tkdnn_ros.system.processes import named_threads
from tkdnn_ros.system.terminal import Throttle

log = logging.getLogger(__name__)

_REJECTION_LOG_PERIOD_S = 5.0


class Sink(Protocol):
    """Where results go: the node's publishers."""

    def is_wanted(self, topic: OutputTopic) -> bool:
        """Whether anyone listens."""

    def send(self, topics: Sequence[OutputTopic], subject: object) -> None:
        """Encodes `subject` for each of the topics that is wanted, and publishes it."""


class LiveRunner:
    """Runs a pipeline on its sources' newest frames, once, from `start` to `stop`.

    `stats` has an entry for each camera, by its name. `now_ns` is the clock of the frames' stamps.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        sources: Sequence[FrameSource],
        stats: Mapping[str, CameraStats],
        sink: Sink,
        now_ns: Callable[[], int],
    ) -> None:
        self._pipeline = pipeline
        self._sources = sources
        self._stats = stats
        self._sink = sink
        self._now_ns = now_ns
        cameras = pipeline.cameras
        self._numbers = {camera.name: number for number, camera in enumerate(cameras)}
        self._capping = Lock()
        self._rejection_log = Throttle(_REJECTION_LOG_PERIOD_S)
        self._near_miss_searches = Throttle(pipeline.config.node.diagnostics_period_s)
        self._preview_caps = {camera.name: RateCap() for camera in cameras}
        self._to_decode = {camera.name: DecodeQueue() for camera in cameras}
        self._dispatcher = Dispatcher(Batcher(len(cameras), pipeline.detector.options.max_batch, 0))
        self._late = LateQueue(len(cameras))
        self._to_preview = {camera.name: NewestOnly[FrameResult]() for camera in cameras}
        self._source_threads = named_threads(len(sources), "source")
        self._decoder_threads = named_threads(len(cameras), "decoder")
        self._late_thread = named_threads(1, "late")
        self._preview_threads = named_threads(len(cameras), "preview")
        self._loops: list[Future[None]] = []
        self.update()

    def start(self, gpu_thread: Executor, fail: Callable[[BaseException], None]) -> None:
        """Starts the threads. `fail` gets any error that ends one of them."""
        for stats in self._stats.values():
            stats.heard_at = time.monotonic()
        self._loops = [
            gpu_thread.submit(self._run_gpu),
            self._late_thread.submit(self._run_late_stages),
            *(self._decoder_threads.submit(self._run_decoder, queue) for queue in self._to_decode.values()),
            *(self._preview_threads.submit(self._run_previews, queue) for queue in self._to_preview.values()),
            *(self._source_threads.submit(self._run_source, source) for source in self._sources),
        ]
        for loop in self._loops:
            report_failure(loop, fail)

    def update(self) -> None:
        """Follows a new config of the pipeline."""
        self._rate_caps: dict[float, SharedRateCap] = defaultdict(SharedRateCap)
        self._dispatcher.set_timeout(self._pipeline.config.node.batch_timeout_ms / 1e3)

    def swap_detector(self, swap: Callable[[], None], max_batch: int) -> None:
        """Calls the result of `Pipeline.prepare_swap` between two batches, and waits for that."""
        self._dispatcher.between_batches(swap, max_batch)

    def retry_late_stages(self) -> None:
        """Call it when geometry has come, which a result that is held back may have waited for."""
        self._late.wake()

    def stop(self) -> None:
        """Closes the sources and ends the threads. Then nothing more is published, and every frame is counted."""
        for source in self._sources:
            source.close()
        self._source_threads.shutdown()
        self._dispatcher.stop()
        self._late.stop()
        for to_decode in self._to_decode.values():
            to_decode.stop()
        for to_preview in self._to_preview.values():
            to_preview.stop()
        wait(self._loops)
        for threads in (self._decoder_threads, self._late_thread, self._preview_threads):
            threads.shutdown()
        for stats in self._stats.values():
            stats.count("dropped_inactive", stats["received"] - stats["processed"] - stats["rejected"] - stats.dropped)

    # A source's thread, and a decoder's

    def _run_source(self, source: FrameSource) -> None:
        has_gpu = self._device() is not None
        context = SourceContext(self._pipeline.jpeg_decoder, allocate=self._pinned_buffer if has_gpu else None)
        with closing(source.frames(context)) as frames:
            for frame in frames:
                self._receive(frame)
                del frame  # it is large, and the next may be long in coming

    def _device(self) -> int | None:
        detector = self._pipeline.detector
        return detector.options.device if detector.identity["backend"] == "tensorrt" else None

    def _pinned_buffer(self, size: int) -> Pixels | None:
        return self._pipeline.detector.pinned_pool.take(size)  # a reload changes the pool

    def _receive(self, frame: InputFrame) -> None:
        name = frame.camera.name
        stats = self._stats[name]
        stats.heard_at = frame.time
        queue = self._to_decode[name]
        image = frame.image
        if not self._options(frame).enabled:
            queue.loss = "the camera was paused"
            return
        if isinstance(image, CompressedImage) and video_codec(image.format):
            # Later frames need this one, so the rate and the age are judged only once it is decoded.
            kind = packet_kind(image.format, image.data)
            stats.count("received", kind.has_frame)
            stats.count("dropped_busy", queue.offer(frame, kind))
            return
        stats.count("received")
        if isinstance(image, CompressedImage):
            if self._is_wanted(frame):
                stats.count("dropped_busy", queue.offer(frame))
        # A raw frame is checked first, so that a bad one does not use up the rate of the good ones.
        elif self._decode(frame) and self._is_wanted(frame):
            self._enqueue(frame)

    def _run_decoder(self, queue: DecodeQueue) -> None:
        video: LiveVideo | None = None
        while queued := queue.take():
            if queued.kind:
                video = video or LiveVideo(self._device())
                self._decode_packet(video, queued)
            elif self._decode(queued.frame):
                self._enqueue(queued.frame)
            del queued

    def _decode_packet(self, video: "LiveVideo", queued: Queued) -> None:
        frames, stale = video.decode(queued.frame, queued.loss)
        self._stats[queued.frame.camera.name].count("dropped_busy", stale)
        for frame in frames:
            if self._decode(frame) and self._is_wanted(frame):
                self._enqueue(frame)

    def _decode(self, frame: InputFrame) -> bool:
        """Decodes the frame's image, or counts it as rejected. Returns whether it is good."""
        try:
            image = frame.decoded(self._pipeline.jpeg_decoder(frame.camera))
        except BadFrameError as error:
            self._reject(frame, error)
            return False
        self._stats[frame.camera.name].image_format = f"{image.width}x{image.height} {image.encoding}"
        return True

    def _is_wanted(self, frame: InputFrame) -> bool:
        """Applies `max_frame_age_ms` and `max_rate_hz`, and counts what they drop."""
        if not self._is_fresh(frame):
            return False
        name = frame.camera.name
        rate_hz = self._options(frame).max_rate_hz
        with self._capping:
            is_admitted = self._rate_caps[rate_hz].admits(name, frame.time, frame.header.stamp_ns / 1e9, rate_hz)
        if not is_admitted:
            self._stats[name].count("dropped_rate")
        return is_admitted

    def _is_fresh(self, frame: InputFrame) -> bool:
        """Applies `max_frame_age_ms`, and counts what it drops."""
        limit_ms = self._options(frame).max_frame_age_ms
        if limit_ms and frame.header.age_ms(self._now_ns()) > limit_ms:
            self._stats[frame.camera.name].count("dropped_age")
            return False
        return True

    def _enqueue(self, frame: InputFrame) -> None:
        name = frame.camera.name
        replaced = self._dispatcher.offer(self._numbers[name], frame)
        if replaced is not None and replaced is not frame:
            self._stats[name].count("dropped_busy")

    def _reject(self, frame: InputFrame, error: BadFrameError) -> None:
        name = frame.camera.name
        stats = self._stats[name]
        stats.rejection = str(error)
        stats.count("rejected")
        if self._rejection_log.allows(name):
            log.warning("Camera %s: rejected a frame (%d so far): %s", name, stats["rejected"], error)

    def _options(self, frame: InputFrame) -> NodeOptions:
        return self._pipeline.config.cameras[frame.camera.name].node

    # The GPU thread

    def _run_gpu(self) -> None:
        for results, left_at in self._dispatcher.batches(self._submit, self._pipeline.work_ahead):
            self._publish_boxes(results, left_at)
            del results

    def _submit(self, frames: list[InputFrame]) -> PendingResults | None:
        fresh = [frame for frame in frames if self._is_fresh(frame)]
        if not fresh:
            return None
        near_misses = [frame.camera.name for frame in fresh if self._near_miss_searches.allows(frame.camera.name)]
        pending = self._pipeline.submit(fresh, near_misses)
        accepted = [result for result in pending.results if not result.rejection]
        if self._pipeline.has_late_stages:
            self._late.announce(accepted)
        for result in accepted:  # now, while this thread has nothing else to do
            result.keeps_image = self._admits_preview(result)
        return pending

    def _publish_boxes(self, results: list[FrameResult], left_at: float) -> None:
        pipeline = self._pipeline
        batch = Batch([], time.monotonic)
        for result in results:
            if result.rejection:
                self._reject(result.frame, result.rejection)
            else:
                batch.results.append(result)
        pipeline.run_early_stages(batch)
        for result in batch.results:
            self._sink.send(pipeline.due(When.FIRST, result.frame.camera), result)
            result.latency = self._latency(result, left_at)
        pipeline.after_boxes(batch)
        if pipeline.has_late_stages:  # or, under overload, objects would grow stale while boxes took the CPU
            self._late.wait_until_caught_up()
        for result in batch.results:
            self._stats[result.frame.camera.name].count_result(result)
            self._sink.send(pipeline.due(When.AFTER, result.frame.camera), result)
        if pipeline.has_late_stages:
            self._late.put(batch.results)
        else:
            self._publish_last(batch)

    def _latency(self, result: FrameResult, left_at: float) -> Latency:
        frame = result.frame
        age_ms = frame.header.age_ms(self._now_ns())
        return Latency(
            total_ms=(time.monotonic() - frame.time) * 1e3,
            queue_ms=(left_at - frame.time) * 1e3,
            age_ms=age_ms,
            dropped=self._stats[frame.camera.name].dropped,
            condition=result.condition or _stamp_fault(age_ms, result.config.node),
        )

    def _admits_preview(self, result: FrameResult) -> bool:
        camera = result.frame.camera
        if not any(map(self._sink.is_wanted, self._pipeline.due(When.PREVIEW, camera))):
            return False
        return self._preview_caps[camera.name].admits(result.frame.time, result.config.node.annotated_rate_hz)

    # The late thread, and a preview thread

    def _run_late_stages(self) -> None:
        for batch in self._late.batches(self._pipeline.deadline):
            self._pipeline.run_late_stages(batch)
            if batch.objects:
                self._sink.send(self._pipeline.due(When.OBJECTS), batch.objects)
            self._pipeline.after_objects(batch)
            self._publish_last(batch)
            del batch

    def _publish_last(self, batch: Batch) -> None:
        if batch.scene:
            self._sink.send(self._pipeline.due(When.SCENE), batch.scene)
        for result in batch.results:
            camera = result.frame.camera
            self._sink.send(self._pipeline.due(When.LAST, camera), result)
            self._stats[camera.name].count_located(result)
            if result.keeps_image:
                self._to_preview[camera.name].offer(result)
            else:
                result.frame.image = None

    def _run_previews(self, queue: NewestOnly[FrameResult]) -> None:
        while result := queue.take():
            self._sink.send(self._pipeline.due(When.PREVIEW, result.frame.camera), result)
            del result


def _stamp_fault(age_ms: float, options: NodeOptions) -> str:
    if options.late_ms and age_ms > options.late_ms:
        return "late"
    if options.future_ms and -age_ms > options.future_ms:
        return "future"
    return ""


def report_failure(loop: Future[None], fail: Callable[[BaseException], None]) -> None:
    """Has `fail` called with the error that ends a thread's loop, if one does."""

    def check(_: object) -> None:
        if error := loop.exception():
            fail(error)

    loop.add_done_callback(check)


class LiveVideo:
    """Turns one camera's packets into its frames, on the GPU of this number if that can."""

    def __init__(self, device: int | None) -> None:
        from tkdnn_ros.images.video import TopicDecoder  # late, since it loads FFmpeg

        self._decoder = TopicDecoder[InputFrame](is_live=True, device=device)
        self._gap_at = -math.inf

    def decode(self, packet: InputFrame, loss: str) -> tuple[list[InputFrame], int]:
        """The frames that come out for a packet, and how many more had stayed in the decoder over a gap."""
        message = packet.image
        assert isinstance(message, CompressedImage)
        now = packet.time
        if loss:
            self._gap_at = now
        decoded = self._decoder.decode(message.format, message.data, packet, packet.header.stamp_ns, loss)
        frames = []
        for frame, image in decoded:
            if frame.time >= self._gap_at or isinstance(image, BadFrameError):
                frame.image = image
                frame.time = now  # B-frames change the order, and the batcher's time must not go back
                frames.append(frame)
        return frames, len(decoded) - len(frames)
