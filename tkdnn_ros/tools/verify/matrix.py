"""The whole matrix. Models run in a child process, so that not even a crash in native code stops the rest."""

import logging
import multiprocessing
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from tempfile import NamedTemporaryFile

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.tools.verify.cell import Cell
from tkdnn_ros.tools.verify.subject import Request, Subject

_WORTHWHILE_SPEED_UP = 1.03  # anything less is within the noise of timing

_loaded: dict[str, Subject] = {}
"""In the child: its model, whose reference serves each precision."""


class _UnloadableError(TkdnnError):
    pass


def verify(models: Sequence[str], request: Request, starting: Callable[[str], None] = lambda _: None) -> list[Cell]:
    """A model that cannot be loaded fails its cells. If none can, that is bad input."""
    cells: list[Cell] = []
    unloadable = []
    for model in models:
        own: list[Cell] = []
        try:
            _verify_model(model, request, starting, own)
        except _UnloadableError as error:
            unloadable.append(str(error))
            own = [cell for precision in request.precisions for cell in _failed(model, precision, request, str(error))]
        note_int8_speed(own)
        cells += own
    if len(unloadable) == len(models):
        raise TkdnnError("\n".join(unloadable))
    return cells


def note_int8_speed(cells: Sequence[Cell]) -> None:
    """Sets each of one model's INT8 timings against FP16's."""
    fp16_ms = {cell.batch: cell.engine_ms for cell in cells if cell.precision == "fp16"}
    for cell in cells:
        if cell.precision != "int8" or not cell.engine_ms:
            continue
        if not (baseline := fp16_ms.get(cell.batch)):
            cell.notes.append("verify fp16 too, to see whether INT8 is faster")
        elif (speed_up := baseline / cell.engine_ms) < _WORTHWHILE_SPEED_UP:
            cell.notes.append(f"INT8 is no faster than FP16 here ({speed_up:.2f}x): use fp16")
        else:
            cell.notes.append(f"INT8 runs at {speed_up:.2f}x the speed of FP16")


def _verify_model(model: str, request: Request, starting: Callable[[str], None], cells: list[Cell]) -> None:
    waiting = list(request.precisions)
    level = logging.getLogger("tkdnn_ros").getEffectiveLevel()
    while waiting:  # an error may have ruined the CUDA context, so a new child takes over after each
        with (
            NamedTemporaryFile(prefix="tkdnn-verify-") as file,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_logging, (level,)) as child,
        ):
            # Not as an argument: Python 3.10's pool hangs if its child dies before it has read a large one.
            Path(file.name).write_bytes(pickle.dumps(request))
            try:
                while waiting:
                    precision = waiting.pop(0)
                    starting(f"{model} {precision}")
                    cells += child.submit(_verify_in_child, model, precision, Path(file.name)).result()
            except _UnloadableError:
                raise
            except BrokenProcessPool:
                cells += _failed(model, precision, request, "the process crashed, or was killed for lack of memory")
            except Exception as error:
                reason = str(error) if isinstance(error, TkdnnError) else f"{type(error).__name__}: {error}"
                cells += _failed(model, precision, request, reason)


def _failed(model: str, precision: str, request: Request, reason: str) -> list[Cell]:
    return [Cell(model, precision, batch, [reason]) for batch in request.batches]


def _start_logging(level: int) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tkdnn_ros").setLevel(level)


def _verify_in_child(model: str, precision: str, request: Path) -> list[Cell]:
    if model not in _loaded:
        try:
            _loaded[model] = Subject(model, pickle.loads(request.read_bytes()))
        except TkdnnError as error:
            raise _UnloadableError(str(error)) from error
    return _loaded[model].verify(precision)
