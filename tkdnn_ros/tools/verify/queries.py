"""Lines up two runs of a head like DETR's, whose queries are a set and have no order."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from tkdnn_ros.backends.interface import Tensors


def paired_queries(actual: Tensors, expected: Tensors, logits: str) -> Tensors:
    """`actual`, with each whole query in the row of its partner in `expected`.

    Queries compete for an object, so the least rounding can hand it from one to another. Where both partners are
    empty, the expected values stand in: training leaves such a query free, and its box can cross the picture.
    Outputs with a NaN or another shape come back as they are.
    """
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
