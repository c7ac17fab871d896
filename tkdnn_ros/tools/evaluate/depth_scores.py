"""The usual errors of monocular depth, against a measured depth map for each image."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError

MAP_SUFFIXES = (".png", ".npy")
MILLIMETRE = 0.001

_RIGHT_WITHIN = 1.25


def read_depth_map(path: Path, png_unit_m: float) -> NDArray[np.float64]:
    """The metres of each pixel, or NaN. The file is a 16-bit PNG, or a numpy array of floats that are metres."""
    try:
        stored = np.load(path) if path.suffix == ".npy" else cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    except (OSError, ValueError, EOFError) as error:
        raise TkdnnError(f"{path}: cannot read the depth map ({error}). Save it again.") from error
    is_plane = isinstance(stored, np.ndarray) and stored.ndim == 2 and stored.size > 0
    if not is_plane or not (stored.dtype == np.uint16 or stored.dtype.kind == "f"):
        raise TkdnnError(f"{path}: this is no depth map. Give a grey PNG of 16 bits, or a .npy of metres as floats.")
    metres = stored.astype(np.float64) * (png_unit_m if stored.dtype == np.uint16 else 1)
    return np.where(np.isfinite(metres) & (metres > 0), metres, np.nan)


def depth_errors(
    found: NDArray[np.float32], is_metric: bool, truth: NDArray[np.float64], path: Path
) -> dict[str, float]:
    """One image's figures, over the pixels that have a true depth. `path` names the truth in errors.

    Depth of an unknown scale is first scaled to the truth's median. A pixel for which the model gives no depth is
    wrong for `delta1`, and is left out of the others.
    """
    height, width = truth.shape
    if abs(width * len(found) - height * found.shape[1]) > max(*found.shape, width, height):
        raise TkdnnError(
            f"{path} is {width}x{height}, but its image is {found.shape[1]}x{len(found)}. Give it the image's shape."
        )
    is_labelled = np.isfinite(truth)
    ours = cv2.resize(found, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)[is_labelled].astype(np.float64)
    has_depth = np.isfinite(ours) & (ours > 0)
    if not has_depth.any():
        return {"AbsRel": np.nan, "RMSE": np.nan, "delta1": 0.0, "scale": np.nan}
    ours = ours[has_depth]
    theirs = truth[is_labelled][has_depth]
    scale = float(np.median(theirs) / np.median(ours))
    if not is_metric:
        ours *= scale
    ratios = np.maximum(ours / theirs, theirs / ours)
    return {
        "AbsRel": float((np.abs(ours - theirs) / theirs).mean()),
        "RMSE": float(np.sqrt(((ours - theirs) ** 2).mean())),
        "delta1": float((ratios < _RIGHT_WITHIN).sum() / len(has_depth)),
        "scale": scale,
    }
