"""The CUDA code in this folder as the host sees it: its constants, its structs as numpy types, and its compilation.

Each file is compiled once for each GPU architecture. A cached cubin loads with no nvcc.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tkdnn_ros.detections import NO_CLASS
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Layout
from tkdnn_ros.models.head import Activation, Meaning, Nms
from tkdnn_ros.models.model import PAD_LEVEL
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.matching import LEAST_SHARE
from tkdnn_ros.system.files import replacing

NMS_THREADS = 512
WARP = 32
WORD_BYTES = 16
"""The widest load of one thread."""
STRIP_BYTES = 2048
"""Room in shared memory for what one warp of the preprocessing kernel reads of one row."""
UNIT_WEIGHT = 2048
"""The sum of the two weights of a tap."""
_ENUMS = (Layout, Activation, Nms, Meaning)

CONSTANTS = {
    "LEAST_SHARE": LEAST_SHARE,
    "MAX_DETECTIONS": MAX_DETECTIONS,
    "NMS_THREADS": NMS_THREADS,
    "NO_CLASS": NO_CLASS,
    "PAD_LEVEL": PAD_LEVEL,
    "STRIP_BYTES": STRIP_BYTES,
    "UNIT_WEIGHT": UNIT_WEIGHT,
    **{f"{kind.__name__.upper()}_{item.name}": item.value for kind in _ENUMS for item in kind},
}

KERNELS = Path(__file__).parent
# No fused multiply-add: it rounds once where numpy rounds twice, and the backends must agree.
_FLAGS = ("-cubin", "-std=c++17", "--fmad=false", *(f"-D{name}={value}" for name, value in CONSTANTS.items()))
_CHECKSUM_BYTES = 32
_POINTER = "u8"


def struct(*groups: tuple[str, Any]) -> "np.dtype[Any]":
    """Each group is some field names and the type that they share. Padded as C pads it."""
    return np.dtype([(name, kind) for names, kind in groups for name in names.split()], align=True)


TAP = struct(("first second first_weight second_weight", "i2"))
FRAME_PARAMS = struct(
    ("pixels", _POINTER),
    ("width height step layout pixel_bytes sample_bytes big_endian unused_bits", "i4"),
    ("offsets", ("i4", 3)),
    ("black luma blue_u green_u green_v red_v", "i4"),
    ("is_mapped is_sideways view_width view_height", "i4"),
    ("left top scale_x scale_y", "f4"),
)
CROP_AXIS = struct(("scale", "f8"), ("length first direction start size", "i4"))
CROP_PARAMS = struct(("frame", FRAME_PARAMS), ("across down", CROP_AXIS))
MARK = struct(("x0 y0 x1 y1 radius shades blue green red", "i4"))
ANNOTATION = struct(("frame", FRAME_PARAMS), ("canvas marks", _POINTER), ("count", "i4"))
SELECTION_PARAMS = struct(("threshold nms_iou", "f4"), ("max_detections is_agnostic", "i4"))
VIEW = struct(("data", _POINTER), ("is_half frame_stride channel_stride cell_stride anchor_stride", "i4"))
LEVEL = struct(("boxes scores objectness class_index", VIEW), ("first_row end_row cells", "i4"))
HEAD = struct(
    ("levels priors", _POINTER),
    ("rows channels corners", "i4"),
    ("centre_activation size_activation objectness_activation score_activation", "i4"),
    ("nms max_candidates", "i4"),
    ("size_gain nms_beta", "f4"),
)
COUNTS = struct(("candidates non_finite", "u4"))
STAGE_CLOCK = struct(("started preprocessed inferred finished", "u8"))
RESULT = struct(
    ("clock", STAGE_CLOCK),
    ("count non_finite", "i4"),
    ("xyxy", ("f4", (MAX_DETECTIONS, 4))),
    ("score", ("f4", MAX_DETECTIONS)),
    ("class_id", ("i4", MAX_DETECTIONS)),
)
TASK = struct(
    ("extras map", VIEW),
    ("level_cells extra_count is_oriented map_channels class_count meaning", "i4"),
    ("scale offset", "f4"),
)
KEPT = struct(("count non_finite", "i4"), ("row", ("i4", MAX_DETECTIONS)), ("xyxy", ("f4", (MAX_DETECTIONS, 4))))
SAMPLING = struct(("origin step low high", "f4"))
OUTPUT_BUFFER = struct(("data", _POINTER), ("bytes", "i8"), ("width height", "i4"), ("across down", SAMPLING))


def find_nvcc() -> str | None:
    """JetPack does not put nvcc on PATH."""
    toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH"), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
    return shutil.which("nvcc", path=os.pathsep.join(filter(None, folders)))


def compile_kernel(source: Path, architecture: str, extra_flags: Sequence[str] = ()) -> bytes:
    nvcc = find_nvcc()
    if nvcc is None:
        raise TkdnnError(
            "nvcc is not on PATH, nor in /usr/local/cuda/bin. Install it (`sudo apt install nvidia-jetpack`), "
            "set CUDA_HOME, or copy the .cubin files that `tkdnn build` made into the engine folder."
        )
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "kernel.cubin"
        command = [nvcc, *_FLAGS, *extra_flags, f"-arch={architecture}", "-o", str(target), str(source)]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise TkdnnError(
                f"{nvcc} cannot compile {source.name} for {architecture}. "
                f"Install the CUDA toolkit that matches the driver.\n{run.stdout}{run.stderr}"
            )
        return target.read_bytes()


def cubin(name: str, architecture: str, cuda_major: int, folders: Sequence[Path]) -> bytes:
    """The kernel from any of the folders, or else compiled and kept in the first.

    `cuda_major` is the driver's. An Orin is sm_87 under CUDA 12 and 13, and a driver cannot load newer code.
    """
    source = KERNELS / f"{name}.cu"
    recipe = b"".join(path.read_bytes() for path in (source, *sorted(KERNELS.glob("*.cuh")))) + repr(_FLAGS).encode()
    file_name = f"{name}-{architecture}-cuda{cuda_major}-{hashlib.sha256(recipe).hexdigest()[:12]}.cubin"
    for path in (folder / file_name for folder in folders):
        stored = path.read_bytes() if path.is_file() else b""
        code = stored[:-_CHECKSUM_BYTES]
        checksum = stored[-_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:  # the driver crashes on a cut-off cubin
            return code
    code = compile_kernel(source, architecture)
    with replacing(folders[0] / file_name) as scratch:
        scratch.write_bytes(code + hashlib.sha256(code).digest())
    return code
