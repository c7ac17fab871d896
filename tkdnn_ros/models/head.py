"""How a network's outputs become scored boxes, as data. The CUDA decoder and the numpy decoder both read it.

A head is a list of predictions ("rows"), grouped in levels. With t0..t3 a row's box values and
(origin, step, base) its prior, in input pixels:

    centre = origin + step * centre_activation(t0, t1)
    size   = base * size_activation(size_gain * (t2, t3))
    score  = objectness_activation(objectness) * score_activation(scores)[channel]

With `corners`, t0..t3 are x1, y1, x2, y2, each `origin + step * t`.

Other tasks add `extras`, which are more values in each row, or a `map`, which is an output laid over the input:

    task      extras                         map
    segment   a mask's coefficients          the prototypes; with no extras, a mask for each row
    pose      x, y (, score) of each point
    obb       the angle
    semantic                                 a plane for each class, or one of class numbers
    depth                                    one plane

A model that looks at each box, `embed` or `classify`, has no rows. It gives one `vector` for each crop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_CANDIDATES = 16384
IGNORED = -1
"""The class id of a score channel that is never reported, such as the background."""

Tensor = NDArray[np.float32]


class Activation(IntEnum):
    """The CUDA kernels are compiled with these numbers, and with those of `Nms` and `Meaning`."""

    NONE = 0
    SIGMOID = 1
    EXP = 2
    SQUARE = 3
    SOFTMAX = 4
    """Over the score channels; for scores only."""


class Nms(IntEnum):
    NONE = 0
    IOU = 1
    DIOU = 2


class Meaning(IntEnum):
    """What the values of a map are."""

    LOGITS = 0
    PROBABILITIES = 1
    CLASSES = 2
    METRES = 3
    RELATIVE = 4
    """Depth of an unknown scale."""
    INVERSE_METRES = 5
    INVERSE = 6
    """Larger for what is nearer, at an unknown scale."""


@dataclass(frozen=True)
class Map:
    """An output whose planes each cover the network's input, at any resolution."""

    output: str
    channels: int
    height: int
    width: int
    is_channels_last: bool = False
    meaning: Meaning = Meaning.LOGITS
    scale: float = 1.0
    offset: float = 0.0
    """A depth model's value is `raw * scale + offset`."""

    @property
    def is_metric(self) -> bool:
        return self.meaning in (Meaning.METRES, Meaning.INVERSE_METRES)

    @property
    def is_inverse(self) -> bool:
        return self.meaning in (Meaning.INVERSE, Meaning.INVERSE_METRES)


@dataclass(frozen=True)
class Vector:
    """An output that holds an embedding, or a score for each class."""

    output: str
    size: int


@dataclass(frozen=True)
class TensorView:
    """Where some values of each row lie in one frame's flattened output.

    The index is `offset + anchor * anchor_stride + cell * cell_stride + channel * channel_stride`.
    """

    output: str
    offset: int = 0
    channel_stride: int = 1
    cell_stride: int = 1
    anchor_stride: int = 0


@dataclass(frozen=True, eq=False)
class HeadLevel:
    """`anchors * cells` rows, in which row `anchor * cells + cell` has the prior at that index."""

    priors: NDArray[np.float32]
    """(rows, 6): origin x and y, step x and y, base width and height."""
    boxes: TensorView
    scores: TensorView
    objectness: TensorView | None = None
    class_index: TensorView | None = None
    """For heads that give one score, and the number of its channel."""
    anchors: int = 1

    @property
    def cells(self) -> int:
        return len(self.priors) // self.anchors


