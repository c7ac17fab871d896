"""A benchmark as a bar chart."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tkdnn_ros.tools.bench.results import Report
from tkdnn_ros.tools.shared.charts import literal, save


def plot(report: Report, path: Path) -> None:
    rows = report.rows
    series = {
        "engine alone": ("#9aa5b1", [row.engine_fps for row in rows]),
        "tkdnn_ros, end to end": ("#1f77b4", [row.sustained.fps for row in rows]),
        "usual Python pipeline": ("#e08a1e", [row.baseline.fps for row in rows if row.baseline]),
    }
    series = {name: bars for name, bars in series.items() if bars[1]}
    figure = Figure(figsize=(9, 2 + 0.28 * len(rows) * len(series)), layout="constrained")
    axes, places, thickness = figure.subplots(), np.arange(len(rows)), 0.8 / len(series)
    for number, (name, (colour, rates)) in enumerate(series.items()):
        bars = axes.barh(places + number * thickness, rates, thickness, color=colour, label=name)
        axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set_yticks(places + 0.4 - thickness / 2, [f"{r.input_size} {r.precision}, batch {r.batch}" for r in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(f"frames a second ({report.conditions['frames'].partition(',')[0]})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncol=len(series), frameon=False)
    stated = [report.conditions.get(key) for key in ("model", "device", "runtime", "power_mode")]
    if level := report.conditions.get("optimization_level"):
        stated.append(f"optimization level {level}")
    figure.suptitle(literal(", ".join(filter(None, stated))))
    save(figure, path)
