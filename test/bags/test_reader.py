import errno
import os
import shutil
import sqlite3
import struct
from contextlib import ExitStack, closing
from itertools import islice

import numpy as np
import pytest
import yaml
import zstandard

from support import bags, toy
from support.bags import EPOCH_NS, FRONT, PERIOD_NS, REAR
from tkdnn_ros.bags import storage as plain_chunks
from tkdnn_ros.bags.cameras import find_cameras
from tkdnn_ros.bags.frames import BagFrames, decode_message
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.messages.topics import IMAGE

KINDS = {
    "mcap": ("drive", "MCAP", None),
    "mcap, zstd chunks": ("drive", "MCAP", "STORAGE"),
    "mcap, zstd file": ("drive", "MCAP", "FILE"),
    "sqlite3": ("drive", "SQLITE3", None),
    "sqlite3, zstd file": ("drive", "SQLITE3", "FILE"),
    "sqlite3, zstd messages": ("drive", "SQLITE3", "MESSAGE"),
    "ros1": ("drive.bag", None, None),
    "ros1, lz4": ("drive.bag", None, "LZ4"),
    "ros1, bz2": ("drive.bag", None, "BZ2"),
}


def record(folder, kind, indices):
    name, storage, compression = KINDS[kind]
    entries = bags.toy_drive(indices, store=bags.ROS2 if storage else bags.ROS1)
    entries = ((topic, time_ns + (topic == REAR), message) for topic, time_ns, message in entries)  # ties have no order
    return bags.write_bag(folder / name, entries, storage, compression)


def only_file(path):
    return next(file for file in path.iterdir() if file.name != "metadata.yaml") if path.is_dir() else path


def read(path, window=WHOLE, in_child=False):
    """Each frame as (topic, index in the drive), once its pixels have been checked; and the warnings."""
    found = []
    with Bag(path) as bag, ExitStack() as stack:
        cameras = find_cameras(bag)
        if in_child:
            frames = stack.enter_context(closing(BagFrames(bag, cameras, window)))
            decoded = [(each.camera.topic, (each.header, each.frame)) for each in frames]
        else:  # the child's own steps, without the time that it takes to start
            decoded = [
                (each.topic, decode_message(each)) for each in bag.messages([each.topic for each in cameras], window)
            ]
        for topic, (header, frame) in (each for each in decoded if not isinstance(each[1], BadFrameError)):
            index = (header.stamp_ns - EPOCH_NS) // PERIOD_NS
            assert np.array_equal(frame.to_bgr(), toy.picture(bags.toy_square(topic, index)))
            found.append((topic, index))
        assert list(bag.messages(bag.topics, window, mapped=True)) == list(bag.messages(bag.topics, window))
    return found, bag.warnings


