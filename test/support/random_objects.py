"""Objects that no camera saw, for the tests of what is made of them."""

from dataclasses import replace

import numpy as np

from tkdnn_ros.perception.objects import Objects


def random_objects(count, seed=0, labels=("person", "car")):
    """Objects with ids of every length. The even rows stand still, and the odd ones move briskly."""
    random = np.random.default_rng(seed)
    spread = random.normal(size=(count, 3, 3))
    signs = random.choice([-1, 1], (count, 3)) * (np.arange(count) % 2)[:, None]
    return Objects(
        id=10 ** random.integers(0, 7, count) * count + np.arange(count),
        class_id=random.integers(0, len(labels), count, np.int32),
        score=random.random(count),
        position=random.uniform(-20, 20, (count, 3)),
        velocity=random.uniform(0.5, 2, (count, 3)) * signs,
        size=random.uniform(0.2, 3, (count, 3)),
        heading=random.uniform(-np.pi, np.pi, count),
        covariance=spread @ spread.transpose(0, 2, 1),
        labels=labels,
    )


def one_object(position, velocity=(0, 0, 0), size=(0.5, 0.5, 1.8), heading=0):
    columns = {"position": position, "velocity": velocity, "size": size, "heading": heading}
    return replace(random_objects(1), **{name: np.array([value], float) for name, value in columns.items()})
