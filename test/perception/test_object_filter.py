"""The one list of objects, against bodies whose truth is known."""

import itertools

import numpy as np
import pytest

from tkdnn_ros.perception.measurement import BODY
from tkdnn_ros.perception.object_filter import MAX_OBJECTS, Lifetimes, ObjectFilter

LABELS = ("person", "dog")
LIFETIMES = Lifetimes(unconfirmed_s=0.35, listed_s=1.0, track_s=3.0)


class Rig:
    """Two cameras, "a" and "b", with no other sensor."""

    def __init__(self, noise=0.0):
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
        self.filter.update("ab".index(camera), bodies, float(seconds), float(seconds), LIFETIMES, 0.0)
        self._newest = max(self._newest, float(seconds))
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
