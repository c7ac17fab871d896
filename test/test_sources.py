import json

import cv2
import numpy as np
import pytest

from support import bags, toy
from support import video as videos
from support.cli import tkdnn
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.sources import read_frames
from tkdnn_ros.tools.detect import detect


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


def test_a_video_is_read_on_past_a_damaged_spot_and_the_loss_is_counted(tmp_path, caplog):
    path = videos.write_video(tmp_path / "drive.avi", 12)
    parts = path.read_bytes().split(b"\xff\xd8\xff")
    size = int.from_bytes(parts[5][-4:], "little")
    path.write_bytes(b"\xff\xd8\xff".join(parts[:6]) + bytes(size) + b"\xff\xd8\xff".join(parts[6:])[size - 3 :])
    items = list(read_frames([path]))
    assert [item.index for item in items] == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]
    assert all(np.abs(item.frame.to_bgr() - videos.picture(item.index).astype(int)).mean() < 1 for item in items)
    assert "1 of its 12 frames" in caplog.text


@pytest.mark.parametrize("name", ["drive.avi", "drive.mkv"])
def test_a_video_that_is_cut_off_says_so_and_a_whole_one_says_nothing(tmp_path, caplog, name):
    path = videos.write_video(tmp_path / name, 40)
    assert len(list(read_frames([path]))) == 40 and caplog.text == ""
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 10 < len(list(read_frames([path]))) < 25 and "damaged or missing" in caplog.text


def test_detect_gives_what_it_can_of_a_cut_off_video_and_then_fails(toy_model, tmp_path):
    path = videos.write_video(tmp_path / "drive.avi", 40)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    results = []
    with pytest.raises(TkdnnError, match=r"(?s)partial.*of its 40 frames"):
        results.extend(detect([path], {"model": toy_model, "backend": "cpu"}))
    assert 10 < len(results) < 25


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_a_phones_video_is_turned_as_opencv_turns_it(tmp_path, rotation):
    path = videos.write_video(tmp_path / "phone.mp4", 3, "libx264", rotation)
    first, expected = next(read_frames([path])).frame.to_bgr(), cv2.VideoCapture(str(path)).read()[1]
    assert first.shape[0] == (320 if rotation % 180 else 240) and np.abs(first - expected.astype(int)).max() <= 3


def test_what_is_left_out_of_a_folder_is_counted(tmp_path, caplog):
    save(tmp_path / "a.png"), save(tmp_path / "night/b.png"), (tmp_path / "c.heic").touch()
    assert len(list(read_frames([tmp_path]))) == 1 and "leaving out 2 files or folders, such as c.heic" in caplog.text


def test_a_list_names_pictures_as_darknet_ultralytics_and_cvat_write_them(tmp_path, monkeypatch):
    pictures = [save(tmp_path / "set" / name) for name in ("a b.png", "images/b.png", "images/c.png", "images/d.png")]
    monkeypatch.chdir(tmp_path)
    lines = [str(pictures[0]), "", ".\\images\\b.png", "data/images/c.png", "set/images/d.png "]
    (tmp_path / "set/val.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert [(tmp_path / item.source).resolve() for item in read_frames([tmp_path / "set/val.txt"])] == pictures
    pictures[1].unlink()
    with pytest.raises(TkdnnError, match=r"val\.txt:3: the list names './images/b.png'"):
        read_frames([tmp_path / "set/val.txt"])


def test_a_drawing_replaces_an_earlier_drawing_but_never_a_users_picture(toy_model, tmp_path):
    own, picture = save(tmp_path / "album/a.jpg"), save(tmp_path / "new/a.png", ("red", 1, 1))
    before = own.read_bytes()
    for _ in range(2):
        assert tkdnn("detect", toy_model, picture, "--backend=cpu", "--draw", own.parent).returncode == 0
    assert own.read_bytes() == before and sorted(each.name for each in own.parent.iterdir()) == ["a.boxes.jpg", "a.jpg"]
    assert cv2.imread(str(own.with_suffix(".boxes.jpg")))[45, 60] == pytest.approx(toy.BGR["red"], abs=9)
