"""What the node has while it is configured, and what runs while it is active."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from threading import Event
from typing import TYPE_CHECKING, Any

import numpy as np
from rclpy.node import Node
from rclpy.publisher import Publisher

from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import GpuError, TkdnnError
from tkdnn_ros.frame_source import FrameSource, SourceRequest
from tkdnn_ros.messages.cameras import Camera, GeometryTopic
from tkdnn_ros.messages.results import Header
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.node.diagnostics import NodeCamera
from tkdnn_ros.node.opened_camera import OpenedCamera, calibration_messages
from tkdnn_ros.node.parameters import Parameters
from tkdnn_ros.node.rclpy_internals import LATCHED, advertise, full_name, message_class, publish_serialized
from tkdnn_ros.node.subscriptions import (
    CameraSubscription,
    GeometrySubscription,
    Receiver,
    TopicSource,
    check_types,
    geometry_subscriptions,
    make_receiver,
    resolve_topic,
    share_out,
)
from tkdnn_ros.options import NodeOptions, Options, declared, option_named, parse_options
from tkdnn_ros.pipeline.batch import Ids
from tkdnn_ros.pipeline.live import LiveRunner, report_failure
from tkdnn_ros.pipeline.outputs import ModelState, OutputTopic, When
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import PipelineConfig, Settings
from tkdnn_ros.pipeline.stats import CameraStats
from tkdnn_ros.pipeline.warm_up import WarmUp
from tkdnn_ros.sources import claim_source
from tkdnn_ros.system.processes import named_threads, outside_the_heap

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry import Geometry

_QOS = {When.MODEL: LATCHED, When.PREVIEW: 1}
_LARGE_BYTES = 1 << 18  # a smaller message is published sooner than the GIL would come back

log = logging.getLogger(__name__)

_OF_DETECTOR = declared(Options)


class Publishers:
    """The node's result topics. With `is_fast`, large messages are published without the GIL."""

    def __init__(self, node: Node, topics: Sequence[OutputTopic], is_fast: bool) -> None:
        self._node = node
        self._is_fast = is_fast
        self._publishers: dict[OutputTopic, Publisher] = {}
        self.offer(topics)

    def offer(self, topics: Sequence[OutputTopic]) -> None:
        """Advertises those of the topics that are new, and withdraws all others, which nothing may be sending on."""
        for topic in self._publishers.keys() - topics:
            self._node.destroy_publisher(self._publishers.pop(topic))
        # The latched topics come last, so whoever hears one of them knows that the others are there.
        for topic in sorted(topics, key=lambda topic: topic.output.when is When.MODEL):
            when = topic.output.when
            type_name = topic.output.type
            # A robot that was set up without visualization_msgs does without the overlay.
            if topic not in self._publishers and (when is not When.PREVIEW or find_spec(type_name.partition("/")[0])):
                qos = _QOS.get(when, 10)
                self._publishers[topic] = advertise(self._node, message_class(type_name), topic.name("~"), qos)

    def name_of(self, topic: OutputTopic) -> str:
        """The topic's full name, after remapping."""
        return self._publishers[topic].topic_name

    def is_wanted(self, topic: OutputTopic) -> bool:
        """Whether anyone subscribes, or may do so later and still get the message."""
        publisher = self._publishers.get(topic)
        return publisher is not None and (topic.output.when is When.MODEL or publisher.get_subscription_count() > 0)

    def send(self, topics: Sequence[OutputTopic], subject: object) -> None:
        """Encodes `subject` for each of the topics that is wanted, and publishes it."""
        for topic in filter(self.is_wanted, topics):
            if (data := topic.output.encode(subject)) is None:
                continue
            if self._is_fast and len(data) > _LARGE_BYTES:
                publish_serialized(self._publishers[topic], data)
            else:
                self._publishers[topic].publish(data)

    def close(self) -> None:
        """Withdraws the topics."""
        self.offer([])


