"""Adds a source, a stage and a topic, as CONTRIBUTING shows. Run as a module, it starts the node with them."""

import sys
import time
from threading import Event

from support import toy
from tkdnn_ros import Frame
from tkdnn_ros.messages.cdr import PREAMBLE, encode_string
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.batch import Stage
from tkdnn_ros.pipeline.outputs import OUTPUTS, Output
from tkdnn_ros.pipeline.stages import STAGES, boxes_go_out
from tkdnn_ros.sources import SOURCES, FrameSource, InputFrame


class PatternSource(FrameSource):
    """A camera that shows a red square, 20 times a second."""

    def __init__(self, camera):
        self.cameras = [camera]
        self._closed = Event()

    def frames(self, context):
        image = Frame.from_array(toy.picture(("red", 1, 2)))
        while not self._closed.wait(0.05):
            yield InputFrame(self.cameras[0], Header.at(time.time_ns()), image, time.monotonic())

    def close(self):
        self._closed.set()


def claim_pattern(name, camera):
    return PatternSource(camera) if name.endswith("pattern") else None


class WithoutGreen(Stage):
    """Drops the green boxes."""

    def __init__(self, context):
        self._green = context.detector.labels.index("green")

    def process(self, batch):
        for result in batch.results:
            result.detections = result.detections[result.detections.class_id != self._green]


def names(result):
    return " ".join(sorted(result.detections.class_name))


NAMES = Output(
    "names",
    "std_msgs/msg/String",
    lambda result: PREAMBLE + encode_string(names(result)),
    to_json=names,
    help="The names of the boxes.",
)


def add():
    SOURCES.append(claim_pattern)
    STAGES.insert(STAGES.index(boxes_go_out), WithoutGreen)
    OUTPUTS.append(NAMES)


def remove():
    SOURCES.remove(claim_pattern)
    STAGES.remove(WithoutGreen)
    OUTPUTS.remove(NAMES)


if __name__ == "__main__":
    from tkdnn_ros.node.main import main

    add()
    sys.exit(main())
