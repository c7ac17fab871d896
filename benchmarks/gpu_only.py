"""For the benchmarks that mean nothing without a GPU."""

import sys

from tkdnn_ros.system.cuda_driver import has_nvidia_gpu


def parse_on_gpu(parser):
    """The arguments. Anywhere else it gives the help, if that is asked for, and else refuses."""
    args = parser.parse_args()
    if not has_nvidia_gpu():
        sys.exit(f"{parser.prog} times an NVIDIA GPU, and there is none here. `tkdnn doctor` checks the driver.")
    return args
