"""Ids by appearance. Each person is a known direction, and each embedding of them strays from it."""

import itertools
import math
import tracemalloc
from functools import cache

import numpy as np
import pytest

from tkdnn_ros import Detections, ReidGallery, TkdnnError, Tracker
from tkdnn_ros.perception.appearance import CROPS_A_FRAME, MAX_IDENTITIES
from tkdnn_ros.perception.track_filter import Travel

LENGTH = 128
DOG = "dog"
HALF_SIZE = (20, 50)


@cache
def looks_of(name, shared=1.0):
    """Two people have the cosine shared² / (shared² + 1), by default about as with OSNet. ANN is the twin of ann."""
    own = np.random.default_rng(list(name.lower().encode())).normal(size=LENGTH)
    return (shared * np.random.default_rng(0).normal(size=LENGTH) + own) / math.sqrt(LENGTH)


class Camera:
    """A tracker that gets embeddings as in the node: those that it asks for, after their frame."""

    def __init__(self, gallery=None, rate_hz=10, way="after", shared=1.0, start=0.0):
        self.tracker = Tracker() if way in ("with", "never") else Tracker(gallery=gallery or ReidGallery())
        self.rate_hz = rate_hz
        self.way = way
        self.shared = shared
        self.now = start
        self.asked = []
        self._random = np.random.default_rng(1)
        self._late = None

    def frame(self, places, stamp=None, score=0.9, travel=None):
        """The id of each person. A place is an x, or an x and a y."""
        centres = np.reshape([each if isinstance(each, tuple) else (each, 300) for each in places.values()], (-1, 2))
        xyxy = np.float32(np.hstack([centres - HALF_SIZE, centres + HALF_SIZE]))
        class_ids = np.int32([name == DOG for name in places])
        found = Detections(xyxy, np.full(len(places), score, np.float32), class_ids, ("person", DOG))
        looks = np.reshape([looks_of(name, self.shared) for name in places], (-1, LENGTH))
        embeddings = 7 * self._random.normal(looks, 0.4 / math.sqrt(LENGTH))
        self.now += 1 / self.rate_hz
        stamp = self.now if stamp is None else stamp
        tracked = self.tracker.update(found, stamp, None, travel, embeddings if self.way == "with" else None)
        self._answer(xyxy, embeddings, list(places))
        shown = tracked.track_id[tracked.track_id >= 0].tolist()
        assert len(set(shown)) == len(shown), "one id is on two boxes"
        return dict(zip(places, tracked.track_id.tolist(), strict=True))

    def _answer(self, xyxy, embeddings, names):
        if self._late:
            self._late[0].answer(self._late[1])
            self._late = None
        request = self.tracker.embedding_request()
        rows = (request.xyxy[:, None] == xyxy).all(axis=2).argmax(axis=1) if request else []
        self.asked.append([names[row] for row in rows])
        if request and self.way == "late":
            self._late = request, embeddings[rows]
        elif request and self.way == "after":
            request.answer(embeddings[rows])

    def show(self, seconds, **places):
        """The ids in each frame. A place may be a function of the seconds since the start."""
        times = np.arange(round(seconds * self.rate_hz)) / self.rate_hz
        return [self.frame({name: x(time) if callable(x) else x for name, x in places.items()}) for time in times]


def ids_of(name, frames):
    return {frame[name] for frame in frames} - {-1}


def meet_and_turn_back(camera):
    def apart(time):
        return 100 * abs(time - 3)

    frames = camera.show(5, ann=lambda time: 499 - apart(time), bob=lambda time: (501 + apart(time), 302))
    return frames[camera.rate_hz], frames[4 * camera.rate_hz :]


@pytest.mark.parametrize("rate_hz", [5, 30])
@pytest.mark.parametrize("way", ["after", "late", "with"])
def test_two_who_meet_and_turn_back_keep_their_ids_where_motion_swaps_them(way, rate_hz):
    first, last = meet_and_turn_back(Camera(rate_hz=rate_hz, way="never"))
    assert last[-1] == {"ann": first["bob"], "bob": first["ann"]}
    first, last = meet_and_turn_back(Camera(rate_hz=rate_hz, way=way))
    assert sorted(first.values()) == [1, 2] and all(frame == first for frame in last)


@pytest.mark.parametrize("shared", [0.0, 1.0, 3.0])
@pytest.mark.parametrize("way", ["after", "with"])
def test_with_any_model_someone_who_comes_back_elsewhere_has_their_id_and_a_stranger_a_new_one(way, shared):
    camera = Camera(way=way, shared=shared)
    crowd = {f"other{number}": (100 * number, 600) for number in range(10)}
    before = camera.show(2, ann=100, bob=300, **crowd)[-1]
    camera.show(6, **crowd)
    frames = camera.show(2, eve=100, bob=700, ann=900, **crowd)
    assert all(ids_of(name, frames) == {before[name]} for name in before)
    assert min(ids_of("eve", frames)) > max(before.values())


