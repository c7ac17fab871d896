import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from support import toy
from tkdnn_ros import Detector, Options, TkdnnError
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu


@pytest.fixture
def detector(toy_model):
    with Detector(toy_model, backend="cpu", max_batch=2) as detector:
        yield detector


def test_pictures_of_any_size_and_number_each_get_their_own_boxes(detector):
    sizes = [(320, 240), (64, 640), (1920, 1080), (400, 400), (80, 80)]
    pictures = [toy.picture(("green", at, 7 - at), width=w, height=h) for at, (w, h) in enumerate(sizes)]
    for at, (size, found) in enumerate(zip(sizes, detector.detect(pictures), strict=True)):
        assert (found.class_name, found.class_id.tolist()) == (["green"], [1])
        np.testing.assert_allclose(found.xyxy, [toy.box(at, 7 - at, *size)], atol=0.01)


def test_a_cropped_view_is_read_as_the_picture_it_shows(detector):
    wide = np.hstack([toy.picture(("red", 0, 0)), toy.picture(("blue", 2, 3))])
    assert detector.detect([wide[:, 320:]])[0].xyxy.tolist() == [toy.box(2, 3)]


def test_nothing_seen_is_an_empty_result(detector):
    (found,) = detector.detect([toy.picture()])
    assert (found.xyxy.shape, found.class_name, found.to_json()) == ((0, 4), [], [])
    assert detector.detect([]) == []


def test_detections_can_be_filtered(detector):
    (found,) = detector.detect([toy.picture(("red", 0, 0), ("blue", 1, 1))])
    assert found[found.class_id == 2].xyxy.tolist() == [toy.box(1, 1)]
    assert [one.class_name for one in found] == [["red"], ["blue"]]


def test_an_update_applies_whole_or_not_at_all(detector):
    picture = toy.picture(("red", 0, 0), ("blue", 1, 1))
    detector.update(classes=["blue"])
    with pytest.raises(TkdnnError, match=r"no class 'gren'\. Did you mean 'green'"):
        detector.update(threshold=1, classes="gren")
    with pytest.raises(TkdnnError, match="precision cannot change"):
        detector.update(precision="fp32")
    assert detector.detect([picture])[0].class_name == ["blue"]
    assert detector.options.threshold == 0.3


