"""The graph of each precision, and the calibration file that INT8 is made from."""

import json
from dataclasses import replace
from itertools import takewhile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from support import deep_toy, fusions, toy, toy_tasks
from support.calibrations import write_scales
from support.darknet import write_seeded
from support.exported import write_centernet_export, write_ssd_export
from tkdnn_ros import Detector, TkdnnError
from tkdnn_ros.backends.tensorrt.builder import BuildSettings, build_engine
from tkdnn_ros.models.load import load_model
from tkdnn_ros.precision.half import last_layer_within, multiplications, to_half
from tkdnn_ros.precision.lower import lower, lowering_digest
from tkdnn_ros.tools.samples import generated_frames

IMAGES = [frame.to_bgr() for frame in generated_frames(1)]


def conv(filters, activation="leaky", size=3):
    return f"[convolutional]\nfilters={filters}\nsize={size}\npad=1\nactivation={activation}\n"


# Layers 0 to 13: a split, joins, a pool, an upsampling, and a sum with and without an activation before it.
BLOCKS = (
    "[net]\nwidth=32\nheight=32\n"
    + conv(16) + "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n" + conv(8) + "[route]\nlayers=0,2\n"
    + "[maxpool]\nsize=2\nstride=2\n" + conv(16) + conv(16, "linear") + "[shortcut]\nfrom=5\n"
    + conv(16, "mish") + "[shortcut]\nfrom=7\n[upsample]\n" + conv(16) + conv(6, "linear", 1)
    + "[yolo]\nclasses=1\nanchors=4,4\n"
)  # fmt: skip


def int8_model(given, folder, float_layers=()):
    scales = write_scales(given, IMAGES, folder / "scales.json", float_layers)
    model, options = load_model({**given, "precision": "int8", "calibration": scales})
    return model.network, options


class Quantised:
    """Reads a lowered graph back, with no help from the product."""

    def __init__(self, folder, float_layers=(), typed=False):
        self.model = lower(*int8_model({"model": write_seeded(BLOCKS, folder)}, folder, float_layers), typed)
        onnx.checker.check_model(self.model, full_check=True)
        self.makers = {node.output[0]: node for node in self.model.graph.node}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}

    def scale(self, node, position=0):
        """None for an input in float."""
        maker = self.makers.get(self.makers[node].input[position])
        return self.constants[maker.input[1]] if maker and maker.op_type == "DequantizeLinear" else None


def test_qdq_is_symmetric_per_tensor_and_per_channel_for_kernels(tmp_path):
    graph = Quantised(tmp_path)
    for node in graph.model.graph.node:
        if "uantizeLinear" in node.op_type:
            zero = graph.constants[node.input[2]]
            assert zero.dtype == np.int8 and not zero.any()
    kernel = graph.constants["layer2/conv/kernel"]
    assert graph.scale("layer2/conv").shape == ()
    np.testing.assert_allclose(graph.scale("layer2/conv", 1) * 127, np.abs(kernel).max(axis=(1, 2, 3)), rtol=1e-6)
    assert graph.scale("layer2/conv", 2) is None


def test_a_raw_head_is_in_int8_but_not_for_a_file_of_version_2_and_its_map_is_never_rounded(tmp_path):
    graph = Quantised(tmp_path)
    assert [graph.scale("layer12/conv", position).shape for position in range(2)] == [(), (6,)]
    assert graph.scale("layer13_out") is None
    network, options = int8_model({"model": write_seeded(BLOCKS, tmp_path)}, tmp_path)
    before = lowering_digest(network, options)
    edit(options, version=2)
    (head,) = [node for node in lower(network, options).graph.node if node.output[0] == "layer12/conv"]
    assert head.input[:2] == ["layer11/leaky", "layer12/conv/kernel"]
    assert lowering_digest(network, options) != before


def test_one_scale_runs_through_slice_concat_and_pool(tmp_path):
    graph = Quantised(tmp_path)
    reads = [("layer1/group0",), ("layer2/conv",), ("layer3/route", 0), ("layer3/route", 1), ("layer5/conv",)]
    assert len({float(graph.scale(*read)) for read in reads}) == 1


def test_a_sum_can_be_fused_into_the_convolution_before_it(tmp_path):
    graph = Quantised(tmp_path)
    assert graph.scale("layer7/add0", 0) is None
    assert graph.scale("layer7/add0", 1) == graph.scale("layer6/conv")


def test_only_the_first_convolution_is_rounded_before_its_leaky_relu(tmp_path):
    graph = Quantised(tmp_path)
    assert graph.scale("layer0/leaky").shape == ()
    assert graph.scale("layer2/leaky") is None
    for layer in ("layer0/conv", "layer2/conv"):  # itself, or a reader
        assert Quantised(tmp_path, float_layers=[layer]).scale("layer0/leaky") is None


