"""The toy model behind three 1x1 convolutions that pass its picture on, so that INT8 has layers to work on.

The first adds a fourth channel that the second ignores. Made loud, it takes up the whole INT8 range of that tensor.
"""

import numpy as np

from support import toy

LAYERS = ["layer0/conv", "layer1/conv", "layer2/conv"]
SENSITIVE = "layer1/conv"


def write_model(folder, loudness=0.1):
    cfg = toy.write_model(folder, "deep")
    kernels = [np.vstack([np.eye(3), np.full(3, loudness)]), np.eye(3, 4), np.eye(3)]
    sections = "".join(f"[convolutional]\nfilters={len(kernel)}\nactivation=leaky\n\n" for kernel in kernels)
    cfg.write_text(toy.CFG.replace("[convolutional]", sections + "[convolutional]"))
    values = np.concatenate([np.append(np.zeros(len(kernel)), kernel) for kernel in kernels]).astype("<f4")
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(weights.read_bytes()[:20] + values.tobytes() + weights.read_bytes()[20:])
    return cfg


def pictures(count):
    """All different, each with a red, a green and a blue square."""
    return [
        toy.picture(("red", number % 8, 0), ("green", number // 8 % 8, 3), ("blue", number * 3 % 8, 6))
        for number in range(count)
    ]