@pytest.mark.parametrize(
    ("memory_s", "away_s", "expected"), [(30, 29, 1), (30, 31, 2), (5, 6, 2), (0, 2, 1), (0, 4, 2)]
)
def test_an_id_comes_back_only_within_the_memory_or_its_tracks_lifetime(memory_s, away_s, expected):
    gallery = ReidGallery(memory_s)
    camera = Camera(gallery, rate_hz=5)
    camera.show(2, ann=100)
    camera.show(away_s)
    assert gallery.templates.any() == (expected == 1)
    assert ids_of("ann", camera.show(1, ann=900)) == {expected}


@pytest.mark.parametrize("away_s", [1.2, 2.5, 6])
def test_a_stranger_at_the_same_door_never_shows_the_old_id_and_its_owner_still_gets_it(away_s):
    camera = Camera()
    camera.show(2, ann=100)
    camera.show(away_s)
    assert ids_of("eve", camera.show(1, eve=100)) == {2}
    frames = camera.show(1, eve=100, ann=600)
    assert (ids_of("ann", frames), ids_of("eve", frames)) == ({1}, {2})


@pytest.mark.parametrize(("away_s", "wrong_frames"), [(0, 7), (0.5, 1)])
def test_a_stranger_who_takes_someones_place_at_once_soon_loses_their_id(away_s, wrong_frames):
    camera = Camera()
    camera.show(3, ann=100)
    camera.show(away_s)
    assert ids_of("eve", camera.show(2, eve=100)[wrong_frames:]) == {2}


def test_someone_who_was_hidden_shows_their_id_again_after_one_frame():
    camera = Camera()
    camera.show(2, ann=100)
    camera.show(2)
    assert [frame["ann"] for frame in camera.show(0.3, ann=100)] == [-1, 1, 1]


def test_someone_known_need_not_wait_for_their_faint_track_to_be_confirmed():
    camera = Camera()
    camera.show(2, ann=100)
    camera.show(6)
    frames = [camera.frame({"ann": 900, "eve": 500}, score=0.4) for _ in range(2)]
    assert frames[-1] == {"ann": 1, "eve": -1}


def test_of_the_two_guesses_at_how_a_new_track_moves_only_one_has_the_id_that_it_was_recognised_by():
    camera = Camera()
    camera.show(2, ann=100)
    camera.show(6)
    camera.frame({"ann": 900})
    sideways = Travel(np.array([2.0, 0, 0]), np.array([1.0]))  # 200 px at her distance
    assert camera.frame({"eve": 900, "ann": 1100}, travel=sideways) == {"eve": -1, "ann": 1}


@pytest.mark.parametrize("stays", [{}, {"ANN": 400}])
def test_one_of_two_look_alikes_gets_a_new_id_rather_than_a_guess(stays):
    camera = Camera()
    assert camera.show(2, ann=100, ANN=400)[-1] == {"ann": 1, "ANN": 2}
    camera.show(6, **stays)
    frames = camera.show(2, ann=900, **stays)
    assert ids_of("ann", frames) == {3} and all(ids_of(name, frames) == {2} for name in stays)


def test_a_look_alike_neither_takes_the_id_of_someone_in_view_nor_inherits_it():
    camera = Camera()
    camera.show(2, ann=100)
    frames = camera.show(0.4, ann=100, ANN=170)
    assert ids_of("ann", frames) == {1} and ids_of("ANN", frames + camera.show(5, ANN=170)) == {2}


def test_a_young_id_gives_way_once_its_person_is_recognised():
    camera = Camera()
    camera.show(2, ann=100)
    camera.show(6)
    assert camera.show(0.3, back_of_ann=900)[-1] == {"back_of_ann": 2}
    assert camera.show(1, ann=900)[-1] == {"ann": 1}


@pytest.mark.parametrize("gap_s", [-1, 6])
def test_an_id_passes_to_another_camera_with_or_without_overlap(gap_s):
    gallery = ReidGallery()
    front = Camera(gallery)
    rear = Camera(gallery, start=3 + gap_s)
    front.show(3, ann=100, bob=300)
    frames = rear.show(2, eve=100, bob=800)
    assert (ids_of("bob", frames), ids_of("eve", frames)) == ({2}, {3})


def test_after_a_pause_more_people_than_one_request_holds_show_no_id_but_their_own():
    camera = Camera()
    names = [f"other{number}" for number in range(2 * CROPS_A_FRAME)]
    before = camera.show(2, **{name: 100 * number for number, name in enumerate(names)})[-1]
    camera.now += 10
    frames = camera.show(0.5, **{name: 100 * number for number, name in enumerate(reversed(names))})
    assert frames[-1] == before and all(ids_of(name, frames) == {before[name]} for name in names)


def test_a_camera_on_another_clock_makes_no_one_forgotten():
    gallery = ReidGallery()
    front = Camera(gallery)
    front.show(2, ann=100)
    front.show(6)
    Camera(gallery, start=1e9).show(1, eve=100)
    assert ids_of("ann", front.show(1, ann=900)) == {1}


