import errno
import os
from threading import Event

import pytest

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