class Configuration:
    """The node's cameras, pipeline and publishers, from configure to cleanup.

    The parameters' lock guards whatever a live parameter changes. With `is_fast`, large messages go through rcl.
    """

    def __init__(self, node: Node, parameters: Parameters, cancel: Event, is_fast: bool) -> None:
        self._node = node
        self._parameters = parameters
        self._cancel = cancel
        self._is_fast = is_fast
        with parameters.lock:
            self._given = parameters.given
        settings = Settings(self._given)
        self.cameras = [self._add_camera(each, settings.node_options_of(each)) for each in settings.node_cameras()]
        self._cameras = [each.camera for each in self.cameras]
        self._opened = {each.camera.name: each.opened for each in self.cameras if each.opened}
        self._calibrations: dict[GeometryTopic, bytes] = {}
        """The CameraInfo of the opened cameras, by the topic that the geometry would else subscribe to."""
        self._model: Model | None = None
        self.pipeline: Pipeline | None = None
        self.publishers: Publishers | None = None
        self.activity: Activity | None = None
        self.warm_up: WarmUp | None = None

    def load(self, ids: Ids) -> None:
        """Loads the model and its engine, and advertises the topics."""
        self._settings(self._parameters.given).check(self._cameras)
        asked = self._given
        self._model, options, self._given = self._load_model(asked)
        config = self._config(self._model, options, self._parameters.given)  # a bad mask need not wait for the build
        self._calibrations = calibration_messages(self._opened.values(), config)
        self.warm_up = WarmUp(config.camera_options, options)
        self.warm_up.start()  # beside the engine's build
        detector = self._open(self._model, options)
        try:
            self.warm_up.wait(self._cancel)
            pipeline = Pipeline(detector, config, ids)
            if any(camera.compressed for camera in self._cameras):
                pipeline.open_jpeg_decoder()
            # Beside inference on the CPU, a copy is not worth the memory of Numba, unless tracks have loaded that.
            if self._is_fast and (config.is_tracking or detector.identity["backend"] != "cpu"):
                for subscription in filter(None, (each.subscription for each in self.cameras)):
                    subscription.copy_once()
        except BaseException:
            detector.close()
            raise
        with self._parameters.lock:
            self.pipeline = pipeline
            check_types(self.pipeline)
            self.publishers = Publishers(self._node, self.pipeline.topics, self._is_fast)
            for name, opened in self._opened.items():
                opened.advertise(config.cameras[name].geometry.info.topic)
            self._put_in_force(detector, asked)

    def activate(self, gpu_thread: Executor, fail: Callable[[BaseException], None]) -> None:
        """Opens the sources, and starts the threads. `fail` gets any error that ends one of them."""
        assert self.pipeline and self.publishers
        clock = self._node.get_clock()
        stats = {each.camera.name: each.stats for each in self.cameras}
        with self._parameters.lock:
            sources = self._open_sources()
            runner = LiveRunner(self.pipeline, sources, stats, self.publishers, lambda: clock.now().nanoseconds)
            self.activity = Activity(self._node, self.pipeline, runner, self._calibrations, self._is_fast, fail)
            self.activity.start(gpu_thread)

    def reload(self) -> None:
        """Loads the model of the current parameters while the old one goes on, and swaps the two.

        If that fails, the parameters name the old model again.
        """
        now = self._parameters.given
        try:
            self._swap_model(now)
        except GpuError:
            raise
        except Exception:
            tried = {name: value for name, value in now.items() if name in _OF_DETECTOR and not _is_live(name)}
            if names := self._parameters.take_back(tried, self._given):
                log.warning("Set back to what runs: %s. Set them again before the next reload.", ", ".join(names))
            raise

    def _swap_model(self, now: Mapping[str, Any]) -> None:
        pipeline = self.pipeline
        assert pipeline is not None and self.publishers is not None
        asked = {name: value for name, value in self._given.items() if name not in _OF_DETECTOR}
        asked |= {name: value for name, value in now.items() if name in _OF_DETECTOR or _is_live(name)}
        model, options, given = self._load_model(asked)
        old = pipeline.detector
        if options.device != old.options.device:  # frames on their way lie in the old GPU's memory
            raise TkdnnError("a reload cannot change device. Deactivate and clean up, then set it and configure.")
        self._config(model, options, now)  # a bad class need not wait for the build
        new = self._open(model, options)
        try:
            with self._parameters.lock:
                now = self._parameters.given  # they may have changed during the build
                new.update(**_live_of_detector(now))
                swap = pipeline.prepare_swap(new, self._config(model, new.options, now))
                if self.activity:
                    self.activity.runner.swap_detector(swap, options.max_batch)
                else:
                    swap()
                self.publishers.offer(pipeline.topics)
                self._given = given
                self._model = model
                self._put_in_force(new, asked)
        finally:
            unused = old if pipeline.detector is new else new
            unused.close()
        if self.activity:  # outside the lock, for which the executor may be waiting
            self.activity.follow_geometry()

    def apply_live(self, given: Mapping[str, Any]) -> None:
        """Puts the live values in force, or raises `TkdnnError` and changes nothing."""
        if self._model is None:
            return
        pipeline = self.pipeline
        changes = _live_of_detector(given)
        in_force = asdict(pipeline.detector.options) if pipeline else {}
        config = self._config(self._model, parse_options(Options, in_force | changes), given)
        if pipeline is None or self.publishers is None:
            return
        pipeline.detector.update(**changes)
        pipeline.update(config)
        for each in self.cameras:
            each.is_enabled = config.cameras[each.camera.name].node.enabled
            if each.subscription:
                each.subscription.is_enabled = each.is_enabled
            if each.opened:
                each.opened.enable(each.is_enabled)
        if self.activity:
            self.activity.runner.update()
        state = ModelState(Header.at(self._node.get_clock().now().nanoseconds), pipeline.detector)
        self.publishers.send(pipeline.due(When.MODEL), state)

    def close(self) -> None:
        """Withdraws the topics, and frees the engine."""
        if self.publishers:
            self.publishers.close()
        for opened in self._opened.values():
            opened.release()
        if self.pipeline:
            self.pipeline.detector.close()

    def _add_camera(self, given: Camera, options: NodeOptions) -> NodeCamera:
        camera = Camera(resolve_topic(self._node, given.topic, "cameras"), given.name)
        stats = CameraStats(time.monotonic())
        clock = self._node.get_clock()
        on_lost = partial(stats.count, "lost")
        request = SourceRequest(camera.topic, camera, options, on_lost, lambda: clock.now().nanoseconds)
        if source := claim_source(request):
            opened = OpenedCamera(self._node, given.topic, source, request, stats, self._is_fast)
            return NodeCamera(camera, stats, None, opened)
        if options.camera_info_url:
            log.warning(
                "Camera %s has no source, so camera_info_url has no effect. Give it to the driver.", camera.name
            )
        return NodeCamera(camera, stats, CameraSubscription(self._node, given.topic, camera, options.qos, stats))

    def _open_sources(self) -> list[FrameSource]:
        sources = [opened.open() for opened in self._opened.values()]
        subscriptions = [each.subscription for each in self.cameras if each.subscription]
        groups = share_out(subscriptions, is_raw=lambda each: not each.camera.compressed)
        return sources + [TopicSource(self._node, group, self._is_fast) for group in groups if group]

    def _settings(self, now: Mapping[str, Any]) -> Settings:
        """The settings with the live values in `now`, and the others as at configure."""
        values = {name: value for name, value in self._given.items() if not _is_live(name)}
        values |= {name: value for name, value in now.items() if _is_live(name)}
        return self._settings_of(values)

    def _settings_of(self, given: Mapping[str, Any]) -> Settings:
        # Here a camera goes by its name alone, since its topic may be remapped.
        return Settings({name: value for name, value in given.items() if name != "cameras"}, full_name(self._node))

    def _config(self, model: Model, options: Options, now: Mapping[str, Any]) -> PipelineConfig:
        settings = self._settings(now)
        settings.check(self._cameras)
        return settings.resolve(model, options, self._cameras, partial(resolve_topic, self._node, option="depth"))

    def _load_model(self, asked: dict[str, Any]) -> tuple[Model, Options, dict[str, Any]]:
        """The model, its options, and the parameters that gave them: its own names beat an earlier model's labels."""
        if self._parameters.has_leftover_labels:
            given = {name: value for name, value in asked.items() if name != "labels"}
            with suppress(TkdnnError):  # it has no names, or a fault that the next try reports
                model, options = self._read_model(given)
                text = "labels %s were the last model's, so %s keeps its own names. To rename them, set labels again."
                log.warning(text, asked["labels"], model.name)
                return model, options, given
        return *self._read_model(asked), asked

    def _read_model(self, given: Mapping[str, Any]) -> tuple[Model, Options]:
        options, fallback = self._settings_of(given).model_arguments(self._cameras)
        # `family` and `task` only describe an ONNX file, so those of an earlier model do not stand in the way.
        is_onnx = any(str(options.get(name)).lower().endswith(".onnx") for name in ("model", "weights"))
        if not is_onnx and not str(options.get("model")).lower().endswith((".yaml", ".yml")):
            for name in filter(options.get, ("family", "task")):
                log.warning("%s %s has no effect, since the model is no ONNX file.", name, options.pop(name))
        return load_model(options, fallback)

    def _open(self, model: Model, options: Options) -> Detector:
        with outside_the_heap():
            detector = Detector.from_model(model, options, self._cancel)
            runner = detector.backend.runner
            if runner.identity["backend"] == "cpu":  # onnxruntime takes its working memory in the first batch
                runner.run({model.input_name: np.zeros((runner.max_batch, *model.preprocess.shape), np.float32)})
        return detector

    def _put_in_force(self, detector: Detector, asked: Mapping[str, Any]) -> None:
        self._parameters.take_back({name: asked[name] for name in asked.keys() - self._given}, self._given)
        self.apply_live(self._parameters.given)
        self._parameters.show_in_force(self._given, detector.options)


