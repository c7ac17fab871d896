import json
import tracemalloc

import cv2
import numpy as np
import pytest

from support import deep_toy, toy
from support.bags import toy_drive, write_bag
from support.cli import assert_refused, flags, tkdnn
from support.data import reference_ap
from support.toy_crops import write_classifier
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.load import load_model
from tkdnn_ros.system.files import photographs_dir
from tkdnn_ros.tools.calibrate import DEFAULT_GOAL
from tkdnn_ros.tools.calibrate.workflow import calibrate
from tkdnn_ros.tools.random_weights import with_random_weights


def write_images(folder, images):
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(images):
        cv2.imwrite(str(folder / f"{number:03}.png"), image)
    return folder


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), deep_toy.pictures(12))


def test_only_the_sensitive_layer_stays_in_float_and_the_file_works(images, tmp_path):
    cfg = deep_toy.write_model(tmp_path, loudness=1000)
    output = tmp_path / "new" / "scales.json"
    report = json.loads(tkdnn("calibrate", cfg, images, "-o", output, "--json").stdout)
    assert report["float_layers"] == [deep_toy.SENSITIVE]
    assert report["loss_before"] == 1 and report["loss"] < 0.001
    assert (report["calibration_frames"], report["held_aside_frames"]) == (8, 4)
    # For each pixel: 12, 12 and 9 products in the three layers, and 24 in the head.
    assert report["int8_share"] == pytest.approx((12 + 9 + 24) / (12 + 12 + 9 + 24), abs=1e-4)
    found = tkdnn("detect", cfg, images / "000.png", "--precision=int8", "--calibration", output, "--backend=cpu")
    assert "3 found" in found.stdout


@pytest.mark.slow
def test_max_loss_1_keeps_nothing_in_float(images, tmp_path):
    cfg = deep_toy.write_model(tmp_path, loudness=1000)
    result = tkdnn("calibrate", cfg, images, "-o", tmp_path / "scales.json", "--max-loss=1")
    assert result.returncode == 0 and "0 of the 4 layers" in result.stdout and "100.0%" in result.stdout


def test_a_bag_serves_and_every_thins_it(tmp_path):
    bag = write_bag(tmp_path / "bag", toy_drive(range(12), topics=["/front/image_raw"]))
    result = tkdnn("calibrate", deep_toy.write_model(tmp_path), bag, "-o", tmp_path / "s.json", "--every=2", "--json")
    report = json.loads(result.stdout)
    assert report["passed"] and report["calibration_frames"] + report["held_aside_frames"] == 6


def test_a_second_model_is_calibrated_on_a_detectors_boxes(images, tmp_path):
    arguments = (images, "--detector", deep_toy.write_model(tmp_path), "-o", tmp_path / "s.json", "--json")
    report = json.loads(tkdnn("calibrate", write_classifier(tmp_path), *arguments).stdout)
    assert report["calibration_frames"] + report["held_aside_frames"] == 12 * 3
    assert report["passed"] and report["class_match"] > 0.99


def test_held_aside_frames_do_not_shape_the_scales(tmp_path):
    model, options = load_model({"model": deep_toy.write_model(tmp_path)})
    images = [toy.picture(("red", 1, 1)), (toy.picture(("red", 2, 2)) * 0.9).astype("u1")]
    scales = {
        calibrate(model, options, map(Frame.from_array, order), DEFAULT_GOAL).calibration.scales["images"]
        for order in (images, images[::-1])
    }
    assert sorted(127 * scale for scale in scales) == pytest.approx([0.9, 1.0], abs=0.04)


def test_memory_does_not_grow_with_the_frames(tmp_path):
    model, options = load_model({"model": deep_toy.write_model(tmp_path)})

    def peak(count):
        frames = (Frame.from_array(toy.picture(("red", number % 8, 0))) for number in range(count))
        tracemalloc.start()
        try:
            calibrate(model, options, frames, DEFAULT_GOAL)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) * 1.1 > peak(600)


