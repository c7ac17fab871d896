"""`/diagnostics`: the engine, each camera, the objects and the board, in words that lead to the fix."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cache
from threading import Lock
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.clock import Clock, ClockType
from rclpy.duration import Duration
from rclpy.node import Node

from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import DiagnosticLevel, DiagnosticStatus, Header, encode_diagnostics
from tkdnn_ros.messages.topics import CAMERA_TYPES, COMPRESSED_IMAGE, IMAGE
from tkdnn_ros.node.opened_camera import OpenedCamera
from tkdnn_ros.node.rclpy_internals import advertise, full_name
from tkdnn_ros.node.subscriptions import CameraSubscription, why_missing
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.pipeline.stages import FIXES
from tkdnn_ros.pipeline.stats import DROPS, CameraStats, StatsReport, percentile
from tkdnn_ros.pipeline.warm_up import COMPILING
from tkdnn_ros.system.files import package_version
from tkdnn_ros.system.jetson import BoardState, board_warnings, read_board
from tkdnn_ros.system.terminal import Throttle

log = logging.getLogger(__name__)

_SILENT_PERIODS = 3
"""A camera is silent after this many periods of the diagnostics without a frame."""
_NOTABLE_SHARE = 0.1
_OF_STAMPS = ("late", "future")  # they come last, since any bag that is played without sim time is late
_REPEAT_LOG_S = 30.0

# A capped mode or a floating clock is often the owner's choice: it is named, but raises no alarm.
_THROTTLING = ("over_current", "heat")


@dataclass
class NodeCamera:
    """One of a configured node's cameras, as the diagnostics see it."""

    camera: Camera
    stats: CameraStats
    subscription: CameraSubscription | None
    """None if its source is no topic."""
    opened: OpenedCamera | None = None
    """Else this, such as with `source`."""
    is_enabled: bool = True

    @property
    def heard_at(self) -> float:
        """When its last frame came, or when listening began."""
        return (self.subscription or self.stats).heard_at


@dataclass(frozen=True)
class Finding:
    """How a camera is doing."""

    level: DiagnosticLevel
    cause: str
    """One word that stays the same while the figures in the message change."""
    message: str


def examine(
    camera: NodeCamera, report: StatsReport, now: float, timeout_s: float, image_topics: Callable[[], list[str]]
) -> Finding:
    """The most important finding about a camera.

    `image_topics` lists those that have a publisher. It is slow, and only called for a camera that has none.
    """
    if not camera.is_enabled:
        return Finding(DiagnosticLevel.OK, "", "paused, since enabled is false")
    if camera.opened and (fault := camera.opened.fault):
        return Finding(DiagnosticLevel.ERROR, fault.cause, f"{fault} The node keeps trying.")
    if now - camera.heard_at > timeout_s:
        if camera.subscription:
            return _explain_silence(camera.subscription, now, timeout_s, image_topics)
        silent_s = now - camera.heard_at
        return Finding(DiagnosticLevel.ERROR, "stopped", f"its source has given no frame for {silent_s:.0f} s.")
    recent = report.recent
    level = DiagnosticLevel.WARN if recent["processed"] else DiagnosticLevel.ERROR
    if recent["rejected"]:
        return Finding(level, "rejected", f"{_share(report, 'rejected')} were rejected: {camera.stats.rejection}")
    if recent["dropped_age"]:
        return Finding(
            level,
            "too_old",
            f"{_share(report, 'dropped_age')} were older than max_frame_age_ms. Raise it, or check that the "
            "camera's clock is the node's: a bag needs --clock and use_sim_time.",
        )
    if recent["non_finite"]:
        return Finding(
            DiagnosticLevel.WARN,
            "non_finite",
            f"the network gave NaN or infinity for {recent['non_finite']} predictions, which were dropped. "
            "Try precision fp32, and check the model with `tkdnn verify`.",
        )
    condition = max(FIXES, key=recent.__getitem__)
    is_in_condition = recent[condition] > _NOTABLE_SHARE * recent["processed"]
    if is_in_condition and condition not in _OF_STAMPS:
        return _explain_condition(report, condition)
    problem = camera.stats.geometry_problem
    if problem and recent["ill_located"] > _NOTABLE_SHARE * recent["processed"]:
        what = f"{recent['ill_located']} of the last {max(recent['processed'], recent['ill_located'])} frames"
        if recent["located"]:
            return Finding(DiagnosticLevel.WARN, problem.cause, f"{what} gave no objects, or doubtful ones: {problem}")
        return Finding(DiagnosticLevel.ERROR, problem.cause, f"{what} gave boxes but no objects: {problem}")
    if recent["lost"] > _NOTABLE_SHARE * recent["received"]:
        fix = "Give the camera's process the Fast DDS profile for large images (docs/cameras.md)."
        if camera.opened:
            fix = "Check its cable or network, and the CPU's load, or ask it for fewer or smaller frames."
        counts = f"{recent['lost']} of the last {recent['lost'] + recent['received']} frames"
        return Finding(DiagnosticLevel.WARN, "lost", f"{counts} were lost on their way here. {fix}")
    if recent["dropped_busy"] > _NOTABLE_SHARE * recent["received"]:
        return Finding(
            DiagnosticLevel.WARN,
            "busy",
            f"{_share(report, 'dropped_busy')} gave way to a newer one. To keep up, use a faster model or "
            "precision; to accept it, set max_rate_hz.",
        )
    if is_in_condition:
        return _explain_condition(report, condition)
    return Finding(DiagnosticLevel.OK, "", "ok" if report.totals["received"] else "waiting for the first frame")


