"""The geometry messages that have come lately. One thread adds them, and others ask about a frame's stamp."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from threading import Lock

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.geometry import read_camera_info, read_cloud, read_depth, read_header
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, COMPRESSED_IMAGE, TRANSFORMS
from tkdnn_ros.messages.transforms import read_transforms
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.camera_model import CameraModel
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.scans import CloudScan, DepthScan, FrameGeometry, Scan
from tkdnn_ros.perception.transforms import TransformBuffer
from tkdnn_ros.pipeline.geometry.history import History, Stamped
from tkdnn_ros.pipeline.geometry.topics import TF, TF_STATIC, CameraInputs, Input, is_rectified

_camera_model = lru_cache(maxsize=128)(CameraModel.of)


class Geometry:
    """Takes the messages of its `inputs`. Each question about them raises `GeometryError` if it has no answer."""

    def __init__(self, cameras: Mapping[str, CameraInputs], with_transforms: bool = True) -> None:
        self.cameras = dict(cameras)
        """By camera name."""
        transforms = (TF, TF_STATIC) if with_transforms else ()
        self.inputs = list(dict.fromkeys([*transforms, *(each for one in cameras.values() for each in one.topics)]))
        self.on_message: Callable[[], None] = lambda: None
        self._lock = Lock()
        self._transforms = TransformBuffer()
        self._infos: dict[Input, bytes] = {}
        self._histories: dict[Input, History] = {}
        self._refusals: dict[Input, str] = {}
        """What was wrong with each topic's last bad message."""

    def add(self, source: Input, cdr: memoryview) -> None:
        """Takes one message. A bad one is dropped, and named in the error of whoever then misses it."""
        with self._lock:
            try:
                if source.type == TRANSFORMS:
                    self._add_transforms(source, cdr)
                elif source.type == CAMERA_INFO:
                    self._infos[source] = bytes(cdr)
                else:
                    message = Stamped(read_header(cdr), cdr)
                    self._histories.setdefault(source, History(source.topic)).add(message)
            except GeometryError as error:
                self._refusals[source] = str(error)
        self.on_message()

    def refuse(self, source: Input, reason: str) -> None:
        """Notes why a topic gives nothing."""
        self._refusals[source] = reason

    def newest_info(self, camera: str) -> bytes | None:
        """A camera's last CameraInfo as it came, if any has."""
        return self._infos.get(self.cameras[camera].info)

    def of_frame(
        self, camera: str, header: Header, size: tuple[int, int], options: PipelineOptions, may_wait: bool
    ) -> FrameGeometry:
        """The geometry of one camera frame. With `may_wait`, it raises a pending error while a nearer scan is due."""
        inputs = self.cameras[camera]
        model = self.camera(inputs.info, *size, inputs.is_rectified)
        pose = self.transform(options.target_frame, model.frame_id or header.frame_id, header.stamp_ns)
        ground = self.transform(options.target_frame, options.ground_frame, header.stamp_ns).copy()
        ground[:3, 3] += ground[:3, 2] * options.ground_height
        return FrameGeometry(model, pose, ground, self._scan(inputs, options.target_frame, header.stamp_ns, may_wait))

    def _scan(self, inputs: CameraInputs, target_frame: str, stamp_ns: int, may_wait: bool) -> Scan | None:
        if inputs.ranges is None:
            return None
        header, cdr = self.nearest(inputs.ranges, stamp_ns, may_wait)
        pose = self.transform(target_frame, header.frame_id, header.stamp_ns)
        if inputs.depth_info is None:
            return CloudScan(read_cloud(cdr), pose, header.stamp_ns)
        image = read_depth(cdr, inputs.ranges.type == COMPRESSED_IMAGE)
        model = self.camera(inputs.depth_info, image.width, image.height, is_rectified(inputs.ranges.topic))
        return DepthScan(image, model, pose, header.stamp_ns)

    def camera(self, source: Input, width: int, height: int, is_rectified: bool) -> CameraModel:
        """The model of a picture of this size, from the newest CameraInfo."""
        if (cdr := self._infos.get(source)) is None:
            raise self._silence(source, "no_camera_info", "camera_info")
        try:
            return _camera_model(read_camera_info(cdr), width, height, is_rectified)
        except GeometryError as error:
            raise GeometryError(error.cause, f"{source.topic}: {error}") from error

    def nearest(self, source: Input, stamp_ns: int, may_wait: bool) -> Stamped:
        """The depth image or cloud that belongs to a frame. See `History.nearest`."""
        with self._lock:
            if source not in self._histories:
                option = "cloud" if source.type == CLOUD else "depth"
                raise self._silence(source, f"no_{option}", option)
            return self._histories[source].nearest(stamp_ns, may_wait)

    def transform(self, target: str, source: str, stamp_ns: int) -> Floats:
        """The 4 x 4 matrix that takes points from `source` to `target` at a stamp."""
        with self._lock:
            try:
                return self._transforms.lookup(target, source, stamp_ns)
            except GeometryError as error:
                raise GeometryError(error.cause, f"{error}{self._why(TF, TF_STATIC)}", error.is_pending) from error

    def _add_transforms(self, source: Input, cdr: memoryview) -> None:
        for transform in read_transforms(cdr):
            try:
                self._transforms.add(transform, source == TF_STATIC)
            except GeometryError as error:  # the message's other transforms are good
                self._refusals[source] = str(error)

    def _silence(self, source: Input, cause: str, option: str) -> GeometryError:
        message = f"nothing usable has come on {source.topic}. Publish it, or set {option} to the right topic."
        return GeometryError(cause, message + self._why(source), is_pending=True)

    def _why(self, *sources: Input) -> str:
        return "".join(f" On {each.topic}: {self._refusals[each]}" for each in sources if each in self._refusals)
