"""Adds a source, a stage and a topic, as CONTRIBUTING shows. Run as a module, it starts the node with them."""

import re
import sys
import time

from support import toy
from tkdnn_ros import Frame
from tkdnn_ros.frame_source import FrameSource, InputFrame
from tkdnn_ros.messages.cdr import PREAMBLE, encode_string
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.batch import Stage
from tkdnn_ros.pipeline.outputs import OUTPUTS, Output
from tkdnn_ros.pipeline.stages import STAGES, boxes_go_out
from tkdnn_ros.sources import SOURCES


class PatternSource(FrameSource):
    """`source:=pattern://red` is a camera that shows a red square, `source_rate_hz` times a second."""

    def __init__(self, request, colour):
        self.cameras = [request.camera]
        self._request = request
        self._image = Frame.from_array(toy.picture((colour, 1, 2)))

    def frames(self, context):
        while not context.interrupted.wait(1 / (self._request.options.source_rate_hz or 20)):
            header = Header.at(time.time_ns(), self._request.frame_id)
            yield InputFrame(self.cameras[0], header, self._image, time.monotonic())


def claim_pattern(request):
    """It also takes a file such as `red.pattern`."""
    found = re.search(r"(?<=^pattern://)\w+|\w+(?=\.pattern$)", str(request.options.source or request.name))
    return PatternSource(request, found[0]) if found else None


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
