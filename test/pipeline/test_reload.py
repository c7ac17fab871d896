"""A swap of the detector, which must not hold up the frames that come meanwhile."""

import gc
import weakref

import cv2
import pytest

from support import toy, toy_crops
from tkdnn_ros import Detector
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.messages.cameras import Camera, CompressedImage
from tkdnn_ros.messages.results import Header
from tkdnn_ros.node.process import release_memory, settle_memory
from tkdnn_ros.pipeline.batch import Batch
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.settings import Settings

CAMERA = Camera("/usb/image_raw", "usb")
JPEG = cv2.imencode(".jpg", toy.picture(("red", 1, 2)))[1].tobytes()


def config_of(detector, **parameters):
    return Settings(parameters).resolve(detector.model, detector.options, [CAMERA])


def names_in_a_jpeg(pipeline, seconds):
    header = Header(seconds, 0, "usb")
    frame = InputFrame(CAMERA, header, CompressedImage(header, "jpeg", memoryview(JPEG)), seconds)
    batch = Batch(pipeline.submit([frame]).result(), lambda: seconds)
    pipeline.run_early_stages(batch)
    pipeline.after_boxes(batch)
    return list(batch.results[0].detections.class_name)


@pytest.fixture
def settles():
    """Lets a test freeze the heap, as an active node does."""
    yield settle_memory
    gc.unfreeze()


@pytest.mark.parametrize("has_had_jpeg", [False, True])
def test_the_new_jpeg_decoder_is_open_before_the_swap_if_the_camera_sends_jpeg(toy_model, has_had_jpeg):
    with Detector(toy_model, backend="cpu") as old, Detector(toy_model, backend="cpu") as new:
        pipeline = Pipeline(old, config_of(old))
        if has_had_jpeg:
            assert names_in_a_jpeg(pipeline, 1) == ["red"]
        swap = pipeline.prepare_swap(new, config_of(new))
        assert ("jpeg_decoder" in new.identity) == has_had_jpeg
        swap()
        old.close()
        assert names_in_a_jpeg(pipeline, 2) == ["red"]


@pytest.mark.parametrize("is_opened_ahead", [False, True])
def test_a_decoder_thread_that_a_reload_overtakes_still_gets_its_frame(toy_model, is_opened_ahead):
    with Detector(toy_model, backend="cpu") as old:
        pipeline = Pipeline(old, config_of(old))
        decode = pipeline.jpeg_decoder(CAMERA)
        if is_opened_ahead:
            pipeline.open_jpeg_decoder()
        else:
            decode(JPEG)
    assert decode(JPEG).width == 320


def test_garbage_is_freed_with_no_pass_over_what_was_there_before_the_frames(settles):
    class Cycle:
        def __init__(self):
            self.itself = self

    early = Cycle()
    settles()
    cycles = [weakref.ref(early), weakref.ref(Cycle())]
    del early
    release_memory()
    assert [cycle() is None for cycle in cycles] == [False, True]
    settles()
    assert cycles[0]() is None


@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def test_a_replaced_model_is_freed_though_the_collector_is_kept_off_it(
    toy_model, tmp_path, gpu_options, settles, backend
):
    options = {"classifier": toy_crops.write_classifier(tmp_path), "reid_model": toy_crops.write_embedder(tmp_path)}
    options |= {**gpu_options, "backend": backend, "reid_classes": "red"}
    old = Detector(toy_model, **options)
    pipeline = Pipeline(old, config_of(old, locate="ground"))
    settles()
    assert [names_in_a_jpeg(pipeline, seconds) for seconds in (1, 2)] == [["red"]] * 2
    heavy = [old, old.backend, old.model.network, *(each.model.network for each in old.second_models.values())]
    heavy = list(map(weakref.ref, heavy))
    with Detector(toy_model, **options) as new:
        pipeline.prepare_swap(new, config_of(new, locate="ground"))()
        old.close()
        del old
        assert names_in_a_jpeg(pipeline, 3) == ["red"]
        release_memory()
        assert [each() for each in heavy] == [None] * len(heavy)