def both_cameras(indices):
    return [(topic, index) for index in indices for topic in (FRONT, REAR)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_bag_gives_the_same_frames_as_a_folder_and_as_a_bare_file(tmp_path, kind):
    path = record(tmp_path, kind, range(6))
    for each in {path, only_file(path)}:
        assert read(each) == (both_cameras(range(6)), [])
        assert read(each, Window(0.2, 0.3)) == (both_cameras([2, 3, 4]), [])


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_off_bag_gives_what_comes_before_the_cut(tmp_path, kind):
    count = 150 if "messages" in kind else 30  # enough to fill many of sqlite's pages
    path = record(tmp_path, kind, range(count))
    file = only_file(path)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 7 // 10])
    for each in {path, file}:
        frames, warnings = read(each)
        assert 6 <= len(frames) < 2 * count
        assert frames == both_cameras(range(count))[: len(frames)]
        assert len(warnings) == 1 and "cut off" in warnings[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tenths", [10, 7], ids=["whole", "cut off"])
def test_the_reader_process_finds_the_same_in_every_kind_of_bag(tmp_path, kind, tenths):
    path = record(tmp_path, kind, range(150 if "messages" in kind else 30))
    file = only_file(path)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * tenths // 10])
    assert read(path, in_child=True) == read(path)


def test_a_ros1_recording_that_was_never_closed(tmp_path):
    data = bytearray(record(tmp_path, "ros1", range(2)).read_bytes())
    # As the recorder leaves it: no index, and zeros for the lengths that it fills in later.
    struct.pack_into("<Q", data, data.index(b"index_pos=") + 10, 0)
    chunk_header = data.index(b"compression=none")
    struct.pack_into("<II", data, data.index(b"size=", chunk_header) + 5, 0, 0)
    (tmp_path / "drive.bag.active").write_bytes(data[: data.index(b"op=\x04") - 8])
    frames, warnings = read(tmp_path / "drive.bag.active")
    assert frames == both_cameras(range(2))
    assert "cut off" in warnings[0]


def test_messages_in_a_killed_recorders_write_ahead_log_are_read(tmp_path):
    file = only_file(record(tmp_path, "sqlite3", range(1)))
    database = sqlite3.connect(file)
    database.execute("PRAGMA journal_mode = WAL")
    for number, (_, time_ns, message) in enumerate(bags.toy_drive([1]), 1):
        row = (number, time_ns, bytes(bags.ROS2.serialize_cdr(message, message.__msgtype__)))
        database.execute("INSERT INTO messages (topic_id, timestamp, data) VALUES (?, ?, ?)", row)
    database.commit()
    left = shutil.copytree(file.parent, tmp_path / "left", ignore=shutil.ignore_patterns("*.yaml"))
    database.close()
    assert read(left)[0] == both_cameras(range(2))


@pytest.fixture
def split(tmp_path):
    """Eleven parts, so that their names do not sort as text."""
    folder = tmp_path / "split"
    folder.mkdir()
    for index in range(11):
        only_file(record(tmp_path / str(index), "mcap", [index])).rename(folder / f"split_{index}.mcap")
    metadata = yaml.safe_load((record(tmp_path, "mcap", range(11)) / "metadata.yaml").read_text())
    metadata["rosbag2_bagfile_information"]["relative_file_paths"] = [f"split_{index}.mcap" for index in range(11)]
    (folder / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return folder


def test_a_split_bag_is_read_in_order_with_or_without_its_metadata(split):
    assert read(split) == (both_cameras(range(11)), [])
    (split / "metadata.yaml").write_text("rosbag2_bagfile_information:\n  version: 9\n")
    for _ in ("cut short", "absent"):
        frames, warnings = read(split)
        assert frames == both_cameras(range(11))
        assert "metadata.yaml" in warnings[0]
        (split / "metadata.yaml").unlink(missing_ok=True)


def test_a_lost_or_ruined_part_costs_only_its_own_frames(split):
    (split / "split_3.mcap").unlink()
    (split / "split_5.mcap").write_bytes(b"")
    frames, warnings = read(split)
    assert frames == both_cameras([0, 1, 2, 4, 6, 7, 8, 9, 10])
    assert "split_3.mcap is missing" in warnings[0] and "split_5.mcap is cut off" in warnings[1]


@pytest.mark.parametrize("chunks", [False, True], ids=["rosbag2's fastwrite", "no message index"])
def test_an_mcap_without_an_index_is_read_whole_even_if_its_times_step_back(tmp_path, chunks):
    from mcap.writer import IndexType, Writer

    with (tmp_path / "drive.mcap").open("wb") as file:
        writer = Writer(file, use_chunking=chunks, index_types=IndexType.CHUNK)
        writer.start("ros2")
        channel = writer.register_channel(FRONT, "cdr", writer.register_schema(IMAGE, "ros2msg", b""))
        for _, time_ns, message in bags.toy_drive([0, 2, 1, 3], [FRONT]):
            writer.add_message(channel, time_ns, bytes(bags.ROS2.serialize_cdr(message, IMAGE)), time_ns)
        writer.finish()
    assert read(tmp_path / "drive.mcap") == ([(FRONT, index) for index in (0, 2, 1, 3)], [])


def test_a_chunk_that_fails_its_checksum_costs_only_its_own_frames(tmp_path):
    from mcap.writer import CompressionType, Writer

    path = tmp_path / "drive.mcap"
    with path.open("wb") as file:
        writer = Writer(file, chunk_size=1, compression=CompressionType.NONE)
        writer.start("ros2")
        channel = writer.register_channel(FRONT, "cdr", writer.register_schema(IMAGE, "ros2msg", b""))
        for _, time_ns, message in bags.toy_drive(range(4), [FRONT]):
            writer.add_message(channel, time_ns, bytes(bags.ROS2.serialize_cdr(message, IMAGE)), time_ns)
        writer.finish()
    assert read(path) == ([(FRONT, index) for index in range(4)], [])
    data = bytearray(path.read_bytes())
    data[len(data) * 5 // 8] ^= 1
    path.write_bytes(data)
    frames, warnings = read(path)
    assert frames == [(FRONT, 0), (FRONT, 1), (FRONT, 3)] and "damaged chunk" in warnings[0]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), MemoryError(), AttributeError("chunks")])
def test_a_fault_of_the_machine_or_of_a_library_is_an_error_and_no_damage(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    with Bag(bags.write_bag(tmp_path / "drive", bags.toy_drive(range(2)))) as bag:
        monkeypatch.setattr(os, "pread", fail)
        with pytest.raises(type(error)):
            list(bag.messages([FRONT]))
    assert bag.warnings == []


def test_where_rosbags_fails_on_a_sound_bag_every_message_is_still_read_once(tmp_path, monkeypatch):
    from rosbags.rosbag2 import Reader

    def first_three(*arguments, real=Reader.messages):
        yield from islice(real(*arguments), 3)
        raise TypeError("a later rosbags")

    with Bag(bags.write_bag(tmp_path / "drive", bags.toy_drive(range(4)), "SQLITE3")) as bag:
        whole = list(bag.messages(bag.topics))
        monkeypatch.setattr(Reader, "messages", first_three)
        assert sorted(bag.messages(bag.topics)) == sorted(whole) and len(whole) == 8
    assert bag.warnings == []


@pytest.mark.parametrize("window", [WHOLE, Window(0.1, 0.2)])
def test_a_topic_that_a_damaged_index_hides_is_damage(tmp_path, window):
    file = only_file(record(tmp_path, "mcap, zstd chunks", range(4)))
    head, name, tail = file.read_bytes().rpartition(b"\x10\0\0\0" + FRONT.encode())
    file.write_bytes(head + name.replace(b"front", b"frons") + tail)
    with Bag(file.parent) as bag:
        assert {message.topic for message in bag.messages(bag.topics, window)} == {REAR}
    assert f"0 of 4 on {FRONT}" in bag.damage[0]


def test_a_message_that_unpacks_past_the_limit_costs_only_itself(tmp_path):
    packer = zstandard.ZstdCompressor().compressobj()
    huge = b"".join(packer.compress(bytes(1 << 20)) for _ in range(257)) + packer.flush()
    file = only_file(record(tmp_path, "sqlite3", range(2)))
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE messages SET data = ? WHERE id = 3", [huge])
    assert read(file) == ([(FRONT, 0), (REAR, 0), (REAR, 1)], [])


def test_files_that_the_metadata_does_not_list_are_counted_but_are_no_damage(tmp_path):
    path = record(tmp_path, "mcap", range(2))
    shutil.copy(only_file(path), path / "other.mcap")
    bag = Bag(path)
    assert "1 files are not in its metadata.yaml" in bag.warnings[0] and bag.damage == []


@pytest.mark.parametrize("stretch", [1, 3_000_000])
def test_a_file_is_mapped_a_stretch_at_a_time_and_earlier_messages_stay_whole(tmp_path, monkeypatch, stretch):
    monkeypatch.setattr(plain_chunks, "_MAPPED_BYTES", stretch)
    entries = list(bags.toy_drive(range(40), [FRONT]))
    messages = list(Bag(bags.write_bag(tmp_path / "drive", entries)).messages([FRONT], mapped=True))
    assert [each.data for each in messages] == [bags.ROS2.serialize_cdr(entry[2], IMAGE) for entry in entries]
    assert len({id(each.data.obj) for each in messages}) > 2


def test_a_path_that_would_upset_a_database_url(tmp_path):
    path = record(tmp_path, "sqlite3", range(2)).rename(tmp_path / "run #2, 50%? é")
    assert read(path) == (both_cameras(range(2)), [])


@pytest.mark.parametrize("name", ["x.mcap", "x.db3", "x.bag", "x.db3.zstd", "x.txt"])
@pytest.mark.parametrize("content", [b"", b"not a bag" * 200], ids=["empty", "text"])
def test_what_is_no_bag_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TkdnnError, match="this is no bag"):
        Bag(tmp_path / name)


@pytest.mark.parametrize("window", [(-1, None), (float("nan"), None), (0, 0), (0, float("inf"))])
def test_a_bad_window_is_refused(window):
    with pytest.raises(TkdnnError, match="cannot be"):
        Window(*window)


def test_a_window_past_the_end_tells_the_bags_length(tmp_path):
    with pytest.raises(TkdnnError, match=r"it is 0\.3 s long"):
        read(record(tmp_path, "mcap", range(4)), Window(60), in_child=True)
