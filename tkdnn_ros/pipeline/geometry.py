"""The geometry messages that have come lately, and the geometry of a frame that follows from them."""

import logging
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import NamedTuple

import numpy as np

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cameras import TF, TF_STATIC, CameraTopics, GeometryTopic
from tkdnn_ros.messages.geometry import read_camera_info, read_cloud, read_depth, read_header, read_transforms
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, COMPRESSED_IMAGE, TRANSFORMS
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.camera_frame import OPTICAL_IN_BODY, Axes, CameraFrame
from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.scan_checks import DepthSamples, FloorCheck, FreezeCheck, Stance, cloud_shows, depth_shows
from tkdnn_ros.perception.scans import (
    CloudScan,
    DepthImage,
    DepthScan,
    FrameGeometry,
    Scan,
    Sweep,
    compile_kernels,
    deskew,
)
from tkdnn_ros.perception.transforms import TransformBuffer
from tkdnn_ros.pipeline.scan_history import History, Stamped

log = logging.getLogger(__name__)

_STAMP = slice(4, 12)  # of a serialised message that starts with a header
_SCANS_KEPT = 2  # cameras that share a sensor may be a scan apart
_MAX_CAMERA_FRAMES = 64
_DEFAULT_GROUND_FRAME = PipelineOptions().ground_frame

_camera_model = lru_cache(maxsize=128)(CameraModel.of)


class _Calibration(NamedTuple):
    cdr: bytes
    info: CameraInfo


class _Request(NamedTuple):
    """What the frame that first asks for a scan knows."""

    inputs: CameraTopics
    camera_frame: str
    ground: Floats
    options: PipelineOptions
    may_wait: bool

    def stance(self, pose: Floats) -> Stance:
        """How a sensor with this pose stands over the ground."""
        up = self.ground[:3, 2]
        position = pose[:3, 3]
        return Stance(up @ pose[:3, :3], float(up @ (position - self.ground[:3, 3])), position)


class _RangeSensor:
    """One topic of depth images or clouds, which several cameras may share."""

    def __init__(self, source: GeometryTopic) -> None:
        self.source = source
        self.kind = "cloud" if source.type == CLOUD else "depth"
        self.history: History | None = None
        self.floor = FloorCheck(source.topic)
        self.freeze = FreezeCheck(source.topic, f"frozen_{self.kind}")
        self.scans: deque[tuple[Stamped, Scan | GeometryError]] = deque(maxlen=_SCANS_KEPT)
        self._parsed: tuple[Stamped, Sweep | DepthImage] | None = None

    def parse(self, message: Stamped) -> Sweep | DepthImage:
        """A message's readings. A frame that waits asks again and again, so the last are kept."""
        if self._parsed is None or self._parsed[0] is not message:
            is_compressed = self.source.type == COMPRESSED_IMAGE
            readings = read_cloud(message.cdr) if self.kind == "cloud" else read_depth(message.cdr, is_compressed)
            self._parsed = message, readings
        return self._parsed[1]


