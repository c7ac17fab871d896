"""A Jetson's power mode, clocks, temperature and power, and what keeps a process from its GPU.

Every file is optional: what cannot be read is None.
"""

import grp
import os
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

_GPU_NODES = ("gpu", "ga10b", "gb10b")
_THOR_GPU_CLOCK = "gpu-gpc-0"
_INPUT_RAIL = "VDD_IN"  # the module's power on Orin Nano and NX; on AGX Orin and Thor it is the sum of the rails
_RAILS_FED_BY_OTHERS = ("VDDQ_VDD2_1V8AO",)
_COLDEST_REAL_C = -100  # a sensor that is switched off reads -256

_JOIN = (
    "Run `sudo usermod -aG {groups} $USER` and log in again; a service needs `SupplementaryGroups=`, "
    "and a container `--group-add`."
)


@dataclass(frozen=True)
class PowerMode:
    """One of nvpmodel's power modes."""

    number: int
    name: str | None

    def __str__(self) -> str:
        return self.name or f"mode {self.number}"


@dataclass(frozen=True)
class BoardState:
    """One reading of a Jetson's settings and sensors."""

    model: str | None
    release: str | None
    """Of Jetson Linux, such as 36.4.4."""
    power_mode: PowerMode | None
    fastest_mode: PowerMode | None
    gpu_mhz: float | None
    gpu_min_mhz: float | None
    gpu_max_mhz: float | None
    gpu_load_percent: float | None
    temperature_c: float | None
    """Of the hottest sensor."""
    power_w: float | None
    """Of the whole module."""
    over_current_events: int | None
    """Since boot. Each one cuts the clocks for a moment."""
    thermal_throttling: bool | None


@dataclass(frozen=True)
class BoardWarning:
    """Something that slows the board down, with the command that fixes it."""

    kind: str
    """`mode`, `clocks`, `over_current` or `heat`."""
    problem: str
    fix: str
    """A shell command."""

    def __str__(self) -> str:
        return f"{self.problem} Run: {self.fix}"


@dataclass(frozen=True)
class BoardRun:
    """The board over a stretch of time. A frame's energy in joules is `mean_power_w` over the frame rate."""

    model: str | None
    release: str | None
    power_mode: str | None
    samples: int
    lowest_gpu_mhz: float | None
    mean_gpu_mhz: float | None
    highest_gpu_mhz: float | None
    mean_gpu_load_percent: float | None
    highest_temperature_c: float | None
    mean_power_w: float | None
    over_current_events: int | None
    warnings: tuple[BoardWarning, ...]


def is_jetson(root: Path = Path("/")) -> bool:
    """Whether this is a Jetson, also from inside a container, which hides the board's files but shares its kernel."""
    return "tegra" in _text(root / "proc/sys/kernel/osrelease") or read_board(root) is not None


def read_board(root: Path = Path("/")) -> BoardState | None:
    """The board's state now, or None where this is no Jetson."""
    model = _text(root / "sys/firmware/devicetree/base/model")
    release = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", _text(root / "etc/nv_tegra_release"))
    if not release and not re.search(r"Jetson|NVIDIA.*(Orin|Thor)", model):
        return None
    power_mode, fastest_mode = _power_modes(root)
    gpu = next(filter(_is_gpu_clock, sorted(root.glob("sys/class/devfreq/*"))), None)
    temperatures = _numbers(root.glob("sys/class/thermal/thermal_zone*/temp"), 1e3)
    events = _numbers(file for hwmon in _hwmons(root, "soctherm_oc") for file in hwmon.glob("oc?_event_cnt"))
    clock_limiters = _numbers(
        device / "cur_state"
        for device in root.glob("sys/class/thermal/cooling_device*")
        if re.search("cpufreq|devfreq", _text(device / "type"))
    )
    return BoardState(
        model=model or None,
        release=".".join(release.groups()) if release else None,
        power_mode=power_mode,
        fastest_mode=fastest_mode,
        gpu_mhz=_number(gpu / "cur_freq", 1e6) if gpu else None,
        gpu_min_mhz=_number(gpu / "min_freq", 1e6) if gpu else None,
        gpu_max_mhz=_number(gpu / "max_freq", 1e6) if gpu else None,
        gpu_load_percent=_number(gpu / "device/load", 10) if gpu else None,
        temperature_c=max((value for value in temperatures if value > _COLDEST_REAL_C), default=None),
        power_w=_module_power(root),
        over_current_events=int(sum(events)) if events else None,
        thermal_throttling=any(clock_limiters) if clock_limiters else None,
    )


def board_warnings(state: BoardState, since: BoardState | None = None) -> list[BoardWarning]:
    """What slows the board down. Over-current events count from the earlier state `since`, or else from boot."""
    warnings = []
    if state.power_mode and state.fastest_mode and state.power_mode != state.fastest_mode:
        problem = f"The power mode is {state.power_mode}, which caps the clocks; {state.fastest_mode} is the fastest."
        warnings.append(BoardWarning("mode", problem, f"sudo nvpmodel -m {state.fastest_mode.number}"))
    if state.gpu_min_mhz and state.gpu_max_mhz and state.gpu_min_mhz < state.gpu_max_mhz:
        problem = (
            f"The GPU clock floats between {state.gpu_min_mhz:.0f} and {state.gpu_max_mhz:.0f} MHz, "
            "and drops between a camera's frames."
        )
        warnings.append(BoardWarning("clocks", problem, "sudo jetson_clocks"))
    if events := _events_since(state, since):
        problem = (
            f"Over-current has cut the clocks {events} times{'' if since else ' since boot'}. "
            "Check the power supply, or pick a mode with a lower power limit from this list."
        )
        warnings.append(BoardWarning("over_current", problem, "grep '^< POWER_MODEL' /etc/nvpmodel.conf"))
    if state.thermal_throttling:
        heat = f" ({state.temperature_c:.0f} C)" if state.temperature_c else ""
        warnings.append(BoardWarning("heat", f"Heat{heat} is cutting the clocks.", "sudo jetson_clocks --fan"))
    return warnings


