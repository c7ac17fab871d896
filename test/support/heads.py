"""Heads that together use every feature of the description, with seeded outputs for them."""

from dataclasses import replace

import numpy as np

from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.models.head import IGNORED, Activation, Head, Level, Nms, View, grid_priors, scaling_priors
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.options import Options

SIDE = 128


def planar(random, classes=40, grids=(8, 16), **changes):
    """Darknet's layout: a tensor for each level, and a plane for each anchor and channel."""
    levels, outputs = [], {}
    for grid in grids:
        name, cells = f"grid{grid}", grid * grid
        outputs[name] = random.normal(-1, 1.5, (3, 5 + classes, grid, grid))
        outputs[name][:, :4] = random.normal(0, 0.5, (3, 4, grid, grid))
        boxes, objectness, scores = (View(name, at * cells, cells, 1, (5 + classes) * cells) for at in (0, 4, 5))
        priors = grid_priors(grid, grid, (SIDE / grid,) * 2, [(20, 30), (40, 25), (60, 70)], 1.1)
        levels.append(Level(priors, boxes, scores, objectness, anchors=3))
    head = Head(
        tuple(levels),
        tuple(range(classes)),
        centre_activation=Activation.SIGMOID,
        size_activation=Activation.EXP,
        objectness_activation=Activation.SIGMOID,
        score_activation=Activation.SIGMOID,
    )
    return replace(head, **changes), outputs


def squared_sizes_with_diou(random):
    return planar(random, size_activation=Activation.SQUARE, size_gain=2.0, nms=Nms.DIOU)


def few_candidates_and_no_nms(random):
    return planar(random, nms=Nms.NONE, max_candidates=37)


def softmax_with_background(random, rows=300):
    outputs = {"logits": random.normal(0, 2, (rows, 6)), "boxes": random.uniform(0.1, 0.9, (rows, 4))}
    level = Level(scaling_priors(rows, SIDE, SIDE), View("boxes", cell_stride=4), View("logits", cell_stride=6))
    return Head((level,), (IGNORED, 0, 1, IGNORED, 2, 3), score_activation=Activation.SOFTMAX), outputs


def corners_with_class_index(random, rows=200):
    corner = random.uniform(-10, SIDE, (rows, 2))
    columns = (corner, corner + random.uniform(-2, 50, (rows, 2)), random.random(rows), random.integers(0, 5, rows))
    boxes, scores, class_index = (View("rows", at, cell_stride=6) for at in (0, 4, 5))
    level = Level(scaling_priors(rows), boxes, scores, class_index=class_index)
    return Head((level,), tuple(range(5)), corners=True), {"rows": np.column_stack(columns)}


def plain_scores(random, rows=1500, classes=20, **changes):
    """No activation anywhere, so both backends must give the very same numbers. Many scores are equal."""
    boxes = np.vstack([random.uniform(0, SIDE, (2, rows)), random.uniform(20, 90, (2, rows))])
    scores = random.integers(0, 50, (classes, rows)) / 64
    level = Level(scaling_priors(rows), View("out", 0, rows), View("out", 4 * rows, rows))
    return Head((level,), tuple(range(classes)), **changes), {"out": np.vstack([boxes, scores])}


ALL = (
    planar,
    squared_sizes_with_diou,
    few_candidates_and_no_nms,
    softmax_with_background,
    corners_with_class_index,
    plain_scores,
)


def sample(make, seed=0, dtype=np.float32, **arguments):
    """A model with no network, and one frame's outputs."""
    head, outputs = make(np.random.default_rng(seed), **arguments)
    model = model_of(head, Preprocess(SIDE, SIDE, "letterbox"))
    return model, {name: values.astype(dtype) for name, values in outputs.items()}


def model_of(head, preprocess):
    labels = tuple(f"class{number}" for number in range(max(head.class_ids) + 1))
    return Model(Network("plain", "", {"images": preprocess.shape}, None), preprocess, head, labels)


def select(model, **options):
    return Selection.of(model, Options(**options))


def spoil(outputs, seed=0):
    """Scatters NaN and both infinities."""
    random = np.random.default_rng(seed)
    for values in outputs.values():
        places = random.choice(values.size, max(20, values.size // 300))
        values.flat[places] = random.choice([np.nan, np.inf, -np.inf], len(places))
