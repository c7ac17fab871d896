"""The names at the package's root, and the examples in their docstrings."""

import ast
import inspect
import json
import os
import subprocess
import sys
import textwrap
import threading
from collections import Counter
from pathlib import Path

import cv2
import pytest

import tkdnn_ros
from support import deep_toy
from tkdnn_ros import Detections, Detector, Frame
from tkdnn_ros.bags.reader import Window
from tkdnn_ros.tools.verify.matrix import Request, verify

METHODS = ("detect", "submit", "stream", "pinned_buffer", "jpeg_decoder", "update", "labels", "close")
WITH_EXAMPLES = {
    **{name: getattr(tkdnn_ros, name) for name in ("Detector", "Detections", "Frame", "Timing", "draw")},
    **{name: getattr(tkdnn_ros, name) for name in ("Options", "SourceFrame", "read_frames", "read_image")},
    **{name: getattr(tkdnn_ros, name) for name in tkdnn_ros.__all__ if name.endswith("Error")},
    **{name: getattr(Detector, name) for name in METHODS},
    "class_name": Detections.class_name,
    "to_json": Detections.to_json,
    "from_buffer": Frame.from_buffer,
    "Window": Window,
    "verify": verify,
}


def test_the_root_offers_the_everyday_names_and_loads_none_unasked():
    assert [getattr(tkdnn_ros, name).__name__ for name in tkdnn_ros.__all__] == tkdnn_ros.__all__
    assert len(tkdnn_ros.__all__) == 19 and set(tkdnn_ros.__all__) <= set(dir(tkdnn_ros))
    program = "import sys; from tkdnn_ros import TkdnnError, Options; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, toy_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    front, rear = deep_toy.pictures(2)
    for stem in ("street", "front", "rear"):
        cv2.imwrite(f"{stem}.jpg", front)
    example = textwrap.dedent(inspect.getdoc(WITH_EXAMPLES[name]).split("Example:\n")[1])
    for shown, used in (
        ('Detector("yolox_s"', 'Detector(MODEL, backend="cpu"'),
        ('{"model": "yolox_s"', '{"model": MODEL, "backend": "cpu"'),
        ('"yolox_s"', "MODEL"),
        ('"person"', '"red"'),
    ):
        example = example.replace(shown, used)
    with Detector(toy_model, backend="cpu") as detector:
        names = {each: getattr(tkdnn_ros, each) for each in tkdnn_ros.__all__}
        names |= {module.__name__: module for module in (cv2, json, sys, threading)}
        names |= {each.__name__: each for each in (Path, Request, Window, verify)}
        names |= {"front_bgr": front, "rear_bgr": rear, "first": front, "second": rear}
        exec(example, {**names, "MODEL": str(toy_model), "detector": detector, "found": detector.detect([front])[0]})


def test_each_types_name_has_one_meaning():
    names = Counter()
    for path in Path(tkdnn_ros.__file__).parent.rglob("*.py"):
        for statement in ast.parse(path.read_text()).body:
            if isinstance(statement, ast.ClassDef) and not statement.name.startswith("_"):
                names[statement.name] += 1
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def test_a_plain_detector_loads_neither_numba_nor_scipy():
    program = (
        "import sys, tkdnn_ros.pipeline.live, tkdnn_ros.tools.detect; print({'numba', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


COMMAND = "from tkdnn_ros.cli.main import main; main(['models'])"
NODE = "sys.modules['rclpy'] = None; from tkdnn_ros.node.main import main; main()"


@pytest.mark.parametrize(
    ("program", "given", "expected"),
    [
        (COMMAND, {}, "1"),
        (NODE, {}, "1"),
        (NODE, {"OPENBLAS_NUM_THREADS": "2"}, "2"),
        (NODE, {"OMP_NUM_THREADS": "2"}, "None"),
        ("from tkdnn_ros import Detector", {}, "None"),
    ],
)
def test_only_the_node_and_the_command_limit_openblas_and_do_so_before_it_loads(program, given, expected):
    watch = (
        "import os, sys\n"
        "def watch(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'numpy':\n"
        "        os.write(1, f'threads: {os.environ.get(\"OPENBLAS_NUM_THREADS\")}'.encode())\n"
        "        os._exit(0)\n"
        "sys.addaudithook(watch)\n"
    )
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", f"{watch}{program}; import numpy"]
    run = subprocess.run(command, env=environment | given, capture_output=True, text=True)
    assert run.stdout.endswith(f"threads: {expected}"), run.stderr
