"""The whole backend, with real engines."""

import json
import logging
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event, Timer
from time import perf_counter

import cv2
import numpy as np
import pytest

from support import toy, toy_onnx
from support.boxes import assert_same_boxes
from support.data import coco_images
from tkdnn_ros import Detector, Frame, TkdnnError
from tkdnn_ros.errors import CancelledError
from tkdnn_ros.models.load import load_model

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def toy_options(toy_model, gpu_options):
    options = {"model": toy_model, "precision": "fp16", "max_batch": 4, **gpu_options}
    Detector(**options).close()
    return options


def numbered(number):
    """A picture, and the box in it, that no neighbouring number shares."""
    size = {"width": 320 + 160 * (number % 5), "height": 240 + 80 * (number % 3)}
    cell = number % 8, number // 8 % 8
    return toy.picture((toy.LABELS[number % 3], *cell), **size), toy.box(*cell, **size)


def assert_numbered(number, detections):
    assert detections.class_name == [toy.LABELS[number % 3]]
    np.testing.assert_allclose(detections.xyxy, [numbered(number)[1]], atol=0.5)


@pytest.mark.parametrize("frame_memory", ["device", "mapped"])
def test_overlapping_batches_of_every_size_keep_their_frames_apart(toy_options, frame_memory):
    with Detector(**toy_options, frame_memory=frame_memory) as detector:
        started, first = [], 0
        for size in np.random.default_rng(0).integers(1, 7, 150):
            pictures = [numbered(number)[0] for number in range(first, first + size)]
            started.append(detector.submit(pictures))
            for picture in pictures:
                picture[:] = 0  # the caller may reuse its memory at once
            first += size
    results = [detections for pending in reversed(started) for detections in reversed(pending.result())]
    assert len(results) == first
    for number, detections in enumerate(reversed(results)):
        assert_numbered(number, detections)


def in_block(block, picture):
    placed = block[: picture.size].reshape(picture.shape)
    placed[:] = picture
    return placed


@pytest.mark.parametrize("frame_memory", ["device", "mapped"])
def test_pinned_memory_can_be_reused_after_its_result_and_mixed_with_other_memory(toy_options, frame_memory):
    halves = [[np.frombuffer(mmap.mmap(-1, 2 << 20), np.uint8) for _ in range(4)] for _ in range(2)]
    with Detector(**toy_options, frame_memory=frame_memory) as detector:
        for block in halves[0][:3] + halves[1]:
            detector.backend.pin(block)
        results, first, pending = [], 0, detector.submit([])
        for turn, size in enumerate(np.random.default_rng(0).integers(1, 5, 150)):
            if turn == 100:
                detector.backend.unpin(halves[1][1])
            following = detector.submit([in_block(halves[turn % 2][at], numbered(first + at)[0]) for at in range(size)])
            results += pending.result()
            pending, first = following, first + size
        results += pending.result()
    assert len(results) == first
    for number, detections in enumerate(results):
        assert_numbered(number, detections)


def test_only_frames_that_lie_in_page_locked_memory_count_as_pinned():
    from tkdnn_ros.backends.tensorrt.gpu import Gpu, Pins

    memory = np.frombuffer(mmap.mmap(-1, 1 << 20), np.uint8)
    inside, beyond = (Frame.from_buffer(memory, 1024, height, 1024, "mono8") for height in (512, 1024))
    block, pins, rival = memory[: inside.rows.size], Pins(), Pins()
    with Gpu(0).current():
        pins.pin(block)
        assert pins.hold([inside]) and not pins.hold([inside, beyond])
        rival.pin(block)  # the driver refuses memory that is locked already
        assert not rival.hold([inside])
        pins.close()
        rival.pin(block)
        assert rival.hold([inside]) and not pins.hold([inside])
        rival.close()


