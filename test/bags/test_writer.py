import errno
import os
from threading import Event

import numpy as np
import pytest
from mcap.reader import make_reader
from rosbags.rosbag2 import Writer

from support.bags import FRONT
from tkdnn_ros.bags.results_writer import writing_bag
from tkdnn_ros.messages.topics import IMAGE
from tkdnn_ros.system.files import Staging


def test_a_disk_that_fails_while_the_bag_grows_fails_the_run_and_leaves_the_old_bag(tmp_path, monkeypatch):
    has_failed = Event()

    def fail(_):
        has_failed.set()
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    def write():
        with Staging() as staging, writing_bag(staging.add(path, guard=id)) as writer:
            writer.add_topic(FRONT, IMAGE)
            writer.write(FRONT, 1, bytes(5 << 20))
            assert has_failed.wait(60)

    monkeypatch.setattr(os, "fdatasync", fail)
    path = tmp_path / "out.mcap"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="Input/output error"):
        write()
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize("compressed", [False, True])
def test_messages_of_any_size_keep_their_order_and_bytes_though_their_memory_is_used_again(tmp_path, compressed):
    rng = np.random.default_rng(0)
    messages = [rng.integers(4, size=size, dtype=np.uint8).tobytes() for size in rng.choice([9, 1_500_000], 40)]
    memory = memoryview(bytearray(1_500_000))
    with writing_bag(tmp_path / "out.mcap", compressed) as writer:
        for number, data in enumerate(messages):
            if number in (0, 20):
                topic = f"/from_{number}"
                writer.add_topic(topic, IMAGE)
            memory[: len(data)] = data
            writer.write(topic, 1, memory[: len(data)])
    with (tmp_path / "out.mcap").open("rb") as file:
        assert [each.data for *_, each in make_reader(file).iter_messages(log_time_order=False)] == messages
    assert ((tmp_path / "out.mcap").stat().st_size < sum(map(len, messages)) / 2) == compressed


@pytest.mark.parametrize("later", [0, 100])
def test_a_large_message_that_cannot_be_written_fails_the_run(tmp_path, monkeypatch, later):
    def write_small_ones(writer, connection, time_ns, data, write=Writer.write):
        if len(data) > 9:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(writer, connection, time_ns, data)

    def write():
        with Staging() as staging, writing_bag(staging.add(tmp_path / "out.mcap")) as writer:
            writer.add_topic(FRONT, IMAGE)
            for size in [5 << 20] + [9] * later:
                writer.write(FRONT, 1, bytes(size))

    monkeypatch.setattr(Writer, "write", write_small_ones)
    with pytest.raises(OSError, match="No space left"):
        write()
    assert not list(tmp_path.iterdir())
