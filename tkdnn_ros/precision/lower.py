"""The graph that a backend runs at a precision."""

from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.model import Network
from tkdnn_ros.options import Options

if TYPE_CHECKING:
    import onnx


def lowering_digest(network: Network, options: Options) -> str:
    """Names what `lower` reads beside the network and the precision, for the engine cache. Makes no graph."""
    if options.precision == "int8":
        raise TkdnnError("int8 is not supported. Use fp16.")
    return ""


def lower(network: Network, options: Options, typed: bool = False) -> "onnx.ModelProto":
    """`typed` is for a strongly typed TensorRT, which takes precisions from the graph and not from flags."""
    if options.precision == "int8" or (typed and options.precision == "fp16"):
        raise TkdnnError(f"{options.precision} is not supported with this TensorRT. Use fp32.")
    return network.make_graph()
