from dataclasses import asdict
from pathlib import Path

import pytest

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import NodeOptions, Options, format_value, parse_options


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("precision", " FP16", "fp16"),
        ("threshold", 1, 1.0),
        ("threshold", ".5", 0.5),
        ("max_detections", "20.0", 20),
        ("classes", "person, traffic light,", ("person", "traffic light")),
        ("classes", "['person', 'car']", ("person", "car")),
        ("classes", "", ()),
        ("input_size", "544X320", (544, 320)),
        ("input_size", 416, (416, 416)),
        ("input_size", [544, 320], (544, 320)),
        ("allow_build", "False", False),
        ("dla_core", "none", None),
        ("dla_core", 0, 0),
        ("weights", "~/net.weights", Path.home() / "net.weights"),
    ],
)
def test_values_are_taken_as_people_type_them(name, typed, value):
    assert getattr(parse_options(Options, {name: typed}), name) == value


@pytest.mark.parametrize(
    ("name", "typed", "hint"),
    [
        ("precision", "fp8", "fp32 or fp16 or int8"),
        ("threshold", 30, "from 0 to 1"),
        ("threshold", "nan", "from 0 to 1"),
        ("threshold", True, "from 0 to 1"),
        ("max_detections", 2.5, "whole number"),
        ("max_batch", 0, "from 1 to 64"),
        ("input_size", "99999x1", "up to 4096"),
        ("input_size", "1x2x3", "WxH"),
        ("allow_build", "maybe", "true or false"),
        ("model", "", "a name or a path"),
        ("treshold", 0.5, "Did you mean 'threshold'"),
    ],
)
def test_a_bad_value_is_refused_with_what_would_do(name, typed, hint):
    with pytest.raises(TkdnnError, match=f"{name}.*{hint}"):
        parse_options(Options, {name: typed})


@pytest.mark.parametrize("options", [Options(), Options(input_size=(4, 2), classes=("a b", "c")), NodeOptions()])
def test_formatted_values_parse_back(options):
    typed = {name: format_value(value) for name, value in asdict(options).items()}
    assert parse_options(type(options), typed) == options


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("/dev/video0", "v4l2:///dev/video0"),
        ("rtsp://cam.test:554/main", "rtsp://cam.test:554/main"),
        ("rtsp://me:${PASSWORD}@cam.test/main", "rtsp://me:${PASSWORD}@cam.test/main"),
        ("rtsp://me:se@cr/e:t#@cam.test:554/main", "rtsp://me:***@cam.test:554/main"),
        ("rtsp://me@home:two words@cam.test/main", "rtsp://me@home:***@cam.test/main"),
        ("rtsp://cam.test/user=me_password=secret", "rtsp://cam.test/user=me_password=***"),
        (
            "gst:rtspsrc location=rtsp://me:se!cret@cam.test ! queue",
            "gst:rtspsrc location=rtsp://me:***@cam.test ! queue",
        ),
        ('gst:rtspsrc user-pw="two words" ! queue', "gst:rtspsrc user-pw=*** ! queue"),
    ],
)
def test_a_source_is_shown_without_its_password(typed, shown):
    options = parse_options(NodeOptions, {"source": typed})
    assert format_value(options.source) == shown and repr(shown) in repr(asdict(options))


@pytest.mark.parametrize(
    "given",
    [{"source": "rtsp:/me:secret@cam.test"}, {"source": "csi://secret"}, {"cameras": "rtsp://me:secret@cam.test"}],
)
def test_a_source_that_is_misspelt_or_misplaced_is_refused_without_its_password(given):
    with pytest.raises(TkdnnError, match="source") as caught:
        parse_options(NodeOptions, given)
    assert "secret" not in str(caught.value)
