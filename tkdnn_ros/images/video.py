"""Names the video codecs that cameras' messages can hold. Decoding them is left to `bags.frames.video`."""

import re
from functools import lru_cache

_CODECS = {"h264": r"[hx][._]?264|\bavc", "hevc": r"[hx][._]?265|hevc", "av1": r"av1\b|\bav1", "vp9": "vp9"}
_TITLES = {"h264": "H.264", "hevc": "H.265"}


@lru_cache(maxsize=64)  # each compressed message asks
def video_codec(image_format: str) -> str:
    """FFmpeg's name for the codec in a message's format, such as "h264" for "libx264". Empty if it is no video."""
    return next((codec for codec, pattern in _CODECS.items() if re.search(pattern, image_format.lower())), "")


def codec_title(codec: str) -> str:
    """The name by which people know a codec."""
    return _TITLES.get(codec, codec.upper())


def video_refusal(codec: str = "") -> str:
    """Why the node does not take a video stream, and the way on."""
    return (
        f"this is {codec_title(codec) or 'H.264 or H.265'} video, which the node does not decode. Use the camera's raw "
        "or JPEG topic, or decode it with `ros2 run image_transport republish` or Isaac ROS's decoder node. "
        "`tkdnn replay` reads it from a bag."
    )
