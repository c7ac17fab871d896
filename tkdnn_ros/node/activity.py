"""What runs while the node is active: the intake, which feeds the pipeline's live stream."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from rclpy.node import Node

from tkdnn_ros.node.camera_input import CameraInput
from tkdnn_ros.node.intake import FastIntake, PlainIntake
from tkdnn_ros.node.publishers import Publishers
from tkdnn_ros.options import NodeOptions
from tkdnn_ros.pipeline.live.stream import LiveStream, report_failure
from tkdnn_ros.pipeline.pipeline import Pipeline


class Activity:
    """Connects the node's subscriptions and publishers to a pipeline, once, from `start` to `stop`."""

    def __init__(
        self,
        node: Node,
        pipeline: Pipeline,
        cameras: Sequence[CameraInput],
        publishers: Publishers,
        options: NodeOptions,
        is_fast: bool,
    ) -> None:
        clock = node.get_clock()
        tallies = [camera.tally for camera in cameras]
        self.stream = LiveStream(pipeline, tallies, publishers, options, lambda: clock.now().nanoseconds)
        for number, camera in enumerate(cameras):
            camera.deliver = partial(self.stream.receive, number)
        self._intake = (FastIntake if is_fast else PlainIntake)(node, cameras)
        self._thread = ThreadPoolExecutor(1, "intake")

    def start(self, gpu_thread: Executor, fail: Callable[[BaseException], None]) -> None:
        """Starts the threads. `fail` gets any error that ends one of them."""
        self.stream.start(gpu_thread, fail)
        report_failure(self._thread.submit(self._intake.run), fail)

    def stop(self) -> None:
        """Unsubscribes and ends the threads. Nothing more is published then, and every frame has been counted."""
        self._intake.stop()
        self._thread.shutdown()
        self.stream.stop()
