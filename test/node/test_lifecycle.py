"""The lifecycle, the clock, and how the process starts and ends."""

import os
import re
import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Thread
from types import SimpleNamespace

import pytest

from support import toy
from support.darknet import write_seeded
from support.ros import NodeProcess, Probe, squares_of, values_of, wait_for
from tkdnn_ros.system.files import sha256_of

pytestmark = pytest.mark.ros

ERROR = 2
PICTURE = toy.picture(("red", 1, 2))

# Runs the node with a detector that reports a fatal error for any frame 13 pixels wide.
NODE_WITH_A_FAULT = """
import sys
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import GpuError
from tkdnn_ros.node.main import main

def submit(self, slots, submit=Detector.submit_items):
    if slots[0].frame.width == 13:
        raise GpuError("the GPU failed (on purpose).")
    return submit(self, slots)

Detector.submit_items = submit
sys.exit(main())
"""


@pytest.fixture(scope="module")
def probe():
    with Probe() as probe:
        yield probe


@pytest.fixture
def other_model(tmp_path):
    cfg = toy.write_model(tmp_path, "other")
    cfg.with_suffix(".names").write_text("tomato\nlime\nplum\n")
    return cfg


@pytest.fixture
def slow_model(toy_model, tmp_path):
    """A model whose weights come from a local server that holds them back until `release` is set."""
    weights = toy_model.with_suffix(".weights")
    slow = SimpleNamespace(asked=Event(), release=Event())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            slow.asked.set()
            slow.release.wait(120)
            self.send_response(200)
            self.send_header("Content-Length", str(weights.stat().st_size))
            self.end_headers()
            self.wfile.write(weights.read_bytes())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/toy.weights"
        (tmp_path / "slow.yaml").write_text(
            "version: 1\nfamily: darknet\nlabels: [red, green, blue]\n"
            f"files: {{cfg: {toy_model}, weights: {{url: '{url}', sha256: '{sha256_of(weights)}'}}}}\n"
        )
        slow.parameters = {"model": tmp_path / "slow.yaml", "model_dir": tmp_path / "cache", "backend": "cpu"}
        yield slow
        slow.release.set()
        server.shutdown()


def class_names(message):
    return [entry.results[0].hypothesis.class_id for entry in message.detections]


def test_the_whole_lifecycle_with_a_failure_and_a_new_model(probe, toy_model, other_model):
    from lifecycle_msgs.msg import Transition
    from lifecycle_msgs.srv import ChangeState

    name = "/managed"
    with NodeProcess(name="managed", model="missing.cfg", backend="cpu", autostart=False, cameras="/a/image") as node:
        camera = probe.camera("/a/image", f"{name}/a")
        assert probe.state(name) == "unconfigured"
        assert not probe.transition("activate", name)
        assert not probe.call(ChangeState, f"{name}/change_state", transition=Transition(id=99)).success

        assert not probe.transition("configure", name) and probe.state(name) == "unconfigured"
        node.wait_for_log("Cannot configure: missing.cfg")
        assert "missing.cfg" in probe.diagnostic(f"{name}: engine", lambda status: status["level"] == ERROR)["message"]

        assert probe.set_parameter("model", str(toy_model), name).successful
        assert probe.transition("configure", name) and probe.state(name) == "inactive"
        assert camera.publisher.get_subscription_count() == 0
        assert probe.transition("activate", name)
        assert class_names(camera.detect(PICTURE)) == ["red"]

        with camera.streaming(PICTURE, 0.002):
            wait_for(lambda: len(camera.detections) > 10)
            assert probe.transition("deactivate", name)
            wait_for(lambda: camera.publisher.get_subscription_count() == 0, "the node to stop listening")
        status = probe.diagnostic(f"{name}: camera a", lambda status: status["message"] == "not listening")
        assert int(status["received"]) == sum(int(status[key]) for key in ("processed", "dropped", "rejected")) > 10
        assert probe.transition("activate", name)
        assert class_names(camera.connect().detect(PICTURE)) == ["red"]

        assert probe.transition("deactivate", name) and probe.transition("cleanup", name)
        wait_for(lambda: probe.node.count_publishers(f"{name}/a/detections") == 0, "the publishers to go")
        assert probe.set_parameter("model", str(other_model), name).successful
        assert probe.transition("configure", name) and probe.transition("activate", name)
        assert class_names(camera.connect().detect(PICTURE)) == ["tomato"]

        assert probe.transition("shutdown", name) and probe.state(name) == "finalized"
        status, seconds = node.stop(signal.SIGTERM)
    assert status == 0 and seconds < 2 and "Traceback" not in node.log


