"""Comparisons of boxes that do not use the product's own matcher."""

import numpy as np


def assert_same_boxes(actual, expected, pixels=1.0, score=0.01, threshold=None):
    """Each box has a twin of its class on the other side, but for those within `score` of `threshold`."""
    for side, (ours, theirs) in {"extra": (actual, expected), "missing": (expected, actual)}.items():
        for box, value, class_id in zip(ours.xyxy, ours.score, ours.class_id, strict=True):
            twins = (
                (theirs.class_id == class_id)
                & (np.abs(theirs.score - value) <= score)
                & (np.abs(theirs.xyxy - box).max(axis=1, initial=0) <= pixels)
            )
            borderline = threshold is not None and value < threshold + score
            assert twins.any() or borderline, f"{side}: class {class_id}, score {value:.3f}, at {box}"
    if threshold is None:
        assert len(actual) == len(expected)
