"""How far a box's centre may be off because something nearer hides one of its sides."""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.objects import Floats

_TOUCHING = 0.05  # of the nearer box's width
# The error lasts for many frames and would look like motion, so it weighs more than noise of its size.
_PERSISTENCE = 4.0


def hidden_spread(xyxy: NDArray[np.float32], position: Floats, width_m: Floats, focal: float) -> Floats:
    """A covariance to add for each box. `position` is in the optical frame, and `width_m` is the whole body's width.

    It is zero unless a side of the box ends at a nearer box, and the box is narrower than the body.
    """
    left, top, right, bottom = xyxy.T.astype(float)[:, :, None]
    depth, margin = position[:, 2:], _TOUCHING * (right - left).T + 1
    shared_height = np.minimum(bottom, bottom.T) - np.maximum(top, top.T)
    ends_at = [(left.T - margin < side) & (side < right.T + margin) for side in (left, right)]
    is_hidden = ((ends_at[0] | ends_at[1]) & (depth > depth.T) & (shared_height > (bottom - top) / 2)).any(axis=1)
    missing_m = np.nan_to_num(width_m - ((right - left) * depth / focal)[:, 0]).clip(0)
    return (_PERSISTENCE * missing_m * is_hidden)[:, None, None] ** 2 * np.eye(3)
