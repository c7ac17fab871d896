"""Video streams from FFmpeg's encoders, as files and as the messages of three recorders."""

from fractions import Fraction

import av
import numpy as np
from rosbags.typesys import get_types_from_msg

from support import bags, toy

_DEFINITIONS = {
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": "std_msgs/Header header\nint32 width\nint32 height\n"
    "string encoding\nuint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data",
    "foxglove_msgs/msg/CompressedVideo": "builtin_interfaces/Time timestamp\nstring frame_id\n"
    "uint8[] data\nstring format",
}
for _name, _fields in _DEFINITIONS.items():
    bags.ROS2.register(get_types_from_msg(_fields, _name))
KEY_FRAME_PERIOD = 8


def picture(index):
    return toy.picture(("red", index % 8, index // 8))


def _pictures(count):
    for index in range(count):
        frame = av.VideoFrame.from_ndarray(picture(index), format="bgr24")
        frame.pts = index
        yield frame


def write_video(path, count, codec="mjpeg", rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10)
        stream.width, stream.height, stream.pix_fmt = 320, 240, "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in (*_pictures(count), None):
            container.mux(stream.encode(frame))
    return path


def video_entries(recorder, codec, count, topic="/front/image_raw/ffmpeg", b_frames=0):
    """Entries for `write_bag`, in the order of decoding. Each has the stamp of the picture that it encodes."""
    encoder = av.CodecContext.create({"h264": "libx264", "h265": "libx265"}[codec], "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 320, 240, "yuv420p", Fraction(1, 10)
    settings = f"keyint={KEY_FRAME_PERIOD}:scenecut=0:bframes={b_frames}:b-adapt=0:repeat-headers=1"
    encoder.options = {"x264-params": settings} if codec == "h264" else {"x265-params": f"{settings}:log-level=none"}
    types = bags.ROS2.types
    packets = [packet for frame in (*_pictures(count), None) for packet in encoder.encode(frame)]
    for number, packet in enumerate(packets):
        stamp = types["builtin_interfaces/msg/Time"](packet.pts, 0)
        header, data = types["std_msgs/msg/Header"](stamp, "front"), np.frombuffer(bytes(packet), np.uint8)
        ffmpeg, foxglove = (types[name] for name in _DEFINITIONS)
        message = {
            "isaac": types["sensor_msgs/msg/CompressedImage"](header, codec, data),
            "ffmpeg": ffmpeg(header, 320, 240, f"{encoder.name};yuv420p;bgr8;bgr8", packet.pts, 0, False, data),
            "foxglove": foxglove(stamp, "front", data, codec),
        }[recorder]
        yield topic, bags.EPOCH_NS + number * bags.PERIOD_NS, message
