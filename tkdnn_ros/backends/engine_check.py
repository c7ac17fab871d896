"""Compares a network's outputs with those of its FP32 graph on the CPU.

TensorRT can build a wrong engine and report no error, so `check_engine` holds each new one to coarse limits, which
tell an engine that computes something else from one that only rounds.
`tkdnn verify` holds the same errors to fine limits.
"""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from tkdnn_ros.backends.cpu import Candidates, decode, preprocess_frame, read_extras
from tkdnn_ros.backends.interface import NmsConfig, Tensors
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.evaluate import EvaluationError, evaluate
from tkdnn_ros.models.head import Head, Meaning, Nms, Tensor, decode_boxes, read_map, read_vectors, read_view
from tkdnn_ros.models.model import Network
from tkdnn_ros.options import Options
from tkdnn_ros.perception.matching import pairwise_iou
from tkdnn_ros.precision.lower import lower
from tkdnn_ros.system.files import photographs_dir

log = logging.getLogger(__name__)

_TENSOR_LIMIT = 0.25
QUERY_TENSOR_LIMIT = 0.75  # an empty query's logits drift too
_LONE_LIMIT = 0.5
_SURE = 0.5
_FAINT = 0.1
_BEST_BOXES = 50
_FEW_BOXES = 4
_MOST_NON_FINITE = 0.01

Rows = NDArray[np.intp]

_SAME_BOX = 0.9

SKIP_VARIABLE = "TKDNN_SKIP_ENGINE_CHECK"
_NOISE_SAMPLES = 3


def stacked(samples: Sequence[Tensors]) -> Tensors:
    """The samples as one batch."""
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def unstacked(batch: Tensors) -> list[Tensors]:
    """A copy of each sample of a batch."""
    count = len(next(iter(batch.values())))
    return [{name: np.array(tensor[index]) for name, tensor in batch.items()} for index in range(count)]


def full_batches(count: int, size: int) -> list[list[int]]:
    """The numbers of `count` samples in batches. The last one is filled up from the start."""
    return [[(start + offset) % count for offset in range(size)] for start in range(0, count, size)]


def noise_samples(network: Network, count: int) -> list[Tensors]:
    """Seeded inputs, for a network that takes no images."""
    random = np.random.default_rng(0)
    shapes = network.inputs.items()
    return [{name: random.random(shape, np.float32) for name, shape in shapes} for _ in range(count)]


def has_ranked_rows(graph: onnx.ModelProto) -> bool:
    """Whether the graph picks its best rows itself, so that rounding can reorder them."""
    return any(node.op_type == "TopK" for node in graph.graph.node)


def relative_error(actual: Tensor, expected: Tensor, is_coarse: bool = False) -> float:
    """The RMS difference over the spread of `expected`. It is infinite for another shape, a NaN or an infinity.

    A detector's logits lie far below zero, so their plain size would hide errors that the spread shows.
    A coarse measure passes over the odd overflow, which the pipeline drops and counts, and over tiny values.
    """
    if actual.shape != expected.shape:
        return math.inf
    is_finite = np.isfinite(expected) & np.isfinite(actual)
    if is_coarse and (np.isfinite(expected) & ~is_finite).mean() > _MOST_NON_FINITE:
        return math.inf
    if not is_coarse and not is_finite.all():
        return math.inf
    exact = expected[is_finite].astype(np.float64)
    if not exact.size:
        return 0.0
    # A model that sees nothing gives nearly constant or tiny values, whose spread is no measure.
    least_spread = 1.0 if is_coarse else 1e-12 * math.sqrt(exact.size)
    spread = max(float(np.linalg.norm(exact - exact.mean())), float(np.linalg.norm(exact)) / 4, least_spread)
    return float(np.linalg.norm(actual[is_finite] - exact)) / spread


def output_errors(actual: Tensors, expected: Tensors, head: Head | None, is_coarse: bool = False) -> dict[str, float]:
    """The `relative_error` of each output, read as the head reads it."""
    class_map = head.map.output if head and head.map and head.map.meaning is Meaning.CLASSES else None
    errors = {}
    for name, theirs in expected.items():
        ours = actual[name]
        if head and name in head.signed_outputs:  # the sign marks a peak, and near ties move it
            ours = np.abs(ours)
            theirs = np.abs(theirs)
        errors[name] = relative_error(ours, theirs, is_coarse)
        if name == class_map and math.isfinite(errors[name]):
            errors[name] = float((ours != theirs).mean())  # class numbers are equal or not, but never near
    return errors