@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_a_stream_reads_as_many_batches_ahead_as_it_is_asked_to(detector, ahead):
    pictures = []

    def picture_of(column):
        pictures.append(toy.picture(("red", column, 0)))
        return pictures[-1]

    results = [(len(pictures), n, found.xyxy.tolist()) for n, found in detector.stream(range(7), picture_of, ahead)]
    assert results == [(min(7, 2 * (n // 2 + 1 + ahead)), n, [toy.box(n, 0)]) for n in range(7)]


def test_a_stream_cannot_lag_behind(detector):
    with pytest.raises(TkdnnError, match="ahead cannot be -1"):
        next(detector.stream([toy.picture()], np.copy, ahead=-1))


@pytest.mark.parametrize("ahead", [1, 2])
def test_a_stream_keeps_the_results_that_came_before_a_bad_input(detector, ahead):
    def columns():
        yield from range(5)
        raise TkdnnError("unreadable")

    results = []
    with pytest.raises(TkdnnError, match="unreadable"):
        results.extend(detector.stream(columns(), lambda column: toy.picture(("red", column, 0)), ahead))
    assert [(column, found.xyxy.tolist()) for column, found in results] == [(n, [toy.box(n, 0)]) for n in range(5)]


@pytest.mark.parametrize(
    ("pictures", "message"),
    [(toy.picture(), "a list of images"), ([None], "not NoneType"), ([np.zeros((9, 9, 3))], "float64")],
)
def test_what_is_no_list_of_pictures_is_refused(detector, pictures, message):
    with pytest.raises(TkdnnError, match=message):
        detector.detect(pictures)


def test_a_closed_detector_says_so(detector):
    detector.close()
    with pytest.raises(TkdnnError, match="closed"):
        detector.detect([toy.picture()])


@pytest.mark.skipif(has_nvidia_gpu(), reason="needs a machine with no NVIDIA GPU")
def test_without_a_gpu_auto_says_that_it_takes_the_cpu_and_tensorrt_is_refused(toy_model, caplog):
    caplog.set_level(logging.INFO, "tkdnn_ros")
    with Detector(toy_model) as detector:
        assert (detector.identity["backend"], detector.identity["precision"]) == ("cpu", "fp32")
    assert "no NVIDIA GPU" in caplog.text and "fp16 as FP32" in caplog.text
    for options in ({"backend": "tensorrt"}, {"dla_core": 0}):
        with pytest.raises(TkdnnError, match=next(iter(options))):
            Detector(toy_model, **options)


def test_onnxruntime_starts_no_telemetry_session(toy_model, tmp_path, monkeypatch):
    """Where it has telemetry, it keeps a session file in the temporary folder."""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = "import sys, tkdnn_ros; tkdnn_ros.Detector(sys.argv[1], backend='cpu')"
    subprocess.run([sys.executable, "-c", program, toy_model], check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("source", ["items", "picture_of", "picture"])
@pytest.mark.parametrize("ahead", [0, 2])
def test_stream_yields_each_good_result_before_an_error_whoever_raises_it(toy_model, source, ahead):
    def items():
        yield from range(5)
        yield 1 // (source != "items") + 4

    def picture_of(index):
        return toy.picture(("red", index, 0)) if index < 5 else {"picture": None}[source]

    seen = []
    with Detector(toy_model, backend="cpu", max_batch=2) as detector:
        results = detector.stream(items(), picture_of, ahead)
        with pytest.raises({"items": ZeroDivisionError, "picture_of": KeyError, "picture": TkdnnError}[source]):
            seen.extend((index, found.xyxy.tolist()) for index, found in results)
    assert seen == [(index, [toy.box(index, 0)]) for index in range(5)]


def test_threads_that_share_a_detector_each_get_their_own_boxes(detector):
    def boxes_seen(column):
        picture = toy.picture(("red", column, 1))
        return {tuple(found.xyxy.round().ravel()) for _ in range(50) for found in detector.detect([picture] * 2)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(boxes_seen, range(4))) == [{tuple(toy.box(column, 1))} for column in range(4)]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def test_closing_while_other_threads_detect_gives_them_our_own_error(toy_model, gpu_options, backend):
    detector, has_run = Detector(toy_model, **{**gpu_options, "backend": backend}), threading.Barrier(4)

    def work():
        has_run.wait()
        while True:
            assert len(detector.detect([toy.picture(("red", 1, 1))] * 50)[-1]) == 1

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(work) for _ in range(3)]
        has_run.wait()
        time.sleep(0.05)
        detector.close()
    assert all(isinstance(job.exception(), TkdnnError) for job in jobs)


def test_options_can_be_given_as_an_object_and_beat_the_model_file_only_where_they_were_set(toy_model, tmp_path):
    (path := tmp_path / "toy.yaml").write_text(f"version: 1\nfiles: {{cfg: {toy_model}}}\ndefaults: {{threshold: 0.7}}")
    for given, threshold in (({}, 0.7), ({"threshold": 0.3}, 0.3)):
        with Detector(Options(str(path), backend="cpu", **given), max_batch=2) as detector:
            assert (detector.options.threshold, detector.options.max_batch) == (threshold, 2)
            assert Detector(detector.options).options == detector.options
    with pytest.raises(TkdnnError, match="threshold cannot be 7"):
        Detector(Options(str(path), threshold=7))


def test_indexing_carries_an_optional_column_along_and_json_shows_it_only_where_it_is_there(toy_model):
    with Detector(toy_model, backend="cpu") as detector:
        (found,) = detector.detect([toy.picture(("red", 0, 0), ("red", 4, 4), ("red", 6, 6))])
    assert found[1:].track_id is None and "track_id" not in found.to_json()[0]
    tracked = replace(found, track_id=np.array([7, -1, 9]))
    assert [box["track_id"] for box in tracked[[2, 1]].to_json()] == [9, None]
