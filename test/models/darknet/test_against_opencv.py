"""Each prediction of each published cfg, with seeded weights, against OpenCV DNN."""

import numpy as np
import pytest

from support import data as test_data
from support.darknet import needs_opencv_darknet, opencv_predictions, our_predictions, write_seeded

pytestmark = needs_opencv_darknet

PIXELS, SCORE = 0.05, 1e-4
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
    ours, theirs = frames[1], opencv_predictions(cfg, batch[1])
    sides = (theirs[:, 2:4] - theirs[:, :2]).max(axis=1, keepdims=True)
    assert (np.abs(ours - theirs)[:, :4] <= PIXELS + 1e-4 * sides).all()
    scored = theirs[:, 4:] > 0  # OpenCV's [region] zeroes what its own NMS drops
    assert scored.mean() > 0.1
    np.testing.assert_allclose(ours[:, 4:][scored], theirs[:, 4:][scored], atol=SCORE)
    # The weights let the picture through, or agreement would say nothing of the early layers.
    assert np.abs(frames[0] - ours)[:, 4:].max() > 10 * SCORE


@pytest.mark.parametrize("name", FEATURES)
def test_a_cfg_for_each_feature_agrees_at_a_small_size(data, tmp_path, name):
    assert_agrees(write_seeded((data / "cfg" / f"{name}.cfg").read_text(), tmp_path, size=(128, 96)))
    (tmp_path / "net.weights").unlink()


@pytest.mark.parametrize("name", SMALL)
def test_a_small_network_agrees(tmp_path, name):
    channels, layers = SMALL[name]
    assert_agrees(write_seeded(f"[net]\nwidth=48\nheight=32\nchannels={channels}\n{layers}", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_each_cfg_agrees_at_its_own_size(data, tmp_path, name):
    assert_agrees(write_seeded((data / "cfg" / f"{name}.cfg").read_text(), tmp_path))
    (tmp_path / "net.weights").unlink()
