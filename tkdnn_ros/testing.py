"""For users' test suites: a recording as a regression test."""

from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.bags.results.provenance import read_provenance
from tkdnn_ros.errors import TkdnnError, printable
from tkdnn_ros.tools.compare.comparison import Comparison, compare
from tkdnn_ros.tools.compare.report import write_report
from tkdnn_ros.tools.compare.tables import headline
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.compare.verdict import failures
from tkdnn_ros.tools.replay import Job, replay

__all__ = ["assert_no_regression"]


def assert_no_regression(
    model: str | Path,
    bag: str | Path,
    baseline: str | Path,
    *,
    html: str | Path | None = None,
    allow_partial: bool = False,
    **options: Any,
) -> Comparison:
    """Replays `bag` through `model`, and raises `AssertionError` unless the boxes match those in `baseline`.

    `baseline` comes from `tkdnn replay`, and its cameras, start and duration hold here too. `options` are those of
    `Detector` and of `Tolerances`. `html` names a report, which is written whether the test passes or not. A
    damaged bag or baseline raises `TkdnnError`, unless `allow_partial` is set.

        def test_drive():
            assert_no_regression("yolo4tiny", "bags/drive", "bags/baseline", precision="fp16")
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    tolerances = Tolerances(
        **{each.name: options.pop(each.name) for each in fields(Tolerances) if each.name in options}
    )
    if not Path(baseline).expanduser().exists():
        raise TkdnnError(f"there is no baseline at {baseline}. Make it: tkdnn replay {model} {bag} -o {baseline}")
    with Bag(baseline) as opened:
        made = read_provenance(opened)
    with TemporaryDirectory(prefix="tkdnn-replay-") as folder:
        window = Window(made.start, made.duration)
        job = Job(Path(bag), Path(folder, "candidate"), list(made.cameras.values()), list(made.cameras), window)
        replay(job, {"model": model, **options})
        comparison = compare(baseline, job.output, tolerances, allow_partial=allow_partial)
        if html:
            write_report(Path(html), comparison, bag)
    if failed := failures(comparison):
        report = [f"See {html}."] if html else []
        lines = [f"Regression: {headline(comparison)}", *failed, *comparison.notes, *report]
        raise AssertionError(printable("\n".join(lines)))
    return comparison
