"""The node's topics, and the types of what it takes and gives. `node` is its full name, or `~` inside it."""

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
DETECTIONS = "vision_msgs/msg/Detection2DArray"
LABEL_INFO = "vision_msgs/msg/LabelInfo"
TIMING = "diagnostic_msgs/msg/DiagnosticArray"

DEFAULT_NODE = "/detector"


def detections_topic(node: str, camera: str) -> str:
    return f"{node}/{camera}/detections"


def timing_topic(node: str, camera: str) -> str:
    return f"{node}/{camera}/timing"


def label_info_topic(node: str) -> str:
    return f"{node}/label_info"