def test_a_file_with_no_scale_for_that_tensor_leaves_it_in_float(tmp_path):
    network, options = int8_model({"model": write_seeded(BLOCKS, tmp_path)}, tmp_path)
    scales = json.loads(options.calibration.read_text())["scales"]
    del scales["layer0/conv"]
    edit(options, scales=scales)
    reads = {node.output[0]: node.input[0] for node in lower(network, options).graph.node}
    assert reads["layer0/leaky"] == "layer0/conv"
    assert reads["layer0/conv"] == "images/int8_dq"


def test_a_float_layer_gets_values_that_were_never_rounded(tmp_path):
    graph = Quantised(tmp_path, float_layers=["layer5/conv"])
    reads = [("layer5/conv", 0), ("layer5/conv", 1), ("layer4/pool", 0), ("layer3/route", 0), ("layer3/route", 1)]
    assert [graph.scale(*read) for read in reads] == [None] * 5
    assert graph.scale("layer2/conv") is not None


@pytest.mark.parametrize(("typed", "dtype", "opset"), [(False, np.float32, 17), (True, np.float16, 19)])
def test_scales_suit_the_tensorrt_version(tmp_path, typed, dtype, opset):
    graph = Quantised(tmp_path, typed=typed)
    assert graph.scale("layer2/conv").dtype == graph.scale("layer2/conv", 1).dtype == dtype
    assert graph.model.opset_import[0].version == opset


def test_the_typed_fp16_graph_computes_what_fp32_does(tmp_path):
    model, options = load_model({"model": write_seeded(BLOCKS, tmp_path), "precision": "fp16"})
    image = np.random.default_rng(0).random((2, 3, 32, 32))
    exact, half = (
        onnxruntime.InferenceSession(lower(model.network, options, typed).SerializeToString()).run(
            None, {model.input_name: image.astype(dtype)}
        )[0]
        for typed, dtype in ((False, np.float32), (True, np.float16))
    )
    assert half.dtype == np.float16
    np.testing.assert_allclose(half, exact, atol=0.01)


def test_multiplications_are_counted_for_each_layer_and_shared_out_from_the_input(tmp_path):
    network = load_model({"model": write_seeded(BLOCKS, tmp_path)})[0].network
    graph = network.make_graph()
    large = 32 * 32 * 9
    small = 16 * 16 * 9
    by_hand = [large * 3 * 16, large * 8 * 8, small * 24 * 16, small * 16 * 16, small * 16 * 16, large * 16 * 16]
    by_hand.append(32 * 32 * 16 * 6)
    assert list(multiplications(graph, network.inputs).values()) == by_hand
    two_layers = sum(by_hand[:2]) / sum(by_hand)
    shares = (0.01, two_layers - 0.001, two_layers + 0.001)
    assert [last_layer_within(share, graph, network.inputs) for share in shares] == [None, "layer0/conv", "layer2/conv"]


def test_the_typed_fp16_graph_can_start_in_fp32(tmp_path):
    model, _ = load_model({"model": write_seeded(BLOCKS, tmp_path)})
    half = to_half(model.network.make_graph(), fp32_until="layer5/conv")
    types = {tensor.name: tensor.data_type for tensor in half.graph.initializer}
    is_fp32 = [types[node.input[1]] == onnx.TensorProto.FLOAT for node in half.graph.node if node.op_type == "Conv"]
    assert is_fp32 == [True] * 3 + [False] * 4
    assert half.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    before = takewhile(lambda node: node.name != "layer5/conv/fp32", half.graph.node)
    assert not [node for node in before if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT16]
    trt = pytest.importorskip("tensorrt_rtx_bindings", reason="needs TensorRT for RTX, which builds with no GPU")
    assert build_engine(trt, half.SerializeToString(), BuildSettings("fp16", 2, 0)).plan


def test_int8_finds_the_known_boxes(tmp_path):
    cfg = deep_toy.write_model(tmp_path)
    scales = write_scales({"model": cfg}, deep_toy.pictures(2), tmp_path / "scales.json")
    with Detector(cfg, backend="cpu", precision="int8", calibration=scales) as detector:
        (found,) = detector.detect([toy.picture(("green", 5, 2))])
    assert found.class_name == ["green"] and detector.identity["precision"] == "int8"
    np.testing.assert_allclose(found.xyxy, [toy.box(5, 2)], atol=0.1)


@pytest.fixture
def calibrated(tmp_path):
    return int8_model({"model": deep_toy.write_model(tmp_path)}, tmp_path)


def edit(options, **changes):
    options.calibration.write_text(json.dumps({**json.loads(options.calibration.read_text()), **changes}))


def test_without_a_file_it_says_how_to_make_one(calibrated):
    network, options = calibrated
    for step in (lower, lowering_digest):
        with pytest.raises(TkdnnError, match="tkdnn calibrate MODEL"):
            step(network, replace(options, calibration=None))


