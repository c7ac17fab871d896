"""The one list of objects, against bodies whose truth is known."""

import itertools

import numpy as np
import pytest

from tkdnn_ros.perception.measurement import BODY
from tkdnn_ros.perception.object_filter import MAX_OBJECTS, ObjectFilter, update_objects
from tkdnn_ros.perception.object_state import FrameTiming, Lifetimes

LABELS = ("person", "dog")
LIFETIMES = Lifetimes(unconfirmed_s=0.35, listed_s=1.0, track_s=3.0)


class Rig:
    """Two cameras, "a" and "b", with no other sensor."""

    def __init__(self, noise=0.0, has_appearance=False):
        self._is_reidentified = np.array([has_appearance, False])
        self.filter = ObjectFilter(2, itertools.count(10_000))
        self.footprints = None
        self._noise = noise
        self._random = np.random.default_rng(0)
        self._newest = 0.0

    def see(self, camera, seconds, places, class_id=0):
        """`places` has each track's x and y."""
        bodies = np.zeros(len(places), BODY)
        bodies["position"] = np.reshape([[*place, 0.9] for place in places.values()], (-1, 3))
        bodies["position"] += self._random.normal(0, self._noise, (len(places), 3))
        bodies["covariance"] = np.eye(3) * 0.1**2
        bodies["size"] = 0.5, 0.5, 1.7
        bodies["track_id"] = list(places)
        bodies["class_id"] = class_id
        bodies["score"] = 1
        bodies["same_as"] = -1
        time = float(seconds)
        timing = FrameTiming("ab".index(camera), time, time, LIFETIMES)
        self.filter.number_objects(update_objects(self.filter.table, bodies, timing, 0.0, self._is_reidentified))
        self._newest = max(self._newest, time)
        objects, self.footprints = self.filter.objects(self._newest, LABELS, np.ones((2, len(LABELS) + 1), bool))
        return objects


def test_a_late_cameras_frames_do_not_drag_a_fast_object_back():
    rig = Rig(noise=0.05)
    for now in np.arange(0.3, 3, 0.1):
        rig.see("a", now, {1: (3 * now, 0)})
        objects = rig.see("b", now - 0.25, {2: (3 * (now - 0.25), 0)})
    assert objects.id.tolist() == [1]
    assert objects.position[0] == pytest.approx([3 * now, 0, 0.9], abs=0.12)
    assert objects.velocity[0] == pytest.approx([3, 0, 0], abs=0.25) and abs(objects.heading[0]) < 0.1


def test_an_object_keeps_its_id_across_a_gap_between_cameras_and_then_goes_in_time():
    rig, counts = Rig(), {}
    for step in range(60):
        now = step / 10
        rig.see("a", now, {1: (now, 0)} if now < 2 else {})
        counts[step] = rig.see("b", now, {2: (now, 0)} if 2.7 < now <= 4 else {}).id.tolist()
    assert all(counts[step] == [1] for step in range(50))
    assert counts[round((4 + LIFETIMES.listed_s) * 10) + 1] == []


def test_people_who_walk_side_by_side_or_cross_stay_themselves():
    rig = Rig(noise=0.05)
    for now in np.arange(0, 4, 0.07):
        places = [(now, 0), (now, 0.5), (4 - now, 0.2)]
        rig.see("a", now, dict(zip((1, 2, 3), places, strict=True)))
        objects = rig.see("b", now, dict(zip((6, 5, 4), places, strict=True)))
    assert objects.id.tolist() == [1, 2, 3] and objects.position[:, :2] == pytest.approx(np.array(places), abs=0.15)


def test_another_class_at_the_same_place_is_the_same_object():
    rig = Rig()
    rig.see("a", 0, {1: (1, 0)})
    assert rig.see("b", 0, {2: (1, 0)}, class_id=1).id.tolist() == [1]


def test_twins_from_a_bad_first_range_become_one():
    rig = Rig()
    rig.see("a", 0, {1: (5, 0)})
    assert len(rig.see("b", 0, {2: (7, 0)})) == 2
    for now in np.arange(0.1, 2, 0.1):
        rig.see("a", now, {1: (5, 0)})
        objects = rig.see("b", now, {2: (5, 0)})
    assert objects.id.tolist() == [1]