def summarise(states: Sequence[BoardState]) -> BoardRun:
    """Sums up one or more states that were read at even intervals."""

    def known(name: str) -> list[float]:
        return [value for state in states if (value := getattr(state, name)) is not None]

    def mean(name: str) -> float | None:
        return fmean(values) if (values := known(name)) else None

    first = states[0]
    last = states[-1]
    latest_of_each_kind = {warning.kind: warning for state in states for warning in board_warnings(state, first)}
    return BoardRun(
        model=last.model,
        release=last.release,
        power_mode=str(last.power_mode) if last.power_mode else None,
        samples=len(states),
        lowest_gpu_mhz=min(known("gpu_mhz"), default=None),
        mean_gpu_mhz=mean("gpu_mhz"),
        highest_gpu_mhz=max(known("gpu_mhz"), default=None),
        mean_gpu_load_percent=mean("gpu_load_percent"),
        highest_temperature_c=max(known("temperature_c"), default=None),
        mean_power_w=mean("power_w"),
        over_current_events=_events_since(last, first),
        warnings=tuple(latest_of_each_kind.values()),
    )


class BoardSampler:
    """Reads the board on a thread of its own, for as long as the `with` block runs."""

    def __init__(self, root: Path = Path("/"), period_s: float = 0.1) -> None:
        self.states: list[BoardState] = []
        self._root = root
        self._period_s = period_s
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, name="board sampler", daemon=True)

    def __enter__(self) -> "BoardSampler":
        self._sample()
        if self.states:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
            self._sample()

    def summary(self) -> BoardRun | None:
        """The board's state over the block, or None where this is no Jetson."""
        return summarise(self.states) if self.states else None

    def _sample_until_stopped(self) -> None:
        while not self._stop.wait(self._period_s):
            self._sample()

    def _sample(self) -> None:
        if state := read_board(self._root):
            self.states.append(state)


def _events_since(state: BoardState, since: BoardState | None) -> int | None:
    before = since.over_current_events if since else 0
    return None if state.over_current_events is None or before is None else max(0, state.over_current_events - before)


def _power_modes(root: Path) -> tuple[PowerMode | None, PowerMode | None]:
    """The mode in force, and the fastest. Numbers say nothing: 0 is MAXN on AGX Orin, but 15 W on Orin Nano."""
    listed = re.findall(r"^\s*<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", _text(root / "etc/nvpmodel.conf"), re.M)
    names = {int(number): name for number, name in listed}
    status = re.search(r"pmode:(\d+)", _text(root / "var/lib/nvpmodel/status"))
    current = PowerMode(int(status[1]), names.get(int(status[1]))) if status else None

    def speed(mode: PowerMode) -> tuple[bool, int, bool]:
        watts = re.search(r"(\d+)W", str(mode))
        return "MAXN" in str(mode), int(watts[1]) if watts else 0, mode == current

    return current, max((PowerMode(*entry) for entry in names.items()), key=speed, default=None)


def _is_gpu_clock(folder: Path) -> bool:
    if folder.name.startswith("gpu-"):  # Thor's GPU has a second clock, for video
        return folder.name == _THOR_GPU_CLOCK
    return _text(folder / "device/of_node/name") in _GPU_NODES


def _module_power(root: Path) -> float | None:
    """Orin Nano and NX measure the module's input. AGX Orin and Thor measure only its parts."""
    rails: dict[str, float | None] = {}
    for label in root.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label"):
        volts, amps = (_number(label.with_name(f"{kind}{label.name[2]}_input"), 1e3) for kind in ("in", "curr"))
        rails[_text(label)] = None if volts is None or amps is None else volts * amps
    if _INPUT_RAIL in rails:
        return rails[_INPUT_RAIL]
    parts = [watts for name, watts in rails.items() if name not in ("NC", *_RAILS_FED_BY_OTHERS)]
    return sum(filter(None, parts)) if parts and None not in parts else None


def _hwmons(root: Path, name: str) -> list[Path]:
    return [folder for folder in root.glob("sys/class/hwmon/hwmon*") if _text(folder / "name") == name]


def _numbers(paths: Iterable[Path], per_unit: float = 1) -> list[float]:
    return [value for path in paths if (value := _number(path, per_unit)) is not None]


def _number(path: Path, per_unit: float) -> float | None:
    try:
        return int(_text(path)) / per_unit
    except ValueError:
        return None


def _text(path: Path) -> str:
    try:
        # A sensor that is powered down answers EAGAIN, for which Python reads None.
        return (path.read_bytes() or b"").decode(errors="replace").strip("\0 \n")
    except OSError:
        return ""


def why_no_gpu(root: Path = Path("/")) -> str:
    """The likely cause and its fix, in whole sentences."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it. Unset that."
    memory = root / "dev/nvmap"  # which CUDA opens first
    if memory.exists() and not os.access(memory, os.R_OK | os.W_OK):
        group = _group_of(memory)
        return f"/dev/nvmap is for the group {group}, and this user is not in it. {_JOIN.format(groups=group)}"
    if not memory.exists() and any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv")):
        return "This container was not given the GPU. Start it with `--runtime nvidia`."
    return (
        f"The user must be in the groups video and render. {_JOIN.format(groups='video,render')} "
        "A container also needs `--runtime nvidia`."
    )


def _group_of(path: Path) -> str:
    number = path.stat().st_gid
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:  # a container may not know the host's groups
        return str(number)
