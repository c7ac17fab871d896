"""Heads that together use every feature of the description, with seeded outputs for them."""

from dataclasses import replace

import numpy as np

from tkdnn_ros.backends.interface import NmsConfig
from tkdnn_ros.models.head import (
    IGNORED,
    Activation,
    Head,
    HeadLevel,
    Map,
    Meaning,
    Nms,
    TensorView,
    grid_priors,
    scaling_priors,
)
from tkdnn_ros.models.model import Model, Network, Preprocess
from tkdnn_ros.options import Options

SIDE = 128


def planar(random, classes=40, grids=(8, 16), **changes):
    """Darknet's layout: a tensor for each level, and a plane for each anchor and channel."""
    levels, outputs = [], {}
    for grid in grids:
        name, cells = f"grid{grid}", grid * grid
        outputs[name] = random.normal(-1, 1.5, (3, 5 + classes, grid, grid))
        outputs[name][:, :4] = random.normal(0, 0.5, (3, 4, grid, grid))
        boxes, objectness, scores = (TensorView(name, at * cells, cells, 1, (5 + classes) * cells) for at in (0, 4, 5))
        priors = grid_priors(grid, grid, (SIDE / grid,) * 2, [(20, 30), (40, 25), (60, 70)], 1.1)
        levels.append(HeadLevel(priors, boxes, scores, objectness, anchors=3))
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
    level = HeadLevel(
        scaling_priors(rows, SIDE, SIDE), TensorView("boxes", cell_stride=4), TensorView("logits", cell_stride=6)
    )
    return Head((level,), (IGNORED, 0, 1, IGNORED, 2, 3), score_activation=Activation.SOFTMAX), outputs


def corners_with_class_index(random, rows=200):
    corner = random.uniform(-10, SIDE, (rows, 2))
    columns = (corner, corner + random.uniform(-2, 50, (rows, 2)), random.random(rows), random.integers(0, 5, rows))
    boxes, scores, class_index = (TensorView("rows", at, cell_stride=6) for at in (0, 4, 5))
    level = HeadLevel(scaling_priors(rows), boxes, scores, class_index=class_index)
    return Head((level,), tuple(range(5)), corners=True), {"rows": np.column_stack(columns)}


def plain_scores(random, rows=1500, classes=20, **changes):
    """No activation anywhere, so both backends must give the very same numbers. Many scores are equal."""
    boxes = np.vstack([random.uniform(0, SIDE, (2, rows)), random.uniform(20, 90, (2, rows))])
    scores = random.integers(0, 50, (classes, rows)) / 64
    level = HeadLevel(scaling_priors(rows), TensorView("out", 0, rows), TensorView("out", 4 * rows, rows))
    return Head((level,), tuple(range(classes)), **changes), {"out": np.vstack([boxes, scores])}


ALL = (
    planar,
    squared_sizes_with_diou,
    few_candidates_and_no_nms,
    softmax_with_background,
    corners_with_class_index,
    plain_scores,
)


def _with_extras(random, task, extras, **changes):
    """`plain_scores`, with a row of `extras` for each value that follows the scores."""
    (head, outputs), rows = plain_scores(random, extras.shape[1], 5), extras.shape[1]
    view = TensorView("out", outputs["out"].size, rows)
    head = replace(head, task=task, extras=view, extra_count=len(extras), **changes)
    return head, {"out": np.vstack([outputs["out"], extras])}


def prototype_masks(random):
    """Small whole numbers, whose sums are exact in any order."""
    head, outputs = _with_extras(random, "segment", random.integers(-4, 5, (11, 200)), map=Map("map", 11, 30, 32))
    return head, {**outputs, "map": random.integers(-4, 5, (11, 30, 32))}


def a_mask_for_each_row(random):
    head, outputs = plain_scores(random, 30, 5, task="segment", nms=Nms.NONE, map=Map("map", 30, 20, 24))
    return head, {**outputs, "map": random.normal(0, 1, (30, 20, 24))}


def keypoints(random):
    return _with_extras(random, "pose", random.uniform(-10, SIDE + 10, (51, 200)))


def keypoints_without_scores(random):
    return _with_extras(random, "pose", random.uniform(0, SIDE, (8, 200)), point_size=2)


def oriented_boxes(random):
    head, outputs = _with_extras(random, "obb", random.uniform(-4, 4, (1, 700)))
    outputs["out"][2:4] *= [[0.5], [0.1]]
    return head, outputs


def _dense(task, values, classes=0, is_channels_last=False, **more):
    layout = Map("map", *values.shape, is_channels_last, **more)
    values = np.ascontiguousarray(values.transpose(1, 2, 0)) if is_channels_last else values
    return Head((), tuple(range(classes)), task=task, map=layout), {"map": values}


def class_logits(random):
    return _dense("semantic", random.normal(0, 3, (7, 17, 23)), 7)


def class_probabilities_last(random):
    values = random.dirichlet(np.ones(5), (SIDE, SIDE)).transpose(2, 0, 1)
    return _dense("semantic", values, 5, True, meaning=Meaning.PROBABILITIES)


def one_class_logits(random):
    return _dense("semantic", random.normal(0, 3, (1, 32, 32)), 2)


def one_class_probabilities(random):
    return _dense("semantic", random.random((1, 32, 32)), 2, meaning=Meaning.PROBABILITIES)


def class_numbers(random):
    return _dense("semantic", random.choice([0, 1, 2, 3, 255], (1, 50, 60)), 4, meaning=Meaning.CLASSES)


def metres(random):
    return _dense("depth", random.uniform(-1, 20, (1, 40, 24)), meaning=Meaning.METRES)


def inverse_depth(random):
    return _dense("depth", random.uniform(-0.1, 1, (1, 64, 64)), meaning=Meaning.INVERSE, scale=9.99, offset=0.01)


TASKS = (
    prototype_masks,
    a_mask_for_each_row,
    keypoints,
    keypoints_without_scores,
    oriented_boxes,
    class_logits,
    class_probabilities_last,
    one_class_logits,
    one_class_probabilities,
    class_numbers,
    metres,
    inverse_depth,
)


def sample(make, seed=0, dtype=np.float32, **arguments):
    """A model with no network, and one frame's outputs."""
    head, outputs = make(np.random.default_rng(seed), **arguments)
    model = model_of(head, Preprocess(SIDE, SIDE, "letterbox"))
    return model, {name: values.astype(dtype) for name, values in outputs.items()}


def model_of(head, preprocess):
    labels = tuple(f"class{number}" for number in range(head.class_count))
    return Model(Network("plain", "", {"images": preprocess.shape}, None), preprocess, head, labels)


def select(model, **options):
    return NmsConfig.of(model, Options(**options))


def spoil(outputs, seed=0):
    """Scatters NaN and both infinities."""
    random = np.random.default_rng(seed)
    for values in outputs.values():
        places = random.choice(values.size, max(20, values.size // 300))
        values.flat[places] = random.choice([np.nan, np.inf, -np.inf], len(places))
