"""For users' test suites: a recording as a regression test."""

from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tkdnn_ros.bags.reader import Bag, Window
from tkdnn_ros.bags.results_reader import ResultsReader
from tkdnn_ros.bags.results_writer import Provenance
from tkdnn_ros.errors import TkdnnError, printable
from tkdnn_ros.options import PipelineOptions, declared, split_name
from tkdnn_ros.system.yaml_files import read_known_parameters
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
    """Replays a recording through a model, and fails unless the results match those of a baseline.

    Args:
        model: A model's name or file.
        bag: The recording.
        baseline: An output of `tkdnn replay`. Its cameras, start and duration hold here too.
        params_file: The robot's parameter file. Without it, the baseline's `track`, `locate` and their options hold.
        node: The node whose parameters are taken from that file. It is the baseline's by default.
        html: A report, which is written whether the test passes or not.
        allow_partial: Takes a damaged recording or baseline.
        **options: The node's options, which beat the file's, and the fields of `Tolerances`.

    Returns:
        The comparison, which has passed.

    Raises:
        AssertionError: The results differ. It has a line for each regression.
        TkdnnError: A bag is missing or damaged, or an option is wrong.

    Example:
        def test_drive():
            assert_no_regression("yolox_s", "bags/drive", "bags/baseline", precision="fp16")
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    limits = {each.name: options.pop(each.name) for each in fields(Tolerances) if each.name in options}
    tolerances = Tolerances(**limits)
    if not Path(baseline).expanduser().exists():
        raise TkdnnError(f"there is no baseline at {baseline}. Make it: tkdnn replay {model} {bag} -o {baseline}")
    with Bag(baseline) as opened:
        results = ResultsReader(opened)
    made = results.provenance
    node = node or results.node
    parameters = _parameters(made, params_file, node)
    with TemporaryDirectory(prefix="tkdnn-replay-") as folder:
        job = Job(
            Path(bag),
            Path(folder, "candidate"),
            cameras=list(made.cameras.values()),
            camera_names=list(made.cameras),
            window=Window(made.start, made.duration),
            node=node,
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


def _parameters(made: Provenance, params_file: str | Path | None, node: str) -> dict[str, Any]:
    """The candidate's. It takes the baseline's `track` and `locate`, without which it would lack ids and objects."""
    recorded = made.options.items()
    if not params_file:
        return {name: value for name, value in recorded if split_name(name)[1] in declared(PipelineOptions)}
    inherited = {name: value for name, value in recorded if name in ("track", "locate")}
    return inherited | read_known_parameters(Path(params_file).expanduser(), node)
