import itertools
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from tkdnn_ros import Detections, TkdnnError, Tracker
from tkdnn_ros.perception import track_filter
from tkdnn_ros.perception import tracker as internals
from tkdnn_ros.perception.association import assign
from tkdnn_ros.perception.track_filter import BOX, Travel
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


@pytest.mark.parametrize("rate", [10, 15, 30])
@pytest.mark.parametrize("scores", [(0.55, 0.55, 0.55, 0.55, 0), (0.35, 0.2), (0.4, 0.4, 0.25)])
def test_a_box_that_comes_and_goes_is_confirmed_within_half_a_second(scores, rate):
    for first in np.flatnonzero(np.array(scores) >= 0.3):
        tracker = Tracker()
        for step in range(3 * rate):
            score = scores[(first + step) % len(scores)]
            found = ids(tracker, step / rate, box(100 + 50 * step / rate, score=score))
            assert step < rate / 2 or found == [1] * (score > 0)


@pytest.mark.parametrize("scores", [(0.55, 0, 0, 0), (0.4, 0.4, *[0] * 5), (0.35, *[0.2] * 40)])
def test_a_rare_or_faint_flicker_gets_no_id(scores):
    tracker = Tracker()
    found = [ids(tracker, step / 10, box(100, score=scores[step % len(scores)])) for step in range(40)]
    assert set(itertools.chain(*found)) == {-1}


def test_a_faint_box_on_a_part_of_someone_gets_no_id_but_a_child_in_front_does():
    tracker = Tracker()
    adult = 240, 100, 360, 400, 0.95, 0
    child = 275, 275, 325, 405, 0.45, 0
    torso = 250, 100, 350, 220, 0.4, 0
    found = [ids(tracker, step / 10, adult, child, torso) for step in range(30)]
    assert found[5:] == [[1, 2, -1]] * 25


@pytest.mark.parametrize(("rate", "speed"), [(5, 120), (10, 200), (30, 120)])
def test_a_faint_walker_is_tracked_beside_a_sure_box(rate, speed):
    tracker = following(box(900, score=0.95))
    for stamp in np.arange(1, 3 * rate) / rate:
        found = ids(tracker, stamp, box(900, score=0.95), box(100 + speed * stamp, score=0.35))
        assert stamp < 0.55 + 1 / rate or found == [1, 2]


def parked_car(ahead, left):
    """A car's box in a 640 x 360 image, or None once it is out of sight."""
    corners = np.array(list(itertools.product(ahead + np.linspace(-2.2, 2.2, 41), (left - 0.9, left + 0.9), (0, 1.5))))
    x, y, z = corners[corners[:, 0] > 0.2].T
    if not len(x):
        return None
    pixels = np.clip([320 - 400 * y / x, 180 + 400 * (1.65 - z) / x], 0, [[640], [360]])
    return (*pixels.min(1), *pixels.max(1), 0.95, 0) if np.ptp(pixels, axis=1).min() > 12 else None


@pytest.mark.parametrize(
    ("speed", "rate", "left"), [(8, 10, -3.2), (8, 5, 3.2), (4, 30, -2.5), (13, 15, 4), (10, 20, -3)]
)
@pytest.mark.parametrize("knows_travel", [False, True])
def test_each_of_a_row_of_parked_cars_keeps_an_id_of_its_own(knows_travel, speed, rate, left):
    tracker = Tracker()
    pairs = set()
    for stamp in np.arange(0, 40 / speed, 1 / rate):
        cars = {n: seen for n in range(5) if (seen := parked_car(14 + 6 * n - speed * stamp, left))}
        tracked = tracker.update(frame(*cars.values()), stamp, travel=ahead(speed / rate) if knows_travel else None)
        pairs |= {pair for pair in zip(cars, tracked.track_id.tolist(), strict=True) if pair[1] >= 0}
    assert pairs == {(n, n + 1) for n in range(5)}


def ahead(metres, height_m=1.5):
    """The travel of the camera of `parked_car`."""
    return Travel(-metres * np.array([320, 180, 1]) / 400, np.array([height_m]))