def _explain_condition(report: StatsReport, condition: str) -> Finding:
    words = {"future": "stamped in the future"}.get(condition, condition.replace("_", " "))
    counts = f"{report.recent[condition]} of the last {report.recent['processed']} frames"
    return Finding(DiagnosticLevel.WARN, condition, f"{counts} were {words}. {FIXES[condition]}")


def _explain_silence(
    camera: CameraSubscription, now: float, timeout_s: float, image_topics: Callable[[], list[str]]
) -> Finding:
    topic = camera.topic
    publishers = camera.publishers
    silent_s = now - camera.heard_at
    ever_heard = camera.stats["received"] > 0
    fitting = [publisher for publisher in publishers if publisher.topic_type == camera.type_name]
    if not publishers:
        cause = "no_publisher"
        message = f"no publisher on {topic}" + (f": it stopped {silent_s:.0f} s ago." if ever_heard else ".")
        if similar := get_close_matches(topic, image_topics(), n=3, cutoff=0):
            message += f" Start the camera, or set cameras to a topic that exists: {', '.join(similar)}."
        else:
            message += " No image topic has one: start the camera, and check ROS_DOMAIN_ID."
    elif not fitting:
        cause = "wrong_type"
        found = publishers[0].topic_type
        message = f"wrong type: {topic} carries {found}, which is no image or video. Set cameras to an image topic."
        if found in CAMERA_TYPES:
            message = f"{topic} cannot be read: {why_missing(found) or 'its type has just changed.'}"
    elif camera.reliable and (best_effort := camera.best_effort_publishers()):
        cause = "qos_mismatch"
        message = (
            f"QoS mismatch: {_names(best_effort)} publishes {topic} as best effort, which a reliable "
            "subscriber cannot hear. Set qos to auto or best_effort."
        )
    elif now - camera.advertised_at < timeout_s:
        return Finding(DiagnosticLevel.WARN, "", "waiting for the first frame of a new publisher")
    else:
        cause = "stopped"
        what = "has stopped: no frame for" if ever_heard else "has sent no frame in"
        message = (
            f"the publisher of {topic} ({_names(fitting)}) {what} {silent_s:.0f} s. Check the camera's driver. "
            "If it does publish, its frames are lost on the way: see docs/cameras.md."
        )
    return Finding(DiagnosticLevel.ERROR, cause, message)


def _share(report: StatsReport, event: str) -> str:
    return f"{report.recent[event]} of the last {max(report.recent['received'], report.recent[event])} frames"


def _names(publishers: Iterable[Any]) -> str:
    return ", ".join(f"{publisher.node_namespace.rstrip('/')}/{publisher.node_name}" for publisher in publishers)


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
        self._silent_s = _SILENT_PERIODS * period_s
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
        of_source = {"source": camera.opened.origin, "reconnects": str(totals["reconnects"])}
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
