"""What is wrong with a camera, in words that lead to the fix."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import DiagnosticLevel
from tkdnn_ros.messages.topics import CAMERA_TYPES
from tkdnn_ros.node.opened_camera import OpenedCamera
from tkdnn_ros.node.subscriptions import CameraSubscription, why_missing
from tkdnn_ros.pipeline.stages import FIXES
from tkdnn_ros.pipeline.stats import CameraStats, StatsReport

SILENT_PERIODS = 3
"""A camera is silent after this many periods of the diagnostics without a frame."""
_NOTABLE_SHARE = 0.1
_OF_STAMPS = ("late", "future")  # they come last, since any bag that is played without sim time is late


@dataclass
class NodeCamera:
    """One of a configured node's cameras, as the diagnostics see it."""

    camera: Camera
    stats: CameraStats
    subscription: CameraSubscription | None
    """None if its source is no topic."""
    opened: OpenedCamera | None = None
    """With `source`."""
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
