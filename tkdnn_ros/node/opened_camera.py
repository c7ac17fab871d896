"""A camera that the node opens itself: it is kept connected, and published as a driver would publish it."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from threading import Event
from typing import Any
from urllib.parse import unquote

import yaml
from rclpy.node import Node
from rclpy.publisher import Publisher

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import ENCODINGS, Frame
from tkdnn_ros.frame_source import FrameSource, InputFrame, SourceContext, SourceError, SourceRequest
from tkdnn_ros.messages.cameras import CompressedImage, GeometryTopic
from tkdnn_ros.messages.cdr import CdrWriter
from tkdnn_ros.messages.geometry import MAX_COEFFICIENTS, encode_camera_info
from tkdnn_ros.messages.results import Header, encode_image, encode_jpeg_image
from tkdnn_ros.messages.topics import CAMERA_INFO
from tkdnn_ros.node.rclpy_internals import advertise, message_class, publish_serialized
from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel
from tkdnn_ros.pipeline.settings import PipelineConfig
from tkdnn_ros.pipeline.stats import CameraStats
from tkdnn_ros.system.files import resolve_path
from tkdnn_ros.system.yaml_files import read_yaml

_DEPTH = 5
_RETRY_S = 1.0
_RETRY_LOGIN_S = 30.0  # many cameras lock an account after a few wrong passwords in a row


class OpenedCamera(FrameSource):
    """A camera whose source is no topic, from configure to cleanup. `open` it for each activation.

    `topic` is its entry in `cameras`, before remapping. With `is_fast`, its images are published through rcl.
    """

    def __init__(
        self, node: Node, topic: str, source: FrameSource, request: SourceRequest, stats: CameraStats, is_fast: bool
    ) -> None:
        self.cameras = [request.camera]
        self.origin = str(request.options.source or request.name)
        """What it reads, with no password."""
        url = request.options.camera_info_url
        self.calibration = read_calibration(url, request.frame_id) if url else None
        self.fault: SourceError | None = None
        """Why it gives no frames, until it gives one again."""
        self._node = node
        self._topic = topic
        self._source = source
        self._camera = request.camera
        self._stats = stats
        self._is_fast = is_fast
        self._images: Publisher | None = None
        self._infos: Publisher | None = None
        self._is_enabled = True
        self._is_open = False
        self._changed = Event()

    def advertise(self, info_topic: str) -> None:
        """Advertises its images, and its CameraInfo if it has a calibration."""
        self._images = advertise(self._node, message_class(self._camera.type), self._topic, _DEPTH)
        if self.calibration:
            self._infos = advertise(self._node, message_class(CAMERA_INFO), info_topic, _DEPTH)

    def release(self) -> None:
        """Withdraws its topics, and closes its source."""
        self._source.close()
        for publisher in filter(None, (self._images, self._infos)):
            self._node.destroy_publisher(publisher)

    def enable(self, is_enabled: bool) -> None:
        """Pauses it, which frees the device, or lets it go on. Any thread may call this."""
        if is_enabled != self._is_enabled:
            self._stats.heard_at = time.monotonic()
            self._is_enabled = is_enabled
            self._changed.set()

    def open(self) -> FrameSource:
        """Lets `frames` run until `close`."""
        self._is_open = True
        return self

    def close(self) -> None:
        self._is_open = False
        self._changed.set()

    def frames(self, context: SourceContext) -> Generator[InputFrame, None, None]:
        context = context._replace(interrupted=self._changed)
        while True:
            self._changed.clear()  # before the flags are read, so that no change goes unseen
            if not (self._is_open and self._is_enabled):
                self.fault = None
                if not self._is_open:
                    return
                self._changed.wait()
                continue
            retry_at = time.monotonic() + _RETRY_S
            try:
                yield from self._stream(context)  # a file that has ended begins again
            except SourceError as error:
                self.fault = SourceError(error.cause, str(error))  # with no traceback to hold a frame
                retry_at = time.monotonic() + (_RETRY_LOGIN_S if error.cause == "unauthorized" else _RETRY_S)
            self._changed.wait(retry_at - time.monotonic())

    def _stream(self, context: SourceContext) -> Generator[InputFrame, None, None]:
        """The frames of one connection. Each is published once the runner has it, so that its boxes do not wait."""
        with closing(self._source.frames(context)) as frames:
            for frame in frames:
                if self.fault:
                    self.fault = None
                    self._stats.count("reconnects")
                if isinstance(frame.image, CompressedImage) and not self._camera.compressed and self._is_watched():
                    with suppress(BadFrameError):  # the runner counts it
                        frame.decoded(context.jpeg_decoder(frame.camera))
                image = frame.image  # which the runner lets go of
                yield frame
                self._publish(frame.header, image)
                del frame, image

    def _is_watched(self) -> bool:
        return self._images is not None and self._images.get_subscription_count() > 0

    def _publish(self, header: Header, image: object) -> None:
        if self._infos and self.calibration and self._infos.get_subscription_count():
            self._infos.publish(encode_camera_info(header, self.calibration))
        if self._images is None or not self._is_watched():
            return
        if isinstance(image, Frame):
            message = _encode_frame(header, image)
        elif isinstance(image, CompressedImage) and self._camera.compressed:
            message = encode_jpeg_image(header, image.data, image.format)
        else:
            return
        if self._is_fast:
            publish_serialized(self._images, message)
        else:
            self._images.publish(message)


def calibration_messages(cameras: Iterable[OpenedCamera], config: PipelineConfig) -> dict[GeometryTopic, bytes]:
    """The CameraInfo of each camera that has a calibration, by its topic. It refuses a topic that two would share."""
    messages = {}
    for each in cameras:
        if each.calibration is None:
            continue
        name = each.cameras[0].name
        topic = config.cameras[name].geometry.info
        if others := [other for other, its in config.cameras.items() if other != name and its.geometry.info == topic]:
            raise TkdnnError(
                f"cameras {name} and {others[0]} would both have their CameraInfo on {topic.topic}. "
                "Give each a namespace of its own in cameras."
            )
        messages[topic] = encode_camera_info(Header.at(0, each.calibration.frame_id), each.calibration)
    return messages


def _encode_frame(header: Header, frame: Frame) -> bytes:
    """A `sensor_msgs/Image` with the very colours that the detector sees, so that a recording gives the same boxes."""
    # rviz and cv_bridge of Humble do not know NV12, and no message can name its colour matrix.
    is_planar = ENCODINGS[frame.encoding].plane_ratio > 1
    if is_planar or type(frame) is not Frame:  # or a JPEG that was decoded on the GPU, or at a smaller size
        return encode_image(header, frame.to_bgr(), "bgr8")
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.pack("I", frame.height, frame.width)
    writer.string(frame.encoding)
    writer.pack("B", frame.big_endian)
    writer.pack("I", frame.rows.shape[1], frame.rows.size)
    return b"".join((writer.finish(), frame.rows.data))


def read_calibration(url: str, frame_id: str) -> CameraInfo:
    """The calibration in a YAML file of `camera_calibration`, by its path, `file://` or `package://`."""
    path = resolve_path(unquote(url.removeprefix("file://")) if url.startswith("file://") else url)
    document = read_yaml(path, "camera calibration", yaml.BaseLoader)  # as text: YAML 1.1 takes 1e-05 for no number

    def refusal(problem: str) -> TkdnnError:
        return TkdnnError(f"{path}: {problem}. Give camera_info_url the YAML file that camera_calibration writes.")

    def numbers(key: str, counts: range, absent: tuple[float, ...] | None = None) -> tuple[float, ...]:
        entry: Any = document.get(key) if isinstance(document, dict) else None
        if entry is None and absent is not None:
            return absent
        if entry is None:
            raise refusal(f"it has no {key}")
        data: Any = entry.get("data") if isinstance(entry, dict) else entry
        try:
            values = tuple(map(float, data if isinstance(data, list) else [data]))
        except (TypeError, ValueError):
            raise refusal(f"{key} holds something that is no number") from None
        if len(values) not in counts:
            raise refusal(f"{key} has {len(values)} numbers, not {counts[-1]}")
        return values

    (width,) = numbers("image_width", range(1, 2))
    (height,) = numbers("image_height", range(1, 2))
    if not all(side.is_integer() and 0 < side < 1 << 16 for side in (width, height)):
        raise refusal("image_width and image_height are no size in pixels")
    k = numbers("camera_matrix", range(9, 10))
    d = numbers("distortion_coefficients", range(MAX_COEFFICIENTS + 1))
    r = numbers("rectification_matrix", range(9, 10), absent=(1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0))
    p = numbers("projection_matrix", range(12, 13), absent=(*k[0:3], 0.0, *k[3:6], 0.0, *k[6:9], 0.0))
    model = str(document.get("distortion_model", "plumb_bob"))
    info = CameraInfo(frame_id, int(width), int(height), model, d, k, r, p)
    try:
        CameraModel.of(info, info.width, info.height, is_rectified=False)
    except TkdnnError as error:
        raise TkdnnError(f"{path}: {error}") from error
    return info