def test_a_file_for_other_weights_is_refused(calibrated, tmp_path):
    other = load_model({"model": deep_toy.write_model(tmp_path, loudness=0.2)})[0]
    with pytest.raises(TkdnnError, match="another model"):
        lowering_digest(other.network, calibrated[1])


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"version": 4, "scales": "of a new kind"}, "version 4.*Update"),
        ({"scales": {"images": 0}}, "scale of images"),
        ({"scales": {"images": float("nan")}}, "scale of images"),
        ({"scales": {}}, "has no scale"),
        ({"scales": []}, "damaged"),
        ({"float_layers": ["layer1/cnv"]}, "Did you mean 'layer1/conv'"),
    ],
)
def test_a_bad_file_is_refused(calibrated, changes, phrase):
    edit(calibrated[1], **changes)
    with pytest.raises(TkdnnError, match=phrase):
        lower(*calibrated)


@pytest.mark.parametrize("text", ["", "[]", "TRT-8601-EntropyCalibration2\ndata: 3c010a14\n"])
def test_a_foreign_file_is_refused(calibrated, text):
    calibrated[1].calibration.write_text(text)
    with pytest.raises(TkdnnError, match="no calibration file"):
        lower(*calibrated)


def test_only_what_changes_the_graph_changes_the_engine_key(calibrated):
    before = lowering_digest(*calibrated)
    path = calibrated[1].calibration
    edit(calibrated[1], measured={"loss": 1})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n")
    assert lowering_digest(*calibrated) == before
    path.write_bytes(path.read_bytes()[3:])
    edit(calibrated[1], float_layers=[deep_toy.SENSITIVE])
    assert lowering_digest(*calibrated) != before


def assert_typed_graphs_build(given, folder):
    trt = pytest.importorskip("tensorrt_rtx_bindings", reason="needs TensorRT for RTX, which builds with no GPU")
    network, options = int8_model(given, folder)
    for precision in ("fp32", "fp16", "int8"):
        graph = lower(network, replace(options, precision=precision), typed=True)
        assert build_engine(trt, graph.SerializeToString(), BuildSettings(precision, 2, 0)).plan


def test_typed_graphs_build(tmp_path):
    assert_typed_graphs_build({"model": write_seeded(BLOCKS, tmp_path)}, tmp_path)


@pytest.mark.slow
def test_typed_graphs_of_the_fusion_cases_build(tmp_path):
    cfg, _ = fusions.write_network(fusions.EACH_PAIR[::5], tmp_path, tail=True)
    assert_typed_graphs_build({"model": cfg}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolo-fastest-1.1.cfg", "yolox_nano.onnx", "yolov5n.onnx"])
def test_typed_graphs_of_trained_models_build(data, name, tmp_path):
    family = {"family": "yolox", "labels": data / "models" / "coco.names"} if "yolox" in name else {}
    assert_typed_graphs_build({"model": data / "models" / name, "model_dir": tmp_path, **family}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenetv2ssd", "dla34_cnet"])
def test_typed_graphs_of_exported_models_build(name, tmp_path):
    if name == "dla34_cnet":
        given = {"weights": write_centernet_export(tmp_path, "dla34", 80), "input_size": "64x64"}
    else:
        given = {"weights": write_ssd_export(tmp_path, 20)}
    assert_typed_graphs_build({"model": name, **given}, tmp_path)


def test_a_depth_model_whose_first_layers_cannot_be_found_names_the_cause(tmp_path):
    model, options = load_model({"model": toy_tasks.write_task(tmp_path, "depth"), "model_dir": tmp_path})
    graph = model.network.make_graph()
    graph.graph.node[-1].op_type = "NoSuchOperator"
    with pytest.raises(TkdnnError, match=r"first layers stay in FP32.*NoSuchOperator.*precision fp32"):
        lower(replace(model.network, make_graph=lambda: graph), options, typed=True)


def test_a_calibration_notices_another_preprocess_unless_it_is_of_version_1(tmp_path):
    def load(preprocess):
        text = f"version: 1\nfiles: {{cfg: {cfg.name}}}\npreprocess: {{{preprocess}}}"
        (tmp_path / "model.yaml").write_text(text)
        return Detector(tmp_path / "model.yaml", backend="cpu", precision="int8", calibration=path).identity[
            "precision"
        ]

    cfg = deep_toy.write_model(tmp_path)
    path = write_scales({"model": cfg}, deep_toy.pictures(2), tmp_path / "int8.json")
    assert load("scale: 0.00392157, mean: [0, 0, 0], pad: 7") == "int8"  # the same input, written in another way
    for change, named in (
        ("scale: 1", "scale was"),
        ("channels: bgr", "was rgb and is bgr"),
        ("mean: 0.5", "mean was"),
    ):
        with pytest.raises(TkdnnError, match=named):
            load(change)
    content = json.loads(path.read_text())
    del content["preprocess"]
    path.write_text(json.dumps({**content, "version": 1}))
    assert load("scale: 1") == "int8"
