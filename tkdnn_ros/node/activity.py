"""What runs while the node is active: the intakes, which feed the pipeline's live stream."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING

from rclpy.node import Node

from tkdnn_ros.node.camera_input import CameraInput
from tkdnn_ros.node.geometry_inputs import geometry_inputs
from tkdnn_ros.node.intake import FastIntake, PlainIntake, share_out
from tkdnn_ros.node.lender import Lender
from tkdnn_ros.node.publishers import Publishers
from tkdnn_ros.pipeline.live.stream import LiveStream, report_failure
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.system.processes import named_threads

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry.store import Geometry


class Activity:
    """Connects the node's subscriptions and publishers to a pipeline, once, from `start` to `stop`."""

    def __init__(
        self,
        node: Node,
        pipeline: Pipeline,
        cameras: Sequence[CameraInput],
        publishers: Publishers,
        settings: Settings,
        is_fast: bool,
    ) -> None:
        clock = node.get_clock()
        tallies = [camera.tally for camera in cameras]
        self.stream = LiveStream(pipeline, tallies, publishers, settings, lambda: clock.now().nanoseconds)
        for number, camera in enumerate(cameras):
            camera.deliver = partial(self.stream.receive, number)
            if pipeline.detector.identity["backend"] == "tensorrt" and not camera.camera.compressed:
                camera.lender = Lender(lambda size: pipeline.detector.pinned_pool.take(size))  # a reload changes it
        self._node, self._pipeline, self._qos = node, pipeline, settings.node_options.qos
        self._make_intake = partial(FastIntake if is_fast else PlainIntake, node)
        groups = share_out(cameras, is_raw=lambda each: not each.camera.compressed)
        self._frame_intakes = [self._make_intake(group) for group in groups]
        # The geometry has an intake of its own, so that no frame waits while a depth image is taken.
        self._geometry: Geometry | None = None
        self._geometry_intake: FastIntake | PlainIntake | None = None
        self._threads = named_threads(len(groups) + 1, "intake")

    def start(self, gpu_thread: Executor, fail: Callable[[BaseException], None]) -> None:
        """Starts the threads. `fail` gets any error that ends one of them."""
        self._fail = fail
        self.stream.start(gpu_thread, fail)
        try:
            self.follow_geometry()
        finally:  # only an intake's run unsubscribes
            for intake in self._frame_intakes:
                report_failure(self._threads.submit(intake.run), fail)

    def follow_geometry(self) -> None:
        """Subscribes to what the pipeline's geometry takes, which a reload can change."""
        if self._pipeline.geometry is self._geometry:
            return
        if self._geometry_intake:
            self._geometry_intake.stop()
        self._geometry, self._geometry_intake = self._pipeline.geometry, None
        if inputs := geometry_inputs(self._node, self._pipeline, self._qos):
            self._geometry_intake = self._make_intake(inputs)
            report_failure(self._threads.submit(self._geometry_intake.run), self._fail)

    def stop(self) -> None:
        """Unsubscribes and ends the threads. Nothing more is published then, and every frame has been counted."""
        for intake in filter(None, (*self._frame_intakes, self._geometry_intake)):
            intake.stop()
        self._threads.shutdown()
        self.stream.stop()
