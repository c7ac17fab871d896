"""What each released version offered and stored keeps working. The files lie beside the test data."""

import inspect
import json
from importlib import import_module

import numpy as np
import pytest

from support import bags
from support.cli import tkdnn
from support.data import ROOT
from tkdnn_ros.cli.main import make_parser
from tkdnn_ros.options import NodeOptions, Options, declared

RELEASES = sorted(path.parent for path in ROOT.parent.glob("released/*/interface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def interface(release):
    return json.loads((release / "interface.json").read_text())


@each_release
def test_every_flag_and_parameter_is_still_there(release):
    verbs = make_parser()._subparsers._group_actions[0].choices
    for verb, flags in interface(release)["flags"].items():
        assert set(flags) <= set(verbs[verb]._option_string_actions), verb
    assert set(interface(release)["parameters"]) <= {*declared(Options), *declared(NodeOptions)}


def resolve(dotted):
    module, _, name = dotted.rpartition(".")
    owner = resolve(module) if module.rpartition(".")[2][0].isupper() else import_module(module)
    return getattr(owner, name)


@each_release
@pytest.mark.parametrize("needs_launch", [False, True], ids=["plain", "launch"])
def test_every_python_name_takes_its_arguments_in_their_order_and_needs_no_more(release, needs_launch):
    if needs_launch:
        pytest.importorskip("launch_ros")
    for dotted, arguments in interface(release)["python"].items():
        if ("launch_actions" in dotted) != needs_launch:
            continue
        thing = resolve(dotted)
        if arguments:
            now = inspect.signature(thing).parameters
            by_place = [name for name, each in now.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
            assert set(arguments) <= set(now), dotted
            assert all(name == old for name, old in zip(by_place, arguments, strict=False) if old in by_place), dotted
            assert all(each.default is not each.empty for name, each in now.items() if name not in arguments), dotted


def boxes_in(bag):
    """Each topic's rows of stamp, class and numbers, by a reader that shares no code with ours."""
    return {
        topic: [
            (
                array.header.stamp.sec,
                best.class_id,
                best.score,
                box.center.position.x,
                box.center.position.y,
                box.size_x,
            )
            for _, array in messages
            for best, box in ((each.results[0].hypothesis, each.bbox) for each in array.detections)
        ]
        for topic, messages in bags.decode_with_mcap(bag).items()
        if topic.endswith("/detections")
    }


@each_release
@pytest.mark.parametrize(("baseline", "precision"), [("baseline", "fp32"), ("baseline-int8.mcap", "int8")])
def test_the_stored_files_give_their_results(release, tmp_path, baseline, precision):
    flags = ("-o", tmp_path / "now", "--backend=cpu", f"--precision={precision}")
    assert tkdnn("replay", release / "model.yaml", release / "drive", *flags).returncode == 0
    assert tkdnn("compare", release / baseline, tmp_path / "now").returncode == 0
    if precision == "fp32":  # INT8 rounds differently from one CPU to the next
        then, now = boxes_in(release / baseline), boxes_in(tmp_path / "now")
        assert then.keys() == now.keys() and all(then.values())
        for topic, rows in then.items():
            assert [row[:2] for row in now[topic]] == [row[:2] for row in rows]
            np.testing.assert_allclose([row[2:] for row in now[topic]], [row[2:] for row in rows], atol=0.01)


@each_release
def test_the_stored_parameter_file_still_sets_its_options(release, tmp_path):
    flags = ("-o", tmp_path / "now", "--params-file", release / "params.yaml")
    assert "no effect" not in tkdnn("replay", release / "model.yaml", release / "drive", *flags).stderr
    rows = [row for rows in boxes_in(tmp_path / "now").values() for row in rows]
    assert rows and all(name in ("person", "car") and score >= 0.35 for _, name, score, *_ in rows)
