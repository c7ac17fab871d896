"""A second model in the pipeline: which boxes it sees and when, and that all four ways to run it agree."""

import json
from collections import Counter
from itertools import groupby

import cv2
import numpy as np
import pytest

from support import bags, toy, toy_crops
from support.cli import flags, tkdnn
from support.ros import NodeProcess, Probe
from tkdnn_ros import Detections, Detector, Frame, StreamTracker, TkdnnError
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import Header
from tkdnn_ros.perception.appearance import CROPS_A_FRAME
from tkdnn_ros.pipeline.batch import Batch, FrameResult
from tkdnn_ros.pipeline.crops import Attributes
from tkdnn_ros.pipeline.settings import Settings

SIGNALS = {"red": "stop", "green": "go", "blue": "wait"}
CAMERAS = [Camera(f"/{name}/image", name) for name in ("front", "rear")]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    lines = f"task: classify\nlabels: [{', '.join(SIGNALS.values())}]\n{toy_crops.INPUT}"
    models = {
        "classifier": toy_crops.write_colours(folder, lines=lines),
        "reid_model": toy_crops.write_embedder(folder),
    }
    return {name: str(path) for name, path in models.items()} | {"reid_classes": "red,blue", "backend": "cpu"}


@pytest.fixture(scope="module")
def detector(toy_model, options):
    with Detector(toy_model, max_batch=2, **options) as opened:
        yield opened


