"""What Humble and Cyclone DDS lack."""

from types import SimpleNamespace

import pytest
import yaml

from support import toy
from support.cli import tkdnn
from support.ros import NodeProcess, Probe
from tkdnn_ros.options import PARAMETERS

pytestmark = pytest.mark.ros


@pytest.fixture(scope="module")
def rig(toy_model):
    plain = {"TKDNN_PLAIN_RCLPY": "1"}  # rclpy's own take gives no sequence numbers, like Cyclone DDS
    with Probe() as probe, NodeProcess(environment=plain, model=toy_model, backend="cpu", cameras="/cam/image_raw"):
        yield SimpleNamespace(probe=probe, camera=probe.camera("/cam/image_raw", "/detector/cam").connect())


def test_without_sequence_numbers_the_losses_are_unknown(rig):
    assert rig.probe.diagnostic("/detector: camera cam", lambda status: status["received"] != "0")["lost"] == "unknown"


def test_diagnostics_name_the_version(rig):
    assert f"tkdnn {rig.probe.diagnostic('/detector: engine')['version']}\n" == tkdnn("--version").stdout


def test_a_dump_loads_as_ros2_param_reads_it(rig):
    for name in PARAMETERS:
        value = yaml.safe_load(str(rig.probe.get_parameter(name)))  # which makes None of an empty string
        assert value is not None, name
        assert rig.probe.set_parameter(name, value).successful, name
    assert rig.probe.diagnostic("/detector: engine")["message"] == "active"
    assert len(rig.camera.detect(toy.picture(("red", 1, 1), ("blue", 4, 4))).detections) == 2
