import json

import pytest

from support.cli import assert_refused, flags, tkdnn
from support.ros import NodeProcess, Probe
from tkdnn_ros.tools.build import resolve


@pytest.fixture
def params_file(toy_model, tmp_path):
    parameters = {"model": str(toy_model), "cameras": list("abcd"), "precision": "fp32", "allow_build": False}
    path = tmp_path / "robot.yaml"
    path.write_text(json.dumps({"/**": {"ros__parameters": parameters}}))
    return path


def test_an_argument_beats_the_parameter_file_and_the_cameras_set_the_batch(params_file):
    model, options = resolve({"precision": "fp16"}, params_file, "/detector")
    assert (model.name, options.precision, options.max_batch, options.allow_build) == ("toy", "fp16", 4, True)


def test_the_cpu_backend_has_nothing_to_build(toy_model):
    assert_refused(tkdnn("build", toy_model, "--backend", "cpu"), "needs no build")


def test_without_an_engine_it_compiles_the_loops_of_the_parameter_file(toy_model, tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr("tkdnn_ros.perception.tracker.warm_up", lambda **_: compiled.append("tracker"))
    path = tmp_path / "robot.yaml"
    path.write_text(json.dumps({"/**": {"ros__parameters": {"model": str(toy_model), "track": True}}}))
    report = json.loads(tkdnn("build", "--params-file", path, "--no-engine", "--json").stdout)
    assert (report, compiled) == ({"model": "toy", "engine": None}, ["tracker"])
    assert_refused(tkdnn("build", toy_model, "--no-engine"), "--params-file")


@pytest.mark.gpu
def test_a_second_build_finds_the_first(params_file, gpu_options, tmp_path):
    options = gpu_options | {"engine_dir": tmp_path / "engines"}  # a shared cache may hold a larger batch, which serves
    command = ("build", "--params-file", params_file, "--precision", "fp16", "--json", *flags(options))
    first, second = (json.loads(tkdnn(*command).stdout) for _ in range(2))
    assert first["built"]
    assert (second["built"], second["engine"], second["max_batch"]) == (False, first["engine"], 4)


@pytest.mark.ros
def test_it_makes_room_for_tiles_as_the_node_does(toy_model, tmp_path):
    parameters = {"model": str(toy_model), "backend": "cpu", "cameras": ["/a/image", "/b/image", "/c/image"]}
    parameters |= {"tiles": "2x1", "camera": {"a": {"tiles": "1x1"}, "b": {"tiles": "3x2"}}}
    (tmp_path / "robot.yaml").write_text(json.dumps({"/**": {"ros__parameters": parameters}}))
    with Probe() as probe, NodeProcess("--params-file", tmp_path / "robot.yaml"):
        engine = probe.diagnostic("/detector: engine", lambda status: status.get("max_batch"))
    assert resolve({}, tmp_path / "robot.yaml", "/detector")[1].max_batch == int(engine["max_batch"]) == 1 + 7 + 3
    assert resolve({"tiles": "2x2"}, tmp_path / "robot.yaml", "/detector")[1].max_batch == 1 + 7 + 5
