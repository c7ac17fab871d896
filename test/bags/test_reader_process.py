import gc
import os
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from threading import Event

import numpy as np
import psutil
import pytest

from support import bags, toy
from support.bags import FRONT, REAR
from tkdnn_ros.bags.frames import InOrder, ReaderProcess
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.errors import BadFrameError, TkdnnError


class PinRecord:
    def __init__(self):
        self.pinned = {}

    def pin(self, memory):
        self.pinned[memory.ctypes.data] = memory

    def unpin(self, memory):
        del self.pinned[memory.ctypes.data]


def reading(bag, held=1, window=WHOLE):
    return closing(ReaderProcess(bag, list(bag.topics), window, held, keep_data=False))


def picture(topic, index):
    return toy.picture(bags.toy_square(topic, index))


@pytest.fixture
def drive(tmp_path):
    return Bag(bags.write_bag(tmp_path / "drive", bags.toy_drive(range(100))))


def test_a_frame_stays_whole_while_any_view_of_it_is_held(drive):
    with reading(drive, held=3) as reader:
        for number, (message, (_, frame)) in enumerate(reader.decoded(PinRecord())):
            assert np.array_equal(frame.to_bgr(), picture(message.topic, number // 2))
            if number == 0:
                first = frame.to_bgr()[10:]
            elif number == 1:
                second = frame.rows.data
    assert number == 199
    assert np.array_equal(first, picture(FRONT, 0)[10:]) and bytes(second) == picture(REAR, 0).tobytes()


def test_holding_more_frames_than_announced_is_an_error_and_no_hang(drive):
    with reading(drive) as reader, pytest.raises(RuntimeError, match="still held"):
        list(reader.decoded(PinRecord()))


def test_each_frame_starts_pinned_memory_and_outgrown_memory_is_unpinned(tmp_path):
    pictures = [np.full((10 + number, 64), number, np.uint8) for number in range(200)]
    entries = ((FRONT, at, bags.image_message(FRONT, each, at, encoding="mono8")) for at, each in enumerate(pictures))
    record = PinRecord()
    with reading(Bag(bags.write_bag(tmp_path / "drive", entries))) as reader:
        for expected, (_, (_, frame)) in zip(pictures, reader.decoded(record), strict=True):
            assert frame.encoding == "mono8" and np.array_equal(frame.rows, expected)
            assert record.pinned[frame.rows.ctypes.data].size >= expected.size
    assert len(record.pinned) < 30


def test_a_long_run_of_bad_frames_uses_up_no_slots(tmp_path):
    entries = list(bags.toy_drive(range(60)))
    for _, _, message in entries[:-1]:
        message.data = message.data[:30]
    with reading(Bag(bags.write_bag(tmp_path / "drive", entries))) as reader:
        *bad, (_, frame) = (decoded for _, decoded in reader.decoded(PinRecord()))
    assert [type(each) for each in bad] == [BadFrameError] * 119
    assert np.array_equal(frame.to_bgr(), picture(REAR, 59))


def test_damage_that_the_child_finds_is_reported_once_by_the_parent(drive, caplog, capfd):
    (file,) = drive.files
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with reading(drive) as reader:
        assert 80 < sum(1 for _ in reader.decoded(PinRecord())) < 100
    assert len(drive.warnings) == 1 and "cut off" in drive.warnings[0]
    assert caplog.messages == drive.warnings and capfd.readouterr() == ("", "")


def test_the_childs_error_reaches_the_caller(drive):
    drive.files[0].unlink()
    drive.files[0].mkdir()
    with reading(drive) as reader, pytest.raises(IsADirectoryError, match=r"drive\.mcap"):
        next(reader.decoded(PinRecord()))


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "lack of memory"), (signal.SIGTERM, "status -15")])
def test_a_child_that_dies_is_an_error_and_not_the_end_of_the_bag(drive, number, cause):
    others = set(psutil.Process().children())
    with reading(drive) as reader:
        (child,) = set(psutil.Process().children()) - others
        decoded = reader.decoded(PinRecord())
        next(decoded)
        child.send_signal(number)
        with pytest.raises(TkdnnError, match=cause):
            sum(1 for _ in decoded)


def test_a_relative_path_among_files_that_are_named_as_modules(drive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("numpy.py").write_text("raise SystemExit(7)")
    with reading(Bag("drive"), window=Window(0.2, 0.3)) as reader:
        assert sum(1 for _ in reader.decoded(PinRecord())) == 6


def test_stopping_early_leaves_no_process_descriptor_or_unpacked_file(tmp_path, monkeypatch):
    path = bags.write_bag(tmp_path / "drive", bags.toy_drive(range(100)), "MCAP", "FILE")
    scratch, this = tmp_path / "scratch", psutil.Process()
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.fspath(scratch))
    gc.collect()  # or what an earlier test left open could be closed meanwhile
    before = (this.children(), this.num_fds())
    with reading(Bag(path)) as reader:
        next(reader.decoded(PinRecord()))
        assert len(list(scratch.rglob("*.mcap"))) == 1
    assert (this.children(), this.num_fds()) == before and not list(scratch.iterdir())


def test_a_file_that_the_parent_has_unpacked_is_not_unpacked_again(tmp_path, monkeypatch):
    path = bags.write_bag(tmp_path / "drive", bags.toy_drive(range(5)), "MCAP", "FILE")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.fspath(scratch))
    with Bag(next(path.glob("*.zstd"))) as bag:
        (unpacked,) = scratch.rglob("*.mcap")
        with reading(bag) as reader:
            assert sum(1 for _ in reader.decoded(PinRecord())) == 10
            assert list(scratch.rglob("*.mcap")) == [unpacked]
    assert not list(scratch.iterdir())


@pytest.fixture(autouse=True)
def frequent_thread_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("threads", [1, 12])
@pytest.mark.parametrize("count", [0, 3, 8, 2001])
def test_results_leave_in_order_and_in_groups_however_long_each_takes(count, threads):
    def work(number):
        time.sleep(0.001 * (number % 7 == 0))
        return -number

    def deliver(results):
        time.sleep(0.0001 * (len(delivered) % 3 == 0))
        delivered.append(results)

    delivered = []
    InOrder((number for number in range(count)), work, deliver, 4).run(threads)
    assert delivered == [[-number for number in range(at, min(at + 4, count))] for at in range(0, count, 4)] + [[]]


def test_an_error_is_delivered_while_another_thread_waits_for_a_task():
    delivered, asking, reported = [], Event(), Event()

    def tasks():
        yield 0
        asking.set()
        delivered.append(reported.wait(30))

    def work(number):
        asking.wait(30)
        return 1 / number

    def deliver(error):
        delivered.append(type(error))
        reported.set()

    InOrder(tasks(), work, deliver, 4).run(2)
    assert delivered == [ZeroDivisionError, True]
