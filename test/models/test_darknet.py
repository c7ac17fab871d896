"""Darknet's cfgs and weights. First, each prediction of each published cfg, with seeded weights, against OpenCV DNN."""

import struct

import cv2
import numpy as np
import pytest

from support import data as test_data
from support import toy
from support.cli import assert_refused, tkdnn
from support.darknet import needs_opencv_darknet, opencv_predictions, our_predictions, random_input, write_seeded
from tkdnn_ros import Detector, TkdnnError
from tkdnn_ros.models.darknet import ConvolutionWeights, write_weights
from tkdnn_ros.models.load import load_model

PIXELS = 0.05
SCORE = 1e-4
FEATURES = {
    "darknet/yolov4": "mish, shortcut, SPP, scale_x_y",
    "darknet/yolov4-tiny": "route groups",
    "darknet/yolov2-tiny": "region, max-pool at stride 1",
    "darknet/yolov7-tiny": "new_coords",
    "darknet/enet-coco": "swish, avgpool, scale_channels, depthwise, dropout, unequal shortcuts",
}
ALL = sorted(f"{path.parent.name}/{path.stem}" for path in test_data.ROOT.glob("cfg/*/*.cfg"))

HEAD = "[convolutional]\nfilters=14\nsize=1\nstride=1\nactivation=linear\n"
YOLO = HEAD + "[yolo]\nmask=0,2\nanchors=10,14, 23,27, 37,58\nclasses=2\nnum=3\n"
REGION = HEAD + "[region]\nanchors=1.2,2.5, 3,1.5\nclasses=2\nnum=2\nsoftmax=1\n"


def conv(filters, size=3, stride=1, activation="leaky", more=""):
    return (
        f"[convolutional]\nbatch_normalize=1\nfilters={filters}\nsize={size}\nstride={stride}\npad=1\n"
        f"activation={activation}\n{more}"
    )


SMALL = {
    "reorg": (3, conv(16, stride=2) + "[reorg]\nstride=2\n" + conv(8) + REGION),
    "one channel": (1, conv(8, stride=2, activation="relu") + YOLO),
    "groups": (3, conv(8, stride=2) + conv(16, more="groups=4\n") + YOLO),
    "shortcut from fewer": (3, conv(4) + conv(8) + "[shortcut]\nfrom=-2\nactivation=leaky\n" + YOLO),
    "shortcut from more": (3, conv(8) + conv(4) + "[shortcut]\nfrom=-2\nactivation=linear\n" + YOLO),
    "sam": (3, conv(8) + conv(8, activation="logistic") + "[sam]\nfrom=-2\n" + YOLO),
}


def assert_agrees(cfg):
    batch, frames = our_predictions({"model": cfg}, count=2)
    ours = frames[1]
    theirs = opencv_predictions(cfg, batch[1])
    sides = (theirs[:, 2:4] - theirs[:, :2]).max(axis=1, keepdims=True)
    assert (np.abs(ours - theirs)[:, :4] <= PIXELS + 1e-4 * sides).all()
    scored = theirs[:, 4:] > 0  # OpenCV's [region] zeroes what its own NMS drops
    assert scored.mean() > 0.1
    np.testing.assert_allclose(ours[:, 4:][scored], theirs[:, 4:][scored], atol=SCORE)
    # The weights let the image through, or agreement would say nothing of the early layers.
    assert np.abs(frames[0] - ours)[:, 4:].max() > 10 * SCORE


@pytest.mark.parametrize("name", FEATURES)
@needs_opencv_darknet
def test_a_cfg_for_each_feature_agrees_at_a_small_size(data, tmp_path, name):
    assert_agrees(write_seeded((data / "cfg" / f"{name}.cfg").read_text(), tmp_path, size=(128, 96)))
    (tmp_path / "net.weights").unlink()


