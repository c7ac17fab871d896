import re
import shlex
import subprocess
import sys

import pytest

from support.cli import tkdnn
from support.data import REPOSITORY
from tkdnn_ros.cli.main import make_parser

VERBS = make_parser()._subparsers._group_actions[0].choices


@pytest.mark.parametrize("verb", VERBS)
def test_each_verbs_help_has_an_example_that_parses(verb):
    examples = re.findall(rf"^example: tkdnn ({verb}\b.*)", VERBS[verb].format_help(), re.MULTILINE)
    assert examples
    for example in examples:
        make_parser().parse_args(shlex.split(example))


def test_the_version_is_the_manifests():
    version = re.search("<version>(.*)</version>", (REPOSITORY / "package.xml").read_text())[1]
    result = tkdnn("--version")
    assert (result.returncode, result.stdout) == (0, f"tkdnn {version}\n")


def test_help_imports_nothing_heavy():
    """Every verb's module and flags are loaded for any help."""
    command = [sys.executable, "-X", "importtime", "-m", "tkdnn_ros.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and all(verb in result.stdout for verb in VERBS)
    assert not imported & {"numpy", "cv2", "onnx", "onnxruntime", "rclpy", "rich", "tensorrt", "yaml"}
