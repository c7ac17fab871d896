"""The options as ROS parameters."""

import logging
from array import array
from collections.abc import Callable, Mapping
from dataclasses import asdict
from threading import RLock
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.node.rclpy_internals import parameter_overrides
from tkdnn_ros.options import (
    PARAMETERS,
    NodeOptions,
    Option,
    Options,
    PipelineOptions,
    declared,
    format_value,
    option_named,
    parse_options,
    split_name,
)
from tkdnn_ros.options.kinds import NAMES, SOURCE
from tkdnn_ros.system.yaml_files import as_parameter, warn_of_unknown

log = logging.getLogger(__name__)

_UNSET = object()


class Parameters:
    """Declares every option, and remembers which the user has set: a model file's defaults hold for the rest.

    When a live option changes, `apply` gets all that is given as it is about to be. It may raise `TkdnnError`.
    """

    def __init__(self, node: Node, apply: Callable[[dict[str, Any]], None]) -> None:
        self.lock = RLock()
        """While it is held, no parameter changes."""
        self._node = node
        self._apply = apply
        self._in_force: dict[str, tuple[Any, Any]] = {}
        """For each option at configure: what was given, and what that came to."""
        self._is_showing = False
        self._loaded: dict[str, Any] | None = None
        """What was given when a model was last loaded."""
        self._set_since_load: set[str] = set()
        overrides = parameter_overrides(node)
        self.given = {name: _parse(overrides[name]) for name in overrides if option_named(name)}
        warn_of_unknown(overrides)
        for name in PARAMETERS | self.given:
            option = _option(name)
            value = _shown(name, self.given.get(name, option.default))
            node.declare_parameter(name, value, _describe(option), ignore_override=True)
        node.add_on_set_parameters_callback(self._on_set)

    @property
    def node_options(self) -> NodeOptions:
        return parse_options(
            NodeOptions, {name: self.given[name] for name in self.given.keys() & declared(NodeOptions)}
        )

    @property
    def awaiting_configure(self) -> list[str]:
        """The parameters whose new value is not in force yet."""
        return [
            name
            for name, value in self.given.items()
            if not _option(name).live and value not in self._in_force.get(name, (value,))
        ]

    @property
    def has_leftover_labels(self) -> bool:
        """Whether `labels` were given for another model than the one that is named now. They stay with `weights`."""
        if self._loaded is None or not self.given.get("labels") or "labels" in self._set_since_load:
            return False
        keeps_weights = self.given.get("weights") and self.given["weights"] == self._loaded.get("weights")
        return self.given.get("model") != self._loaded.get("model") and not keeps_weights

    def take_back(self, tried: Mapping[str, Any], running: Mapping[str, Any]) -> list[str]:
        """Gives the `tried` parameters their `running` values, unless they were set again since. Returns which."""
        with self.lock:
            names = [name for name, value in tried.items() if self.given.get(name) == value != running.get(name)]
            self.given = {name: value for name, value in self.given.items() if name not in names}
            self.given |= {name: running[name] for name in names if name in running}
            self._set_since_load -= set(names)
            self._show({name: running.get(name, self._in_force.get(name, (None, None))[1]) for name in names})
            return names

    def show_in_force(self, given: Mapping[str, Any], options: Options) -> None:
        """Makes `ros2 param get` tell the truth about what the user left to the model file and the cameras."""
        with self.lock:
            self._loaded = dict(given)
            self._set_since_load = {name for name, value in self.given.items() if value != given.get(name)}
            values = {**asdict(PipelineOptions()), **asdict(NodeOptions()), **given, **asdict(options)}
            self._in_force = {name: (given.get(name, value), value) for name, value in values.items()}
            self._show({name: value for name, value in values.items() if name not in self.given})

    def forget_in_force(self) -> None:
        self._in_force = {}

    def _show(self, values: Mapping[str, Any]) -> None:
        """Sets ROS parameters, which does not count as giving them."""
        self._is_showing = True
        try:
            for name, value in values.items():
                shown = _shown(name, value)
                if self._node.get_parameter(name).value != shown:
                    self._node.set_parameters([Parameter(name, value=shown)])
        finally:
            self._is_showing = False

    def _on_set(self, parameters: list[Parameter]) -> SetParametersResult:
        with self.lock:
            if self._is_showing:
                return SetParametersResult(successful=True)
            try:
                changes = self._changes(parameters)
                given = dict(self.given)
                for name in changes.keys() & given.keys():
                    del given[name]
                given |= {name: value for name, value in changes.items() if value is not _UNSET}
                if any(_option(name).live for name in changes):
                    self._apply(given)
            except TkdnnError as error:
                log.warning("Refused: %s", error)
                return SetParametersResult(successful=False, reason=str(error))
            self.given = given
            self._set_since_load |= changes.keys()
            self._announce(changes)
            return SetParametersResult(successful=True)

    def _changes(self, parameters: list[Parameter]) -> dict[str, Any]:
        """The new values of our own parameters. The node lets undeclared names in, for `camera.NAME.OPTION`."""
        changes = {}
        for parameter in parameters:
            name = parameter.name
            if not option_named(name):
                if not self._node.has_parameter(name) and not name.startswith("qos_overrides."):
                    camera, own_name = split_name(name)
                    known = [each for each, option in PARAMETERS.items() if option.per_camera or not camera]
                    raise TkdnnError(f"there is no parameter {name!r}. {suggest(own_name, known)}")
            elif _option(name).kind is SOURCE:
                self._refuse_change(parameter)
            elif parameter.type_ != Parameter.Type.NOT_SET:
                changes[name] = _parse(parameter)
            elif split_name(name)[0]:
                changes[name] = _UNSET
            else:
                raise TkdnnError(f"{name} cannot be deleted. Give it a value.")
        return changes

    def _refuse_change(self, source: Parameter) -> None:
        """A pipeline can read and write files. What `ros2 param dump` shows may be loaded again, and means nothing."""
        name = source.name
        if not (self._node.has_parameter(name) and self._node.get_parameter(name).value == source.value):
            raise TkdnnError(f"{name} can be given only at start-up. Start the node again with it.")

    def _announce(self, changes: Mapping[str, Any]) -> None:
        for name, value in changes.items():
            log.info("%s is %s.", name, "deleted" if value is _UNSET else f"set to {format_value(value)!r}")
        if later := [name for name in self.awaiting_configure if name in changes]:
            sooner = " Or call ~/reload." * (set(later) <= declared(Options).keys() - {"device"})
            log.warning("The new %s takes effect after deactivate, cleanup and configure.%s", ", ".join(later), sooner)


