"""The head that Darknet's [yolo] or [region] layers describe."""

from tkdnn_ros.models.darknet.layers import Architecture, LayerShape, Yolo
from tkdnn_ros.models.head import Activation, Head, Level, Nms, View, grid_priors

INPUT_NAME = "images"


def output_name(layer_index: int) -> str:
    return f"layer{layer_index}_out"


def darknet_head(architecture: Architecture) -> Head:
    heads = architecture.heads
    last = heads[max(heads)]
    logistic = Activation.NONE if last.new_coords else Activation.SIGMOID
    return Head(
        levels=tuple(_level(output_name(index), layer, architecture.input) for index, layer in heads.items()),
        class_ids=tuple(range(last.classes)),
        centre_activation=logistic,
        size_activation=Activation.SQUARE if last.new_coords else Activation.EXP,
        size_gain=2.0 if last.new_coords else 1.0,
        objectness_activation=logistic,
        score_activation=Activation.SOFTMAX if last.softmax else logistic,
        # greedynms is plain IoU here, as in tkDNN. Darknet itself subtracts a distance term there too.
        nms=Nms.DIOU if last.nms_kind == "diounms" else Nms.IOU,
        nms_beta=last.nms_beta,
    )


def _level(output: str, layer: Yolo, image: LayerShape) -> Level:
    _, rows, columns = layer.shape
    cells = rows * columns

    def view(channel: int) -> View:
        return View(output, channel * cells, channel_stride=cells, anchor_stride=(5 + layer.classes) * cells)

    stride = (image.width / columns, image.height / rows)
    priors = grid_priors(columns, rows, stride, layer.anchors, layer.scale_x_y)
    return Level(priors, boxes=view(0), objectness=view(4), scores=view(5), anchors=len(layer.anchors))
