"""What a run pays for Numba."""

import subprocess
import sys

import cv2
import pytest

from support import bags, toy

_RUN = "import sys; from tkdnn_ros.cli.main import main; print(main(sys.argv[1:]), 'numba' in sys.modules)"


@pytest.mark.parametrize("verb", ["detect", "replay"])
def test_a_run_with_no_tracks_never_imports_numba(toy_model, tmp_path, verb):
    cv2.imwrite(str(tmp_path / "red.png"), toy.picture(("red", 1, 2)))
    bag = bags.write_bag(tmp_path / "drive", bags.toy_drive(range(2)))
    inputs = [tmp_path / "red.png"] if verb == "detect" else [bag, "-o", tmp_path / "out"]
    command = [sys.executable, "-c", _RUN, verb, toy_model, *inputs, "--backend=cpu"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1] == "0 False"
