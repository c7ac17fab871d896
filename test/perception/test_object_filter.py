"""The one list of objects, against scenes whose truth is known."""

import itertools

import numpy as np
import pytest

from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.object_filter import LIFETIME_S, MAX_OBJECTS, ObjectFilter, Sightings


class Rig:
    def __init__(self, noise=0.0):
        self.filter = ObjectFilter(["a", "b"], ("person", "dog"), itertools.count(10_000))
        self._noise, self._random = noise, np.random.default_rng(0)

    def see(self, camera, seconds, places, class_id=0):
        """`places` has each track's x and y."""
        count = len(places)
        columns = np.zeros((count, 4), np.float32), np.ones(count, np.float32), np.full(count, class_id, np.int32)
        boxes = Detections(*columns, ("person", "dog"), track_id=np.array(list(places), np.int64))
        position = np.array([[*place, 0.9] for place in places.values()]).reshape(-1, 3)
        position += self._random.normal(0, self._noise, position.shape)
        covariance, size = np.tile(np.eye(3) * 0.1**2, (count, 1, 1)), np.tile([0.5, 0.5, 1.7], (count, 1))
        self.filter.update(
            camera, round((100 + seconds) * 1e9), Sightings(boxes, position, covariance, size, np.zeros(3))
        )
        return self.filter.objects()


def test_a_late_cameras_frames_do_not_drag_a_fast_object_back():
    rig = Rig(noise=0.05)
    for now in np.arange(0.3, 3, 0.1):
        rig.see("a", now, {1: (3 * now, 0)})
        objects = rig.see("b", now - 0.25, {2: (3 * (now - 0.25), 0)})
    assert objects.id.tolist() == [1] and rig.filter.stamp_ns == round((100 + now) * 1e9)
    assert objects.position[0] == pytest.approx([3 * now, 0, 0.9], abs=0.12)
    assert objects.velocity[0] == pytest.approx([3, 0, 0], abs=0.25) and abs(objects.heading[0]) < 0.1


def test_an_object_keeps_its_id_across_a_gap_between_cameras_and_then_goes_in_time():
    rig, counts = Rig(), {}
    for step in range(60):
        now = step / 10
        rig.see("a", now, {1: (now, 0)} if now < 2 else {})
        counts[step] = rig.see("b", now, {2: (now, 0)} if 2.7 < now <= 4 else {}).id.tolist()
    assert all(counts[step] == [1] for step in range(50))
    assert counts[round((4 + LIFETIME_S) * 10) + 1] == []


def test_people_who_walk_side_by_side_or_cross_stay_themselves():
    rig = Rig(noise=0.05)
    for now in np.arange(0, 4, 0.07):
        places = [(now, 0), (now, 0.5), (4 - now, 0.2)]
        rig.see("a", now, dict(zip((1, 2, 3), places, strict=True)))
        objects = rig.see("b", now, dict(zip((6, 5, 4), places, strict=True)))
    assert objects.id.tolist() == [1, 2, 3] and objects.position[:, :2] == pytest.approx(np.array(places), abs=0.15)


def test_another_class_at_the_same_place_is_another_object():
    rig = Rig()
    rig.see("a", 0, {1: (1, 0)})
    assert rig.see("b", 0, {2: (1, 0)}, class_id=1).class_id.tolist() == [0, 1]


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


def test_unconfirmed_and_unranged_boxes_make_no_object():
    assert len(Rig().see("a", 0, {-1: (1, 0), 1: (np.nan, 0)})) == 0


def test_stamps_that_jump_start_it_anew_with_new_ids():
    rig = Rig()
    rig.see("a", 50, {1: (1, 0)})
    assert rig.see("a", 0, {2: (1, 0)}).id.tolist() == [2]
    assert rig.see("a", 900, {2: (1, 0)}).id.tolist() == [10_000]


def test_a_camera_on_another_clock_is_named_and_takes_over_once_it_is_alone():
    rig = Rig()
    for now in (0, 0.7, 1.4):
        rig.see("a", 30 + now, {1: (1, 0)})
        with pytest.raises(GeometryError, match=r"30\.0 s behind"):
            rig.see("b", now, {2: (1, 0)})
    assert rig.see("b", 2.5, {2: (1, 0)}).id.tolist() == [2]


def test_the_list_is_bounded_while_the_stamps_stand_still():
    rig = Rig()
    for first in range(0, 1500, 300):
        objects = rig.see("a", 0, {number: (5.0 * number, 0) for number in range(first, first + 300)})
    assert len(objects) == MAX_OBJECTS


def test_what_a_camera_saw_before_it_went_blind_stays_for_longer_and_keeps_its_id():
    rig = Rig()
    rig.see("a", 0, {1: (1, 0)})
    rig.filter.set_blind("a", True)
    assert [len(rig.see("b", now, {})) for now in (1, 2, 3)] == [1, 1, 1]
    rig.filter.set_blind("a", False)
    assert rig.see("a", 3.1, {-1: (1, 0)}).id.tolist() == rig.see("a", 3.2, {7: (1, 0)}).id.tolist() == [1]
    rig.filter.set_blind("a", True)
    assert [len(rig.see("b", now, {})) for now in (8, 8.3)] == [1, 0]
