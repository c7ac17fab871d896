"""The head that Darknet's [yolo] layers describe."""

from tkdnn_ros.models.darknet.layers import Architecture, Shape, Yolo
from tkdnn_ros.models.head import Activation, Head, Level, Nms, View, grid_priors

INPUT_NAME = "images"


def output_name(layer_index: int) -> str:
    return f"layer{layer_index}_out"


def darknet_head(architecture: Architecture) -> Head:
    yolos = {index: layer for index, layer in enumerate(architecture.layers) if isinstance(layer, Yolo)}
    last = yolos[max(yolos)]
    return Head(
        levels=tuple(_level(output_name(index), layer, architecture.input) for index, layer in yolos.items()),
        class_ids=tuple(range(last.classes)),
        centre_activation=Activation.SIGMOID,
        size_activation=Activation.EXP,
        objectness_activation=Activation.SIGMOID,
        score_activation=Activation.SIGMOID,
        # greedynms is plain IoU here, as in tkDNN. Darknet itself subtracts a distance term there too.
        nms=Nms.DIOU if last.nms_kind == "diounms" else Nms.IOU,
        nms_beta=last.nms_beta,
    )


def _level(output: str, layer: Yolo, image: Shape) -> Level:
    _, rows, columns = layer.shape
    cells = rows * columns

    def view(channel: int) -> View:
        return View(output, channel * cells, channel_stride=cells, anchor_stride=(5 + layer.classes) * cells)

    stride = (image.width / columns, image.height / rows)
    priors = grid_priors(columns, rows, stride, layer.anchors, layer.scale_x_y)
    return Level(priors, boxes=view(0), objectness=view(4), scores=view(5), anchors=len(layer.anchors))