def test_cleanup_gives_the_memory_back_each_time(probe, tmp_path):
    wide = "[convolutional]\nfilters=3072\nsize=1\nactivation=leaky\n\n"  # two of these hold 36 MB of weights
    head = "[convolutional]\nfilters=8\nsize=1\nactivation=linear\n\n[yolo]"
    cfg = write_seeded(toy.CFG.replace("[yolo]", 2 * wide + head), tmp_path)
    with NodeProcess(name="heavy", autostart=False, backend="cpu", model=cfg) as node:
        unloaded = []
        for _ in range(3):
            assert probe.transition("configure", "/heavy")
            loaded = node.resident_mb()
            assert probe.transition("cleanup", "/heavy")
            unloaded.append(node.resident_mb())
            assert unloaded[-1] < loaded - 30
        assert max(unloaded) < unloaded[0] + 10


def test_it_answers_while_it_configures(probe, slow_model):
    with NodeProcess(name="slow", cameras="/b/image", **slow_model.parameters):
        assert slow_model.asked.wait(60)
        assert probe.state("/slow") == "configuring"
        assert not probe.transition("activate", "/slow")
        assert probe.set_parameter("classes", "blue", "/slow").successful
        assert probe.diagnostic("/slow: engine")["message"].startswith("configuring for")
        slow_model.release.set()
        boxes = probe.camera("/b/image", "/slow/b").detect(toy.picture(("red", 0, 0), ("blue", 1, 1)))
        assert squares_of(boxes) == [("blue", 1, 1)]


def test_a_signal_ends_it_in_the_middle_of_a_requested_configure(probe, slow_model):
    from lifecycle_msgs.msg import Transition
    from lifecycle_msgs.srv import ChangeState

    with NodeProcess(name="stuck", autostart=False, **slow_model.parameters) as node:
        client = probe.node.create_client(ChangeState, "/stuck/change_state")
        wait_for(client.service_is_ready)
        client.call_async(ChangeState.Request(transition=Transition(label="configure")))
        assert slow_model.asked.wait(60)
        assert probe.get_parameter("threshold", "/stuck") == 0.3
        status, seconds = node.stop(signal.SIGTERM)
    assert status == 0 and seconds < 2 and "Traceback" not in node.log


def test_ctrl_c_during_the_imports_gives_no_traceback(toy_model):
    with NodeProcess(name="early", model=toy_model) as node:
        maps = Path(f"/proc/{node.popen.pid}/maps")
        wait_for(lambda: "_rclpy" in maps.read_text(), "the import of rclpy")
        assert node.stop()[0] == 0
    assert "Traceback" not in node.log


def test_two_detectors_with_different_models_watch_one_camera_and_end_under_load(probe, toy_model, other_model):
    from vision_msgs.msg import Detection2DArray

    common = {"backend": "cpu", "cameras": "/c/image"}
    with (
        NodeProcess(name="first", model=toy_model, **common) as first,
        NodeProcess("-r", "__ns:=/robot", name="second", model=other_model, **common) as second,
        probe.camera("/c/image").streaming(PICTURE, 0.01),
    ):
        results = [probe.listen(Detection2DArray, f"{node}/c/detections") for node in ("/first", "/robot/second")]
        wait_for(lambda: all(results))
        assert [class_names(messages[0]) for messages in results] == [["red"], ["tomato"]]
        assert probe.diagnostic("/robot/second: engine")["model"] == "other"
        os.kill(first.popen.pid, signal.SIGINT)  # from the terminal, and then from launch
        for node, number in ((first, signal.SIGINT), (second, signal.SIGTERM)):
            status, seconds = node.stop(number)
            assert status == 0 and seconds < 2 and "Traceback" not in node.log
            assert "Camera c: " in node.log and " received, " in node.log


