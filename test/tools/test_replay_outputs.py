"""Nothing of a user's is destroyed, and damage travels with the result."""

import json
import os
import resource
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from support import bags
from support.cli import assert_refused, tkdnn, tkdnn_process
from support.video import write_latin_1_video, write_video
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import Staging
from tkdnn_ros.testing import assert_no_regression
from tkdnn_ros.tools.replay import Job, replay


@pytest.fixture
def run(toy_model):
    def run(*job, progress=lambda *_: None, **flags):
        return replay(Job(*job, **flags), {"model": toy_model, "backend": "cpu"}, progress)

    return run


@pytest.fixture
def drive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return bags.write_bag(tmp_path / "drive", bags.toy_drive(range(20)))


def contents(folder):
    return {entry: entry.is_file() and entry.read_bytes() for entry in folder.rglob("*")}


def test_overwrite_refuses_all_but_one_whole_bag_or_an_output_of_ours(run, drive, tmp_path):
    recording = drive / "drive.mcap"
    for folder in ("archive", "links"):
        (tmp_path / folder).mkdir()
    shutil.copy(recording, "archive/monday.mcap")
    shutil.copy(recording, "lone.mcap")
    shutil.copy(recording, shutil.copytree(drive, tmp_path / "grown") / "tuesday.mcap")
    (shutil.copytree(drive, tmp_path / "lacking") / "drive.mcap").unlink()
    os.link(recording, "hard.mcap")
    (tmp_path / "latest.mcap").symlink_to(recording)
    (tmp_path / "latest").symlink_to(drive)
    shutil.copy(drive / "metadata.yaml", "links")
    (tmp_path / "links/drive.mcap").symlink_to(recording)
    write_video(tmp_path / "holiday.avi", 2)
    run(drive, tmp_path / "out")
    before = contents(tmp_path)
    for source, output, reason in [
        ("drive", "archive", "no metadata.yaml"),
        ("drive", "lone.mcap", "no earlier output"),
        ("drive", "grown", "such as tuesday.mcap"),
        ("drive", "lacking", "lacks files"),
        ("drive", "out/out.mcap", "part of the bag"),
        ("drive", "latest", "being read"),
        ("drive", "hard.mcap", "being read"),
        ("latest.mcap", "drive", "being read"),
        ("links", "drive", "being read"),
        ("links/drive.mcap", "links", "being read"),
    ]:
        with pytest.raises(TkdnnError, match=reason):
            run(tmp_path / source, tmp_path / output, overwrite=True)
    with pytest.raises(TkdnnError, match="no earlier video"):
        run(drive, tmp_path / "new", video=tmp_path / "holiday.avi", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("video", ["v.mp4", "v.mkv", "v.mov", "v.avi"])
def test_overwrite_replaces_our_own_outputs(run, drive, tmp_path, video):
    for cameras in ([], [bags.FRONT]):
        run(drive, tmp_path / "out.mcap", cameras, video=tmp_path / video, overwrite=True)
    assert "/detector/rear/detections" not in bags.decode_with_mcap(tmp_path / "out.mcap")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["drive", "out.mcap", video]


def test_overwrite_keeps_a_foreign_video_whose_title_is_not_utf_8(run, drive, tmp_path):
    video = write_latin_1_video(tmp_path / "holiday.avi", 2)
    before = contents(tmp_path)
    with pytest.raises(TkdnnError, match="no earlier video"):
        run(drive, tmp_path / "out", video=video, overwrite=True)
    assert contents(tmp_path) == before


def test_what_is_put_into_the_output_during_the_run_stays_and_so_does_the_old_video(run, drive, tmp_path):
    flags = {"video": tmp_path / "v.avi", "overwrite": True}
    run(drive, tmp_path / "out", **flags)
    before = contents(tmp_path) | {tmp_path / "out/precious.mcap": b""}
    with pytest.raises(TkdnnError, match=r"precious\.mcap"):
        run(
            drive, tmp_path / "out", [bags.FRONT], progress=lambda *_: (tmp_path / "out/precious.mcap").touch(), **flags
        )
    assert contents(tmp_path) == before


def test_where_the_second_output_cannot_take_its_place_the_first_is_put_back(tmp_path):
    def write():
        with Staging() as staging:
            staging.add(tmp_path / "first", guard=id).write_text("new")
            staging.add(tmp_path / "second").write_text("new")
            (tmp_path / "second").write_text("someone else's")

    (tmp_path / "first").write_text("old")
    with pytest.raises(TkdnnError, match="exists already"):
        write()
    assert contents(tmp_path) == {tmp_path / "first": b"old", tmp_path / "second": b"someone else's"}


@pytest.mark.parametrize(
    "limit", [(resource.RLIMIT_FSIZE, 150_000), (resource.RLIMIT_NOFILE, 24)], ids=["disk", "files"]
)
def test_a_run_that_hits_a_limit_leaves_the_old_outputs_and_nothing_else(toy_model, tmp_path, limit):
    noise = np.random.default_rng(0).integers(0, 256, (30, 120, 160, 3), np.uint8)
    entries = ((bags.FRONT, at, bags.image_message(bags.FRONT, each, at)) for at, each in enumerate(noise))
    flags = ("-o", tmp_path / "out", "--video", tmp_path / "v.mp4", "--overwrite", "--backend=cpu")
    command = ("replay", toy_model, bags.write_bag(tmp_path / "drive", entries), *flags)
    assert tkdnn(*command).returncode == 0
    before = contents(tmp_path)
    assert_refused(tkdnn_process(*command, preexec_fn=lambda: resource.setrlimit(limit[0], (limit[1], limit[1]))))
    assert contents(tmp_path) == before


def cut(file):
    os.truncate(file, file.stat().st_size * 2 // 3)


@pytest.mark.parametrize("output", ["part", "part.mcap"])
def test_a_replay_of_a_damaged_recording_is_refused_on_either_side_unless_that_is_allowed(toy_model, drive, output):
    tkdnn("replay", toy_model, drive, "-o", "whole", "--backend=cpu")
    cut(drive / "drive.mcap")
    assert "PARTIAL" in tkdnn("replay", toy_model, drive, "-o", output, "--backend=cpu", "--with-images").stdout
    tkdnn("replay", toy_model, output, "-o", "again", "--backend=cpu")
    for sides in ((output, "whole"), ("whole", output), ("again", "whole")):
        assert_refused(tkdnn("compare", *sides), "drive.mcap is cut off", "--allow-partial")
    allowed = tkdnn("compare", output, "whole", "--allow-partial", "--json", "--junit=junit.xml", "--html=report.html")
    assert allowed.returncode == 0 and json.loads(allowed.stdout)["partial"]
    assert "cut off" in ElementTree.parse("junit.xml").find("testcase/skipped").get("message")
    assert "The reference is partial" in (drive.parent / "report.html").read_text()
    with pytest.raises(TkdnnError, match="is partial"):
        assert_no_regression(toy_model, drive, output, backend="cpu")
    assert assert_no_regression(toy_model, drive, output, backend="cpu", allow_partial=True).candidate.damage


def test_a_result_that_was_damaged_later_is_refused(run, drive, tmp_path):
    run(drive, tmp_path / "out", with_images=True)
    cut(shutil.copytree(tmp_path / "out", tmp_path / "copy") / "out.mcap")
    assert_refused(tkdnn("compare", "copy", "out"), "the reference copy is partial")
