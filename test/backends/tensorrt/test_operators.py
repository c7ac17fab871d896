import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tkdnn_ros.backends.tensorrt.builder import check_operators
from tkdnn_ros.errors import TkdnnError

CONSTANTS = {
    "scale": np.float32(0.1),
    "zero": np.int8(0),
    "shifted": np.int8(3),
    "unsigned": np.uint8(0),
    "few": np.array([300]),
    "many": np.array([5000]),
}


def node(operator, *inputs, outputs=("y",), **attributes):
    return helper.make_node(operator, ["x", *inputs], outputs, "the/node", **attributes)


def model_of(*nodes):
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in CONSTANTS.items()]
    return helper.make_model(helper.make_graph(nodes, "test", [], [], weights))


@pytest.mark.parametrize(
    ("culprit", "phrase"),
    [
        (node("MatMulInteger"), "tkdnn calibrate"),
        (node("QLinearAdd", domain="com.microsoft"), "FP32 export"),
        (node("QuantizeLinear", "scale", "shifted"), "zero point"),
        (node("DequantizeLinear", "scale", "unsigned"), "signed"),
        (node("EfficientNMS_TRT"), "plugins"),
        (node("FusedConv", domain="com.microsoft"), "no standard ONNX operator"),
        (node("Unique"), "does not have"),
        (node("TopK", "many"), "5000"),
        (node("MaxPool", outputs=("y", "indices")), "indices"),
        (node("Resize", antialias=1), "antialias=False"),
        (node("Resize", coordinate_transformation_mode="tf_crop_and_resize"), "Slice"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_names_the_node_the_reason_and_the_fix(culprit, phrase):
    with pytest.raises(TkdnnError) as refusal:
        check_operators(model_of(helper.make_node("Relu", ["in"], ["x"]), culprit), "best")
    for expected in ("best", "'the/node'", culprit.op_type, phrase, "backend cpu"):
        assert expected in str(refusal.value)


def test_looks_inside_branches():
    branch = helper.make_graph([node("Compress")], "branch", [], [])
    with pytest.raises(TkdnnError, match="Compress"):
        check_operators(model_of(helper.make_node("If", ["c"], ["z"], then_branch=branch)), "best")


def test_accepts_the_same_operators_within_their_limits():
    nodes = node("QuantizeLinear", "scale", "zero"), node("TopK", "few"), node("MaxPool"), node("Resize", antialias=0)
    assert check_operators(model_of(*nodes), "best") is None


def test_tells_real_exports_apart(data):
    for name in ("yolox_nano", "yolov5n", "ultraface-RFB-320"):
        check_operators(onnx.load(data / "models" / f"{name}.onnx"), name)
    with pytest.raises(TkdnnError, match=r"images_QuantizeLinear.*123 nodes.*ConvInteger.*FP32 export"):
        check_operators(onnx.load(data / "models" / "yolov8n_int8.onnx"), "yolov8n_int8")
