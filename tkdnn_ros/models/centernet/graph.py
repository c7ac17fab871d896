"""A CenterNet backbone with its three branches."""

import onnx

from tkdnn_ros.models.centernet.dla import dla34
from tkdnn_ros.models.centernet.peaks import append_peaks
from tkdnn_ros.models.centernet.resnet import resnet101
from tkdnn_ros.models.exported_graph import ExportedGraph

_BACKBONES = {"dla34": dla34, "resnet101": resnet101}


def to_onnx(graph: ExportedGraph, backbone: str, hidden: int, classes: int) -> onnx.ModelProto:
    features = _BACKBONES[backbone](graph)
    branches = []
    for name, filters in (("hm", classes), ("wh", 2), ("reg", 2)):
        result = graph.relu(graph.convolution(f"{name}-0", features, hidden, 3, norm=False))
        branches.append(graph.convolution(f"{name}-2", result, filters, norm=False))
    heat, size, offset = branches
    model = graph.finish({})
    append_peaks(model, heat.name, size.name, offset.name, heat[1:])
    return model
