"""What stays in FP32 in a transformer, and those families' exports through `verify` in FP16."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.cli import flags, tkdnn
from support.data import REPOSITORY, coco_ap, coco_images
from support.half import rounded
from support.toy_onnx import Graph
from tkdnn_ros import Detector, Options
from tkdnn_ros.backends.choose import open_backend
from tkdnn_ros.backends.cpu import CpuBackend, CpuRunner
from tkdnn_ros.backends.tensorrt.builder import BuildSettings, build_engine
from tkdnn_ros.models.load import load_model
from tkdnn_ros.precision.half import sums_of_squares, to_half
from tkdnn_ros.sources import read_image
from tkdnn_ros.system.files import photographs_dir
from tkdnn_ros.tools.verify.checks import VerifyResult, model_reference, run_checks

COCO = REPOSITORY / "config" / "models" / "coco.names"
ATTO = {"family": "deimv2_atto", "labels": COCO}


@pytest.fixture
def atto(data, tmp_path):
    return load_model({"model": data / "tasks" / "deimv2_atto.onnx", "model_dir": tmp_path, **ATTO})


def test_a_norm_is_found_however_it_squares_and_another_root_is_not(tmp_path):
    g = Graph()
    x = g.input("x", [1, 8])
    expected = []
    for square in (g.Pow(x, 2.0), g.Mul(x, x)):
        mean = g.ReduceMean(square, axes=[1])
        shifted = g.Add(1e-6, mean)
        expected += [square, mean, shifted, g.Sqrt(shifted)]
    other = g.Sqrt(g.Add(g.Mul(x, 2.0), 1.0))
    graph = onnx.load(g.save(tmp_path / "norms.onnx", {"y": other})).graph
    assert sorted(sums_of_squares(graph)) == sorted(expected)


@pytest.mark.slow
def test_deimv2_passes_verify_in_simulated_fp16_only_with_its_norms_in_fp32(atto):
    model, options = atto
    reference = model_reference(model, options, [read_image(path) for path in coco_images()[:16]])

    def verified(kept):
        graph = rounded(model.network, kept)
        runner = CpuRunner(replace(model.network, make_graph=lambda: graph), Options(precision="fp32"))
        result = VerifyResult("atto", "fp16", 1)
        run_checks([result], runner, CpuBackend(model, runner), reference)
        return result

    kept = verified(sums_of_squares(model.network.make_graph().graph))
    assert kept.status == "pass" and kept.agreement.expected > 50, kept.reason
    assert verified(()).status == "fail"


def test_the_typed_graph_squares_in_fp32_and_builds(atto):
    network = atto[0].network
    half = to_half(network.make_graph(), network.decoded_outputs)
    makers = {node.output[0]: node for node in half.graph.node}
    casts = [makers[node.input[0]] for node in half.graph.node if node.op_type == "Pow"]
    assert [(node.op_type, node.attribute[0].i) for node in casts] == [("Cast", onnx.TensorProto.FLOAT)] * 9
    trt = pytest.importorskip("tensorrt_rtx_bindings", reason="needs TensorRT for RTX, which builds with no GPU")
    assert build_engine(trt, half.SerializeToString(), BuildSettings("fp16", 1, 0)).plan


@pytest.mark.gpu
@pytest.mark.slow
def test_trained_deimv2_passes_verify_and_keeps_its_ap(data, tmp_path, gpu_options):
    path = data / "tasks" / "deimv2_atto.onnx"
    options = {**ATTO, **gpu_options, "model_dir": tmp_path}
    result = tkdnn("verify", path, "--precision=fp16", "--batch=1", "--images", data / "coco/images", *flags(options))
    print(result.stdout)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
    scores = []
    for backend in (options, {**ATTO, "backend": "cpu", "model_dir": tmp_path}):
        with Detector(path, threshold=0.001, **backend) as detector:
            scores.append(coco_ap([boxes for _, boxes in detector.stream(coco_images(), read_image)]))
    print(f"AP in FP16 and on the CPU: {np.round(scores, 4)}")
    assert scores[0] == pytest.approx(scores[1], abs=0.005)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("yolox_s", "yolox"), ("dfine_n", "dfine"), ("rfdetr_nano", "rfdetr")])
def test_an_export_with_seeded_weights_passes_verifys_checks(data, tmp_path, gpu_options, name, family):
    path = Path(os.environ.get("TKDNN_TEST_EXPORTS", data / "seeded")) / f"{name}.onnx"
    if not path.is_file():
        pytest.skip(f"needs {path}: set TKDNN_TEST_EXPORTS")
    given = {"model": path, "family": family, "labels": COCO, "precision": "fp16", "model_dir": tmp_path}
    model, options = load_model({**given, **gpu_options})
    frames = [read_image(file) for file in sorted(photographs_dir().glob("*.jpg"))]
    reference = model_reference(model, options, frames, meaningful=False)
    result = VerifyResult(name, "fp16", 1)
    with closing(open_backend(model, options)) as backend:
        run_checks([result], backend.runner, backend, reference)
    print(result.to_json())
    assert result.status == "pass" and result.agreement.expected == 30, result.reason
