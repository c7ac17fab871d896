import json

import cv2
import numpy as np
import pytest

from support import bags, toy
from support.cli import tkdnn
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.sources import read_frames


def save(path, *squares):
    path.parent.mkdir(exist_ok=True)
    cv2.imwrite(str(path), toy.picture(*squares))
    return path


def test_images_folders_videos_and_bags_come_in_the_order_given(tmp_path):
    second, first = save(tmp_path / "stills/b.PNG", ("red", 0, 0)), save(tmp_path / "stills/a.png", ("blue", 1, 1))
    (tmp_path / "stills/notes.txt").touch()
    (tmp_path / "stills/._a.png").touch()
    video = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (320, 240))
    for _ in range(2):
        video.write(toy.picture())
    video.release()
    bag = bags.write_bag(tmp_path / "drive", bags.toy_drive(range(2), [bags.FRONT]))

    items = list(read_frames([tmp_path / "stills", tmp_path / "clip.avi", bag, second]))

    clip, front = tmp_path / "clip.avi", f"{bag}:{bags.FRONT}"
    expected = [(first, 0), (second, 0), (clip, 0), (clip, 1), (front, 0), (front, 1), (second, 0)]
    assert [(item.source, item.index) for item in items] == [(str(source), index) for source, index in expected]
    assert np.array_equal(items[0].frame.to_bgr(), toy.picture(("blue", 1, 1)))
    assert np.array_equal(items[5].frame.to_bgr(), toy.picture(bags.toy_square(bags.FRONT, 1)))


def test_a_folder_of_images_stays_one_with_a_stray_bag_file_in_it(tmp_path):
    image = save(tmp_path / "a.png")
    (tmp_path / "old.mcap").touch()
    assert [item.source for item in read_frames([tmp_path])] == [str(image)]


def test_a_missing_input_is_refused_before_any_is_read(tmp_path):
    with pytest.raises(TkdnnError, match=r"gone\.png: no such file"):
        read_frames([save(tmp_path / "a.png"), tmp_path / "gone.png"])


@pytest.mark.parametrize(
    ("name", "message"), [("a.jpg", "no image"), ("a.mp4", "no video"), ("a.mcap", "no bag"), ("", "no images, videos")]
)
def test_an_input_that_holds_no_frame_is_refused(tmp_path, name, message):
    if name:
        (tmp_path / name).write_text("text")
    with pytest.raises(TkdnnError, match=message):
        list(read_frames([tmp_path / name]))


def test_detect_takes_a_bag(toy_model, tmp_path):
    bag = bags.write_bag(tmp_path / "drive", bags.toy_drive(range(2)))
    flags = ("--backend", "cpu", "--json", "--cameras", bags.REAR, "--draw", tmp_path / "drawn")
    lines = [json.loads(line) for line in tkdnn("detect", toy_model, bag, *flags).stdout.splitlines()]
    assert [(line["source"], line["frame"]) for line in lines] == [(f"{bag}:{bags.REAR}", index) for index in (0, 1)]
    assert [line["detections"][0]["xyxy"] for line in lines] == [toy.box(7, 5), toy.box(6, 5)]
    assert sorted(file.name for file in (tmp_path / "drawn").iterdir()) == ["rear_000000.jpg", "rear_000001.jpg"]
