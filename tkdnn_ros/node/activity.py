"""What runs while the node is active: the intake, which feeds the pipeline's live stream."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from rclpy.node import Node

from tkdnn_ros.node.camera_input import CameraInput
from tkdnn_ros.node.geometry_inputs import geometry_inputs
from tkdnn_ros.node.intake import FastIntake, PlainIntake
from tkdnn_ros.node.lender import Lender
from tkdnn_ros.node.publishers import Publishers
from tkdnn_ros.pipeline.live.stream import LiveStream, report_failure
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import Settings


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
        # The geometry has an intake of its own, so that no frame waits while a depth image is taken.
        groups = [group for group in (cameras, geometry_inputs(node, pipeline, settings.node_options.qos)) if group]
        self._intakes = [(FastIntake if is_fast else PlainIntake)(node, group) for group in groups]
        self._threads = ThreadPoolExecutor(len(groups), "intake")

    def start(self, gpu_thread: Executor, fail: Callable[[BaseException], None]) -> None:
        """Starts the threads. `fail` gets any error that ends one of them."""
        self.stream.start(gpu_thread, fail)
        for intake in self._intakes:
            report_failure(self._threads.submit(intake.run), fail)

    def stop(self) -> None:
        """Unsubscribes and ends the threads. Nothing more is published then, and every frame has been counted."""
        for intake in self._intakes:
            intake.stop()
        self._threads.shutdown()
        self.stream.stop()