@dataclass(frozen=True, eq=False)
class Head:
    levels: tuple[HeadLevel, ...]
    class_ids: tuple[int, ...]
    """For each score channel, an index into the model's labels, or IGNORED."""
    corners: bool = False
    centre_activation: Activation = Activation.NONE
    size_activation: Activation = Activation.NONE
    size_gain: float = 1.0
    objectness_activation: Activation = Activation.NONE
    score_activation: Activation = Activation.NONE
    nms: Nms = Nms.IOU
    nms_beta: float = 0.6
    """DIOU suppresses where IoU - (centre distance / enclosing diagonal) ** (2 * nms_beta) passes the limit."""
    max_candidates: int = MAX_CANDIDATES
    """Only this many of the best (box, class) pairs go into NMS."""
    signed_outputs: tuple[str, ...] = ()
    """Outputs in which a minus sign rules a score out. Rounding can flip it, so compare only their magnitudes."""
    task: str = "detect"
    extras: TensorView | None = None
    """Only a head of one level has them."""
    extra_count: int = 0
    point_size: int = 3
    """2 for keypoints that have no score."""
    map: Map | None = None
    vector: Vector | None = None

    @property
    def is_dense(self) -> bool:
        """Whether it gives a value for each pixel, and no boxes."""
        return self.task in ("semantic", "depth")

    @property
    def outputs(self) -> set[str]:
        """The names of the outputs that it reads."""
        views = [view for each in self.levels for view in (each.boxes, each.scores, each.objectness, each.class_index)]
        return {part.output for part in (*views, self.extras, self.map, self.vector) if part}

    @property
    def rows(self) -> int:
        return sum(len(level.priors) for level in self.levels)

    @property
    def decoded_outputs(self) -> tuple[str, ...]:
        """The outputs whose boxes are relative to the whole input, and not to a prior's place."""
        return tuple(level.boxes.output for level in self.levels if not level.priors[:, :2].any())

    @property
    def class_count(self) -> int:
        """How many labels the head needs."""
        return max(self.class_ids, default=IGNORED) + 1


def grid_priors(
    columns: int,
    rows: int,
    stride: tuple[float, float],
    bases: Sequence[tuple[float, float]],
    reach: float = 1.0,
) -> NDArray[np.float32]:
    """A prior for each base size and cell, row by row. A centre can move over `reach` cells."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    priors = np.empty((len(bases), rows * columns, 6), np.float32)
    priors[..., 0:2] = (np.column_stack([column, row]) - (reach - 1) / 2) * stride
    priors[..., 2:4] = np.multiply(stride, reach)
    priors[..., 4:6] = np.array(bases)[:, None]
    return priors.reshape(-1, 6)


def scaling_priors(rows: int, scale_x: float = 1.0, scale_y: float = 1.0) -> NDArray[np.float32]:
    """For boxes that are decoded already: in pixels, or normalised, with the input's size as the scale."""
    return np.tile(np.array([0, 0, scale_x, scale_y, scale_x, scale_y], np.float32), (rows, 1))


def read_view(
    outputs: Mapping[str, Tensor], level: HeadLevel, view: TensorView, rows: NDArray[np.intp], channels: int = 1
) -> Tensor:
    """The first `channels` values of some rows of one frame."""
    anchor, cell = np.divmod(rows, level.cells)
    start = view.offset + anchor * view.anchor_stride + cell * view.cell_stride
    indices = start[:, None] + np.arange(channels) * view.channel_stride
    return outputs[view.output].reshape(-1)[indices].astype(np.float32, copy=False)


def read_map(outputs: Mapping[str, Tensor], layout: Map) -> Tensor:
    """One frame's map, as (channels, height, width)."""
    values = outputs[layout.output].astype(np.float32, copy=False)
    if layout.is_channels_last:
        return values.reshape(layout.height, layout.width, layout.channels).transpose(2, 0, 1)
    return values.reshape(layout.channels, layout.height, layout.width)


@np.errstate(all="ignore")
def read_vectors(outputs: Mapping[str, Tensor], head: Head) -> Tensor:
    """A batch's embeddings, of length 1, or its classes' probabilities. A row that is not finite becomes zeros."""
    assert head.vector is not None
    raw = outputs[head.vector.output].astype(np.float32, copy=False).reshape(-1, head.vector.size)
    if head.task == "embed":
        vectors = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    else:
        vectors = activate(head.score_activation, raw)
    return np.where(np.isfinite(vectors).all(axis=1, keepdims=True), vectors, np.float32(0))


def decode_boxes(values: Tensor, priors: Tensor, head: Head) -> Tensor:
    """Corners in the pixels of the network's input, from each row's four box values."""
    origin = priors[:, 0:2]
    step = priors[:, 2:4]
    base = priors[:, 4:6]
    if head.corners:
        return np.hstack([origin + step * values[:, :2], origin + step * values[:, 2:]])
    centre = origin + step * activate(head.centre_activation, values[:, :2])
    half = base * activate(head.size_activation, np.float32(head.size_gain) * values[:, 2:]) / 2
    return np.hstack([centre - half, centre + half])


def activate(activation: Activation, values: NDArray[Any]) -> Tensor:
    """Applies an activation to rows of values."""
    match activation:
        case Activation.SIGMOID:
            return 1 / (1 + np.exp(-values))
        case Activation.EXP:
            return np.exp(values)
        case Activation.SQUARE:
            return values * values
        case Activation.SOFTMAX:
            powers = np.exp(values - values.max(axis=1, keepdims=True))
            return powers / powers.sum(axis=1, keepdims=True)
    return values
