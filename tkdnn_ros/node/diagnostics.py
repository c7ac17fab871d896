"""`/diagnostics`: the engine, each camera, the objects and the board."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from threading import Lock

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.clock import Clock, ClockType
from rclpy.duration import Duration
from rclpy.node import Node

from tkdnn_ros.messages.results import DiagnosticLevel, DiagnosticStatus, Header, encode_diagnostics
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, IMAGE
from tkdnn_ros.node.camera_health import SILENT_PERIODS, Finding, NodeCamera, examine
from tkdnn_ros.node.rclpy_internals import advertise, full_name
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.pipeline.stats import DROPS, StatsReport, percentile
from tkdnn_ros.pipeline.warm_up import COMPILING
from tkdnn_ros.system.files import package_version
from tkdnn_ros.system.jetson import BoardState, board_warnings, read_board
from tkdnn_ros.system.terminal import Throttle

log = logging.getLogger(__name__)

_REPEAT_LOG_S = 30.0

# A capped mode or a floating clock is often the owner's choice: it is named, but raises no alarm.
_THROTTLING = ("over_current", "heat")


@dataclass(frozen=True)
class NodeState:
    """What the diagnostics report of the node."""

    lifecycle: str
    failure: str
    """Why the last transition failed, or why the process is about to end."""
    identity: Mapping[str, str]
    is_compiling: bool
    awaiting_configure: Sequence[str]
    cameras: Sequence[NodeCamera]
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
            state = self._read_state()
            now = time.monotonic()
            image_topics = cache(self._image_topics)
            statuses = [self._engine(state, now)]
            statuses += [self._camera(each, state.lifecycle, now, image_topics) for each in state.cameras]
            if state.freshness and state.lifecycle == "active":
                statuses.append(self._objects(state.freshness, now))
            if self._board and (board := read_board()):
                status = board_status(f"{self._full_name}: board", board, since=self._board)
                if status.level is not DiagnosticLevel.OK and self._throttle.allows("board"):
                    log.warning("%s", status.message)
                statuses.append(status)
                self._board = board
            header = Header.at(self._node.get_clock().now().nanoseconds)
            self._publisher.publish(encode_diagnostics(header, statuses))

    def publish_last(self) -> None:
        """For a process that is about to end."""
        self.publish()
        self._publisher.wait_for_all_acked(Duration(seconds=0.5))

    def _engine(self, state: NodeState, now: float) -> DiagnosticStatus:
        if state.lifecycle != self._lifecycle[0]:
            self._lifecycle = (state.lifecycle, now)
        level = DiagnosticLevel.OK
        message = state.lifecycle
        if state.failure:
            level = DiagnosticLevel.ERROR
            message = state.failure
        elif state.lifecycle == "configuring":
            level = DiagnosticLevel.WARN
            message = f"configuring for {now - self._lifecycle[1]:.0f} s: a first engine build takes minutes"
            if state.is_compiling:
                message += f", and it is {COMPILING}"
        elif state.awaiting_configure:
            level = DiagnosticLevel.WARN
            message += f"; the new {', '.join(state.awaiting_configure)} waits for cleanup and configure"
        values = {"state": state.lifecycle, "version": self._version, **state.identity}
        return DiagnosticStatus(f"{self._full_name}: engine", values, level, message, state.identity.get("device", ""))

    def _camera(
        self, each: NodeCamera, lifecycle: str, now: float, image_topics: Callable[[], list[str]]
    ) -> DiagnosticStatus:
        report = each.stats.report(now)
        finding = Finding(DiagnosticLevel.OK, "", "not listening")
        if lifecycle == "active":
            finding = examine(each, report, now, self._silent_s, image_topics)
            is_connected = not (each.opened and each.opened.fault)
            is_working = is_connected and now - each.heard_at <= self._silent_s and report.recent["processed"] > 0
            self._log(each.camera.name, finding, is_working)
        name = f"{self._full_name}: camera {each.camera.name}"
        values = _camera_values(each, report) | {"cause": finding.cause}
        return DiagnosticStatus(name, values, finding.level, finding.message, each.camera.topic)

    def _objects(self, freshness: Freshness, now: float) -> DiagnosticStatus:
        """Whether objects and obstacles are published, and if not, which cameras they wait for."""
        missing = freshness.missing(now)
        values = {"required": ",".join(freshness.required), "missing": ",".join(missing)}
        name = f"{self._full_name}: objects"
        if not missing and freshness.current(now):
            return DiagnosticStatus(name, values, DiagnosticLevel.OK, "ok")
        reasons = " ".join(f"Camera {camera}: {why}" for camera, why in missing.items()) or "No camera is looking."
        message = f"no objects or obstacles are published. {reasons}"
        if now - self._lifecycle[1] > self._silent_s and self._throttle.allows(("objects", *missing)):
            log.warning("%s", message.replace("no", "No", 1))
        return DiagnosticStatus(name, values, DiagnosticLevel.ERROR, message)

    def _log(self, camera: str, finding: Finding, is_working: bool) -> None:
        if is_working and camera in self._logged_errors:
            self._logged_errors.remove(camera)
            log.info("Camera %s: frames are coming in again.", camera)
        # Rejections are logged as they happen.
        if finding.cause not in ("", "rejected") and self._throttle.allows((camera, finding.cause)):
            log.warning("Camera %s: %s", camera, finding.message)
            if finding.level is DiagnosticLevel.ERROR:
                self._logged_errors.add(camera)

    def _image_topics(self) -> list[str]:
        return [
            topic
            for topic, types in self._node.get_topic_names_and_types()
            if (IMAGE in types or COMPRESSED_IMAGE in types)
            and not topic.removesuffix("/compressed").endswith("/annotated")
            and self._node.count_publishers(topic)
        ]


def _camera_values(camera: NodeCamera, report: StatsReport) -> dict[str, str]:
    totals = report.totals
    counts = {
        event: totals[event] for event in ("received", "processed", "rejected", *DROPS, "lost", "non_finite", "located")
    }
    figures = {"input_hz": report.rate_hz("received"), "output_hz": report.rate_hz("processed")}
    figures["boxes_a_frame"] = report.recent["boxes"] / max(1, report.recent["processed"])
    qos = ""
    can_count_losses = camera.opened is not None
    of_source = {}
    if camera.opened:
        of_source = {"source": str(camera.opened.source.url), "reconnects": str(totals["reconnects"])}
    if subscription := camera.subscription:
        qos = "reliable" if subscription.reliable else "best_effort"
        can_count_losses = subscription.can_count_losses
    near_class, near_score = camera.stats.near_miss
    for name, ordered in (("total_ms", report.total_ms), ("age_ms", report.age_ms)):
        figures |= {f"{name}_p{percent}": percentile(ordered, percent) for percent in (50, 90, 99)}
    return {
        "topic": camera.camera.topic,
        **of_source,
        "qos": qos,
        "picture": camera.stats.image_format,
        "best_under_threshold": f"{near_class} {near_score:.2f}" if near_class else "",
        "dropped": str(sum(totals[reason] for reason in DROPS)),
        **{key: str(count) for key, count in counts.items()},
        **({} if can_count_losses else {"lost": "unknown"}),
        **{key: f"{figure:.2f}" for key, figure in figures.items()},
    }


def board_status(name: str, state: BoardState, since: BoardState) -> DiagnosticStatus:
    warnings = board_warnings(state, since)
    is_throttled = any(warning.kind in _THROTTLING for warning in warnings)
    readings = {field.name: getattr(state, field.name) for field in fields(state)}
    values = {
        key: f"{value:.1f}" if isinstance(value, float) else str(value)
        for key, value in readings.items()
        if value is not None
    }
    message = "; ".join(map(str, warnings)) or "ok"
    return DiagnosticStatus(
        name, values, DiagnosticLevel.WARN if is_throttled else DiagnosticLevel.OK, message, state.model or ""
    )
