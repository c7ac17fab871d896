"""Limits on YAML, text that could steer a terminal, and parameters that do nothing."""

import json
import re

import cv2
import pytest
import yaml

from support import bags, toy
from support.cli import assert_refused, tkdnn
from support.data import REPOSITORY
from support.ros import NodeProcess
from tkdnn_ros.errors import LimitError, TkdnnError
from tkdnn_ros.system.files import replacing
from tkdnn_ros.system.yaml_files import parse_yaml, read_known_parameters

ALIASES = "[&a0 [x,x,x,x]," + ",".join(f"&a{n} [*a{n - 1},*a{n - 1},*a{n - 1},*a{n - 1}]" for n in range(1, 30)) + "]"
EXCESSES = {
    "aliases": ALIASES,
    "a long text, many times": f"[&a {'x' * 100_000}{', *a' * 100}]",
    "deep": "[" * 500,
    "deep by aliases": "[&a0 [x]," + ",".join(f"&a{n} [*a{n - 1}]" for n in range(1, 60)) + "]",
    "itself": "&a [*a]",
}


@pytest.mark.parametrize("text", EXCESSES.values(), ids=EXCESSES)
def test_a_document_past_a_limit_is_refused(text):
    with pytest.raises(LimitError):
        parse_yaml(text, "it")


def test_ordinary_aliases_and_merges_are_read():
    text = "base: &base {a: 1, b: [2, 3]}\nmore: {<<: *base, a: 4}\nagain: [*base, *base]"
    assert parse_yaml(text, "it") == yaml.safe_load(text)


@pytest.mark.parametrize("text", [f"a: {ALIASES}", "#" * (5 << 20)], ids=["aliases", "size"])
def test_every_kind_of_yaml_file_has_the_limits(toy_model, tmp_path, text):
    drive = bags.write_bag(tmp_path / "drive", bags.toy_drive([0]))
    (file := drive / "metadata.yaml").write_text(text)
    replay = ("replay", toy_model, drive / "drive.mcap", "-o", tmp_path / "out")
    for command in (
        ("detect", toy_model, drive),
        ("detect", file, drive),
        (*replay, "--params-file", file),
        (*replay, "--labels", file),
    ):
        assert_refused(tkdnn(*command), file, "than")


def test_no_module_reads_yaml_past_the_one_loader():
    sources = (REPOSITORY / "tkdnn_ros").rglob("*.py")
    readers = [each.name for each in sources if re.search(r"yaml\.(\w*load\w*|compose|parse)\(", each.read_text())]
    assert readers == ["yaml_files.py"]


def test_no_verb_prints_a_users_control_characters(toy_model, tmp_path):
    hostile = "\x1b[2J\x07\x9b\u202e\x7fred"
    (names := tmp_path / "odd.names").write_text(f"{hostile}\ngreen\nblue")
    cv2.imwrite(str(picture := tmp_path / "\x1b[2J.png"), toy.picture(("red", 1, 1)))
    flags, drive = ("--labels", names, "--backend=cpu"), bags.write_bag(tmp_path / "drive", bags.toy_drive([0]))
    tkdnn("replay", toy_model, drive, "-o", tmp_path / "out", *flags)
    for command in (
        ("detect", toy_model, picture, *flags),
        ("detect", toy_model, picture, *flags, "--classes=pink"),
        ("detect", toy_model, f"--{hostile}", picture),
        ("compare", tmp_path / "out", tmp_path / "out"),
    ):
        result = tkdnn(*command)
        printed = result.stdout + result.stderr
        assert "u001b[2J" in printed and not set(printed) & set(hostile[0] + hostile[4:8])
    as_json = json.loads(tkdnn("detect", toy_model, picture, *flags, "--json").stdout)
    assert as_json["detections"][0]["class_name"] == hostile


def test_a_device_is_never_replaced_by_a_file(tmp_path):
    (tmp_path / "null").symlink_to("/dev/null")
    with pytest.raises(TkdnnError, match="device"), replacing(tmp_path / "null"):
        pass


def test_parameters_that_do_nothing_are_named(tmp_path, caplog):
    (path := tmp_path / "robot.yaml").write_text(
        "/**: {ros__parameters: {nms: {iou: 0.2}, front: {threshold: 0.9}, wheel_radius: 0.1, classes: red}}\n"
        "detector: {ros__parameters: {threshold: 0.5}}"
    )
    assert read_known_parameters(path, "/robot/detector") == {"classes": "red"}
    assert all(text in caplog.text for text in ("section /detector has no effect", "nms.iou", "'front.threshold'"))
    assert "wheel_radius" not in caplog.text


@pytest.mark.ros
def test_the_node_names_a_file_that_is_not_addressed_to_it_and_an_unknown_nested_name(toy_model, tmp_path):
    (path := tmp_path / "robot.yaml").write_text("detector: {ros__parameters: {threshold: 0.9}}")
    arguments = ("-r", "__ns:=/robot1", "--params-file", path, "-p", "nms.iou:=0.2")
    with NodeProcess(*arguments, model=toy_model, backend="cpu") as node:
        node.wait_for_log("Active.")
    assert "robot.yaml: nothing is addressed to /robot1/detector" in node.log and "nms.iou" in node.log
