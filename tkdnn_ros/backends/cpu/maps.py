"""Masks, class maps and depth in a view's pixels: the numpy twin of the kernels that include `maps.cuh`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import NmsConfig, Tensors
from tkdnn_ros.backends.output_mapper import OutputMapper
from tkdnn_ros.detections import NO_CLASS, Detections
from tkdnn_ros.images.masks import Patch
from tkdnn_ros.models.head import IGNORED, Map, Meaning, Tensor, read_map

_STRIP_ROWS = 32  # a whole frame of every class's logits would take gigabytes


def with_masks(
    found: Detections, planes: Tensor, mapper: OutputMapper, xyxy: Tensor, rows: NDArray[np.intp], extras: Tensor
) -> Detections:
    """Adds the mask of each of the view's boxes, from its coefficients or, if there are none, from its row's plane."""
    across, down = mapper.sampling
    regions = mapper.mask_regions(xyxy)
    words = []
    non_finite = found.non_finite
    for (left, top, right, bottom), row, coefficients in zip(regions.tolist(), rows, extras, strict=True):
        # Not a matrix product: waking the threads of BLAS for each box costs more than the sum.
        logits = np.einsum("c,chw->hw", coefficients, planes) if len(coefficients) else planes[row]
        logits = _bilinear(logits, across.cells(left, right), down.cells(top, bottom))
        is_sound = np.isfinite(logits)
        non_finite += is_sound.size - int(np.count_nonzero(is_sound))
        words.append(Patch.of(is_sound & (logits > 0)).words)
    return mapper.with_masks(replace(found, non_finite=non_finite), regions, words)


def dense_result(outputs: Tensors, mapper: OutputMapper, nms_config: NmsConfig) -> Detections:
    """The class map or the depth of a view."""
    head = mapper.model.head
    (width, height) = mapper.size
    assert head.map is not None
    planes = read_map(outputs, head.map)
    found = Detections.none(mapper.model.labels)
    x = mapper.sampling[0].cells(0, width)
    y = mapper.sampling[1].cells(0, height)
    if head.task == "depth":
        values = _bilinear(planes[0], x, y) * np.float32(head.map.scale) + np.float32(head.map.offset)
        is_sound = np.isfinite(values)
        depth = 1 / np.where(values > 0, values, 0) if head.map.is_inverse else values
        maps = {"depth": np.where(is_sound & (depth > 0), depth, np.float32(np.nan))}
    elif head.map.meaning is Meaning.CLASSES:
        numbers = planes[0][np.ix_((y + 0.5).astype(int), (x + 0.5).astype(int))]
        is_sound = np.isfinite(numbers)
        maps = {"class_map": _class_ids(numbers, nms_config)}
    else:
        strips = (_best(_bilinear(planes, x, y[top:][:_STRIP_ROWS]), head.map) for top in range(0, height, _STRIP_ROWS))
        numbers, likelihood = map(np.concatenate, zip(*strips, strict=True))
        is_sound = np.isfinite(numbers)
        class_map = _class_ids(numbers, nms_config)
        confidence = np.where(class_map == NO_CLASS, 0, np.rint(255 * likelihood.clip(0, 1))).astype(np.uint8)
        maps = {"class_map": class_map, "confidence": confidence}
    return mapper.with_maps(replace(found, non_finite=int((~is_sound).sum())), **maps)


def _bilinear(planes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The values between the cells of the last two axes: across first, and then down, as in the kernels."""
    left = np.floor(x).astype(int)
    right = np.ceil(x).astype(int)
    above = np.floor(y).astype(int)
    below = np.ceil(y).astype(int)
    first = above[0] if len(y) else 0
    rows = planes[..., first : below.max(initial=0) + 1, :]
    wide = _between(rows.take(left, axis=-1), rows.take(right, axis=-1), x - np.floor(x))
    return _between(wide.take(above - first, axis=-2), wide.take(below - first, axis=-2), (y - np.floor(y))[:, None])


def _between(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return start + (end - start) * share


def _best(values: Tensor, layout: Map) -> tuple[Tensor, Tensor]:
    """The number of each pixel's best channel, or NaN if a value is not finite, and how likely that channel is."""
    are_logits = layout.meaning is Meaning.LOGITS
    if layout.channels == 1:  # one class against the background
        values = np.concatenate([np.zeros_like(values) if are_logits else 1 - values, values])
    best = values.max(axis=0)
    numbers = np.where(np.isfinite(values).all(axis=0), values.argmax(axis=0), np.nan).astype(np.float32)
    return numbers, 1 / np.exp(values - best).sum(axis=0) if are_logits else best


def _class_ids(numbers: Tensor, nms_config: NmsConfig) -> NDArray[np.uint8]:
    table = np.append(np.where(nms_config.class_ids == IGNORED, NO_CLASS, nms_config.class_ids), NO_CLASS)
    is_class = (numbers >= 0) & (numbers < len(nms_config.class_ids))
    return table.astype(np.uint8)[np.where(is_class, numbers, -1).astype(int)]