@pytest.mark.parametrize("height_m", [1.3, 1.7])
@pytest.mark.parametrize(("speed", "rate"), [(8, 3), (14, 5), (25, 10)])
def test_with_its_travel_known_a_camera_may_pass_half_a_car_in_each_frame(speed, rate, height_m):
    tracker = Tracker()
    pairs = set()
    for stamp in np.arange(0, 50 / speed, 1 / rate):
        cars = {n: seen for n in range(5) if (seen := parked_car(24 + 6 * n - speed * stamp, -3.2))}
        tracked = tracker.update(frame(*cars.values()), stamp, travel=ahead(speed / rate, height_m))
        pairs |= {pair for pair in zip(cars, tracked.track_id.tolist(), strict=True) if pair[1] >= 0}
    assert pairs == {(n, n + 1) for n in range(5)}


@pytest.mark.parametrize("acceleration", [3, 1000], ids=["from a standstill", "at speed"])
@pytest.mark.parametrize(("gap_m", "left"), [(10, 0), (25, 0), (9, 3.5)])
@pytest.mark.parametrize("rate", [5, 10, 30])
def test_a_car_that_drives_along_keeps_its_id(rate, gap_m, left, acceleration):
    random = np.random.default_rng(0)
    tracker = Tracker()
    found = []
    for stamp in np.arange(0, 10, 1 / rate):
        car = parked_car(gap_m + np.sin(stamp), left) + np.r_[random.normal(0, 0.5, 4), 0, 0]
        travel = ahead(min(acceleration * stamp, 2 * gap_m) / rate)
        found += tracker.update(frame(car), stamp, travel=travel).track_id.tolist()
    assert set(found[1:]) == {1}


@pytest.mark.parametrize("direction", [1, -1])
def test_who_enters_does_not_get_the_id_of_who_has_just_left(direction):
    tracker = Tracker()
    pairs = set()
    for stamp in np.arange(0, 4, 0.1):
        places = 320 + direction * np.array([170 + 100 * stamp, 560 - 100 * stamp])
        people = {
            n: (max(x - 20, 0), 250, min(x + 20, 640), 350, 0.9, 0) for n, x in enumerate(places) if -10 < x < 650
        }
        pairs |= set(zip(people, ids(tracker, stamp, *people.values()), strict=True))
    assert pairs == {(0, -1), (0, 1), (1, -1), (1, 2)}


@pytest.mark.parametrize(("widths", "hidden_s"), [(2.5, 0.1), (2.5, 0.5), (4, 1)])
def test_a_lost_track_does_not_jump_to_a_neighbour(widths, hidden_s):
    tracker = following(box(100))
    for stamp in np.arange(0.1, hidden_s - 0.05, 0.1):
        ids(tracker, stamp)
    assert [ids(tracker, hidden_s + later, box(100 + 40 * widths)) for later in (0, 0.1)] == [[-1], [2]]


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
@pytest.mark.parametrize(("overdue_s", "expected"), [(-0.2, 1), (0.2, -1)])
@pytest.mark.parametrize("lifetime_s", [None, 1, 10, 60])
def test_a_track_waits_for_a_stated_time(lifetime_s, overdue_s, expected, is_looking):
    tracker = following(box(100), **({"lifetime_s": lifetime_s} if lifetime_s else {}))
    hidden_s = (lifetime_s or LIFETIME_S) + overdue_s
    for stamp in np.arange(0.1, hidden_s - 0.05, 0.1) if is_looking else ():
        assert ids(tracker, stamp) == []
    assert ids(tracker, hidden_s, box(100)) == [expected]


@pytest.mark.parametrize("lifetime_s", [0, LIFETIME_S])
@pytest.mark.parametrize("interval_s", [1, 4, 60])
@pytest.mark.parametrize(("missed", "expected"), [(2, 1), (4, -1)])
def test_a_slow_camera_gets_ids_that_outlast_two_missed_frames(missed, expected, interval_s, lifetime_s):
    tracker = Tracker(lifetime_s=lifetime_s)
    stamps = (interval_s * (step + 0.02 * (step % 3)) for step in itertools.count())
    assert [ids(tracker, next(stamps), box(100 + step % 2)) for step in range(5)] == [[-1]] + [[1]] * 4
    for _ in range(missed):
        ids(tracker, next(stamps))
    assert ids(tracker, next(stamps), box(100)) == [expected]


def test_a_camera_that_slows_down_gets_ids_again():
    tracker = following(box(100))
    found = [ids(tracker, stamp, box(100)) for stamp in range(5, 50, 5)]
    assert found[3:] == [[2]] * 6


