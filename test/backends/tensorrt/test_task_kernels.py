"""The kernels for masks, keypoints, angles and maps against their numpy twins. Run them under compute-sanitizer too."""

import numpy as np
import pytest

from support import heads
from support.toy import BGR
from support.toy_tasks import write_task
from tkdnn_ros import Detector
from tkdnn_ros.backends.cpu import postprocess
from tkdnn_ros.backends.interface import BatchItem
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.view import View

pytestmark = pytest.mark.gpu


def blank(width, height):
    return Frame.from_array(np.zeros((height, width), np.uint8))


def assert_as_on_the_cpu(results, outputs, model, items):
    for actual, tensors, (frame, nms_config, view) in zip(results, outputs, items, strict=False):
        expected = postprocess(tensors, model, nms_config, frame, view)
        assert (actual.non_finite, actual.depth_is_metric) == (expected.non_finite, expected.depth_is_metric)
        for name in ("xyxy", "score", "class_id", "mask", "keypoints", "xywhr", "class_map", "depth"):
            np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)
        assert (actual.confidence is None) == (expected.confidence is None)
        if expected.confidence is not None:  # the kernel sums the softmax in one pass, which rounds differently
            np.testing.assert_allclose(actual.confidence.astype(int), expected.confidence, atol=1)
        assert actual.timing.postprocess_ms >= 0 and actual.timing.inference_ms >= 0


@pytest.mark.parametrize("make", heads.TASKS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spoilt", [False, True], ids=["finite", "non_finite"])
def test_each_slot_of_a_batch_matches_numpy(kernels, make, dtype, spoilt):
    samples = [heads.sample(make, seed, dtype) for seed in range(4)]
    model, outputs = samples[0][0], [tensors for _, tensors in samples]
    for tensors in outputs if spoilt else ():
        heads.spoil(tensors)
    items = [
        BatchItem(blank(333, 201), heads.select(model, max_detections=20)),
        BatchItem(blank(37, 90), heads.select(model, nms_iou=0.0, classes=model.labels[1:3]), View(None, 90)),
        BatchItem(blank(320, 240), heads.select(model, agnostic_nms=True, nms_iou=0.2), View((13, 7, 301, 200), 270)),
        BatchItem(blank(1, 1), heads.select(model, threshold=1.0)),
    ]
    with kernels(model, outputs) as run:
        for batch in (items[:1], items, items[::-1], items[::-1]):  # the output buffers grow, move, and are used again
            results = run(batch)[1]
            assert_as_on_the_cpu(results, outputs, model, batch)
            assert any(found.non_finite for found in results) == spoilt


@pytest.mark.parametrize("make", [heads.prototype_masks, heads.a_mask_for_each_row, heads.class_logits, heads.metres])
def test_a_frame_with_more_pixels_than_the_gpu_has_threads_matches_numpy(kernels, make):
    model, outputs = heads.sample(make)
    items = [BatchItem(blank(1920, 1080), heads.select(model, max_detections=20))]
    with kernels(model, [outputs]) as run:
        assert_as_on_the_cpu(run(items)[1], [outputs], model, items)


@pytest.mark.parametrize("make", [heads.class_logits, heads.metres])
def test_maps_that_are_kept_outlast_later_batches_and_the_backend(kernels, make):
    (model, first), (_, second) = heads.sample(make, 0), heads.sample(make, 1)
    item = BatchItem(blank(1920, 1080), heads.select(model))
    other = BatchItem(item.frame, item.nms_config, View((0, 0, 1900, 1080)))
    with kernels(model, [first, second]) as run:
        batches = [[item, other], [other, item]] * 6  # more maps than a batch's buffers lend memory for
        kept = [run(batch)[1] for batch in batches]
    for number in (0, 1):
        assert_as_on_the_cpu(kept[number], [first, second], model, batches[number])
    maps = [found.class_map if found.depth is None else found.depth for results in kept for found in results]
    for actual, expected in zip(maps, maps[:4] * 6, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert [each.base.flags.owndata for each in (maps[0], maps[-1])] == [False, True]  # lent, and then copied


@pytest.mark.parametrize("make", [heads.prototype_masks, heads.oriented_boxes, heads.keypoints])
def test_a_crowd_of_several_chunks_matches_numpy(kernels, make):
    model, outputs = heads.sample(make)
    items = [BatchItem(blank(160, 120), heads.select(model, threshold=0.001, nms_iou=0.6, max_detections=1000))]
    with kernels(model, [outputs]) as run:
        (found,) = run(items)[1]
    assert len(found) > 400
    assert_as_on_the_cpu([found], [outputs], model, items)


def test_masks_that_outgrow_their_room_are_whole_even_with_another_batch_behind_them(gpu_options, tmp_path):
    # Each of the 64 masks of so small a frame takes a whole word a row: more than an output buffer starts with.
    red, green = (np.full((16, 16, 3), BGR[name], np.uint8) for name in ("red", "green"))
    model, options = write_task(tmp_path, "segment"), {"model_dir": tmp_path, "precision": "fp32", "max_batch": 1}
    with Detector(model, **options, **gpu_options) as detector:
        first, second = detector.submit([red]), detector.submit([green])
        (of_green,), (of_red,) = second.result(), first.result()
    assert len(of_red) == len(of_green) == 64
    first_halves = np.tile([1, 0], (16, 8))
    np.testing.assert_array_equal(np.sum(of_red.mask, axis=0), first_halves)
    np.testing.assert_array_equal(np.sum(of_green.mask, axis=0), first_halves.T)
