"""The errors that reach users. Each message gives the cause and the fix."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# Control characters but for the tab and the line feed, and the marks that reverse the direction of text.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class TkdnnError(Exception):
    """Bad input or a broken environment. Its message gives the cause and the fix, and is safe to print.

    All errors of this package derive from it. `tkdnn` prints one with no traceback, and exits with status 2.

    Example:
        try:
            detector = Detector("missing.onnx")
        except TkdnnError as error:
            print(error)
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class LimitError(TkdnnError):
    """An input is past a stated limit. Unlike a damaged file, it is never read in part or passed over."""


class BadFrameError(TkdnnError):
    """One frame cannot be read. Other frames are not affected, so a caller can go on with them.

    Example:
        try:
            frame = detector.jpeg_decoder()(b"no JPEG")
        except BadFrameError as error:
            print("Skipped:", error)
    """


class GeometryError(TkdnnError):
    """A frame's boxes cannot be placed in metres. The boxes themselves are not affected.

    `cause` is a snake_case name, under which diagnostics count it. `is_pending` says that a later message may fix it.
    """

    def __init__(self, cause: str, message: str, is_pending: bool = False) -> None:
        super().__init__(message)
        self.cause = cause
        self.is_pending = is_pending


class GpuError(TkdnnError):
    """CUDA or TensorRT failed while running. The process cannot use the GPU again, so it should end.

    Example:
        try:
            results = detector.detect([front_bgr])
        except GpuError as error:
            sys.exit(str(error))  # for systemd or launch to start it anew
    """


class CancelledError(TkdnnError):
    """The caller gave up on a long step, such as an engine build, by setting its `cancel` event.

    Example:
        cancel = threading.Event()  # which another thread may set
        try:
            detector = Detector.from_model(*load_model({"model": "yolox_s"}), cancel)
        except CancelledError:
            print("No engine was built.")
    """


class ClosedError(TkdnnError):
    """A detector was used after `close`, which another thread may have called meanwhile."""

    def __init__(self, message: str = "this Detector is closed. Make a new one.") -> None:
        super().__init__(message)


def printable(text: str) -> str:
    """The text with each character that could steer a terminal written out, in the way that JSON writes it."""
    return _STEERING.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that leads from a misspelt name to the valid ones."""
    names = list(valid)
    if close := get_close_matches(wrong, names, n=1):
        return f"Did you mean {close[0]!r}?"
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return f"Use one of: {listed}."