class Lights:
    """The stage alone, with a track on each of some cells, whatever their colour. It notes each batch of crops."""

    def __init__(self, detector, monkeypatch):
        self.stage = Attributes(detector.classifier, {0})
        self.config = Settings({}).resolve(detector.model, detector.options, CAMERAS)
        self.batches = []
        submit = detector.classifier.submit
        monkeypatch.setattr(detector.classifier, "submit", lambda frames: self.batches.append(frames) or submit(frames))

    def show(self, colours, seconds, cameras=CAMERAS[:1], first_id=1):
        """The names that go out with the first camera's boxes."""
        cells = [(number % 8, number // 8) for number in range(len(colours))]
        image = Frame.from_array(toy.picture(*((colour, *cell) for colour, cell in zip(colours, cells, strict=True))))
        ids = np.arange(len(cells)) + first_id
        xyxy = np.float32([toy.box(*cell) for cell in cells])
        boxes = Detections(xyxy, np.ones(len(ids), np.float32), np.zeros_like(ids), ("light",), track_id=ids)
        header = Header.at(round(seconds * 1e9))
        results = [
            FrameResult(InputFrame(each, header, image), self.config.cameras[each.name], boxes) for each in cameras
        ]
        batch = Batch(results, lambda: seconds)
        before = len(self.batches)
        self.stage.process(batch)
        assert len(self.batches) == before, "the boxes waited for a crop"
        self.stage.after_boxes(batch)
        return [each and each.class_name for each in results[0].detections.attribute]


@pytest.fixture
def lights(detector, monkeypatch):
    return Lights(detector, monkeypatch)


def test_a_crowd_takes_turns_within_the_budget_and_all_cameras_share_a_batch(lights):
    colours = [toy.LABELS[number % 3] for number in range(20)]
    shown = [lights.show(colours, 1 + frame / 30, CAMERAS) for frame in range(30)]
    assert [sum(map(bool, names)) for names in shown[:4]] == [0, 8, 16, 20]
    assert all(names == [SIGNALS[colour] for colour in colours] for names in shown[3:])
    assert {len(frames) for frames in lights.batches} == {2}
    assert max(len(frame.xyxy) for frames in lights.batches for frame in frames) == CROPS_A_FRAME
    crops = Counter(tuple(box) for frames in lights.batches for box in frames[0].xyxy.tolist())
    assert (len(crops), set(crops.values())) == (20, {4})


def test_more_tracks_than_can_be_renewed_in_time_all_get_their_turn(lights):
    for frame in range(16):
        lights.show(["red"] * 64, 1 + frame)
    assert set(Counter(tuple(box) for (frame,) in lights.batches for box in frame.xyxy.tolist()).values()) == {2}


def test_a_flicker_does_not_show_and_a_change_does_within_half_a_second(lights):
    colours = ["green" if frame % 8 < 2 and frame > 20 else "red" for frame in range(90)] + ["green"] * 30
    shown = [lights.show([colour], 1 + frame / 30)[0] for frame, colour in enumerate(colours)]
    assert [name for name, _ in groupby(shown)] == [None, "stop", "go"]
    assert 90 < shown.index("go") <= 105


@pytest.mark.parametrize("stamps", [[5.0] * 12, [900.0, *np.arange(1, 12) / 10]], ids=["stopped", "set back"])
def test_a_bad_clock_does_not_stop_the_renewal(lights, stamps):
    shown = [lights.show(["green" if number else "red"], stamp) for number, stamp in enumerate(stamps)]
    assert (shown[1], shown[-1]) == (["stop"], ["go"])


def test_old_tracks_are_forgotten(lights, monkeypatch):
    monkeypatch.setattr("tkdnn_ros.pipeline.crops._TRACKS_KEPT", 3)
    for number in range(1, 6):
        lights.show(["red"], number, first_id=number)
    assert [lights.show(["red"], 6, first_id=number) for number in (5, 1)] == [["stop"], [None]]


def film(count=12):
    """Two squares that stand, and one that comes later."""
    standing = [("red", 1, 1), ("blue", 5, 5)]
    return [toy.picture(*standing, *[("green", 6, 2)] * (index > 4)) for index in range(count)]


def stamp_ns(index):
    return bags.EPOCH_NS + index * bags.PERIOD_NS


def of_json(boxes):
    named = [(box, box["attribute"] or {}) for box in boxes]
    return [(box["class_name"], box["track_id"], each.get("class_name"), each.get("score")) for box, each in named]


def of_message(message):
    boxes = []
    for box in message.detections:
        own, *second = (result.hypothesis for result in box.results)
        attribute = (second[0].class_id, round(second[0].score, 5)) if second else (None, None)
        boxes.append((own.class_id, int(box.id) if box.id else None, *attribute))
    return boxes


@pytest.fixture(scope="module")
def from_python(detector):
    tracker = StreamTracker(detector)
    found = [tracker.update([image], stamp_ns(index) / 1e9)[0] for index, image in enumerate(film())]
    return [of_json(each.to_json()) for each in found]


def test_a_track_has_its_attribute_from_the_frame_after_it_has_its_id(from_python):
    assert {(name, signal) for name, _, signal, _ in from_python[-1]} == set(SIGNALS.items())
    had_ids = set()
    for boxes in from_python:
        assert {name for name, _, signal, _ in boxes if signal} == had_ids
        had_ids = {name for name, track, _, _ in boxes if track}


@pytest.fixture(params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def backend(request, gpu_options):
    return gpu_options if request.param == "tensorrt" else {"backend": "cpu"}


@pytest.fixture
def expected(from_python, backend):
    rounding = 0 if backend["backend"] == "cpu" else 0.005
    return [[pytest.approx(box, abs=rounding) for box in boxes] for boxes in from_python]


def test_detect_and_replay_give_what_python_does(toy_model, options, backend, expected, tmp_path):
    images = enumerate(film())
    entries = [(bags.FRONT, stamp_ns(at), bags.image_message(bags.FRONT, image, stamp_ns(at))) for at, image in images]
    bag = bags.write_bag(tmp_path / "bag", entries)
    given = flags(options | {"max_batch": 2} | backend)
    printed = tkdnn("detect", toy_model, bag, "--json", *given).stdout
    assert [of_json(json.loads(line)["detections"]) for line in printed.splitlines()] == expected
    assert tkdnn("replay", toy_model, bag, "-o", tmp_path / "out", *given).returncode == 0
    written = bags.decode_with_mcap(tmp_path / "out")["/detector/front/detections"]
    assert [of_message(message) for _, message in written] == expected


def test_separate_images_are_classified_at_once(toy_model, options, tmp_path):
    for colour in SIGNALS:
        cv2.imwrite(str(tmp_path / f"{colour}.png"), toy.picture((colour, 2, 2)))
    run = tkdnn("detect", toy_model, tmp_path, "--json", "--backend=cpu", "--classifier", options["classifier"])
    boxes = [box for line in run.stdout.splitlines() for box in json.loads(line)["detections"]]
    assert {box["class_name"]: box["attribute"]["class_name"] for box in boxes} == SIGNALS


def test_a_stream_tracker_takes_cameras_that_skip_frames_and_follows_live_options(toy_model, options):
    image = film()[0]
    with Detector(toy_model, **options) as detector:
        tracker = StreamTracker(detector, cameras=2)
        for index in range(4):
            front, rear = tracker.update([image, None], index / 10)
        assert (len(front), rear.track_id.tolist(), rear.attribute.tolist()) == (2, [], [])
        detector.update(classes="blue")
        assert [each.class_name for each in tracker.update([image, image], 0.4)] == [["blue"], ["blue"]]
        for images, stamp, phrase in [(image, 1, "a list"), ([image], 1, "2 cameras"), ([None] * 2, np.nan, "stamp")]:
            with pytest.raises(TkdnnError, match=phrase):
                tracker.update(images, stamp)
        with pytest.raises(TkdnnError, match="no option 'locate'"):
            StreamTracker(detector, locate="ground")


@pytest.mark.ros
def test_the_node_gives_the_same_and_a_reload_brings_and_takes_second_models(toy_model, options, backend, expected):
    from std_srvs.srv import Trigger

    def reload(**parameters):
        assert all(probe.set_parameter(name, value).successful for name, value in parameters.items())
        return probe.call(Trigger, "/detector/reload", timeout=300)

    def detect(index):
        return of_message(camera.detect(film(index + 1)[-1], stamp_ns(index)))

    with Probe() as probe, NodeProcess(model=toy_model, cameras=bags.FRONT, max_batch=2, **backend):
        camera = probe.camera(bags.FRONT, "/detector/front").connect(timeout=300)
        assert {box[1:] for box in detect(0)} == {(None, None, None)}
        assert reload(**{name: value for name, value in options.items() if name != "backend"}).success
        assert [detect(index) for index in range(12)] == expected

        refusal = reload(classifier=options["reid_model"])
        assert not refusal.success and "embed" in refusal.message
        last = detect(12)
        assert last == expected[-1]
        assert reload(classifier="").success
        assert detect(13) == [(name, track, None, None) for name, track, _, _ in last]


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["ordinary", "pinned", "cupy"])
def test_on_a_gpu_no_frame_is_uploaded_twice_or_kept(toy_model, options, from_python, gpu_options, memory):
    with Detector(toy_model, max_batch=2, **options | gpu_options) as detector:
        if memory == "cupy":
            buffer = pytest.importorskip("cupy").zeros((240, 320, 3), np.uint8)
        else:
            buffer = detector.pinned_buffer(240, 320, 3) if memory == "pinned" else np.zeros((240, 320, 3), np.uint8)
        tracker = StreamTracker(detector)
        for index, (image, expected) in enumerate(zip(film(), from_python, strict=True)):
            buffer.set(image) if memory == "cupy" else np.copyto(buffer, image)
            (found,) = tracker.update([buffer], stamp_ns(index) / 1e9)
            buffer.fill(0)
            assert of_json(found.to_json()) == [pytest.approx(box, abs=0.005) for box in expected]
        assert [model.backend.frame_pool.blocks for model in detector.second_models.values()] == [0, 0]
        assert detector.backend.frame_pool.blocks <= 4


def test_results_that_are_taken_in_idle_time_are_the_same(lights):
    lights.show(["red", "blue"], 1, CAMERAS)
    assert [lights.stage.work_ahead() for _ in range(2)] == [0, np.inf]
    assert lights.show(["red", "blue"], 1.01, CAMERAS) == ["stop", "wait"]
