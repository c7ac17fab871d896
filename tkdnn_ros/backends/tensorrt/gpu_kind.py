"""Names the kind of GPU that an engine is tied to."""

import math


def gpu_kind(name: str, architecture: str, multiprocessors: int, memory_bytes: int) -> str:
    """Every Orin has one name and architecture, but its multiprocessors go by module and by power mode.

    The memory is rounded up to a power of two, since what a board's firmware keeps back varies by release.
    """
    memory_gib = 2 ** math.ceil(math.log2(max(memory_bytes / 2**30, 1)))
    return f"{name} ({architecture}, {multiprocessors} multiprocessors, up to {memory_gib} GiB)"
