"""Precision-recall curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tkdnn_ros.tools.evaluate.results import ClassScore
from tkdnn_ros.tools.shared.charts import literal, save

_NAMED_CLASSES = 8


def write_plot(path: Path, title: str, classes: Sequence[ClassScore]) -> None:
    """The mean in black, the classes with most boxes in colour, and the rest in grey."""
    figure = Figure(figsize=(8.5, 5.5), layout="constrained")
    axes = figure.subplots()
    by_count = sorted(classes, key=lambda each: -each.count)
    ranked = [(each.name, each.curve) for each in by_count if each.curve is not None]
    mean = np.mean([curve for _, curve in ranked], axis=0)
    recall = np.linspace(0, 1, len(mean))
    lines = axes.plot(recall, mean, color="black", linewidth=3, zorder=3)
    names = [f"all classes: {mean.mean():.3f}"]
    for name, curve in ranked[:_NAMED_CLASSES]:
        lines += axes.plot(recall, curve)
        names.append(f"{name}: {curve.mean():.3f}")
    for _, curve in ranked[_NAMED_CLASSES:]:
        axes.plot(recall, curve, color="#dddddd", linewidth=0.7, zorder=1)
    measure = list(classes[0].figures)[-1]
    overlap = "OKS" if measure.startswith("keypoint") else "IoU"
    axes.set(xlabel="recall", ylabel=f"precision at {overlap} 0.5", xlim=(0, 1), ylim=(0, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(lines, list(map(literal, names)), title=measure, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_title(literal(title))
    save(figure, path)