@pytest.mark.parametrize("name", SMALL)
@needs_opencv_darknet
def test_a_small_network_agrees(tmp_path, name):
    channels, layers = SMALL[name]
    assert_agrees(write_seeded(f"[net]\nwidth=48\nheight=32\nchannels={channels}\n{layers}", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
@needs_opencv_darknet
def test_each_cfg_agrees_at_its_own_size(data, tmp_path, name):
    assert_agrees(write_seeded((data / "cfg" / f"{name}.cfg").read_text(), tmp_path))
    (tmp_path / "net.weights").unlink()


# What OpenCV's reader leaves out, against answers that are worked out here.


def found(cfg, image, **options):
    with Detector(cfg, backend="cpu", **options) as detector:
        return detector.detect([image])[0]


def test_letter_box_centres_the_image_on_grey(tmp_path):
    cfg = toy.write_model(tmp_path)
    cfg.write_text(toy.CFG.replace("[net]", "[net]\nletter_box=1"))
    image = np.zeros((64, 128, 3), np.uint8)
    image[16:32, 48:64] = toy.BGR["red"]
    assert found(cfg, image).xyxy.tolist() == [pytest.approx([48, 16, 64, 32])]
    # A border of 0.5 gives each class the logit -14 and objectness the logit 10.
    border = found(cfg, image, threshold=5e-7).score[1:]
    assert border[0] == pytest.approx(1 / (1 + np.exp(14)) / (1 + np.exp(-10)), rel=1e-3)


@pytest.mark.parametrize(("kind", "count"), [("greedynms", 1), ("diounms", 2)])
def test_diou_keeps_boxes_whose_centres_lie_apart(tmp_path, kind, count):
    """Two boxes of 24, 8 apart: IoU is 0.5, and (64 / 1600) ** 0.6 is 0.145."""
    cfg = toy.write_model(tmp_path)
    cfg.write_text(toy.CFG.replace("anchors=8,8", f"anchors=24,24\nnms_kind={kind}\nbeta_nms=0.6"))
    assert len(found(cfg, toy.picture(("red", 3, 3), ("red", 4, 3)), nms_iou=0.4)) == count


def test_input_size_changes_the_grid(toy_model):
    image = np.zeros((32, 128, 3), np.uint8)
    image[24:, 120:] = toy.BGR["blue"]
    assert found(toy_model, image, input_size="128x32").xyxy.tolist() == [pytest.approx([120, 24, 128, 32])]


def test_relu6_and_scaling_by_place(tmp_path):
    cfg = write_seeded(
        "[net]\nwidth=8\nheight=8\n[conv]\nfilters=6\nactivation=relu6\n[conv]\nfilters=1\nactivation=linear\n"
        "[scale_channels]\nfrom=-2\nscale_wh=1\n[yolo]\nanchors=1,1\nclasses=1\n",
        tmp_path,
    )
    first, second = (np.random.default_rng(0).normal(0, 8, shape).astype("f4") for shape in ((6, 3), (1, 6)))
    layers = (ConvolutionWeights(kernel, np.zeros(len(kernel)), None) for kernel in (first, second))
    write_weights(cfg.with_suffix(".weights"), dict(enumerate(layers)))
    with Detector(cfg, backend="cpu") as detector:
        batch = random_input(detector.model)
        (output,) = detector.backend.runner.run({detector.model.input_name: batch}).values()
    hidden = np.tensordot(first, batch[0], 1).clip(0, 6)
    assert hidden.min() == 0 and hidden.max() == 6
    np.testing.assert_allclose(output[0], hidden * np.tensordot(second, hidden, 1), rtol=1e-3, atol=1e-3)


def test_weights_with_the_older_header(tmp_path):
    cfg = toy.write_model(tmp_path)
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(np.array([0, 1, 0, 0], "<i4").tobytes() + weights.read_bytes()[20:])
    assert list(found(cfg, toy.picture(("green", 2, 5))).class_name) == ["green"]


def test_a_variance_a_hair_under_zero_is_zero_and_a_really_negative_one_is_damage(tmp_path):
    def boxes(variance):
        # The toy's only layer gets a batch norm that changes nothing. Its first filter is dead.
        norm = np.concatenate([np.ones(8), np.zeros(8), [variance, *np.ones(7)]]).astype("<f4")
        cfg.with_suffix(".weights").write_bytes(plain[:52] + norm.tobytes() + plain[52:])
        with Detector(cfg, backend="cpu") as detector:
            return detector.detect([toy.picture(("red", 2, 3))])[0].xyxy.tolist()

    cfg = toy.write_model(tmp_path)
    cfg.write_text(toy.CFG.replace("filters=8", "filters=8\nbatch_normalize=1"))
    plain = cfg.with_suffix(".weights").read_bytes()
    assert boxes(-7e-44) == boxes(0) == [toy.box(2, 3)]
    with pytest.raises(TkdnnError, match="negative variance"):
        boxes(-0.01)


# Each message names the file, the place and the fix.


@pytest.fixture
def cfg(tmp_path):
    cv2.imwrite(str(tmp_path / "image.png"), toy.picture(("red", 1, 1)))
    return toy.write_model(tmp_path)


def detect(cfg, *arguments):
    return tkdnn("detect", cfg, cfg.with_name("image.png"), "--backend=cpu", *arguments)


def edit(cfg, old, new):
    assert old in toy.CFG
    cfg.write_text(toy.CFG.replace(old, new, 1))


def test_missing_weights(cfg):
    cfg.with_suffix(".weights").unlink()
    assert_refused(detect(cfg), cfg.with_suffix(".weights"), "weights option")


@pytest.mark.parametrize(
    ("damage", "phrases"),
    [
        (lambda good: b"", ["end in layer 0", "again"]),
        (lambda good: good[:-4], ["end in layer 0", "again"]),
        (lambda good: good + bytes(40), ["40 bytes are left", "toy.cfg"]),
        (lambda good: good[:-4] + struct.pack("<f", float("nan")), ["layer 0 holds NaN"]),
    ],
    ids=["empty", "short", "long", "nan"],
)
def test_damaged_weights(cfg, damage, phrases):
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(damage(weights.read_bytes()))
    assert_refused(detect(cfg), weights, *phrases)


@pytest.mark.parametrize(
    ("old", "new", "phrases"),
    [
        ("[yolo]", "[yollo]", ["toy.cfg:12", "Did you mean 'yolo'?"]),
        ("activation=linear", "activation=leeky", ["toy.cfg:10", "Did you mean 'leaky'?"]),
        ("filters=8", "filters=eight", ["toy.cfg:7", "whole numbers"]),
        ("classes=3", "classes=4", ["toy.cfg:15", "take 9. Set filters"]),
        ("size=8", "size=7", ["toy.weights", "toy.cfg"]),
        ("stride=8", "stride=8\ndilation=2", ["toy.cfg:10", "dilation=2 is not supported"]),
        ("filters=8", "filters=4000000000", ["toy.cfg:6", "over the limit"]),
    ],
)
def test_a_bad_cfg(cfg, old, new, phrases):
    edit(cfg, old, new)
    assert_refused(detect(cfg), *phrases)


def test_a_bad_option_value(cfg):
    assert_refused(detect(cfg, "--precision=fp8"), "precision cannot be 'fp8'", "fp32 or fp16 or int8")


def test_a_file_that_is_no_image(cfg):
    cfg.with_name("image.png").write_text("not an image")
    assert_refused(detect(cfg), "image.png")


def test_a_class_list_of_another_model(cfg, tmp_path):
    (tmp_path / "other.names").write_text("cat\ndog\n")
    assert_refused(detect(cfg, "--labels", tmp_path / "other.names"), "other.names: 2 names", "3 classes")


def test_a_tkdnn_engine_is_refused_with_directions(cfg):
    assert_refused(detect(cfg.with_name("yolo4_fp16.rt")), "tkDNN engine", "layers/ folder")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *(
            ("stride=8", f"stride=8\n{line}", f"toy.cfg:10: .* {line} is not supported")
            for line in ("stride_x=4", "stride_y=1", "antialiasing=1", "xnor=1", "share_index=0", "coordconv=1")
        ),
        ("[yolo]", "[maxpool]\nmaxpool_depth=1\n[yolo]", "maxpool_depth=1 is not supported"),
        ("[yolo]", "[shortcut]\nfrom=-1\nweights_type=per_channel\n[yolo]", "weights_type=per_channel is not"),
        ("[yolo]", "[upsample]\nscale=0.5\n[yolo]", "scale=0.5 is not supported"),
        ("[yolo]", "[reorg]\nstride=2\nreverse=1\n[yolo]", "reverse=1 is not supported"),
        ("[yolo]", "[region]\nsoftmax=1\ntree=9k.tree", "tree=9k.tree is not supported"),
        ("[yolo]\nmask=0", "[region]", "softmax=0 is not supported"),
        ("num=1", "num=1\nnms_kind=cornersnms", "nms_kind=cornersnms is not supported"),
        ("num=1", "num=1\nscale_x_y=1,05", "with a decimal point"),
        ("num=1", "num=1\n[convolutional]", "reads a head's output"),
        ("num=1", "num=1\n[route]\nlayers=0\n[yolo]\nanchors=8,8\nclasses=3\nnew_coords=1", "differs from the first"),
        ("mask=0", "mask=1", "mask must number them from 0"),
        ("[yolo]", "[route]\nlayers=5\n[yolo]", "must name earlier layers"),
        ("[yolo]", "[maxpool]\nstride=2\n[route]\nlayers=-1,-2\n[yolo]", "joins layers of different sizes"),
        ("[yolo]", "[reorg]\nstride=3\n[yolo]", "does not divide its input"),
        ("[yolo]", "[scale_channels]\nfrom=-1\n[yolo]", "1x1x8 before it"),
        ("[yolo]", "[maxpool]\nsize=2\npadding=9\n[yolo]", "from 0 to 2"),
        ("width=64", "width=4", "empty output"),
        ("width=64", "width=1000000", "from 1 to 4096"),
        ("channels=3", "channels=4", "channels=4 is not supported"),
        ("[yolo]", "[upsample]\nstride=100000\n[yolo]", "over the limit"),
        ("[yolo]", "[convolutional]\nfilters=99999\n" * 2 + "[yolo]", "500,000,000 weights"),
        ("[yolo]", "[upsample]\nstride=300\n[yolo]", "boxes a frame"),
        ("size=8", "size 8", "toy.cfg:8: 'size 8' is neither"),
        ("[net]", "[convolutional]", r"starts with \[net\]"),
    ],
)
def test_a_cfg_that_would_give_wrong_boxes_or_take_all_memory(cfg, old, new, message):
    edit(cfg, old, new)
    with pytest.raises(TkdnnError, match=message):
        load_model({"model": cfg})


def test_a_key_that_changes_nothing_is_accepted_in_silence(cfg, caplog):
    edit(cfg, "stride=8", "stride=8\nstride_x=8\ndilation=1\nxnor=0\nstopbackward=1")
    assert load_model({"model": cfg})[0].head.rows == 64
    assert not caplog.text


def test_a_key_that_darknet_skips_too_gets_a_warning(cfg, caplog):
    edit(cfg, "stride=8", "stride=8\nbatch_normalise=1")
    load_model({"model": cfg})
    assert "toy.cfg:10" in caplog.text and "Did you mean 'batch_normalize'?" in caplog.text
