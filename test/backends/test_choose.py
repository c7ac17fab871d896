import grp
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.boards import ORIN_NANO, write_board
from tkdnn_ros.backends.choose import backend_name
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import Options
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu

pytestmark = pytest.mark.skipif(has_nvidia_gpu(), reason="needs a machine where CUDA finds no GPU")

CONTAINER = {"proc/sys/kernel/osrelease": "5.15.148-tegra\n", ".dockerenv": ""}


@pytest.fixture(autouse=True)
def _no_gpu_is_hidden(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_pc_takes_the_cpu(tmp_path):
    assert backend_name(Options(), write_board(tmp_path, {"proc/sys/kernel/osrelease": "6.8.0-generic\n"})) == "cpu"


@pytest.mark.parametrize("backend", ["auto", "tensorrt"])
@pytest.mark.parametrize(
    ("files", "message"), [(ORIN_NANO, "usermod -aG video,render"), (CONTAINER, "not given the GPU.*--runtime nvidia")]
)
def test_a_jetson_takes_the_cpu_only_when_told_to(tmp_path, backend, files, message):
    with pytest.raises(TkdnnError, match=f"this is a Jetson.*{message}"):
        backend_name(Options(backend=backend), write_board(tmp_path, files))
    assert backend_name(Options(backend="cpu"), tmp_path) == "cpu"


def test_a_hidden_gpu_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(TkdnnError, match="CUDA_VISIBLE_DEVICES hides it"):
        backend_name(Options(), write_board(tmp_path, ORIN_NANO))


def test_a_user_outside_the_devices_group_is_told_its_name():
    program = (
        "import os, pathlib, sys; from tkdnn_ros.system.jetson import why_no_gpu; "
        "os.getuid() or os.setuid(65534); print(why_no_gpu(pathlib.Path(sys.argv[1])))"  # root may open anything
    )
    with tempfile.TemporaryDirectory() as folder:
        root = write_board(Path(folder), {"dev/nvmap": ""})
        root.chmod(0o755)
        (root / "dev/nvmap").chmod(0)
        said = subprocess.check_output([sys.executable, "-c", program, folder], text=True)
    assert f"this user is not in it. Run `sudo usermod -aG {grp.getgrgid(os.getegid()).gr_name} $USER`" in said
