"""For users' test suites: a recording as a regression test."""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.bags.results.provenance import Provenance
from tkdnn_ros.bags.results.reader import Results
from tkdnn_ros.errors import TkdnnError, printable
from tkdnn_ros.options import PipelineOptions, declared, split_name
from tkdnn_ros.system.params_file import read_known_parameters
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
    params_file: str | Path | None = None,
    node: str | None = None,
    html: str | Path | None = None,
    allow_partial: bool = False,
    **options: Any,
) -> Comparison:
    """Replays `bag` through `model`, and raises `AssertionError` unless the results match those in `baseline`.

    `baseline` comes from `tkdnn replay`, and its cameras, start and duration hold here too. `options` are those of
    the node and of `Tolerances`, and beat those that `params_file` gives to `node`, which is the baseline's by default.
    Without that file, the baseline's `track`, `locate` and their options hold. `html` names a report, which is written
    whether the test passes or not. A damaged bag or baseline raises `TkdnnError`, unless `allow_partial` is set.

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
        results = Results(opened)
    made, node = results.provenance, node or results.node
    if params_file:
        parameters = _recorded(made, ("track", "locate")) | read_known_parameters(Path(params_file).expanduser(), node)
    else:
        parameters = _recorded(
            made, [name for name in made.options if split_name(name)[1] in declared(PipelineOptions)]
        )
    with TemporaryDirectory(prefix="tkdnn-replay-") as folder:
        window = Window(made.start, made.duration)
        job = Job(
            Path(bag), Path(folder, "candidate"), list(made.cameras.values()), list(made.cameras), window, node=node
        )
        replay(job, {**parameters, "model": model, **options})
        comparison = compare(baseline, job.output, tolerances, allow_partial=allow_partial)
        if html:
            write_report(Path(html), comparison, bag)
    if failed := failures(comparison):
        report = [f"See {html}."] if html else []
        lines = [f"Regression: {headline(comparison)}", *failed, *comparison.notes, *report]
        raise AssertionError(printable("\n".join(lines)))
    return comparison


def _recorded(made: Provenance, names: Collection[str]) -> dict[str, Any]:
    """Some of the baseline's options. Without its `track` and `locate`, ids and objects would go unchecked."""
    return {name: value for name, value in made.options.items() if name in names}