class Geometry:
    """Takes the messages of its `inputs`. Each question about them raises `GeometryError` if it has no answer.

    One thread adds messages, one asks for `of_frame`, and any may ask the rest.
    """

    def __init__(self, cameras: Mapping[str, CameraTopics], with_transforms: bool = True) -> None:
        self.cameras = dict(cameras)
        """By camera name."""
        transforms = (TF, TF_STATIC) if with_transforms else ()
        self.inputs = list(dict.fromkeys([*transforms, *(each for one in cameras.values() for each in one.topics)]))
        self._lock = Lock()
        self._transforms = TransformBuffer()
        self._calibrations: dict[GeometryTopic, _Calibration] = {}
        sources = [each.ranges for each in cameras.values() if each.ranges]
        self._sensors = {source: _RangeSensor(source) for source in sources}
        self._frames: dict[str, tuple[int, CameraFrame]] = {}
        """Each with the revision of the tree that it was judged by."""
        self._refusals: dict[GeometryTopic, str] = {}
        """What was wrong with each topic's last bad message."""
        self._said: dict[object, str] = {}
        if any(source.type == CLOUD for source in self._sensors):
            compile_kernels()

    def add(self, source: GeometryTopic, cdr: memoryview) -> None:
        """Takes one message. A bad one is dropped, and named in the error of whoever then misses it."""
        with self._lock:
            try:
                if source.type == TRANSFORMS:
                    self._add_transforms(source, cdr)
                elif source.type == CAMERA_INFO:
                    self._add_calibration(source, bytes(cdr))
                else:
                    message = Stamped(read_header(cdr), cdr)
                    sensor = self._sensors[source]
                    sensor.history = sensor.history or History(source.topic)
                    sensor.history.add(message)
            except GeometryError as error:
                self._refusals[source] = str(error)

    def refuse(self, source: GeometryTopic, reason: str) -> None:
        """Notes why a topic gives nothing."""
        self._refusals[source] = reason

    def newest_info(self, camera: str) -> bytes | None:
        """A camera's last CameraInfo as it came, if any has."""
        calibration = self._calibrations.get(self.cameras[camera].info)
        return calibration.cdr if calibration else None

    def has_scan(self, camera: str, stamp_ns: int) -> bool:
        """Whether a camera's sensor has sent the scan that a frame of this stamp takes."""
        source = self.cameras[camera].ranges
        assert source is not None
        with self._lock:
            history = self._sensors[source].history
            return history is not None and history.has_reached(stamp_ns)

    def of_frame(
        self, camera: str, header: Header, size: tuple[int, int], options: PipelineOptions, may_wait: bool
    ) -> FrameGeometry:
        """The geometry of one camera frame. With `may_wait`, it raises a pending error while a nearer scan is due."""
        inputs = self.cameras[camera]
        model = self.camera(inputs.info, *size, inputs.is_rectified)
        self._say_if_rectified(camera)
        name = model.frame_id or header.frame_id
        pose = self.transform(options.target_frame, name, header.stamp_ns)
        frame = self._camera_frame(name)
        stated_ground = self._ground(inputs, options, header.stamp_ns)
        ground = _level_through(pose, frame) if stated_ground is None else stated_ground
        if frame.axes is not Axes.SETTLED:
            frame.observe(ground[:3, 2] @ pose[:3, :3])
        scan = None
        if inputs.ranges:
            sensor = self._sensors[inputs.ranges]
            message = self._nearest(sensor, camera, header.stamp_ns, may_wait)
            scan = self._scan(sensor, message, _Request(inputs, name, ground, options, may_wait))
            if stated_ground is None:
                ground[:3, 3] -= ground[:3, 2] * _lowest_drop(scan, ground)
        if not frame.is_known and isinstance(scan, DepthScan):  # it looks the way that its depth does
            frame.decide(is_body=bool(scan.pose[:3, 2] @ pose[:3, 0] > scan.pose[:3, 2] @ pose[:3, 2]))
        return FrameGeometry(_in_frame(model, frame), self._optical_pose(frame, pose), ground, scan)

    def camera(self, source: GeometryTopic, width: int, height: int, is_rectified: bool) -> CameraModel:
        """The model of an image of this size, from the newest CameraInfo. Equal calibrations give one object."""
        calibration = self._calibrations.get(source)
        if calibration is None:
            raise self._silence(source, "no_camera_info", "camera_info")
        try:
            return _camera_model(calibration.info, width, height, is_rectified)
        except GeometryError as error:
            raise GeometryError(error.cause, f"{source.topic}: {error}") from error

    def transform(self, target: str, source: str, stamp_ns: int) -> Floats:
        """The 4 x 4 matrix that takes points from `source` to `target` at a stamp."""
        with self._lock:
            try:
                return self._transforms.lookup(target, source, stamp_ns)
            except GeometryError as error:
                raise GeometryError(error.cause, f"{error}{self._why(TF, TF_STATIC)}", error.is_pending) from error

    def optical_transform(self, target: str, camera_frame: str, stamp_ns: int) -> Floats:
        """As `transform`, from the optical frame of a camera that may name its body frame."""
        pose = self.transform(target, camera_frame, stamp_ns)
        optical = self._camera_frame(camera_frame).optical
        return pose if optical is None else pose @ optical

    def _ground(self, inputs: CameraTopics, options: PipelineOptions, stamp_ns: int) -> Floats | None:
        """The ground's pose, or None for a range sensor that is on no robot, unless a ground frame was asked for."""
        try:
            ground = self.transform(options.target_frame, options.ground_frame, stamp_ns)
        except GeometryError as error:
            is_missing = error.cause in ("unknown_frame", "unconnected_frames")
            if not (is_missing and inputs.ranges and options.ground_frame == _DEFAULT_GROUND_FRAME):
                raise
            text = f"No transform leads to {options.ground_frame!r}, so the ground is put under the lowest readings."
            self._say(options.ground_frame, logging.WARNING, f"{text} Set ground_frame, or publish it.")
            return None
        if options.ground_height:
            ground[:3, 3] += ground[:3, 2] * options.ground_height
        return ground

    def _nearest(self, sensor: _RangeSensor, camera: str, stamp_ns: int, may_wait: bool) -> Stamped:
        with self._lock:
            if sensor.history is None:
                raise self._silence(sensor.source, f"no_{sensor.kind}", sensor.kind)
            return sensor.history.nearest(stamp_ns, may_wait, camera)

    def _scan(self, sensor: _RangeSensor, message: Stamped, request: _Request) -> Scan:
        """A message's scan. It is made and checked once, however many frames take it."""
        outcome = next((outcome for known, outcome in sensor.scans if known is message), None)
        if outcome is None:
            try:
                readings = sensor.parse(message)
                if isinstance(readings, Sweep):
                    outcome = self._cloud_scan(sensor, message.header, readings, request)
                else:
                    outcome = self._depth_scan(sensor, message.header, readings, request)
            except GeometryError as error:
                if error.is_pending:
                    raise
                outcome = GeometryError(error.cause, str(error))  # its traceback would hold on to the frame
            sensor.scans.append((message, outcome))
        if isinstance(outcome, GeometryError):
            raise GeometryError(outcome.cause, str(outcome))
        return outcome

    def _cloud_scan(self, sensor: _RangeSensor, header: Header, sweep: Sweep, request: _Request) -> CloudScan:
        options = request.options
        pose = self.transform(options.target_frame, header.frame_id, header.stamp_ns)
        fixed_frame, odometry = self._odometry(header.frame_id, header.stamp_ns, pose, request)
        points = deskew(sweep, header.stamp_ns, partial(self.transform, fixed_frame, header.frame_id), request.may_wait)
        sensor.freeze.check(
            sweep.points,
            odometry,
            header.stamp_ns,
            options.frozen_s,
            lambda _: cloud_shows(sweep.points, request.stance(pose)),
        )
        return CloudScan(points, pose, header.stamp_ns)

    def _depth_scan(self, sensor: _RangeSensor, header: Header, image: DepthImage, request: _Request) -> DepthScan:
        options = request.options
        model = self._depth_model(image, request)
        name = header.frame_id or model.frame_id
        pose = self.transform(options.target_frame, name, header.stamp_ns)
        _, odometry = self._odometry(name, header.stamp_ns, pose, request)
        stance = request.stance(pose)
        frame = self._camera_frame(name)
        frame.observe(stance.up)
        in_metres = sensor.floor.checked(DepthSamples(image, model), frame, stance, header.stamp_ns)
        if unit := sensor.floor.unit:
            self._say(sensor.source, logging.WARNING, f"{sensor.source.topic} is read as {unit}, which fits the floor.")
        sensor.freeze.check(
            image.pixels,
            frame.optical_pose(odometry),
            header.stamp_ns,
            options.frozen_s,
            lambda motion: depth_shows(DepthSamples(in_metres, model), motion),
        )
        return DepthScan(in_metres, _in_frame(model, frame), self._optical_pose(frame, pose), header.stamp_ns)

    def _depth_model(self, image: DepthImage, request: _Request) -> CameraModel:
        """From the depth's own CameraInfo, or else from the image's if the depth has its frame and shape."""
        inputs = request.inputs
        source = inputs.depth_info or inputs.info
        own = self._calibrations.get(source)
        if own and source != inputs.info:
            is_aligned = own.info == self._calibrations[inputs.info].info
            is_stated = is_aligned and inputs.is_rectified_stated and inputs.is_rectified
            return self.camera(source, image.width, image.height, inputs.is_depth_rectified or is_stated)
        is_rectified = inputs.is_depth_rectified or inputs.is_rectified
        if own:
            return self.camera(source, image.width, image.height, is_rectified)
        if image.frame_id.removeprefix("/") == request.camera_frame.removeprefix("/"):
            with suppress(GeometryError):  # it has another shape
                return self.camera(inputs.info, image.width, image.height, is_rectified)
        raise self._silence(source, "no_camera_info", "depth_info")

    def _odometry(self, frame: str, stamp_ns: int, pose: Floats, request: _Request) -> tuple[str, Floats]:
        """The frame in which a sensor's own motion shows best, and its pose there, given that in the target frame.

        A map jumps when the robot is localised anew, and a target frame on the robot shows no motion at all.
        """
        target_frame = request.options.target_frame
        if "odom" not in target_frame:
            with self._lock:
                above = self._transforms.ancestors(frame.removeprefix("/"), stamp_ns)
            if odom := next((name for name in reversed(above) if "odom" in name), None):
                try:
                    return odom, self.transform(odom, frame, stamp_ns)
                except GeometryError as error:  # the target frame does without it, so it must not strand the robot
                    if request.may_wait and error.is_pending:
                        raise
        return target_frame, pose

    def _camera_frame(self, name: str) -> CameraFrame:
        name = name.removeprefix("/")
        with self._lock:
            revision, frame = self._frames.get(name, (None, None))
            if frame is None or revision != self._transforms.revision:
                relatives = self._transforms.relatives(name)
                frame = frame.in_tree(relatives) if frame else CameraFrame(name, relatives)
                if len(self._frames) >= _MAX_CAMERA_FRAMES:
                    self._frames.clear()
                self._frames[name] = self._transforms.revision, frame
            return frame

    def _optical_pose(self, frame: CameraFrame, pose: Floats) -> Floats:
        if frame.optical is not None:
            text = f"A camera names {frame.name!r}, which is a body frame with x forward. Its optical frame is used."
            self._say(frame.name, logging.WARNING, text)
        return frame.optical_pose(pose)

    def _say_if_rectified(self, camera: str) -> None:
        inputs = self.cameras[camera]
        info = self._calibrations[inputs.info].info
        if not inputs.is_rectified_stated and not info.lens.is_ideal:
            taken = "rectified" if inputs.is_rectified else "distorted"
            text = f"Camera {camera}: by its topic's name, its images are {taken}. If they are not, set rectified."
            self._say(inputs, logging.INFO, text)

    def _say(self, subject: object, level: int, text: str) -> None:
        """Logs what was chosen for something, unless that was said last."""
        if self._said.get(subject) != text:
            self._said[subject] = text
            log.log(level, "%s", text)

    def _add_transforms(self, source: GeometryTopic, cdr: memoryview) -> None:
        is_static = source == TF_STATIC
        for transform in read_transforms(cdr):
            try:
                self._transforms.add(transform, is_static)
            except GeometryError as error:  # the message's other transforms are good
                self._refusals[source] = str(error)

    def _add_calibration(self, source: GeometryTopic, cdr: bytes) -> None:
        last = self._calibrations.get(source)
        if last and last.cdr[: _STAMP.start] == cdr[: _STAMP.start] and last.cdr[_STAMP.stop :] == cdr[_STAMP.stop :]:
            self._calibrations[source] = _Calibration(cdr, last.info)
        else:
            self._calibrations[source] = _Calibration(cdr, read_camera_info(cdr))

    def _silence(self, source: GeometryTopic, cause: str, option: str) -> GeometryError:
        message = f"nothing usable has come on {source.topic}. Publish it, or set {option} to the right topic."
        return GeometryError(cause, message + self._why(source), is_pending=True)

    def _why(self, *sources: GeometryTopic) -> str:
        return "".join(f" On {each.topic}: {self._refusals[each]}" for each in sources if each in self._refusals)


def _level_through(pose: Floats, frame: CameraFrame) -> Floats:
    """A level plane through a camera: by the target frame if that stands roughly upright, or else by the camera."""
    body = (pose if frame.optical is None else pose @ frame.optical) @ OPTICAL_IN_BODY.T
    if body[2, 2] > 0.5:
        body[:3, :3] = np.eye(3)
    return body


def _lowest_drop(scan: Scan, plane: Floats) -> float:
    """How far a scan's lowest readings, but for a few strays, lie under a plane."""
    points = scan.points if isinstance(scan, CloudScan) else DepthSamples(scan.image, scan.model).points
    row = (np.linalg.inv(plane) @ scan.pose)[2]
    drops = -(points @ row[:3] + row[3])
    drops = drops[drops > 0]
    return float(np.percentile(drops, 98)) if len(drops) else 0.0


def _in_frame(model: CameraModel, frame: CameraFrame) -> CameraModel:
    """The model without its stereo baseline, if the frame holds that already."""
    return _at_origin(model) if any(model.origin.tolist()) and frame.holds_baseline(model.origin) else model


@lru_cache(maxsize=128)
def _at_origin(model: CameraModel) -> CameraModel:
    return replace(model, origin=np.zeros(3))
