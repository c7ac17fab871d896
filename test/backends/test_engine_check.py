"""The check of a new engine. Here a graph on the CPU takes the engine's place: an honest one, or a spoilt one."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from support import deep_toy, toy_crops
from support.calibrations import write_scales
from support.headless import write_lstm
from support.toy_onnx import LAYOUTS, write_export
from tkdnn_ros.backends.engine_check import SKIP_VARIABLE, check_engine
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.evaluate import evaluate
from tkdnn_ros.models.head import Nms
from tkdnn_ros.models.load import load_crop_model, load_model
from tkdnn_ros.models.onnx_export.load import load_network
from tkdnn_ros.options import Options
from tkdnn_ros.precision.lower import lower, read_calibration, write_calibration


def running(graph):
    return lambda inputs: evaluate(graph, [inputs])[0]


def check(run, network, options=None, batch=2):
    return check_engine(run, batch, network, options or Options(), "TensorRT 1.2 on Orin")


@pytest.fixture
def network(toy_model):
    return load_model({"model": toy_model})[0].network


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    given = {"model": data / "models" / "ultraface-RFB-320.onnx", "family": "scores_boxes"}
    labels = tmp_path_factory.mktemp("face") / "face.names"
    labels.write_text("face\n")
    return load_model({**given, "labels": labels, "model_dir": labels.parent})[0].network


@pytest.mark.parametrize("name", LAYOUTS)
def test_rounding_passes_in_each_family_though_it_sees_nothing(tmp_path, name):
    path = write_export(tmp_path, name)
    network = load_model({"model": path, "family": LAYOUTS[name].family, "model_dir": tmp_path})[0].network
    random, exact = np.random.default_rng(0), running(network.make_graph())

    def rounding(inputs):  # it reorders ranked rows and moves peaks
        return exact({name: (x + random.normal(0, 0.002, x.shape)).astype(np.float32) for name, x in inputs.items()})

    unchecked = check(rounding, network)
    if any(node.op_type == "TopK" for node in network.make_graph().graph.node):
        assert "it finds none" in unchecked
    elif network.head.nms is not Nms.NONE:
        assert unchecked == ""


def test_the_boxes_of_empty_queries_may_lie_anywhere_but_their_logits_may_not(tmp_path):
    path = write_export(tmp_path, "detr")
    network = load_model({"model": path, "family": "detr", "model_dir": tmp_path})[0].network
    exact, level = running(network.make_graph()), network.head.levels[0]

    def spoiling(output):
        return lambda inputs: {name: 1 - x if name == output else x for name, x in exact(inputs).items()}

    assert check(spoiling(level.boxes.output), network) == ""
    with pytest.raises(TkdnnError, match="is off by"):
        check(spoiling(level.scores.output), network)


def test_wrong_weights_are_refused_with_the_versions_and_what_to_try(network):
    graph = network.make_graph()
    kernel = max(graph.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    kernel.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(kernel)[:, ::-1].copy(), kernel.name))
    with pytest.raises(TkdnnError, match=r"TensorRT 1\.2 on Orin built a wrong fp16 .* is off by .* precision fp32"):
        check(running(graph), network)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda x: x * np.nan, "batch 1, .* NaN"), (lambda x: x * (len(x) == 1), "batch 2, .* is off by")],
    ids=["NaN", "only in a batch"],
)
def test_spoilt_outputs_are_refused(network, spoil, message):
    exact = running(network.make_graph())
    with pytest.raises(TkdnnError, match=message):
        check(lambda inputs: {name: spoil(x) for name, x in exact(inputs).items()}, network)


def test_lost_boxes_are_refused_though_the_tensors_hardly_differ(trained):
    exact = running(trained.make_graph())

    def blind(inputs):
        outputs = exact(inputs)
        outputs["scores"][..., 1] = outputs["scores"][..., 1].clip(max=0.05)
        return outputs

    assert check(exact, trained) == ""
    with pytest.raises(TkdnnError, match="confident boxes are found on one side only"):
        check(blind, trained)


def test_a_poor_calibration_is_not_blamed_on_the_engine(tmp_path):
    given = {"model": deep_toy.write_model(tmp_path)}
    model, options = load_model(given)
    network, path = model.network, write_scales(given, deep_toy.pictures(1), tmp_path / "int8.json")
    good = read_calibration(path, network)
    write_calibration(path, replace(good, scales={name: scale / 20 for name, scale in good.scales.items()}))
    int8 = replace(options, precision="int8", calibration=path)
    clipped = running(lower(network, int8))
    assert check(clipped, network, int8) == ""
    with pytest.raises(TkdnnError, match="is off by"):
        check(clipped, network, options)


def test_a_network_with_no_head_is_checked_on_noise(tmp_path):
    network = load_network(write_lstm(tmp_path))
    exact = running(network.make_graph())
    assert check(exact, network) == ""
    with pytest.raises(TkdnnError, match="is off by"):
        check(lambda inputs: {name: -x for name, x in exact(inputs).items()}, network)


def test_without_a_reference_the_engine_is_called_unchecked(network, monkeypatch):
    graph = network.make_graph()
    graph.graph.node[0].op_type = "OnlyInTensorRt"
    assert "does not run on the CPU" in check(None, replace(network, make_graph=lambda: graph))
    monkeypatch.setenv(SKIP_VARIABLE, "1")
    assert SKIP_VARIABLE in check(None, network)


@pytest.mark.parametrize("write", [toy_crops.write_embedder, toy_crops.write_classifier])
def test_a_second_model_is_judged_by_its_vectors(write, tmp_path):
    network = load_crop_model(write(tmp_path), None, Options(model_dir=tmp_path), 2)[0].network
    exact = running(network.make_graph())

    def spoilt(change):
        return lambda inputs: {name: change(values) for name, values in exact(inputs).items()}

    assert check(spoilt(lambda values: values.astype(np.float16).astype(np.float32)), network) == ""
    with pytest.raises(TkdnnError, match="built a wrong"):
        check(spoilt(lambda values: np.roll(values, len(values.T) // 3, axis=1)), network)


def test_an_embedding_of_small_values_does_not_hide_its_errors(tmp_path):
    network = load_crop_model(toy_crops.write_embedder(tmp_path), None, Options(model_dir=tmp_path), 2)[0].network
    graph = network.make_graph()
    for tensor in graph.graph.initializer:
        if tensor.data_type == tensor.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) / 100, tensor.name))
    faint = replace(network, make_graph=lambda: graph)
    with pytest.raises(TkdnnError, match="built a wrong"):
        check(lambda inputs: {name: -values for name, values in running(graph)(inputs).items()}, faint)
