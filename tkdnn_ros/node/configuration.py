"""What a configured node has: its cameras, its detector, the pipeline around that, and its publishers."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from threading import Event
from typing import Any

import numpy as np
from rclpy.node import Node

from tkdnn_ros.detector import Detector
from tkdnn_ros.messages.cameras import name_cameras
from tkdnn_ros.messages.results import Header
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.node.activity import Activity
from tkdnn_ros.node.camera_input import CameraInput
from tkdnn_ros.node.endpoints import full_name
from tkdnn_ros.node.geometry_inputs import check_types
from tkdnn_ros.node.parameters import Parameters
from tkdnn_ros.node.publishers import Publishers
from tkdnn_ros.node.topic_input import resolve_topic
from tkdnn_ros.options import Options, declared, option_named, parse_options
from tkdnn_ros.pipeline.outputs import ModelState, When
from tkdnn_ros.pipeline.pipeline import Ids, Pipeline, inference_configs_of
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.system.params_file import detector_arguments
from tkdnn_ros.system.processes import outside_the_heap

log = logging.getLogger(__name__)

_OF_DETECTOR = declared(Options)


class Configuration:
    """Lasts from configure to cleanup. The parameters' lock guards whatever a live parameter changes."""

    def __init__(self, node: Node, parameters: Parameters, cancel: Event) -> None:
        self._node, self._parameters, self._cancel = node, parameters, cancel
        with parameters.lock:
            self._given, options = parameters.given, parameters.node_options
        self.inputs = [
            CameraInput(node, each, options.qos) for each in name_cameras(options.cameras, options.camera_names)
        ]
        self._cameras = [each.camera for each in self.inputs]
        self._model: Model | None = None
        self.pipeline: Pipeline | None = None
        self.outlet: Publishers | None = None
        self.activity: Activity | None = None

    def load(self, ids: Ids, is_fast: bool) -> None:
        """Loads the model and its engine, and advertises the topics."""
        node, settings = self._node, self.settings()
        settings.check(self._cameras)
        self._model, options = load_model(*_arguments(self._given))
        inference_configs_of(
            self._model, options, self._cameras, settings
        )  # a bad class or mask need not wait for the build
        detector = self._open(self._model, options)
        with self._parameters.lock:
            try:
                pipeline = Pipeline(
                    detector, self._cameras, settings, partial(resolve_topic, node, option="depth"), ids
                )
            except BaseException:
                detector.close()
                raise
            self.pipeline = pipeline
            check_types(pipeline)
            self.outlet = Publishers(node, pipeline.topics, is_fast)
            self._put_in_force(detector)

    def reload(self) -> None:
        """Loads the model of the current parameters while the old one goes on, and swaps the two."""
        pipeline, now = self.pipeline, self._parameters.given
        assert pipeline is not None and self.outlet is not None
        given = {name: value for name, value in self._given.items() if name not in _OF_DETECTOR}
        given |= {name: value for name, value in now.items() if name in _OF_DETECTOR or _is_live(name)}
        model, options = load_model(*_arguments(given))
        inference_configs_of(model, options, self._cameras, self.settings())
        old, new = pipeline.detector, self._open(model, options)
        try:
            with self._parameters.lock:
                new.update(**_live_of_detector(self._parameters.given))  # they may have changed during the build
                swap = pipeline.prepare_swap(new, self.settings())
                if self.activity:
                    self.activity.stream.swap_detector(swap, options.max_batch)
                else:
                    swap()
                self.outlet.offer(pipeline.topics)
                self._given, self._model = given, model
                self._put_in_force(new)
        finally:
            (old if pipeline.detector is new else new).close()
        if self.activity:  # outside the lock, for which the executor may be waiting
            self.activity.follow_geometry()

    def settings(self, given: Mapping[str, Any] | None = None) -> Settings:
        """The settings with the live values in `given`, or in the parameters, and the others as at configure."""
        now = self._parameters.given if given is None else given
        values = {name: value for name, value in self._given.items() if not _is_live(name)}
        values |= {name: value for name, value in now.items() if _is_live(name)}
        values.pop("cameras", None)  # here a camera goes by its name alone, since its topic may be remapped
        return Settings(values, full_name(self._node))

    def apply_live(self, given: Mapping[str, Any]) -> None:
        """Puts the live values in force, or raises `TkdnnError` and changes nothing."""
        settings, changes, pipeline = self.settings(given), _live_of_detector(given), self.pipeline
        if self._model is None:
            return
        options = parse_options(Options, {**(asdict(pipeline.detector.options) if pipeline else {}), **changes})
        inference_configs = inference_configs_of(self._model, options, self._cameras, settings)
        if pipeline is None or self.outlet is None:
            return
        pipeline.detector.update(**changes)
        pipeline.update(settings, inference_configs)
        for each in self.inputs:
            each.is_enabled = settings.of_node(each.camera).enabled
        if self.activity:
            self.activity.stream.update(settings)
        state = ModelState(Header.at(self._node.get_clock().now().nanoseconds), pipeline.detector)
        self.outlet.send(pipeline.due(When.MODEL), state)

    def close(self) -> None:
        """Withdraws the topics, and frees the engine."""
        if self.outlet:
            self.outlet.close()
        if self.pipeline:
            self.pipeline.detector.close()

    def _open(self, model: Model, options: Options) -> Detector:
        with outside_the_heap():
            detector = Detector.from_model(model, options, self._cancel)
            runner = detector.backend.runner
            if runner.identity["backend"] == "cpu":  # onnxruntime takes its working memory in the first batch
                runner.run({model.input_name: np.zeros((runner.max_batch, *model.preprocess.shape), np.float32)})
        return detector

    def _put_in_force(self, detector: Detector) -> None:
        self.apply_live(self._parameters.given)
        self._parameters.show_in_force(self._given, detector.options)


def _is_live(name: str) -> bool:
    option = option_named(name)
    return option is not None and option.live


def _live_of_detector(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in _OF_DETECTOR and _is_live(name)}


def _arguments(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`family` and `task` only describe an ONNX file, so those of an earlier model do not stand in the way."""
    options, fallback = detector_arguments(given)
    is_onnx = any(str(options.get(name)).lower().endswith(".onnx") for name in ("model", "weights"))
    if not is_onnx and not str(options.get("model")).lower().endswith((".yaml", ".yml")):
        for name in filter(options.get, ("family", "task")):
            log.warning("%s %s has no effect, since the model is no ONNX file.", name, options.pop(name))
    return options, fallback
