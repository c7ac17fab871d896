"""The lifecycle node. Its transitions have a thread of their own, so that it answers while an engine builds."""

import logging
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from threading import Event, Thread
from typing import Any

import rclpy
import rclpy.task
from lifecycle_msgs.srv import ChangeState
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.executors import SingleThreadedExecutor
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rclpy.signals import SignalHandlerOptions
from std_srvs.srv import Trigger

from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import CancelledError, GpuError, TkdnnError
from tkdnn_ros.node.configuration import Configuration
from tkdnn_ros.node.delivery import use_own_profile
from tkdnn_ros.node.diagnostics import Diagnostics, NodeState
from tkdnn_ros.node.parameters import Parameters
from tkdnn_ros.node.process import BAD_INPUT, FAULT, forward_log, log_failure, release_memory, settle_memory
from tkdnn_ros.node.rclpy_internals import available_transitions, fast_path_problem, full_name, lifecycle_state
from tkdnn_ros.options.kinds import without_passwords
from tkdnn_ros.pipeline.batch import Ids
from tkdnn_ros.pipeline.outputs import When
from tkdnn_ros.system.processes import named_threads
from tkdnn_ros.system.yaml_files import read_parameters

log = logging.getLogger(__name__)


class DetectorNode(LifecycleNode):
    """The detector node. Add it to an executor, then call `begin`. Any thread may call `end_process` with a status."""

    def __init__(self, end_process: Callable[[int], None]) -> None:
        super().__init__("detector", allow_undeclared_parameters=True)
        self._end_process = end_process
        self._cancel = Event()
        self._gpu_thread = named_threads(1, "gpu")
        self._transitions = Transitions(self)
        self._configured: Configuration | None = None
        self._ids = Ids()  # it outlives each pipeline, since an id is never used again
        self._failure = ""
        self._has_failed = False

    def begin(self) -> None:
        """Declares the parameters, and starts the node unless `autostart` is false."""
        self._settings = Parameters(self, self._apply_live)
        self._diagnostics = Diagnostics(self, self._state, self._settings.node_options.diagnostics_period_s)
        self.create_service(Trigger, "~/reload", self._on_reload, callback_group=ReentrantCallbackGroup())
        problem = fast_path_problem(self)
        self._is_fast = not problem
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
        if self._configured and not self._has_failed:  # a failed GPU is best left alone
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
            log.info("The build was cancelled.")
        except GpuError as error:
            self.fail(error)
            return TransitionCallbackReturn.FAILURE
        except Exception as error:  # rclpy would swallow it
            self._failure = log_failure(f"Cannot {what}", error)
        undo()
        return TransitionCallbackReturn.FAILURE

    async def _on_reload(self, _: Any, response: Any) -> Any:
        state = self._transitions.state
        if self._transitions.is_busy:
            response.message = "Another reload or a transition is under way. Ask again when that is done."
        elif self._configured is None:
            response.message = f"The node is {state}, so it has no model to replace. Configure it."
        else:
            outcome = await self._transitions.run(lambda: self._attempt("reload, so the old model stays", self._reload))
            response.success = outcome == TransitionCallbackReturn.SUCCESS
            response.message = self._identity() if response.success else self._failure
        return response

    def _reload(self) -> None:
        assert self._configured is not None
        self._configured.reload()
        release_memory()
        log.info("Reloaded: %s.", self._identity())

    def _configure(self) -> None:
        self._configured = Configuration(self, self._settings, self._cancel, self._is_fast)
        self._gpu_thread.submit(self._configured.load, self._ids).result()
        log.info("Configured: %s.", self._identity())

    def _identity(self) -> str:
        assert self._configured and self._configured.pipeline
        return ", ".join(f"{key} {value}" for key, value in _identity_of(self._configured.pipeline.detector).items())

    def _activate(self) -> None:
        configured = self._configured
        assert configured and configured.pipeline and configured.publishers
        settle_memory()
        configured.activate(self._gpu_thread, self.fail)
        for camera in configured.pipeline.cameras:
            boxes = configured.pipeline.due(When.FIRST, camera)[0]
            log.info("Camera %s: %s -> %s", camera.name, camera.topic, configured.publishers.name_of(boxes))
        log.info("Active.")

    def _deactivate(self) -> None:
        configured = self._configured
        if configured is None or configured.activity is None:
            return
        activity = configured.activity
        configured.activity = None
        activity.stop()
        for each in configured.cameras:
            stats = each.stats
            counts = (stats["received"], stats["processed"], stats.dropped, stats["rejected"])
            log.info("Camera %s: %d received, %d processed, %d dropped, %d rejected.", each.camera.name, *counts)

    def _cleanup(self) -> None:
        self._deactivate()
        self._unload()
        settle_memory()

    def _unload(self) -> None:
        with self._settings.lock:
            configured = self._configured
            self._configured = None
            self._settings.forget_in_force()
        if configured:
            self._gpu_thread.submit(configured.close).result()

    def _apply_live(self, given: dict[str, Any]) -> None:
        if self._configured:
            self._configured.apply_live(given)

    def _state(self) -> NodeState:
        configured = self._configured
        pipeline = configured.pipeline if configured else None
        detector = pipeline.detector if pipeline else None
        return NodeState(
            lifecycle=self._transitions.state,
            failure=self._failure,
            identity={**_identity_of(detector), "max_batch": str(detector.options.max_batch)} if detector else {},
            is_compiling=bool(configured and configured.warm_up and configured.warm_up.is_compiling),
            awaiting_configure=self._settings.awaiting_configure,
            cameras=configured.cameras if configured else [],
            freshness=pipeline.freshness if pipeline else None,
        )


