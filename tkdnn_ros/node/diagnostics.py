"""`/diagnostics`: the engine, each camera, the objects and the board."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from threading import Lock

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.clock import Clock, ClockType
from rclpy.duration import Duration
from rclpy.node import Node

from tkdnn_ros.messages.results import Header, Level, Status, encode_diagnostics
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, IMAGE
from tkdnn_ros.node.board_health import board_status
from tkdnn_ros.node.camera_health import SILENT_PERIODS, Finding, examine
from tkdnn_ros.node.camera_input import CameraInput
from tkdnn_ros.node.endpoints import advertise, full_name
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.pipeline.live.tally import DROPS, Report, percentile
from tkdnn_ros.system.files import package_version
from tkdnn_ros.system.jetson import read_board
from tkdnn_ros.system.terminal import Throttle

log = logging.getLogger(__name__)

_REPEAT_LOG_S = 30.0


@dataclass(frozen=True)
class NodeState:
    """What the diagnostics report of the node."""

    lifecycle: str
    failure: str
    """Why the last transition failed, or why the process is about to end."""
    identity: Mapping[str, str]
    awaiting_configure: Sequence[str]
    cameras: Sequence[CameraInput]
    freshness: Freshness | None
    """With `locate`."""


class Diagnostics:
    """Publishes `/diagnostics` on a timer, and logs what it finds wrong."""

    def __init__(self, node: Node, read_state: Callable[[], NodeState], period_s: float) -> None:
        self._node = node
        self._silent_s = SILENT_PERIODS * period_s
        self._read_state = read_state
        self._full_name = full_name(node)
        self._publisher = advertise(node, DiagnosticArray, "/diagnostics", 10)
        self._lock = Lock()
        self._version = package_version()
        self._board = read_board()
        self._throttle = Throttle(_REPEAT_LOG_S)
        self._logged_errors: set[str] = set()
        self._lifecycle = ("", 0.0)
        """The state, and since when it has been seen."""
        # On the steady clock, so that it goes on while sim time stands still.
        node.create_timer(period_s, self.publish, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def publish(self) -> None:
        with self._lock:
            state, now = self._read_state(), time.monotonic()
            image_topics = cache(self._image_topics)
            statuses = [self._engine(state, now)]
            for camera in state.cameras:
                report = camera.tally.report(now)
                finding = Finding(Level.OK, "", "not listening")
                if state.lifecycle == "active":
                    finding = examine(camera, report, now, self._silent_s, image_topics)
                    is_working = now - camera.heard_at <= self._silent_s and report.recent["processed"] > 0
                    self._log(camera.name, finding, is_working)
                name = f"{self._full_name}: camera {camera.name}"
                values = _camera_values(camera, report) | {"cause": finding.cause}
                statuses.append(Status(name, values, finding.level, finding.message, camera.topic))
            if state.freshness and state.lifecycle == "active":
                statuses.append(self._objects(state.freshness, now))
            if self._board and (board := read_board()):
                status = board_status(f"{self._full_name}: board", board, since=self._board)
                if status.level is not Level.OK and self._throttle.allows("board"):
                    log.warning("%s", status.message)
                statuses.append(status)
                self._board = board
            header = Header.at(self._node.get_clock().now().nanoseconds)
            self._publisher.publish(encode_diagnostics(header, statuses))

    def publish_last(self) -> None:
        """For a process that is about to end."""
        self.publish()
        self._publisher.wait_for_all_acked(Duration(seconds=0.5))

    def _engine(self, state: NodeState, now: float) -> Status:
        if state.lifecycle != self._lifecycle[0]:
            self._lifecycle = (state.lifecycle, now)
        level, message = Level.OK, state.lifecycle
        if state.failure:
            level, message = Level.ERROR, state.failure
        elif state.lifecycle == "configuring":
            level = Level.WARN
            message = f"configuring for {now - self._lifecycle[1]:.0f} s: a first engine build takes minutes"
        elif state.awaiting_configure:
            level = Level.WARN
            message += f"; the new {', '.join(state.awaiting_configure)} waits for cleanup and configure"
        values = {"state": state.lifecycle, "version": self._version, **state.identity}
        return Status(f"{self._full_name}: engine", values, level, message, state.identity.get("device", ""))

    def _objects(self, freshness: Freshness, now: float) -> Status:
        """Whether objects and obstacles are published, and if not, which cameras they wait for."""
        missing = freshness.missing(now)
        values = {"required": ",".join(freshness.required), "missing": ",".join(missing)}
        name = f"{self._full_name}: objects"
        if not missing and freshness.current(now):
            return Status(name, values, Level.OK, "ok")
        reasons = " ".join(f"Camera {camera}: {why}" for camera, why in missing.items()) or "No camera is looking."
        message = f"no objects or obstacles are published. {reasons}"
        if now - self._lifecycle[1] > self._silent_s and self._throttle.allows(("objects", *missing)):
            log.warning("%s", message.replace("no", "No", 1))
        return Status(name, values, Level.ERROR, message)

    def _log(self, camera: str, finding: Finding, is_working: bool) -> None:
        if is_working and camera in self._logged_errors:
            self._logged_errors.remove(camera)
            log.info("Camera %s: frames are coming in again.", camera)
        # Rejections are logged as they happen.
        if finding.cause not in ("", "rejected") and self._throttle.allows((camera, finding.cause)):
            log.warning("Camera %s: %s", camera, finding.message)
            if finding.level is Level.ERROR:
                self._logged_errors.add(camera)

    def _image_topics(self) -> list[str]:
        return [
            topic
            for topic, types in self._node.get_topic_names_and_types()
            if (IMAGE in types or COMPRESSED_IMAGE in types)
            and not topic.removesuffix("/compressed").endswith("/annotated")
            and self._node.count_publishers(topic)
        ]


def _camera_values(camera: CameraInput, report: Report) -> dict[str, str]:
    totals = report.totals
    counts = {
        event: totals[event] for event in ("received", "processed", "rejected", *DROPS, "lost", "non_finite", "located")
    }
    figures = {"input_hz": report.rate_hz("received"), "output_hz": report.rate_hz("processed")}
    figures["boxes_a_frame"] = report.recent["boxes"] / max(1, report.recent["processed"])
    near_class, near_score = camera.tally.near_miss
    for name, ordered in (("total_ms", report.total_ms), ("age_ms", report.age_ms)):
        figures |= {f"{name}_p{percent}": percentile(ordered, percent) for percent in (50, 90, 99)}
    return {
        "topic": camera.topic,
        "qos": "reliable" if camera.reliable else "best_effort",
        "picture": camera.tally.picture,
        "best_under_threshold": f"{near_class} {near_score:.2f}" if near_class else "",
        "dropped": str(sum(totals[reason] for reason in DROPS)),
        **{key: str(count) for key, count in counts.items()},
        **({} if camera.can_count_losses else {"lost": "unknown"}),
        **{key: f"{figure:.2f}" for key, figure in figures.items()},
    }
