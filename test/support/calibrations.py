"""Quick calibration files."""

from dataclasses import replace

from tkdnn_ros.frame import Frame
from tkdnn_ros.models.load import load_model
from tkdnn_ros.precision.lower import write_calibration
from tkdnn_ros.tools.calibrate.workflow import scales_only


def write_scales(given, pictures, path, float_layers=()):
    """Every layer but `float_layers` in INT8, with scales from BGR pictures."""
    calibration = scales_only(load_model(given)[0], map(Frame.from_array, pictures))
    write_calibration(path, replace(calibration, float_layers=tuple(float_layers)))
    return path
