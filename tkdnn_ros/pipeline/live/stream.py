"""The threads between the cameras' messages and the published results.

the caller's thread -> [decoder thread of a compressed camera] -> batcher -> GPU thread -> [locating thread]
-> [thread for spare outputs]
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, wait
from threading import Lock

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.images import read_image_message
from tkdnn_ros.options import NodeOptions
from tkdnn_ros.pipeline.live.batcher import Batcher
from tkdnn_ros.pipeline.live.dispatcher import Dispatcher
from tkdnn_ros.pipeline.live.newest import NewestOnly
from tkdnn_ros.pipeline.live.publishing import Outlet, Publishing
from tkdnn_ros.pipeline.live.rate_cap import SharedRateCap
from tkdnn_ros.pipeline.live.tally import Tally
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Result, Sample
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.system.processes import named_threads
from tkdnn_ros.system.terminal import Throttle

log = logging.getLogger(__name__)

_REJECTION_LOG_PERIOD_S = 5.0


class LiveStream:
    """Runs a pipeline on the newest frames, once, from `start` to `stop`.

    Cameras go by their number in the pipeline, and `tallies` has one for each. `now_ns` is the clock of their stamps.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        tallies: Sequence[Tally],
        outlet: Outlet,
        settings: Settings,
        now_ns: Callable[[], int],
    ) -> None:
        self._pipeline, self._tallies, self._now_ns = pipeline, tallies, now_ns
        cameras = pipeline.cameras
        self._options: list[NodeOptions] = []
        self._capping = Lock()
        self._rejection_log = Throttle(_REJECTION_LOG_PERIOD_S)
        self._near_miss_searches = Throttle(settings.node_options.diagnostics_period_s)
        batcher: Batcher[Sample] = Batcher(len(cameras), pipeline.detector.options.max_batch, 0)
        self._dispatcher = Dispatcher(batcher, self._drop_unless_fresh, pipeline.submit, self._publish)
        self._publishing = Publishing(pipeline, tallies, self._options, outlet, now_ns)
        self._decoders = {number: NewestOnly(self._decode) for number, each in enumerate(cameras) if each.compressed}
        self._helpers = [*self._decoders.values(), *self._publishing.helpers]
        self.update(settings)
        self._threads = named_threads(len(self._helpers), "pipeline")
        self._loops: list[Future[None]] = []

    def start(self, gpu_thread: Executor, fail: Callable[[BaseException], None]) -> None:
        """Starts the threads. `fail` gets any error that ends one of them."""
        self._loops = [
            gpu_thread.submit(self._dispatcher.run),
            *(self._threads.submit(each.run) for each in self._helpers),
        ]
        for loop in self._loops:
            report_failure(loop, fail)

    def update(self, settings: Settings) -> None:
        """Takes the new values of the live options."""
        self._options[:] = map(settings.of_node, self._pipeline.cameras)
        self._rate_caps: dict[float, SharedRateCap] = defaultdict(SharedRateCap)
        self._dispatcher.set_timeout(settings.node_options.batch_timeout_ms / 1e3)

    def swap_detector(self, swap: Callable[[], None], max_batch: int) -> None:
        """Calls the result of `Pipeline.prepare_swap` between two batches, and waits for that."""
        self._dispatcher.between_batches(swap, max_batch)

    def stop(self) -> None:
        """Ends the threads. Call it after the last `receive`: then nothing more is published, and all is counted."""
        self._dispatcher.stop()
        for helper in self._helpers:
            helper.stop()
        wait(self._loops)
        self._threads.shutdown()
        for tally in self._tallies:
            tally.count("dropped_inactive", tally["received"] - tally["processed"] - tally["rejected"] - tally.dropped)

    def receive(self, number: int, data: memoryview) -> None:
        """Takes one message of a camera, as CDR. Each camera may have another thread."""
        camera, now = self._pipeline.cameras[number], time.monotonic()
        self._tallies[number].count("received")
        try:
            message = read_image_message(data, camera.type)
        except BadFrameError as error:
            self._reject(number, error)
            return
        sample = Sample(camera, message.header, message, now, origin=number)
        if camera.compressed:
            if self._drop_unless_wanted(sample) and self._decoders[number].offer(sample):
                self._tallies[number].count("dropped_busy")
        # A raw frame is checked first, so that a bad one does not use up the rate of the good ones.
        elif self._read(sample) and self._drop_unless_wanted(sample):
            self._enqueue(sample)

    def _decode(self, sample: Sample) -> None:
        if self._read(sample):
            self._enqueue(sample)

    def _read(self, sample: Sample) -> bool:
        """Decodes the sample's picture, or counts it as rejected. Returns whether it is good."""
        try:
            frame = sample.frame(self._pipeline.jpeg_decoder(sample.camera))
        except BadFrameError as error:
            self._reject(sample.origin, error)
            return False
        self._tallies[sample.origin].picture = f"{frame.width}x{frame.height} {frame.encoding}"
        return True

    def _enqueue(self, sample: Sample) -> None:
        sample.wants_near_miss = self._near_miss_searches.allows(sample.origin)
        if self._dispatcher.offer(sample.origin, sample) not in (None, sample):
            self._tallies[sample.origin].count("dropped_busy")

    def _reject(self, number: int, error: BadFrameError) -> None:
        tally, name = self._tallies[number], self._pipeline.cameras[number].name
        tally.rejection = str(error)
        tally.count("rejected")
        if self._rejection_log.allows(name):
            log.warning("Camera %s: rejected a frame (%d so far): %s", name, tally["rejected"], error)

    def _drop_unless_wanted(self, sample: Sample) -> bool:
        """Applies `max_frame_age_ms` and `max_rate_hz`. Returns whether the frame goes on."""
        if not self._drop_unless_fresh(sample):
            return False
        rate_hz = self._options[sample.origin].max_rate_hz
        with self._capping:
            admitted = self._rate_caps[rate_hz].admits(
                sample.origin, sample.time, sample.header.stamp_ns / 1e9, rate_hz
            )
        if not admitted:
            self._tallies[sample.origin].count("dropped_rate")
        return admitted

    def _drop_unless_fresh(self, sample: Sample) -> bool:
        """Applies `max_frame_age_ms`. Returns whether the frame goes on."""
        limit_ms = self._options[sample.origin].max_frame_age_ms
        if limit_ms and sample.header.age_ms(self._now_ns()) > limit_ms:
            self._tallies[sample.origin].count("dropped_age")
            return False
        return True

    def _publish(self, results: list[Result], left_at: float) -> None:
        for result in results:
            if result.rejection:
                self._reject(result.sample.origin, result.rejection)
        self._publishing.publish([result for result in results if not result.rejection], left_at)


def report_failure(loop: Future[None], fail: Callable[[BaseException], None]) -> None:
    """Has `fail` called with the error that ends a thread's loop, if one does."""

    def check(_: object) -> None:
        if error := loop.exception():
            fail(error)

    loop.add_done_callback(check)
