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


def write_video(path, count, codec="mjpeg", rotation=0, tags=()):
    with av.open(str(path), "w") as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, 10)
        stream.width, stream.height, stream.pix_fmt = 320, 240, "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in (*_pictures(count), None):
            container.mux(stream.encode(frame))
    return path


def write_latin_1_video(path, count):
    """A video with a title in Latin-1, as older recorders write it."""
    data = write_video(path, count, tags={"title": "Caf? corner"}).read_bytes()
    assert b"Caf? corner" in data
    path.write_bytes(data.replace(b"Caf? corner", "Café corner".encode("latin-1")))
    return path


def encode(name, frames, settings="", pix_fmt="yuv420p", **attributes):
    """The packets of these `av.VideoFrame`s, from FFmpeg's encoder of this name."""
    frames = list(frames)
    encoder = av.CodecContext.create(name, "w")
    attributes |= {"width": frames[0].width, "height": frames[0].height, "pix_fmt": pix_fmt}
    for attribute, value in {"time_base": Fraction(1, 10), "thread_count": 1, **attributes}.items():
        setattr(encoder, attribute, value)
    settings = f"keyint={KEY_FRAME_PERIOD}:scenecut=0:b-adapt=0:repeat-headers=1:{settings or 'bframes=0'}"
    encoder.options = {
        "libx264": {"x264-params": settings},
        "libx265": {"x265-params": f"{settings}:log-level=none:pools=none", "preset": "ultrafast"},
    }.get(name, {"g": str(KEY_FRAME_PERIOD), "deadline": "realtime", "lag-in-frames": "0"})
    for number, frame in enumerate(frames):
        frame.pts = number
    return [packet for frame in (*frames, None) for packet in encoder.encode(frame)]


def video_entries(recorder, codec, count, topic="/front/image_raw/ffmpeg", b_frames=0):
    """Entries for `write_bag`, in the order of decoding. Each has the stamp of the picture that it encodes."""
    name = {"h264": "libx264", "h265": "libx265"}[codec]
    types = bags.ROS2.types
    packets = encode(name, _pictures(count), f"bframes={b_frames}")
    for number, packet in enumerate(packets):
        stamp = types["builtin_interfaces/msg/Time"](packet.pts, 0)
        header, data = types["std_msgs/msg/Header"](stamp, "front"), np.frombuffer(bytes(packet), np.uint8)
        ffmpeg, foxglove = (types[name] for name in _DEFINITIONS)
        message = {
            "isaac": types["sensor_msgs/msg/CompressedImage"](header, codec, data),
            "ffmpeg": ffmpeg(header, 320, 240, f"{name};yuv420p;bgr8;bgr8", packet.pts, 0, False, data),
            "foxglove": foxglove(stamp, "front", data, codec),
        }[recorder]
        yield topic, bags.EPOCH_NS + number * bags.PERIOD_NS, message