def paired_queries(actual: Tensors, expected: Tensors, logits: str) -> Tensors:
    """For a head like DETR's: `actual`, with each whole query in the row of its partner in `expected`.

    Queries compete for an object, so the least rounding can hand it from one to another. Where both partners are
    empty, the expected values stand in: training leaves such a query free, and its box can cross the image.
    Outputs with a NaN or another shape come back as they are.
    """
    from scipy.optimize import linear_sum_assignment  # scipy is slow to import
    from scipy.spatial.distance import cdist

    if not all(
        actual[name].shape == tensor.shape and np.isfinite([actual[name], tensor]).all()
        for name, tensor in expected.items()
    ):
        return actual
    no_object = expected[logits].shape[1] - 1
    both_empty = np.outer(*(side[logits].argmax(axis=1) == no_object for side in (expected, actual)))
    distances = sum(
        cdist(tensor, actual[name], "sqeuclidean") / (tensor.size * tensor.var() or 1)
        for name, tensor in expected.items()
    )
    rows, partners = linear_sum_assignment(np.where(both_empty, 0, distances))
    is_free = both_empty[rows, partners, None]
    return {name: np.where(is_free, tensor, actual[name][partners]) for name, tensor in expected.items()}


def check_engine(
    run: Callable[[Tensors], Tensors], batch: int, network: Network, options: Options, builder: str
) -> str:
    """Raises `TkdnnError` for a gross mismatch. Returns why the engine could not be checked, or nothing.

    `run` runs the engine on up to `batch` frames. `builder` names the TensorRT version and the GPU.
    """
    if os.environ.get(SKIP_VARIABLE):
        return f"{SKIP_VARIABLE} was set"
    samples = _samples(network)
    graph = network.make_graph()
    ranks_rows = has_ranked_rows(graph)
    try:
        expected = _evaluated(graph, samples)
        # A poor calibration is no fault of the engine, so the same arithmetic on the CPU shows what to allow for.
        simulated = _evaluated(lower(network, options), samples) if options.precision == "int8" else expected
    except EvaluationError as error:
        return f"the FP32 reference does not run on the CPU ({str(error)[:300]})"

    whole_mismatch = partial(measure_mismatch, expected=expected, head=network.head, ranks_rows=ranks_rows)
    honest = whole_mismatch(simulated)
    honest_parts = _parts_mismatch(simulated, expected, network.head)
    for size in sorted({1, min(batch, len(samples))}):  # a lone frame and a batch each have kernels of their own
        actual: list[Tensors] = []
        for numbers in full_batches(len(samples), size):
            actual += unstacked(run(stacked([samples[number] for number in numbers])))
        del actual[len(samples) :]
        found = whole_mismatch(actual)
        log.debug("The engine for %s at batch %d: %s", network.name, size, found)
        # The parts come second, since they need the right shapes.
        if fault := found.fault(honest) or _parts_mismatch(actual, expected, network.head).fault(honest_parts):
            remedy = "another optimization_level" if options.precision == "fp32" else "precision fp32"
            raise TkdnnError(
                f"{builder} built a wrong {options.precision} engine for {network.name}, which was not kept: against "
                f"FP32 on the CPU, at batch {size}, {fault}. Try {remedy}, another export of the model, or another "
                f"JetPack or TensorRT version. To keep it and look closer with `tkdnn verify`, set {SKIP_VARIABLE}=1."
            )
    if not found.output and not found.sure_boxes:
        return "only its boxes can be compared, and it finds none in the package's photographs"
    return ""


def _samples(network: Network) -> list[Tensors]:
    """The package's photographs, or noise for a network that is no detector's."""
    if network.preprocess is None:
        return noise_samples(network, _NOISE_SAMPLES)
    frames = (Frame.from_array(cv2.imread(str(path))) for path in sorted(photographs_dir().glob("*.jpg")))
    return [dict.fromkeys(network.inputs, preprocess_frame(frame, network.preprocess)) for frame in frames]


def _evaluated(graph: onnx.ModelProto, samples: Sequence[Tensors]) -> list[Tensors]:
    batches = evaluate(graph, [stacked([sample]) for sample in samples])
    return [unstacked(outputs)[0] for outputs in batches]


@dataclass(frozen=True)
class Mismatch:
    """How far one run's outputs are from the reference's."""

    tensor_error: float = 0.0
    """In the worst output: the RMS difference over the reference's spread."""
    output: str = ""
    """Empty where no output could be compared value by value."""
    tensor_limit: float = _TENSOR_LIMIT
    sure_boxes: int = 0
    lone_boxes: int = 0
    """The sure boxes, of either side, where the other side has not even a faint one."""

    @property
    def lone_share(self) -> float:
        """A box or two may hang on a near tie, so they never make a majority."""
        return self.lone_boxes / max(self.sure_boxes, _FEW_BOXES)

    def fault(self, honest: "Mismatch | None" = None) -> str:
        """What is grossly wrong, or nothing. `honest` is what correct arithmetic of this precision gives."""
        honest = honest or Mismatch()
        if self.tensor_error > self.tensor_limit + 2 * honest.tensor_error:
            if math.isfinite(self.tensor_error):
                return f"its output {self.output} is off by {self.tensor_error:.0%} of its spread"
            return f"its output {self.output} has NaN, infinity or another shape"
        if self.lone_share > _LONE_LIMIT + honest.lone_share:
            return f"{self.lone_boxes} of {self.sure_boxes} confident boxes are found on one side only"
        return ""