@pytest.mark.parametrize(("precision", "pixels", "score"), [("fp32", 0.05, 1e-4), ("fp16", 6.0, 0.03)])
def test_each_slot_of_a_batch_equals_batch_1(data, gpu_options, precision, pixels, score):
    images = [cv2.imread(str(path)) for path in coco_images()[:9]]
    cfg = data / "models" / "yolo-fastest-1.1.cfg"
    # Without NMS, no rounding can swap two boxes of nearly equal score.
    with Detector(cfg, precision=precision, max_batch=4, nms_iou=1, **gpu_options) as detector:
        alone = [detector.detect([image])[0] for image in images]
        assert sum(map(len, alone)) > 50
        for size in (2, 3, 4):
            for start in range(len(images) - size + 1):
                batch = detector.detect(images[start : start + size])
                for actual, expected in zip(batch, alone[start:], strict=False):
                    assert_same_boxes(actual, expected, pixels, score, threshold=0.3)


def test_live_options_reach_the_captured_graph(toy_options):
    picture = toy.picture(("red", 0, 0), ("green", 3, 3), ("blue", 6, 1))
    with Detector(**toy_options) as detector:
        for changes, count in [
            ({}, 3),
            ({"classes": "red,blue"}, 2),
            ({"max_detections": 1}, 1),
            ({"threshold": 1}, 0),
        ]:
            detector.update(**changes)
            assert [len(detector.detect([picture])[0]) for _ in range(3)] == [count] * 3


def test_the_stages_lie_within_the_call(toy_options, caplog):
    with Detector(**toy_options) as detector:
        start = perf_counter()
        timing = detector.detect([toy.picture()] * 3)[0].timing
        elapsed_ms = (perf_counter() - start) * 1e3
    stages = [timing.upload_ms, timing.preprocess_ms, timing.inference_ms, timing.postprocess_ms]
    assert timing.batch_size == 3 and min(stages) > 0 and sum(stages) < elapsed_ms
    assert "cannot be captured" not in caplog.text


def test_any_thread_can_use_a_detector(toy_options):
    with Detector(**toy_options) as detector, ThreadPoolExecutor(3) as pool:
        for number, (detections,) in enumerate(pool.map(lambda n: detector.detect([numbered(n)[0]]), range(60))):
            assert_numbered(number, detections)


