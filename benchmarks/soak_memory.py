"""The memory of the GPU and of the host in a soak, and whether it leaks.

Neither is flat even without a leak. The driver hands out pages of 2 MB. The pools of frames and the batches'
buffers grow with the frames in flight and with the largest one so far, and a reload starts most of them empty.
So a cycle counts by its least reading, and a leak shows as a trend in those.
"""

import subprocess

import numpy as np

PAGE_MB = 2
LEAST_CYCLES = 5
MAX_RISE_MB = 2 * PAGE_MB
"""Half of what a leak of one page a cycle adds in the shortest run. A longer run is allowed no more."""
LEAST_HOST_CYCLES = 20
"""The host's readings wander by several MB, so fewer would show a trend by chance."""


def device_mb():
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()))


def trend_check(name, readings):
    """Whether the memory is flat, and a line that says so. `readings` has a list of MB for each whole cycle."""
    floors = [round(min(cycle)) for cycle in readings]
    if len(floors) < LEAST_CYCLES:
        return False, f"{name} memory was read in {len(floors)} cycles, and judging it takes {LEAST_CYCLES}"
    rise = round(np.polyfit(np.linspace(0, 1, len(floors)), floors, 1)[0], 1)
    return rise <= MAX_RISE_MB, f"the least {name} memory of each cycle was {floors} MB: a trend of {rise:+} MB in all"