@pytest.mark.parametrize("lifetime_s", [-1, np.nan])
def test_a_lifetime_that_is_none_is_refused(lifetime_s):
    with pytest.raises(TkdnnError, match="lifetime_s"):
        Tracker(lifetime_s=lifetime_s)


@pytest.mark.parametrize("error_s", [-0.04, -0.1, 0.05])
def test_jitter_in_the_stamps_changes_no_id(error_s):
    tracker = Tracker()
    found = [ids(tracker, step / 30 + error_s * (step % 10 == 9), box(100 + 3 * step)) for step in range(60)]
    assert found[1:] == [[1]] * 59


@pytest.mark.parametrize("rate", [1, 10, 30])
def test_one_stray_stamp_of_any_size_ends_no_track(rate):
    sizes = np.geomspace(0.005, 1.7e9, 80)
    for error_s in *sizes, *-sizes, *np.arange(-4, 4, 0.25) / rate, np.nan:
        tracker = Tracker()
        for step in range(14):
            stamp = 1.7e9 + step / rate + (error_s if step == 8 else 0)
            found = ids(tracker, stamp, box(100 + 6 * step), box(900))
            if step == 8:
                assert found[0] in (1, -1) and found[1] in (2, -1), error_s
            elif step:
                assert found == [1, 2], error_s


@pytest.mark.parametrize("frames", [4, 10, 100])
def test_a_bag_that_loops_starts_new_tracks(frames):
    tracker = Tracker()
    for loop in range(1, 4):
        assert [ids(tracker, 50 + step / 10, box(100)) for step in range(frames)] == [[-1]] + [[loop]] * (frames - 1)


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


def test_no_kind_of_input_is_compiled_after_the_warm_up():
    internals.warm_up()
    tracker = following(box(100), box(300))
    given = frame(box(100), box(300))
    xyxy = np.asfortranarray(given.xyxy, np.float64)
    xyxy.flags.writeable = False
    other = replace(given, xyxy=xyxy, score=np.float16(given.score), class_id=np.uint8(given.class_id))
    for stamp, warp in (1, np.eye(3, dtype=int)), (np.float32(2), np.eye(3).T), (3.0, np.eye(3).tolist()):
        assert tracker.update(other, stamp, warp).track_id.tolist() == [1, 2]
    tracker.update(other, 4, travel=Travel([0, 0, 0], np.float32([[1.7, 0], [0.5, 0]])[:, 0]))
    assert len(internals._step.signatures) == 1


def test_the_filter_agrees_with_the_textbooks_matrices():
    def sighting(x):
        boxes = np.zeros(1, BOX)
        boxes["value"] = x, 50, 100, 100
        boxes["score"] = 1
        return boxes[0]

    noise, speed, acceleration = (
        100 * each[0] for each in (track_filter.NOISE, track_filter.FIRST_SPEED, track_filter._ACCELERATION)
    )
    track = np.zeros(1, track_filter.TRACK)[0]
    track_filter.start_track(track, sighting(0))
    mean = np.zeros(2)
    covariance = np.diag([noise**2, speed**2])
    for seconds, x in [(0.1, 12), (0.5, 40), (0.03, 47), (1.0, 90)]:
        step = np.array([[1, seconds], [0, 1]])
        drift = acceleration**2 * np.array([[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]])
        mean = step @ mean
        covariance = step @ covariance @ step.T + drift
        gain = covariance[0] / (covariance[0, 0] + noise**2)
        mean = mean + gain * (x - mean[0])
        covariance = covariance - np.outer(gain, covariance[0])
        track_filter.predict(track, seconds)
        track_filter.correct(track, sighting(x))
        assert [track["value"][0], track["rate"][0]] == pytest.approx(mean)
        spreads = [100**2 * track[name][0] for name in ("variance", "covariance", "rate_variance")]
        assert spreads == pytest.approx(covariance.flat[[0, 1, 3]])


def test_the_assignment_is_as_good_as_scipys():
    random = np.random.default_rng(0)
    for _ in range(300):
        tracks, boxes = random.integers(1, 14, 2)
        table = random.random((tracks, boxes)).round(random.integers(1, 4)) * (random.random((tracks, boxes)) < 0.5)
        chosen = assign(np.where(table > 0, np.arange(boxes), -1), table, int(boxes))
        paired = np.flatnonzero(chosen >= 0)
        assert len(set(chosen[paired])) == len(paired)
        assert table[paired, chosen[paired]].sum() == pytest.approx(table[linear_sum_assignment(-table)].sum())