@pytest.mark.parametrize("stray", [1e6, -1e6, math.nan])
def test_a_stray_stamp_costs_no_id_and_no_memory(stray):
    camera = Camera()
    camera.show(2, ann=100, bob=300)
    camera.show(6, ann=100)
    camera.frame({"ann": 100}, stray)
    frames = camera.show(1, ann=100, bob=900)
    assert [frame["ann"] for frame in frames] == [1] * 10 and ids_of("bob", frames) == {2}


def test_it_asks_for_few_boxes_in_turn_and_for_none_that_is_hidden_or_of_another_class():
    camera = Camera(ReidGallery(class_ids=[0]), rate_hz=30)
    crowd = {f"other{number}": (60 * number, 600) for number in range(20)}
    frames = camera.show(8, **crowd, dog=700, front=(100, 310), behind=(115, 295))
    assert min(frames[-1].values()) > 0
    assert max(map(len, camera.asked)) == CROPS_A_FRAME
    assert set().union(*camera.asked[:3]) == set().union(*camera.asked) == {*crowd, "front"}
    settled = [name for names in camera.asked[-60:] for name in names if name in crowd]
    assert set(settled) == set(crowd) and len(settled) <= 80


def test_cameras_ask_in_the_same_few_frames_whenever_their_people_came():
    gallery = ReidGallery()
    cameras = [Camera(gallery, rate_hz=30) for _ in range(3)]
    for number, camera in enumerate(cameras):
        camera.show(number / 30)
        camera.show(3 - number / 30, **{f"other{number}{each}": 100 * each for each in range(5)})
    is_asking = np.array([[bool(names) for names in camera.asked[6:]] for camera in cameras])
    assert is_asking.any(axis=1).all() and len(set(is_asking.nonzero()[1] % 3)) == 1


def test_a_caller_who_asks_only_in_some_frames_misses_no_round():
    tracker = Tracker(gallery=ReidGallery())
    found = Detections(np.float32([[0, 0, 40, 100]]), np.float32([0.9]), np.int32([0]), ("person",))
    for frame in range(9):
        tracker.update(found, frame / 30)
        if frame % 3 == 0:
            request = tracker.embedding_request()
            assert request
            request.answer([looks_of("ann")])


def test_without_answers_the_ids_are_those_of_motion():
    def story(camera):
        return camera.show(1, ann=100, bob=300) + camera.show(6, bob=300) + camera.show(1, bob=300, ann=900)

    assert story(Camera(way="unanswered")) == story(Camera(way="never"))


@pytest.mark.parametrize("bad", [0.0, math.nan, math.inf])
def test_an_embedding_without_a_direction_is_asked_for_again_and_spoils_nothing(bad):
    camera = Camera(way="unanswered")
    for _ in range(5):
        camera.frame({"ann": 100})
        camera.tracker.embedding_request().answer(np.full((1, LENGTH), bad))
    camera.way = "after"
    camera.show(2, ann=100)
    camera.show(6)
    assert ids_of("ann", camera.show(1, ann=900)) == {1}


def test_wrong_use_is_refused_with_its_fix():
    gallery = ReidGallery()
    camera = Camera(gallery)
    camera.frame({"ann": 100})
    request = camera.tracker.embedding_request()
    for call, message in [
        (lambda: request.answer(np.ones(LENGTH)), "a row for each"),
        (lambda: request.answer(np.ones((2, LENGTH))), "a row for each"),
        (lambda: request.answer(np.ones((1, 64))), "each model a ReidGallery"),
        (lambda: camera.tracker.update(Detections.none(), 1, embeddings=np.ones((1, LENGTH))), "each of the 0 boxes"),
        (lambda: Tracker(ids=itertools.count(1), gallery=gallery), "must share their ids"),
        (lambda: ReidGallery(math.nan), "seconds from 0"),
    ]:
        with pytest.raises(TkdnnError, match=message):
            call()


def test_memory_is_bounded_however_many_pass_by():
    gallery = ReidGallery(memory_s=math.inf)
    camera = Camera(gallery, rate_hz=1, shared=0.0)
    held = []
    tracemalloc.start()
    try:
        for group in range(60):
            camera.show(2, **{f"{group} {number}": (100 * number, 200 * (group % 4)) for number in range(8)})
            camera.asked.clear()
            looks_of.cache_clear()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert gallery.templates.any(axis=1).sum() == MAX_IDENTITIES
    assert held[59] < held[39] + 40_000  # the 160 people between would take 200 kB


def test_in_a_milling_crowd_of_twins_no_id_is_on_two_boxes():
    random = np.random.default_rng(0)
    names = [case(f"twin{number}") for number in range(6) for case in (str.lower, str.upper)]
    gallery = ReidGallery()
    cameras = [Camera(gallery, way="after"), Camera(gallery, way="late")]
    places = random.uniform(0, 300, (len(names), 2))
    for _ in range(80):
        places = random.normal(places, 12).clip(0, 300)
        for camera in cameras:
            ids = camera.frame(
                {name: tuple(at) for name, at in zip(names, places, strict=True) if random.random() < 0.8}
            )
    assert max(ids.values()) > 0
