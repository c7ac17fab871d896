"""What a result keeps alive while it waits for its geometry."""

import weakref
from types import SimpleNamespace

import pytest

from support import toy
from tkdnn_ros import Detector, Frame
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import Header
from tkdnn_ros.pipeline.live.publishing import Publishing
from tkdnn_ros.pipeline.live.tally import Tally
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.sample import Sample
from tkdnn_ros.pipeline.settings import Settings

CAMERA = Camera("/front/image_raw", "front")


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_waiting_result_holds_its_pixels_only_for_an_annotated_picture(toy_model, is_watched):
    settings, frame = Settings({"locate": "ground"}), Frame.from_array(toy.picture(("red", 0, 0)))
    outlet = SimpleNamespace(is_wanted=lambda _: is_watched, send=lambda *_: None)
    with Detector(toy_model, backend="cpu") as detector:
        pipeline = Pipeline(detector, [CAMERA], settings)
        publishing = Publishing(pipeline, [Tally(0)], [settings.of_node(CAMERA)], outlet, lambda: 0)
        results = pipeline.submit([Sample(CAMERA, Header.at(1), frame, origin=0)]).result()
        size, pixels = (frame.width, frame.height), weakref.ref(frame)
        del frame
        publishing.publish(results, 0)
    assert (pixels() is not None) == is_watched
    assert results[0].size == size