def measure_mismatch(
    actual: Sequence[Tensors], expected: Sequence[Tensors], head: Head | None, ranks_rows: bool
) -> Mismatch:
    """Takes each image's outputs, without the batch.

    Where the graph `ranks_rows`, rounding decides which of the empty ones it keeps, so only the boxes can be compared.
    """
    has_queries = head is not None and head.nms is Nms.NONE
    # Training leaves the box of an empty query free, and the least rounding moves it across the image.
    free = {level.boxes.output for level in head.levels} if head and has_queries else set()
    if head and head.map and head.task == "segment" and not head.extras:  # its mask is as free as its box
        free.add(head.map.output)
    errors = [(0.0, "")]
    for name, error in output_errors(stacked(actual), stacked(expected), head, is_coarse=True).items():
        if not math.isfinite(error) or not (ranks_rows or name in free):
            errors.append((error, name))
    error, output = max(errors)
    if head is None or not head.levels or not np.isfinite(error):
        return Mismatch(error, output)
    nms_config = NmsConfig(_FAINT, 1.0, _BEST_BOXES, np.array(head.class_ids, np.int32))
    lone: list[bool] = []
    for pair in zip(actual, expected, strict=True):
        first, second = (decode(outputs, head, nms_config) for outputs in pair)
        lone += _are_lone(first, second) + _are_lone(second, first)
    limit = QUERY_TENSOR_LIMIT if has_queries else _TENSOR_LIMIT
    return Mismatch(error, output, limit, len(lone), sum(lone))


def _are_lone(found: Candidates, others: Candidates) -> list[bool]:
    """For each of the best sure boxes, whether no box of its class overlaps it. NMS has not run."""
    best = [index for index in np.argsort(-found.score)[:_BEST_BOXES] if found.score[index] >= _SURE]
    return [
        not (pairwise_iou(found.xyxy[[index]], others.xyxy[others.class_id == found.class_id[index]]) > 0.5).any()
        for index in best
    ]


def _parts_mismatch(actual: Sequence[Tensors], expected: Sequence[Tensors], head: Head | None) -> Mismatch:
    """Of the masks, keypoints or angles alone: in a table of boxes, the coordinates' spread would hide their errors."""
    if head and head.vector:
        return Mismatch(float(_vector_distances(stacked(actual), stacked(expected), head).max()), head.vector.output)
    if not (head and head.levels and (head.extras or head.map)):
        return Mismatch()
    sides: tuple[dict[str, list[Tensor]], ...] = (defaultdict(list), defaultdict(list))
    for pair in zip(actual, expected, strict=True):
        for side, outputs, rows in zip(sides, pair, _same_rows(*pair, head), strict=True):
            for name, values in _parts(outputs, head, rows).items():
                if values.size:
                    side[name].append(values.ravel())
    ours, theirs = ({name: np.concatenate(values) for name, values in side.items()} for side in sides)
    return measure_mismatch([ours], [theirs], None, ranks_rows=False)


def _vector_distances(actual: Tensors, expected: Tensors, head: Head) -> Tensor:
    """For each crop of a second model, from 0 to 2. Its raw values can be too small to show any error.

    The roots of probabilities form a vector of length 1, as an embedding does.
    """
    sides = [read_vectors(outputs, head) for outputs in (actual, expected)]
    ours, theirs = np.sqrt(sides) if head.task == "classify" else sides
    distances: NDArray[Any] = np.linalg.norm(ours - theirs, axis=1)
    return distances


def _same_rows(actual: Tensors, expected: Tensors, head: Head) -> tuple[Rows, Rows]:
    """The rows that are one prediction on both sides. Ranked rows change places, so their boxes pair them."""
    if head.nms is not Nms.NONE:
        return np.arange(head.rows), np.arange(head.rows)
    nms_config = NmsConfig(_FAINT, 1.0, head.rows, np.array(head.class_ids, np.int32))
    ours = decode(actual, head, nms_config)
    theirs = decode(expected, head, nms_config)
    sure = theirs.score >= _SURE
    overlaps = pairwise_iou(theirs.xyxy[sure], ours.xyxy) * (theirs.class_id[sure, None] == ours.class_id)
    paired = np.flatnonzero(overlaps.max(axis=1, initial=0) > _SAME_BOX)
    return ours.row[[overlaps[index].argmax() for index in paired]], theirs.row[sure][paired]


def _parts(outputs: Tensors, head: Head, rows: Rows) -> dict[str, Tensor]:
    level = head.levels[0]
    extras = read_extras(outputs, head, rows)
    table = level.boxes.output
    if head.map and head.extras:
        return {f"{table} (mask coefficients)": extras, f"{head.map.output} (prototypes)": read_map(outputs, head.map)}
    if head.map:
        return {f"{head.map.output} (of confident boxes)": read_map(outputs, head.map)[rows]}
    if head.task == "obb":
        return {f"{table} (angles)": extras}
    boxes = decode_boxes(read_view(outputs, level, level.boxes, rows, 4), level.priors[rows], head)
    points = extras.reshape(len(rows), head.extra_count // head.point_size, head.point_size)
    from_centre = points[..., :2] * level.priors[0, 2:4] - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    return {f"{table} (keypoints)": from_centre, f"{table} (keypoints' scores)": points[..., 2:]}
