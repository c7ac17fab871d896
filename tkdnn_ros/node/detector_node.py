"""The lifecycle node."""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn

from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import CancelledError, GpuError
from tkdnn_ros.messages.cameras import name_cameras
from tkdnn_ros.messages.results import Header
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.node.activity import Activity
from tkdnn_ros.node.camera_input import CameraInput
from tkdnn_ros.node.diagnostics import Diagnostics, NodeState
from tkdnn_ros.node.endpoints import full_name
from tkdnn_ros.node.geometry_inputs import check_types
from tkdnn_ros.node.parameters import Parameters
from tkdnn_ros.node.process import BAD_INPUT, FAULT, release_memory, settle_memory
from tkdnn_ros.node.publishers import Publishers
from tkdnn_ros.node.rclpy_internals import fast_path_problem
from tkdnn_ros.node.ros_log import log_failure
from tkdnn_ros.node.topic_input import resolve_topic
from tkdnn_ros.node.transitions import Transitions
from tkdnn_ros.options import NodeOptions, Options, declared
from tkdnn_ros.pipeline.outputs import ModelState, When
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.system.params_file import detector_arguments

log = logging.getLogger(__name__)


class DetectorNode(LifecycleNode):
    """The detector node. Add it to an executor, then call `begin`. Any thread may call `end_process` with a status."""

    def __init__(self, end_process: Callable[[int], None]) -> None:
        super().__init__("detector")
        self._end_process = end_process
        self._cancel = Event()
        self._gpu_thread = ThreadPoolExecutor(1, "gpu")
        self._transitions = Transitions(self)
        self._node_options = NodeOptions()
        self._model: Model | None = None
        self._inputs: list[CameraInput] = []
        self._detector: Detector | None = None
        self._pipeline: Pipeline | None = None
        self._outlet: Publishers | None = None
        self._activity: Activity | None = None
        self._ids = itertools.count(1)  # it outlives each pipeline, since an id is never used again
        self._failure = ""
        self._has_failed = False

    def begin(self) -> None:
        """Declares the parameters, and starts the node unless `autostart` is false."""
        self._settings = Parameters(self, self._apply_live)
        self._diagnostics = Diagnostics(self, self._state, self._settings.node_options.diagnostics_period_s)
        self._is_fast = not (problem := fast_path_problem(self))
        if problem:
            log.warning(
                "Using rclpy's own take and publish, which is slower and cannot count lost frames: %s.", problem
            )
        if self._settings.node_options.autostart:
            self._transitions.start(self._autostart)
        else:
            log.info("Unconfigured, since autostart is false: waiting for the configure transition.")

    def cancel(self) -> None:
        """Ends an engine build."""
        self._cancel.set()

    def close(self) -> None:
        """Stops all work, and frees the engine."""
        self._transitions.close()
        self._deactivate()
        if self._inputs and not self._has_failed:  # a failed GPU is best left alone
            self._unload()
        self._gpu_thread.shutdown()

    def fail(self, error: BaseException) -> None:
        """Reports what the process cannot recover from, and ends it, so that launch can respawn it."""
        self._has_failed = True
        try:
            self._failure = log_failure("Cannot go on", error, logging.CRITICAL)
            self._diagnostics.publish_last()
        finally:
            self._end_process(FAULT)

    def on_configure(self, _: Any) -> TransitionCallbackReturn:
        return self._attempt("configure", self._configure, undo=self._cleanup)

    def on_activate(self, _: Any) -> TransitionCallbackReturn:
        return self._attempt("activate", self._activate, undo=self._deactivate)

    def on_deactivate(self, _: Any) -> TransitionCallbackReturn:
        return self._attempt("deactivate", self._deactivate)

    def on_cleanup(self, _: Any) -> TransitionCallbackReturn:
        return self._attempt("clean up", self._cleanup)

    def on_shutdown(self, _: Any) -> TransitionCallbackReturn:
        return self._attempt("shut down", self._cleanup)

    def _autostart(self) -> None:
        success = TransitionCallbackReturn.SUCCESS
        started = self.trigger_configure() == success and self.trigger_activate() == success
        if not (started or self._cancel.is_set() or self._has_failed):
            self._diagnostics.publish_last()
            self._end_process(BAD_INPUT)

    def _attempt(
        self, what: str, step: Callable[[], None], undo: Callable[[], None] = lambda: None
    ) -> TransitionCallbackReturn:
        self._failure = ""
        try:
            step()
            return TransitionCallbackReturn.SUCCESS
        except CancelledError:
            log.info("The engine build was cancelled.")
        except GpuError as error:
            self.fail(error)
            return TransitionCallbackReturn.FAILURE
        except Exception as error:  # rclpy would swallow it
            self._failure = log_failure(f"Cannot {what}", error)
        undo()
        return TransitionCallbackReturn.FAILURE

    def _configure(self) -> None:
        with self._settings.lock:
            given, self._node_options = self._settings.given, self._settings.node_options
        cameras = name_cameras(self._node_options.cameras, self._node_options.camera_names)
        self._inputs = [CameraInput(self, camera, self._node_options.qos) for camera in cameras]
        settings = Settings({name: value for name, value in given.items() if name != "cameras"}, full_name(self))
        settings.check(cameras)
        self._model, options = load_model(*detector_arguments(given))
        detector = self._gpu_thread.submit(Detector.from_model, self._model, options, self._cancel).result()
        self._detector = detector
        resolve = partial(resolve_topic, self, option="depth")
        pipeline = Pipeline(detector, [each.camera for each in self._inputs], settings, resolve, self._ids)
        check_types(pipeline)
        with self._settings.lock:
            self._pipeline, self._outlet = pipeline, Publishers(self, pipeline.topics, self._is_fast)
            self._apply_live(self._settings.live)  # they may have changed during the build
            self._settings.show_in_force(given, detector.options, self._node_options)
        log.info("Configured: %s.", ", ".join(f"{key} {value}" for key, value in detector.identity.items()))

    def _activate(self) -> None:
        pipeline, publishers = self._pipeline, self._outlet
        assert pipeline is not None and publishers is not None
        settle_memory()
        with self._settings.lock:
            self._activity = Activity(self, pipeline, self._inputs, publishers, self._node_options, self._is_fast)
            self._activity.start(self._gpu_thread, self.fail)
        for camera in pipeline.cameras:
            log.info(
                "Camera %s: %s -> %s",
                camera.name,
                camera.topic,
                publishers.name_of(pipeline.due(When.FIRST, camera)[0]),
            )
        log.info("Active.")

    def _deactivate(self) -> None:
        activity, self._activity = self._activity, None
        if activity is None:
            return
        activity.stop()
        for camera in self._inputs:
            tally = camera.tally
            counts = (tally["received"], tally["processed"], tally.dropped, tally["rejected"])
            log.info("Camera %s: %d received, %d processed, %d dropped, %d rejected.", camera.name, *counts)

    def _cleanup(self) -> None:
        self._deactivate()
        self._unload()
        release_memory()

    def _unload(self) -> None:
        with self._settings.lock:
            detector, publishers = self._detector, self._outlet
            self._model, self._detector, self._pipeline, self._outlet, self._inputs = None, None, None, None, []
            self._settings.forget_in_force()
        if publishers:
            publishers.close()
        if detector:
            self._gpu_thread.submit(detector.close).result()

    def _apply_live(self, changes: dict[str, Any]) -> None:
        selection = {name: value for name, value in changes.items() if name in declared(Options)}
        if self._detector:
            self._detector.update(**selection)
        elif self._model:
            Selection.of(self._model, Options(**selection))  # refuses an unknown class while the engine builds
        self._node_options = replace(self._node_options, **{name: changes[name] for name in changes.keys() - selection})
        if activity := self._activity:
            activity.stream.update(self._node_options)
        if self._pipeline and self._outlet:
            state = ModelState(Header.at(self.get_clock().now().nanoseconds), self._pipeline.detector)
            self._outlet.send(self._pipeline.due(When.MODEL), state)

    def _state(self) -> NodeState:
        detector = self._detector
        return NodeState(
            lifecycle=self._transitions.state,
            failure=self._failure,
            identity={**detector.identity, "max_batch": str(detector.options.max_batch)} if detector else {},
            awaiting_configure=self._settings.awaiting_configure,
            cameras=self._inputs,
        )