@pytest.mark.slow
def test_a_loss_that_cannot_be_met_writes_nothing(tmp_path):
    cfg = tmp_path / "net.cfg"
    output = tmp_path / "scales.json"
    cfg.write_text(deep_toy.write_model(tmp_path).read_text())
    given = with_random_weights({"model": cfg, "model_dir": tmp_path})
    options = flags({"weights": given["weights"], "labels": given["labels"], "threshold": 0.001, "max_loss": 1e-9})
    result = tkdnn("calibrate", cfg, photographs_dir(), "-o", output, *options)
    assert result.returncode == 1 and "nothing was written" in result.stderr and not output.exists()


def test_bad_input_is_refused(toy_model, images, tmp_path):
    cfg = deep_toy.write_model(tmp_path)
    output = tmp_path / "scales.json"
    black = write_images(tmp_path / "black", [toy.picture()] * 3)
    assert_refused(tkdnn("calibrate", cfg, black, "-o", output), "finds nothing", "--threshold")
    assert_refused(tkdnn("calibrate", cfg, images / "000.png", "-o", output), "at least 2 frames")
    assert_refused(tkdnn("calibrate", toy_model, images, "-o", output), "Use fp16")
    assert_refused(tkdnn("calibrate", cfg, images, "-o", output, "--max-loss=nan"), "--max-loss")
    assert not output.exists()


def test_another_kind_of_file_is_never_overwritten(images, tmp_path):
    cfg = deep_toy.write_model(tmp_path)
    before = cfg.read_bytes()
    assert_refused(tkdnn("calibrate", cfg, images, "-o", cfg), "is no calibration file")
    assert cfg.read_bytes() == before


def assert_int8_keeps_its_ap(data, folder, options):
    cfg = data / "models" / "yolo-fastest-1.1.cfg"
    scales = folder / "scales.json"
    report = json.loads(
        tkdnn("calibrate", cfg, data / "video" / "vtest.avi", "--every=8", "-o", scales, "--json").stdout
    )
    coco = (data / "coco" / "images", data / "coco" / "instances.json")
    scored = tkdnn("eval", cfg, *coco, "--precision=int8", "--calibration", scales, "--json", *flags(options))
    assert report["int8_share"] >= 0.7
    assert json.loads(scored.stdout)["AP"] == pytest.approx(reference_ap(cfg.stem), abs=0.015)


@pytest.mark.slow
def test_int8_keeps_its_ap_on_the_cpu(data, tmp_path):
    assert_int8_keeps_its_ap(data, tmp_path, {"backend": "cpu"})


@pytest.mark.slow
@pytest.mark.gpu
def test_int8_keeps_its_ap_through_tensorrt(data, tmp_path, gpu_options):
    assert_int8_keeps_its_ap(data, tmp_path, gpu_options)


def test_a_view_gives_the_file_of_images_that_were_cut_and_turned_beforehand(tmp_path):
    cfg = deep_toy.write_model(tmp_path)
    random = np.random.default_rng(0)
    upright = [(image * random.uniform(0.8, 0.95)).astype("u1") for image in deep_toy.pictures(6)]
    height, width = upright[0].shape[:2]
    views = [view for image in upright for view in (image, image[:, : width // 2], image[:, width // 2 :])]
    mounted = [np.pad(np.rot90(image), ((9, 0), (30, 5), (0, 0)), constant_values=255) for image in upright]

    def scales(name, images, *view):
        folder = write_images(tmp_path / name, images)
        output = tmp_path / f"{name}.json"
        assert tkdnn("calibrate", cfg, folder, "-o", output, "--max-loss=1", *view).returncode == 0
        return json.loads(output.read_text())

    crop = f"--crop=30,9,{height},{width}"
    tiles = ("--tiles=2x1", "--tile-overlap=0")
    expected = scales("cut", views)
    assert scales("mounted", mounted, "--rotate=90", crop, *tiles) == expected
    assert scales("unturned", mounted, crop, *tiles) != expected