def test_a_program_that_never_closes_its_detector_ends_cleanly(toy_options):
    program = (
        "import json, sys, numpy, tkdnn_ros; detector = tkdnn_ros.Detector(**json.loads(sys.argv[1])); "
        "detector.submit([numpy.zeros((9, 9), 'u1')])"
    )
    run = subprocess.run([sys.executable, "-c", program, json.dumps(toy_options, default=str)], capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")


def test_a_larger_cached_engine_serves_and_a_missing_one_is_explained(toy_options):
    with Detector(**{**toy_options, "max_batch": 2}, allow_build=False) as detector:
        assert_numbered(5, detector.detect([numbered(4)[0], numbered(5)[0]])[1])
    with pytest.raises(TkdnnError, match="optimization_level is 0, not 1"):
        Detector(**{**toy_options, "optimization_level": 1}, allow_build=False)


def test_a_plan_that_tensorrt_refuses_is_rebuilt(toy_options, tmp_path, caplog):
    from tkdnn_ros.backends.tensorrt.cache import BuiltEngine, EngineCache

    with Detector(**toy_options) as detector:
        key = replace(detector.backend.runner.entry.key, max_batch=1)
    EngineCache([tmp_path], "toy", key, bytes).obtain(lambda: BuiltEngine(b"foreign" * 99), True, Event())
    caplog.set_level(logging.INFO, "tkdnn_ros")
    with Detector(**{**toy_options, "max_batch": 1, "engine_dir": tmp_path}) as detector:
        assert_numbered(9, detector.detect([numbered(9)[0]])[0])
    assert "is refused by TensorRT" in caplog.text


def test_a_cancelled_build_leaves_no_engine(toy_options, tmp_path):
    cancel = Event()
    Timer(0.5, cancel.set).start()
    with pytest.raises(CancelledError):
        Detector.from_model(*load_model({**toy_options, "engine_dir": tmp_path}), cancel)
    assert not list(tmp_path.glob("*.engine"))


def test_the_builders_error_comes_back_from_its_process():
    from tkdnn_ros.backends.tensorrt.builder import BuildSettings, build_in_child

    with pytest.raises(TkdnnError, match=r"net: TensorRT .* cannot read the graph"):
        build_in_child("net", lambda: b"no graph", BuildSettings("fp32"), 0, Event())


@pytest.mark.parametrize(("option", "message"), [("dla_core", "DLA cores on"), ("device", "GPUs here are numbered")])
def test_hardware_that_is_not_there_is_refused(toy_options, option, message):
    with pytest.raises(TkdnnError, match=message):
        Detector(**toy_options, **{option: {"dla_core": 7, "device": 63}[option]})


def test_a_thread_that_waits_for_a_result_does_not_keep_another_from_submitting(toy_options, monkeypatch):
    with Detector(**toy_options) as detector, ThreadPoolExecutor(1) as pool:
        waiter, is_waiting, has_submitted = detector.backend._waiter, Event(), Event()

        def slow_wait(*arguments, wait=waiter.wait):
            is_waiting.set()
            assert has_submitted.wait(20)
            wait(*arguments)

        monkeypatch.setattr(waiter, "wait", slow_wait)
        first = pool.submit(detector.submit([numbered(1)[0]]).result)
        is_waiting.wait(20)
        second = detector.submit([numbered(2)[0]])
        has_submitted.set()
        assert_numbered(2, second.result()[0])
        assert_numbered(1, first.result()[0])


def test_a_backend_that_cannot_be_made_gives_its_memory_back(toy_options):
    from tkdnn_ros.backends.tensorrt.gpu import Gpu

    model, options = load_model(toy_options)
    level = replace(model.head.levels[0], boxes=replace(model.head.levels[0].boxes, offset=10**6))
    with Gpu(0).current(), pytest.raises(TkdnnError, match="too small for its head") as failure:
        Detector.from_model(replace(model, head=replace(model.head, levels=(level,))), options)
    backend = next(entry.locals["self"] for entry in failure.traceback if "runner" in entry.locals)
    assert backend.runner._engine is None and not backend.runner._memory._allocations


def test_a_missing_nvcc_is_named_before_any_engine_is_built(toy_options, tmp_path, monkeypatch):
    monkeypatch.setattr("tkdnn_ros.backends.tensorrt.kernels.find_nvcc", lambda: None)
    with pytest.raises(TkdnnError, match="nvcc is not on PATH"):
        Detector(**{**toy_options, "engine_dir": tmp_path})
    assert not list(tmp_path.iterdir())


def test_fp16_does_not_round_boxes_that_the_graph_has_decoded(gpu_options, tmp_path, monkeypatch):
    shifted = toy_onnx.CXCYWH + 0.013  # FP16 holds 60.013 as 60

    def outputs(graph, maps):
        return {"out": toy_onnx._with_objectness(graph, maps, shifted)}

    monkeypatch.setitem(toy_onnx.LAYOUTS, "shifted", toy_onnx.Layout("yolov5", outputs, letterbox=True))
    options = {"model": toy_onnx.write_export(tmp_path, "shifted"), "family": "yolov5", "model_dir": tmp_path}
    picture = toy_onnx.scene("shifted", ("red", 6, 3))[0]
    with Detector(**options, **gpu_options) as half, Detector(**options, backend="cpu") as exact:
        assert_same_boxes(half.detect([picture])[0], exact.detect([picture])[0], pixels=0.001)


def test_without_a_capture_as_on_a_dla_each_batch_is_enqueued(toy_options, monkeypatch, caplog):
    from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner

    monkeypatch.setattr(TensorRtRunner, "can_capture", False)
    with Detector(**toy_options) as detector:
        assert not any(graph.captured for each in detector.backend._graph_sets for graph in each.graphs.values())
        for number in range(4):
            assert_numbered(number, detector.detect([numbered(9)[0], numbered(number)[0]])[1])
    assert "cannot be captured" not in caplog.text


def test_a_detector_goes_on_when_one_that_it_shares_with_is_closed(toy_options):
    with Detector(**toy_options) as first:
        second = Detector(**toy_options)
        assert second.backend.runner._engine is first.backend.runner._engine
        assert_numbered(1, first.detect([numbered(1)[0]])[0])
    del first
    with second:
        assert_numbered(2, second.detect([numbered(2)[0]])[0])
