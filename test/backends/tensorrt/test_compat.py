import importlib.util
import subprocess
import sys

import pytest

PROGRAM = """
from tkdnn_ros.backends.tensorrt import compat

trt = compat.import_tensorrt()
for _ in range(2):
    print(trt.get_plugin_registry().get_plugin_creator("ROIAlign_TRT", "1") is not None)
    compat.load_plugins(trt)
"""


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="needs TensorRT, but no GPU")
def test_the_plugin_behind_roi_align_is_there_only_once_plugins_are_loaded():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == ["False", "True"]
