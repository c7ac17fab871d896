"""Each message names the file, the place and the fix."""

import struct

import cv2
import pytest

from support import toy
from support.cli import assert_refused, tkdnn
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.load import load_model


@pytest.fixture
def cfg(tmp_path):
    cv2.imwrite(str(tmp_path / "picture.png"), toy.picture(("red", 1, 1)))
    return toy.write_model(tmp_path)


def detect(cfg, *arguments):
    return tkdnn("detect", cfg, cfg.with_name("picture.png"), "--backend=cpu", *arguments)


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
    cfg.with_name("picture.png").write_text("not a picture")
    assert_refused(detect(cfg), "picture.png")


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
