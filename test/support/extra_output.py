"""Adds one step and one output to the pipeline, as a new feature would. Run as a module, it starts the node."""

import sys

from tkdnn_ros.messages.cdr import PREAMBLE, encode_string
from tkdnn_ros.pipeline.outputs import OUTPUTS, Output
from tkdnn_ros.pipeline.steps import STEPS


def without_green(_pipeline):
    def step(result):
        result.detections = result.detections[[name != "green" for name in result.detections.class_name]]

    return step


def names(result):
    return " ".join(sorted(result.detections.class_name))


NAMES = Output("names", "std_msgs/msg/String", lambda result: PREAMBLE + encode_string(names(result)), to_json=names)

if __name__ == "__main__":
    from tkdnn_ros.node.main import main

    STEPS.append(without_green)
    OUTPUTS.append(NAMES)
    sys.exit(main())
