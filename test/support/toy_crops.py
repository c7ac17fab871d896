"""Second models, which look at each box, with known answers. Both are exported at batch 1."""

import numpy as np

from support.toy_onnx import INPUT, ULTRALYTICS, Graph, write_model_file

CLASSIFIER = {**ULTRALYTICS, "task": "classify"}
PURE = np.exp([3, -1, -1]) / np.exp([3, -1, -1]).sum()
"""The classifier's probabilities of red, green and blue, for a pure red."""
STRIPES = 4

_ENDINGS = {
    "logits": lambda g, logits: logits,
    "softmax": lambda g, logits: g.Softmax(logits, axis=1),
    "sure": lambda g, logits: g.Softmax(g.Add(logits, [99.0, 0, 0]), axis=1),
    "sigmoid": lambda g, logits: g.Sigmoid(logits),
    "planes": lambda g, logits: g.Reshape(logits, [1, 3, 1, 1]),
    "table": lambda g, logits: g.Reshape(g.Concat(logits, logits, axis=1), [1, 2, 3]),
}


def write_classifier(folder):
    """Names a crop red, green or blue by its central square, as an export of Ultralytics."""
    return write_colours(folder, "softmax", metadata=CLASSIFIER)


def write_embedder(folder):
    """For red, green and blue in turn, the mean of each of STRIPES stripes from the top down, from -1 to 1."""
    g = Graph()
    maps = _scaled(g, g.input("images", [1, 3, 32, 16]), 2)
    stripe = [32 // STRIPES, 16]
    means = g.AveragePool(maps, kernel_shape=stripe, strides=stripe)
    path = g.save(folder / "stripes.onnx", {"features": g.Reshape(means, [1, 3 * STRIPES])})
    return write_model_file(path, f"task: embed\n{INPUT}")


def write_colours(folder, ending="logits", lines="", metadata=None):
    """A network whose logits are each colour's mean, from -1 to 3. With `lines`, the path is a model file's."""
    g = Graph()
    maps = _scaled(g, g.input("images", [1, 3, 16, 16]), 4)
    logits = g.Reshape(g.GlobalAveragePool(maps), [1, 3])
    path = g.save(folder / "colours.onnx", {"output0": _ENDINGS[ending](g, logits)}, metadata)
    return write_model_file(path, lines) if lines else path


def _scaled(g, image, gain):
    """Two convolutions, so that INT8 has one to quantise beside the head."""
    same = np.eye(3)[:, :, None, None]
    return g.Conv(g.Relu(g.Conv(image, same)), gain * same, [-1.0] * 3)
