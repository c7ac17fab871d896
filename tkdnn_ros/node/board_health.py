"""A Jetson's state as a diagnostic."""

from dataclasses import fields

from tkdnn_ros.messages.results import Level, Status
from tkdnn_ros.system.jetson import BoardState, board_warnings

# A capped mode or a floating clock is often the owner's choice: it is named, but raises no alarm.
_THROTTLING = ("over_current", "heat")


def board_status(name: str, state: BoardState, since: BoardState) -> Status:
    warnings = board_warnings(state, since)
    is_throttled = any(warning.kind in _THROTTLING for warning in warnings)
    readings = {field.name: getattr(state, field.name) for field in fields(state)}
    values = {
        key: f"{value:.1f}" if isinstance(value, float) else str(value)
        for key, value in readings.items()
        if value is not None
    }
    message = "; ".join(map(str, warnings)) or "ok"
    return Status(name, values, Level.WARN if is_throttled else Level.OK, message, state.model or "")
