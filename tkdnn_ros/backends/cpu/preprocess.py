"""Turns a frame into the network's input: the numpy twin of `kernels/preprocess.cu`."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.frame import Frame
from tkdnn_ros.images.jpeg import ShrunkFrame
from tkdnn_ros.images.view import WHOLE_FRAME, View
from tkdnn_ros.models.preprocess import PAD_LEVEL, Preprocess


def preprocess_frame(
    frame: Frame, preprocess: Preprocess, out: NDArray[Any] | None = None, view: View = WHOLE_FRAME
) -> NDArray[Any]:
    """The view as (channels, height, width): float32, or written into `out`, which may be float16."""
    place = preprocess.place(*view.size(frame.width, frame.height))
    if isinstance(frame, ShrunkFrame):
        seen = view.shrunk(frame.factor).of(frame.small_bgr())
    else:
        seen = view.of(frame.to_bgr())
    resized = cv2.resize(seen, (place.width, place.height), interpolation=cv2.INTER_LINEAR)
    if preprocess.channels == "gray":
        planes = [cv2.cvtColor(resized, cv2.COLOR_BGR2GRAY)]
    else:
        planes = cv2.split(resized)[:: -1 if preprocess.channels == "rgb" else 1]
    tensor = np.empty(preprocess.shape, np.float32) if out is None else out
    bits = f"i{tensor.itemsize}"  # OpenCV looks up integers of any width, but no half floats
    inside = np.s_[place.top : place.top + place.height, place.left : place.left + place.width]
    for target, plane, levels in zip(tensor, planes, preprocess.levels().astype(tensor.dtype), strict=True):
        if plane.shape != target.shape:
            target[:] = levels[PAD_LEVEL]
        target.view(bits)[inside] = cv2.LUT(plane, levels[:PAD_LEVEL].view(bits))
    return tensor
