"""A stage that writes down what the pipeline was told, and what it found. Run as a module, it starts the node."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from tkdnn_ros.pipeline.batch import Stage
from tkdnn_ros.pipeline.stages import STAGES, boxes_go_out


class Spy(Stage):
    def __init__(self, context):
        self._detector = context.detector

    def process(self, batch):
        for result in batch.results:
            config = result.config
            seen = {
                "options": asdict(config.detector) | asdict(config.pipeline) | asdict(config.node),
                "of_detector": asdict(self._detector.options),
                "identity": self._detector.identity,
                "geometry": config.geometry,
                "decoded": result.frame.decoded().rows.shape,
                "boxes": result.detections.to_json(),
            }
            scratch = Path(os.environ["SPY_FILE"] + ".new")
            scratch.write_text(json.dumps(seen, default=str))
            scratch.replace(os.environ["SPY_FILE"])


def with_spy():
    """The list of stages, with the spy as the last early one."""
    boundary = STAGES.index(boxes_go_out)
    return [*STAGES[:boundary], Spy, *STAGES[boundary:]]


if __name__ == "__main__":
    from tkdnn_ros.node.main import main

    STAGES[:] = with_spy()
    sys.exit(main())
