"""DETR's ResNet, with its batch norms folded into the convolutions."""

from tkdnn_ros.models.detr.checkpoint import Checkpoint
from tkdnn_ros.models.graph_builder import GraphBuilder, fold_batch_norm

PREFIX = "model.backbone.conv_encoder.model"
STRIDE = 32


def resnet(graph: GraphBuilder, weights: Checkpoint, image: str) -> str:
    """The last stage's feature map."""

    def conv(name: str, norm: str, source: str, stride: int = 1) -> str:
        statistics = (weights[f"{norm}.{part}"] for part in ("bias", "weight", "running_mean", "running_var"))
        shift, scale, mean, variance = statistics
        kernel, bias = fold_batch_norm(weights[f"{name}.weight"], shift, scale, mean, variance)
        return graph.conv(name, source, kernel, bias, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)

    def relu(source: str) -> str:
        return graph.node("Relu", f"{source}/relu", source)

    stem = relu(conv(f"{PREFIX}.conv1", f"{PREFIX}.bn1", image, stride=2))
    features = graph.node("MaxPool", f"{PREFIX}.pool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in (1, 2, 3, 4):
        for index, block in enumerate(weights.numbered(f"{PREFIX}.layer{stage}")):
            stride = 2 if stage > 1 and index == 0 else 1
            branch = relu(conv(f"{block}.conv1", f"{block}.bn1", features))
            branch = relu(conv(f"{block}.conv2", f"{block}.bn2", branch, stride))
            branch = conv(f"{block}.conv3", f"{block}.bn3", branch)
            if index == 0:
                features = conv(f"{block}.downsample.0", f"{block}.downsample.1", features, stride)
            features = relu(graph.node("Add", block, branch, features))
    return features