def test_a_moments_wrong_depth_is_passed_over_and_a_lasting_change_is_believed():
    rig, seen = Rig(), {}
    for step in range(40):
        seen[step] = rig.see("a", step / 10, {1: (2 if step in (20, 21) or step >= 30 else 6, 0)})
    assert all(each.id.tolist() == [1] for each in seen.values())
    assert seen[21].position[0, 0] == pytest.approx(6) and seen[34].position[0, 0] == pytest.approx(2)
    assert max(np.abs(each.velocity).max() for each in seen.values()) < 0.1


def test_unconfirmed_and_unranged_boxes_make_no_object_but_the_first_has_a_footprint():
    rig = Rig()
    assert len(rig.see("a", 0, {-1: (1, 0), 1: (np.nan, 0)})) == 0
    assert rig.footprints[:, :2].tolist() == [[1, 0]]


def test_an_id_is_never_given_twice():
    rig = Rig()
    assert rig.see("a", 0, {2: (1, 0)}).id.tolist() == [2]
    rig.filter.clear()
    assert rig.see("a", 900, {2: (1, 0)}).id.tolist() == [10_000]


def test_the_list_is_bounded_while_the_stamps_stand_still():
    rig = Rig()
    for first in range(0, 1500, 300):
        objects = rig.see("a", 0, {number: (5.0 * number, 0) for number in range(first, first + 300)})
    assert len(objects) == MAX_OBJECTS


def places_by_id(objects):
    assert len(set(objects.id.tolist())) == len(objects)
    return dict(zip(objects.id.tolist(), map(tuple, objects.position[:, :2].round(1).tolist()), strict=True))


def watch(rig, start, end, **places_by_camera):
    """The objects after each tenth of a second in which the cameras see the same places."""
    return [
        [rig.see(camera, now, places) for camera, places in places_by_camera.items()][-1]
        for now in np.arange(start, end - 0.05, 0.1)
    ]


@pytest.mark.parametrize("camera", "ab")
@pytest.mark.parametrize("away_s", [0.7, 2, 20])
def test_appearance_gives_an_id_back_anywhere_and_at_no_speed(away_s, camera):
    rig = Rig(has_appearance=True)
    for now in np.arange(0, 1, 0.1):
        rig.see("a", now, {1: (now, 0)})
    for objects in watch(rig, 1 + away_s, 2 + away_s, **{camera: {1: (9, 5)}}):
        assert places_by_id(objects) == {1: (9, 5)} and not objects.velocity.any()


@pytest.mark.parametrize("apart", [0.5, 3])
def test_a_swap_that_appearance_corrects_renames_both_and_moves_neither(apart):
    rig = Rig(has_appearance=True)
    watch(rig, 0, 1, a={1: (3, 0), 2: (3, apart)})
    for objects in watch(rig, 1, 2, a={2: (3, 0), 1: (3, apart)}):
        assert places_by_id(objects) == {2: (3, 0), 1: (3, apart)} and not objects.velocity.any()


def test_a_young_id_gives_way_to_the_old_one():
    rig = Rig(has_appearance=True)
    watch(rig, 0, 1, a={1: (3, 0)})
    watch(rig, 2.5, 3, a={2: (3.5, 1)})
    assert all(places_by_id(objects) == {1: (3.5, 1)} for objects in watch(rig, 3, 4, a={1: (3.5, 1)}))


def test_a_stranger_at_the_door_never_has_the_id_of_who_left():
    rig = Rig(has_appearance=True)
    watch(rig, 0, 1, a={1: (3, 0)})
    assert all(objects.unseen_s.min() > 0 for objects in watch(rig, 1.3, 1.5, a={-1: (3, 0)}))
    for objects in watch(rig, 1.5, 2.5, a={2: (3, 0)}):
        assert objects.id[objects.unseen_s == 0].tolist() == [2]


def test_look_alikes_in_two_cameras_are_two_objects():
    rig = Rig(has_appearance=True)
    for objects in watch(rig, 0, 1, a={1: (3, 0)}, b={1: (-3, 0)}):
        assert places_by_id(objects) == {1: (3, 0), 10_000: (-3, 0)}


def test_two_cameras_tracks_at_one_place_keep_one_id_until_only_the_older_is_left():
    rig = Rig(has_appearance=True)
    watch(rig, 0, 1, a={5: (3, 0)})
    assert all(objects.id.tolist() == [5] for objects in watch(rig, 1, 2, a={5: (3, 0)}, b={2: (3, 0)}))
    assert watch(rig, 2, 3, a={}, b={2: (3, 0)})[-1].id.tolist() == [2]
