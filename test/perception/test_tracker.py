import itertools
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from tkdnn_ros import Detections, TkdnnError, Tracker
from tkdnn_ros.perception import tracker as internals
from tkdnn_ros.perception.tracker import LIFETIME_S, MAX_TRACKS

CAMERA = np.array([[600, 0, 640], [0, 600, 360], [0, 0, 1.0]])


def box(x, y=300, score=0.9, class_id=0):
    return x - 20, y - 50, x + 20, y + 50, score, class_id


def frame(*boxes):
    table = np.array(boxes, np.float32).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32), ("person", "dog"))


def ids(tracker, stamp, *boxes, warp=None):
    return tracker.update(frame(*boxes), stamp, warp).track_id.tolist()


def following(*boxes, **settings):
    """A tracker that has seen these boxes stand still until the stamp 0."""
    tracker = Tracker(**settings)
    for stamp in np.linspace(-1, 0, 11):
        ids(tracker, stamp, *boxes)
    return tracker


def yaw(degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return CAMERA @ [[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]] @ np.linalg.inv(CAMERA)


def test_importing_the_package_loads_no_scipy():
    subprocess.run([sys.executable, "-c", "import sys, tkdnn_ros; sys.exit('scipy' in sys.modules)"], check=True)


def test_the_detectors_own_rows_come_back_in_order():
    tracker = following(box(900), box(100), box(500))
    given = frame(box(503), box(1200, score=0.5), box(1500, score=0.2), box(97, score=0.2), box(901, score=0.05))
    tracked = tracker.update(replace(given, range_m=np.float32([1, 2, 3, 4, 5])), 0.1)
    assert tracked.track_id.tolist() == [3, -1, 2] and tracked.track_id.dtype == np.int64
    assert np.array_equal(tracked.xyxy, given.xyxy[[0, 1, 3]]) and tracked.range_m.tolist() == [1, 2, 4]
    assert given.track_id is None


@pytest.mark.parametrize(("score", "sightings"), [(1.0, 2), (0.8, 2), (0.6, 5), (0.3, 5)])
def test_fainter_objects_need_more_sightings_even_beside_a_sure_one(score, sightings):
    tracker = following(box(900))
    found = [ids(tracker, step / 10, box(900), box(100 + step, score=score))[1] for step in range(1, 21)]
    assert found == [-1] * (sightings - 1) + [2] * (21 - sightings)


def test_ids_are_drawn_on_confirmation_and_never_again():
    counter = itertools.count(7)
    front, rear = Tracker(ids=counter), Tracker(ids=counter)
    assert [ids(front, step / 10, *[box(100)] * (step % 3 == 0)) for step in range(4)] == [[-1], [], [], [-1]]
    assert [ids(rear, stamp, box(100)) for stamp in (0, 0.1)] == [[-1], [7]]
    assert ids(front, 0.4, box(100)) == [8]
    assert [ids(rear, stamp, box(100)) for stamp in (-1, -0.9)] == [[-1], [9]]  # the stamps jumped back


def test_weak_boxes_continue_a_track_but_start_none():
    tracker = following(box(100))
    for step in range(1, 40):
        assert ids(tracker, step / 10, box(100 + 2 * step, score=0.15), box(600, score=0.29)) == [1]
    tracker.threshold = 0.25
    assert ids(tracker, 4, box(600, score=0.29)) == [-1]


@pytest.mark.parametrize("is_looking", [True, False], ids=["empty frames", "no frames"])
@pytest.mark.parametrize(("hidden_s", "expected"), [(LIFETIME_S - 0.2, 1), (LIFETIME_S + 0.2, -1)])
def test_a_track_waits_for_a_stated_time(hidden_s, expected, is_looking):
    tracker = following(box(100))
    for stamp in np.arange(0.1, hidden_s - 0.05, 0.1) if is_looking else ():
        assert ids(tracker, stamp) == []
    assert ids(tracker, hidden_s, box(100)) == [expected]


@pytest.mark.parametrize("is_upright", [True, False])
@pytest.mark.parametrize("rate", [5, 30, 120])
def test_people_who_cross_keep_their_ids_through_dropped_frames(rate, is_upright):
    random, tracker, found = np.random.default_rng(rate), Tracker(), []
    for stamp in np.arange(0, 4, 1 / rate)[random.random(4 * rate) > 0.3]:
        people = np.array([box(100 + 80 * stamp), box(420 - 80 * stamp, 310)])
        people[:, :4] += random.normal(0, 1, (2, 4))
        visible = people[: 1 if abs(stamp - 2) < 0.3 else 2]
        found.append(ids(tracker, 1.7e9 + stamp, *(visible if is_upright else visible[:, [1, 0, 3, 2, 4, 5]])))
    assert {tuple(each) for each in found[1:]} == {(1, 2), (1,)}


def test_a_young_track_needs_no_overlap_but_a_distant_box_is_another_object():
    tracker = Tracker()
    assert [ids(tracker, step / 10, box(100 + 50 * step)) for step in range(6)] == [[-1]] + [[1]] * 5
    assert ids(tracker, 0.6, box(900)) == [-1]


def test_a_class_may_flicker_but_a_neighbour_of_another_class_takes_no_id():
    assert ids(following(box(100)), 0.1, box(101, class_id=1)) == [1]
    assert ids(following(box(100)), 0.1, box(120, class_id=1)) == [-1]
    assert ids(following(box(100)), 0.1, box(120)) == [1]


def test_a_second_box_on_one_object_gets_no_id():
    tracker = following(box(100))
    assert {tuple(ids(tracker, step / 10, box(100), box(104, score=0.8))) for step in range(1, 9)} == {(1, -1)}


def test_a_jolt_of_the_camera_carries_small_objects_along():
    def scene(jolt):
        large = [(x + jolt, 0, x + 200 + jolt, 400, 0.9, 0) for x in (0, 400, 800)]
        return *large, (1500 + jolt, 0, 1510 + jolt, 20, 0.9, 0)

    assert ids(following(*scene(0)), 0.1, *scene(60)) == [1, 2, 3, 4]


@pytest.mark.parametrize("scale", [1, -3])
def test_a_known_rotation_is_taken_out(scale):
    def row(degrees):
        return [box(640 + 600 * np.tan(np.radians(bearing + degrees))) for bearing in (-15, 0, 15)]

    assert ids(following(*row(0)), 0.1, *row(15), warp=scale * yaw(15)) == [1, 2, 3]
    assert ids(following(*row(0)), 0.1, *row(15)) == [2, 3, -1]


def test_what_goes_behind_the_camera_is_not_mirrored_back():
    assert ids(following(box(640, 360)), 0.1, box(640, 360), warp=yaw(180)) == [-1]


def test_a_bad_warp_is_ignored_or_refused():
    assert ids(following(box(100)), 0.1, box(100), warp=np.full((3, 3), np.nan)) == [1]
    with pytest.raises(TkdnnError, match="3 x 3"):
        ids(Tracker(), 0, warp=np.eye(4))


@pytest.mark.parametrize("stamp", [0, 5.5, np.nan, np.inf])
def test_stamps_that_tell_nothing_still_start_and_end_tracks(stamp):
    tracker = Tracker()
    assert [ids(tracker, stamp, box(100 + 5 * step)) for step in range(9)] == [[-1]] + [[1]] * 8
    for _ in range(100):
        ids(tracker, stamp)
    assert ids(tracker, stamp, box(140)) == [-1]


@pytest.mark.filterwarnings("error")
def test_broken_boxes_harm_no_track():
    random, tracker = np.random.default_rng(0), following(box(5000, 5000), threshold=0)
    for step in range(1, 200):
        junk = np.zeros((6, 6))
        junk[:, :4] = random.choice([np.nan, np.inf, -np.inf, 0, 0, 0, 9, 9, -9, 3e38, -3e38], (6, 4))
        junk[:, 4] = random.choice([np.nan, 0, 0.5, 7], 6)
        found = ids(tracker, step / 30, box(5000, 5000), *junk)
        confirmed = [each for each in found if each >= 0]
        assert found[0] == 1 and len(set(confirmed)) == len(confirmed)
        assert len(found) == 1 + np.isfinite(junk[:, 4]).sum()


def test_a_crowd_keeps_its_ids_and_the_tracks_are_bounded():
    tracker, held = Tracker(), []
    tracemalloc.start()
    try:
        for crowd in range(8):
            people = [box(100 * (n % 40), 200 * (n // 40) + 20_000 * crowd) for n in range(MAX_TRACKS // 2)]
            ids(tracker, crowd / 100, *people)
            first = ids(tracker, crowd / 100 + 0.001, *people)
            assert min(first) > crowd * len(people) and ids(tracker, crowd / 100 + 0.002, *people[::-1]) == first[::-1]
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[7] < held[3] + 50_000  # a crowd's tracks take 200 kB


def test_the_assignment_is_as_good_as_scipys():
    random = np.random.default_rng(0)
    for _ in range(300):
        tracks, boxes = random.integers(1, 14, 2)
        table = random.random((tracks, boxes)).round(random.integers(1, 4)) * (random.random((tracks, boxes)) < 0.5)
        chosen = internals._assign(np.where(table > 0, np.arange(boxes), -1), table, int(boxes))
        paired = np.flatnonzero(chosen >= 0)
        assert len(set(chosen[paired])) == len(paired)
        assert table[paired, chosen[paired]].sum() == pytest.approx(table[linear_sum_assignment(-table)].sum())
