"""What the benchmark reports, and that it is consistent. How fast anything is, no test asserts."""

import json

import cv2
import pytest

from support import toy
from support.boxes import assert_same_boxes
from support.cli import assert_refused, flags, tkdnn
from support.data import coco_images
from tkdnn_ros import Detector
from tkdnn_ros.backends.interface import NmsConfig
from tkdnn_ros.tools.bench.run import BaselinePipeline

QUICK = ("--seconds", 0.1, "--frame-size", "320x240")


def test_every_combination_gets_a_row_and_the_conditions_are_stated(toy_model, tmp_path):
    cv2.imwrite(str(tmp_path / "two.png"), toy.picture(("red", 0, 0), ("blue", 4, 4)))
    lists = ("--batch", "1,3", "--input-size", "64,128x64", "--rate", 30, "--plot", tmp_path / "plot.png")
    result = tkdnn("bench", toy_model, tmp_path / "two.png", "--backend", "cpu", "--json", *lists, *QUICK)
    report = json.loads(result.stdout)

    rows = report["rows"]
    assert [(row["input_size"], row["batch"], row["flat_out"]["boxes_per_frame"]) for row in rows] == [
        ("64x64", 1, 2),
        ("64x64", 3, 2),
        ("128x64", 1, 4),
        ("128x64", 3, 4),
    ]
    for row in rows:
        latency = row["flat_out"]["latency"]
        assert (
            0 < row["flat_out"]["stages_ms"]["inference"] < latency["p50_ms"] <= latency["p99_ms"] <= latency["max_ms"]
        )
        assert row["at_rate"]["latency"]["batches"] <= 4
    assert report["conditions"]["runtime"].startswith("onnxruntime") and "320x240" in report["conditions"]["frames"]
    assert cv2.imread(str(tmp_path / "plot.png")).std() > 0


def test_the_table_needs_no_inputs(toy_model):
    result = tkdnn("bench", toy_model, "--backend", "cpu", *QUICK)
    assert result.returncode == 0, result.stderr
    assert "flat out" in result.stdout and "photographs" in result.stdout


@pytest.mark.parametrize(
    "arguments",
    [("--batch", "0"), ("--seconds", "0"), ("--frame-size", "hd"), ("--plot", "a.doc"), ("--baseline",)],
)
def test_a_bad_flag_is_refused(toy_model, arguments):
    assert_refused(tkdnn("bench", toy_model, "--backend", "cpu", *arguments), arguments[0])


@pytest.mark.gpu
def test_a_gpu_report_has_both_floors_and_the_baseline(toy_model, gpu_options):
    result = tkdnn("bench", toy_model, "--batch", 4, "--baseline", "--json", *QUICK, *flags(gpu_options))
    report = json.loads(result.stdout)
    (row,) = report["rows"]
    assert min(row["engine_ms"], row["copy_floor_ms"], row["baseline"]["fps"], row["sustained"]["fps"]) > 0
    assert report["conditions"]["optimization_level"] == "0"


@pytest.mark.gpu
def test_the_baseline_finds_the_same_boxes(data, gpu_options):
    images = [cv2.imread(str(path)) for path in coco_images()[:12]]
    with Detector(data / "models" / "yolo-fastest-1.1.cfg", max_batch=4, **gpu_options) as detector:
        usual = BaselinePipeline(
            detector.model, detector.backend.runner, NmsConfig.of(detector.model, detector.options)
        )
        ours = detector.detect(images)
        assert sum(map(len, ours)) > 12  # or two empty lists would agree
        for actual, expected in zip(usual.detect(images), ours, strict=True):
            assert_same_boxes(actual, expected, pixels=0.01, score=1e-5)