def _identity_of(detector: Detector) -> dict[str, str]:
    return {**detector.identity, "model_digest": detector.model.network.digest}


class Transitions:
    """Takes over the node's `change_state` service, and runs one transition at a time."""

    def __init__(self, node: LifecycleNode) -> None:
        self._node = node
        self._thread = ThreadPoolExecutor(1, "lifecycle")
        self._current: Future[Any] | None = None
        service = next(service for service in node.services if service.srv_type is ChangeState)
        self._change_state = service.callback
        service.callback = self._on_request
        # In the default group, a request that is under way would keep every other callback waiting.
        service.callback_group = ReentrantCallbackGroup()
        service.callback_group.add_entity(service)

    @property
    def state(self) -> str:
        return lifecycle_state(self._node)

    def start(self, transitions: Callable[[], Any]) -> Future[Any]:
        self._current = self._thread.submit(transitions)
        return self._current

    @property
    def is_busy(self) -> bool:
        """Whether a transition or a reload is under way."""
        return self._current is not None and not self._current.done()

    async def run(self, work: Callable[[], Any]) -> Any:
        """For a service's callback: does the work in a transition's place, while the executor goes on."""
        executor = self._node.executor
        done = rclpy.task.Future(executor=executor)

        def finish(_: object) -> None:
            done.set_result(None)
            executor.wake()

        outcome = self.start(work)
        outcome.add_done_callback(finish)
        await done
        return outcome.result()

    def close(self) -> None:
        self._thread.shutdown()

    async def _on_request(self, request: Any, response: Any) -> Any:
        name = request.transition.label or f"transition {request.transition.id}"
        state = self.state
        response.success = False
        if self.is_busy:
            log.warning(
                "Refused %s: the node is still %s. Ask again when that is done.",
                name,
                "reloading" if state in ("active", "inactive") else state,
            )
            return response
        if not self._is_available(request.transition):
            # rclpy would raise, and take the executor down.
            log.warning("Refused %s: the node is %s, and has no such transition from there.", name, state)
            return response
        return await self.run(lambda: self._change_state(request, response))

    def _is_available(self, transition: Any) -> bool:
        return any(
            transition.label == label if transition.label else transition.id == number
            for number, label in available_transitions(self._node)
        )


class Runtime:
    """Brings ROS, the node and its executor up and down. Any thread may call `end_process` with an exit status."""

    def __init__(self, end_process: Callable[[int], None]) -> None:
        self._end_process = end_process
        self._node: DetectorNode | None = None
        self._spinner = Thread(target=self._spin, name="executor", daemon=True)
        self._closing = False

    def start(self, argv: Sequence[str] | None) -> None:
        try:
            rclpy.init(args=argv and list(argv), signal_handler_options=SignalHandlerOptions.NO)
            profile = use_own_profile()
            self._node = DetectorNode(self._end_process)
        except Exception as error:  # rclpy's errors share no base class
            problem = without_passwords(str(error))
            log.error("detector: %s. Check the arguments after --ros-args, and the parameter file.", problem)
            self._end_process(BAD_INPUT)
            return
        forward_log(self._node.get_logger())
        if profile:
            log.debug("Fast DDS has the node's own profile, %s.", profile)
        _warn_of_idle_files(argv or sys.argv, full_name(self._node))
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        try:
            self._node.begin()
        except Exception as error:
            log_failure("Cannot start", error)
            self._end_process(BAD_INPUT)
            return
        self._spinner.start()

    def close(self) -> None:
        if self._node is None:
            return
        self._closing = True
        self._node.cancel()
        self._executor.create_task(lambda: None)  # a plain wake does not end spin_once
        if self._spinner.is_alive():
            self._spinner.join()
        self._node.close()
        self._executor.shutdown()
        self._node.destroy_node()
        rclpy.shutdown()

    def _spin(self) -> None:
        assert self._node is not None
        try:
            while not self._closing:
                self._executor.spin_once()
        except Exception as error:
            self._node.fail(error)


def _warn_of_idle_files(argv: Sequence[str], node_name: str) -> None:
    """Names each parameter file that has nothing for this node, which ROS passes over in silence."""
    for flag, path in pairwise(argv):
        if flag == "--params-file" and Path(path).is_file():
            try:
                read_parameters(Path(path), node_name)
            except TkdnnError as error:  # a robot's one file for all its nodes is no mistake, so the node goes on
                log.warning("%s", error)