def test_sim_time_a_paused_clock_and_a_looping_bag_change_nothing(probe, toy_model):
    from builtin_interfaces.msg import Time
    from rosgraph_msgs.msg import Clock

    clock = probe.publisher(Clock, "/clock")
    options = {"use_sim_time": True, "max_frame_age_ms": 5000, "max_rate_hz": 1000, "cameras": "/d/image,/e/image"}
    with NodeProcess(name="sim", model=toy_model, backend="cpu", **options):
        camera, other = (probe.camera(f"/{name}/image", f"/sim/{name}").connect() for name in "de")
        for second in (100, 10):

            def has_the_time(second=second):
                clock.publish(Clock(clock=Time(sec=second)))
                return probe.diagnostics and probe.diagnostics[-1].header.stamp.sec == second

            wait_for(has_the_time, "diagnostics on sim time")
            other.connect()  # it is live now, so the next frame waits for a timeout, on a clock that stands still
            header = camera.detect(PICTURE, stamp_ns=(second - 1) * 10**9).header
            timing = wait_for(lambda header=header: [m for m in camera.timing if m.header == header])[0]
            assert float(values_of(timing.status[0])["age_ms"]) == 1000


def test_a_fatal_error_is_published_and_ends_the_process(probe, toy_model):
    with NodeProcess(name="frail", entry=("-c", NODE_WITH_A_FAULT), model=toy_model, backend="cpu") as node:
        camera = probe.camera("/image_raw", "/frail/image_raw").connect()
        probe.diagnostic("/frail: engine")
        camera.send(toy.picture(width=13))
        assert node.wait() == 1
    assert (
        "on purpose" in probe.diagnostic("/frail: engine", lambda status: status["level"] == ERROR, since=0)["message"]
    )
    received, *ended = map(int, re.search(r"(\d+) received, (\d+) processed, (\d+) dropped", node.log).groups())
    assert received == sum(ended)
    assert "[FATAL]" in node.log and "Traceback" not in node.log


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (("-p", "model:=yolo4tinny"), "yolo4tiny"),
        (("-p", "threshold:=30"), "threshold cannot be 30"),
        (("-p", "classes:=gren"), "Did you mean 'green'"),
        (("-p", "cameras:=/cam/left,/cam/right"), "both called 'cam'"),
        (("-p", "cameras:=/cam/no topic"), "is no topic name"),
        (("--params-file", "missing.yaml"), "missing.yaml"),
    ],
    ids=lambda value: value[-1] if isinstance(value, tuple) else "",
)
def test_a_node_that_cannot_start_says_why_and_exits_with_2(toy_model, arguments, phrase):
    with NodeProcess(*arguments, name="hopeless", model=toy_model, backend="cpu") as node:
        assert node.wait() == 2
    assert phrase in node.log and "Traceback" not in node.log


@pytest.mark.parametrize("package", ["vision_msgs", "onnxruntime"])
def test_a_missing_package_is_named_with_the_interpreter(toy_model, package):
    script = f"import runpy, sys; sys.modules['{package}'] = None; runpy.run_module('tkdnn_ros.node')"
    with NodeProcess(name="bare", entry=("-c", script), model=toy_model, backend="cpu") as node:
        assert node.wait() == 2
    assert package in node.log and f"under {sys.executable}" in node.log and "Traceback" not in node.log


def test_a_cold_start_says_that_it_compiles_and_a_signal_ends_it(probe, toy_model, tmp_path):
    cold = {"NUMBA_CACHE_DIR": str(tmp_path)}
    with NodeProcess(name="cold", model=toy_model, backend="cpu", locate="ground", environment=cold) as node:
        node.wait_for_log("Compiling the code for tracks and objects")
        assert probe.diagnostic("/cold: engine", lambda status: "compiling" in status["message"])["level"] == 1
        assert probe.set_parameter("threshold", 0.4, "/cold").successful
        status, seconds = node.stop(signal.SIGTERM)
    assert status == 0 and seconds < 2 and "Traceback" not in node.log and "Active." not in node.log