class Activity:
    """The live runner, and the thread that feeds its geometry, so that no frame waits while a depth image is taken."""

    def __init__(
        self,
        node: Node,
        pipeline: Pipeline,
        runner: LiveRunner,
        calibrations: Mapping[GeometryTopic, bytes],
        is_fast: bool,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._calibrations = calibrations
        self.runner = runner
        self._node = node
        self._pipeline = pipeline
        self._is_fast = is_fast
        self._fail = fail
        self._geometry: Geometry | None = None
        self._receiver: Receiver[GeometrySubscription] | None = None
        self._thread = named_threads(1, "geometry")

    def start(self, gpu_thread: Executor) -> None:
        """Starts the threads."""
        try:
            self.follow_geometry()
        finally:  # a source unsubscribes only once it has run
            self.runner.start(gpu_thread, self._fail)

    def follow_geometry(self) -> None:
        """Subscribes to what the pipeline's geometry takes, which a reload can change."""
        if self._pipeline.geometry is self._geometry:
            return
        if self._receiver:
            self._receiver.stop()
        self._receiver = None
        self._geometry = self._pipeline.geometry
        if self._geometry:
            for topic, cdr in self._calibrations.items():
                self._geometry.add(topic, memoryview(cdr))
        wanted = geometry_subscriptions(self._node, self._pipeline)
        if subscriptions := [each for each in wanted if each.source not in self._calibrations]:
            self._receiver = make_receiver(self._node, subscriptions, self._is_fast)
            report_failure(self._thread.submit(self._feed_geometry, self._receiver), self._fail)

    def stop(self) -> None:
        """Unsubscribes and ends the threads. Nothing more is published then, and every frame has been counted."""
        if self._receiver:
            self._receiver.stop()
        self.runner.stop()
        self._thread.shutdown()

    def _feed_geometry(self, receiver: Receiver[GeometrySubscription]) -> None:
        with closing(receiver.messages()) as messages:
            for subscription, cdr in messages:
                subscription.geometry.add(subscription.source, cdr)
                self.runner.retry_late_stages()


def _is_live(name: str) -> bool:
    option = option_named(name)
    return option is not None and option.live


def _live_of_detector(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in _OF_DETECTOR and _is_live(name)}
