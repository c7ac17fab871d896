"""What the cameras of node_speed.py send: real video, and depth that is rendered to fit its boxes."""

import math
from fractions import Fraction

import av
import cv2
import node_rig as rig
import numpy as np
from geometry_msgs.msg import Quaternion, TransformStamped
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CameraInfo, CompressedImage
from tf2_msgs.msg import TFMessage

from tkdnn_ros import Detector
from tkdnn_ros.messages.results import Header, encode_bgr_image, encode_cloud, encode_image

_IMAGES = 32
_JPEG_QUALITY = 90
_HEIGHT_M = 2.0
_PITCH = math.radians(45)  # so that every box stands on floor that is within the depth camera's range
_SPACING_M = 15.0  # the cameras show different moments, so their views must not overlap
_NOISE_AT_1_M = 0.002  # as a stereo camera's, it grows with the square of the range
_SHARE_OF_HOLES = 0.02
_POINT = np.dtype([(axis, "<f4") for axis in "xyz"])


def read_images(video, size, moments=0):
    """The video's first images. With 1 or 4 `moments`, each is a mosaic of four that shows so many of them."""
    images = rig.read_pictures(video, _IMAGES * max(moments, 1))
    if moments:
        quarters = [images[first::_IMAGES] * (4 // moments) for first in range(_IMAGES)]
        images = [np.vstack([np.hstack(four[:2]), np.hstack(four[2:])]) for four in quarters]
    return [cv2.resize(image, size) for image in images]


def find_boxes(video, size, options):
    """For 1 and 4 moments, the boxes of each mosaic, as shares of its width and height."""
    with Detector(**options) as detector:
        return {
            moments: [found.xyxy / np.tile(size, 2) for found in detector.detect(read_images(video, size, moments))]
            for moments in (1, 4)
        }


def there_and_back(messages):
    """A loop that has no jump, and in which no message follows itself."""
    return messages + messages[-2:0:-1]


def frame_of(number):
    return f"cam{number:03}"


def for_camera(message, number, stamp_ns):
    """A serialised message of camera 0, with this stamp and another camera's frame."""
    header = Header.at(stamp_ns, frame_of(number)).encode()
    return b"".join((message[:4], header, memoryview(message)[4 + len(header) :]))


def image_message(image, is_jpeg):
    if not is_jpeg:
        return encode_bgr_image(Header.at(0, frame_of(0)), image)
    jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
    return _compressed_message("bgr8; jpeg compressed bgr8", jpeg.tobytes())


def h264_messages(images):
    """A stream that can loop, with two key frames and no B-frames, at 8 Mbit/s for 30 Hz."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width, _ = images[0].shape
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 30)
    encoder.bit_rate = 8_000_000
    settings = f"keyint={len(images) // 2}:scenecut=0:bframes=0:repeat-headers=1"
    encoder.options = {"preset": "veryfast", "x264-params": settings}
    frames = [av.VideoFrame.from_ndarray(image, format="bgr24") for image in images]
    return [_compressed_message("h264", bytes(packet)) for frame in (*frames, None) for packet in encoder.encode(frame)]


def _compressed_message(image_format, data):
    message = CompressedImage(format=image_format)
    message.header.frame_id = frame_of(0)
    message.data.frombytes(data)
    return serialize_message(message)


def info_message(size):
    """A CameraInfo with a view of 90 degrees across."""
    width, height = size
    matrix = np.array([[width / 2, 0, width / 2], [0, width / 2, height / 2], [0, 0, 1.0]])
    info = CameraInfo(width=width, height=height, k=matrix.ravel(), r=np.eye(3).ravel())
    info.p = np.pad(matrix, [(0, 0), (0, 1)]).ravel()
    info.header.frame_id = frame_of(0)
    return serialize_message(info)


def render_depth(boxes, size, random):
    """A floor with an upright, rounded body in each box, in metres, with noise and holes."""
    width, height = size
    slope = (np.arange(height) - height / 2) / (width / 2)
    down = math.sin(_PITCH) + slope * math.cos(_PITCH)  # for each row, and each metre of depth
    ahead = math.cos(_PITCH) - slope * math.sin(_PITCH)
    depth = np.repeat((_HEIGHT_M / down)[:, None], width, axis=1)
    for left, top, right, bottom in np.clip(boxes * np.tile(size, 2), 0, np.tile(size, 2) - 1).astype(int):
        distance = _HEIGHT_M / down[bottom] * ahead[bottom]
        across = np.linspace(-1.2, 1.2, right - left)  # a body does not fill its box
        bulge = np.sqrt(np.clip(1 - across**2, 0, 1))
        radius = (right - left) / width * _HEIGHT_M / down[bottom]
        body = np.where(bulge > 0, (distance + radius * (1 - bulge)) / ahead[top:bottom, None], np.inf)
        depth[top:bottom, left:right] = np.minimum(depth[top:bottom, left:right], body)
    depth += random.standard_normal(depth.shape) * _NOISE_AT_1_M * depth**2
    depth[random.random(depth.shape) < _SHARE_OF_HOLES] = 0
    return depth


def depth_message(depth):
    return encode_image(Header.at(0, frame_of(0)), (depth * 1000).clip(0, 65535).astype("<u2"), "16UC1")


def cloud_message(depth):
    """The same readings as an unordered cloud, from a sensor at the camera's place."""
    height, width = depth.shape
    rows, columns = np.nonzero(depth)
    rays = np.column_stack([columns - width / 2, rows - height / 2, np.full(len(rows), width / 2)]) / (width / 2)
    points = rays * depth[rows, columns, None]
    return encode_cloud(Header.at(0, frame_of(0)), _POINT, points.astype("<f4")[None])


def mount_message(number):
    """A camera's place on the robot, for /tf_static."""
    mount = _transform("base_link", frame_of(number))
    mount.transform.translation.y = _SPACING_M * number
    mount.transform.translation.z = _HEIGHT_M
    half_roll = (math.pi / 2 + _PITCH) / 2
    sine = math.sin(half_roll) / math.sqrt(2)
    cosine = math.cos(half_roll) / math.sqrt(2)
    mount.transform.rotation = Quaternion(x=-sine, y=sine, z=-cosine, w=cosine)
    return TFMessage(transforms=[mount])


def odometry_message(stamp_ns):
    """The robot's place, for /tf. It stands still."""
    pose = _transform("odom", "base_link")
    pose.header.stamp.sec, pose.header.stamp.nanosec = divmod(stamp_ns, 10**9)
    return TFMessage(transforms=[pose])


def _transform(parent, child):
    transform = TransformStamped(child_frame_id=child)
    transform.header.frame_id = parent
    return transform
