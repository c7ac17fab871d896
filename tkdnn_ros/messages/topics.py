"""The node's topics, and the types of what it takes and gives. `node` is its full name, or `~` inside it."""

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
COMPRESSED_VIDEO = "foxglove_msgs/msg/CompressedVideo"
VIDEO_TYPES = (FFMPEG_PACKET, COMPRESSED_VIDEO)
CAMERA_TYPES = (IMAGE, COMPRESSED_IMAGE, *VIDEO_TYPES)
DETECTIONS = "vision_msgs/msg/Detection2DArray"
LABEL_INFO = "vision_msgs/msg/LabelInfo"
TIMING = "diagnostic_msgs/msg/DiagnosticArray"
OBJECTS = "vision_msgs/msg/Detection3DArray"
CLOUD = "sensor_msgs/msg/PointCloud2"
MARKERS = "visualization_msgs/msg/MarkerArray"
IMAGE_MARKER = "visualization_msgs/msg/ImageMarker"
TRANSFORMS = "tf2_msgs/msg/TFMessage"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"

DEFAULT_NODE = "/detector"

MAP_ENCODINGS = {
    "instances": "mono16",
    "classes": "mono8",
    "confidence": "mono8",
    "depth": "32FC1",
    "relative_depth": "32FC1",
}
"""The images of results that a camera can have, by the last part of their topic."""


def detections_topic(node: str, camera: str) -> str:
    """The topic of a camera's boxes."""
    return f"{node}/{camera}/detections"


def timing_topic(node: str, camera: str) -> str:
    """The topic of a camera's timing."""
    return f"{node}/{camera}/timing"


def label_info_topic(node: str) -> str:
    """The topic of the class names."""
    return f"{node}/label_info"