def _option(name: str) -> Option:
    option = option_named(name)
    assert option is not None
    return option


def _shown(name: str, value: Any) -> Any:
    """An option's value for its parameter. Humble's `ros2 param load` fails on an empty string, so unset is `none`."""
    return "none" if value in (None, ()) and _option(name).default in (None, ()) else as_parameter(value)


def _parse(parameter: Parameter) -> Any:
    option = _option(parameter.name)
    value = parameter.value
    if option.kind is NAMES and isinstance(value, int) and not isinstance(value, bool):
        value = str(value)  # YAML took a class called 7 for a number
    return option.parse(value.tolist() if isinstance(value, array) else value)


def _describe(option: Option) -> ParameterDescriptor:
    when = "It can change while the node runs." if option.live else "It is read at configure."
    description = option.help if option.kind is SOURCE else f"{option.help} {when}"
    # Dynamic typing lets `threshold:=1` and `cameras:=/a,/b` through to the option's own parser.
    descriptor = ParameterDescriptor(
        description=description, additional_constraints=option.kind.expects, dynamic_typing=True
    )
    if option.kind.limits:
        low, high = map(option.kind.parse, option.kind.limits)
        if isinstance(low, int):
            descriptor.integer_range = [IntegerRange(from_value=low, to_value=high, step=1)]
        else:
            descriptor.floating_point_range = [FloatingPointRange(from_value=low, to_value=high)]
    return descriptor
