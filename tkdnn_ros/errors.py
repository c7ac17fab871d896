"""The errors that reach users. Each message gives the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class TkdnnError(Exception):
    """Bad input or a broken environment: exit status 2, with no traceback."""


class BadFrameError(TkdnnError):
    """One frame cannot be read. Other frames are not affected."""


class GpuError(TkdnnError):
    """CUDA or TensorRT failed while running. The process cannot use the GPU again."""


class CancelledError(TkdnnError):
    """The caller gave up on a long step, such as an engine build."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that leads from a misspelt name to the valid ones."""
    names = list(valid)
    if close := get_close_matches(wrong, names, n=1):
        return f"Did you mean {close[0]!r}?"
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return f"Use one of: {listed}."
