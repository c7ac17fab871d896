import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from support import bags
from support.cli import tkdnn
from support.random_objects import random_objects
from tkdnn_ros.bags.results.provenance import Provenance
from tkdnn_ros.bags.results.writer import writing_bag
from tkdnn_ros.messages.objects import encode_objects
from tkdnn_ros.messages.results import Header, encode_detections
from tkdnn_ros.messages.topics import DETECTIONS, OBJECTS
from tkdnn_ros.perception.scene import Scene
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.tables import to_json
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.compare.verdict import failures

PEOPLE = bags.detections_of([("person", 0.9, (0, 0, 50, 100)), ("person", 0.8, (200, 0, 250, 100))])
STEADY = [(1, 2)] * 20


def scene(second, places=((5, 0, 1), (5, 1, 1)), ids=(1, 2), frame="odom", name="person"):
    objects = random_objects(len(places), labels=(name,))
    return Scene(second * 10**9, frame, replace(objects, position=np.array(places, float), id=np.array(ids)))


def scenes(from_second=0, **changes):
    return [scene(second, **(changes if second >= from_second else {})) for second in range(20)]


@pytest.fixture
def bag(tmp_path):
    numbers = itertools.count()

    def write(ids=STEADY, objects=None, **options):
        path = tmp_path / str(next(numbers))
        with writing_bag(path) as writer:
            writer.describe(Provenance(options=options))
            writer.add_topic("/robot/front/detections", DETECTIONS)
            for second, pair in enumerate(ids):
                boxes = replace(PEOPLE, track_id=pair and np.array(pair))
                writer.write("/robot/front/detections", second, encode_detections(Header(second, 0, ""), boxes))
            if objects is not None:
                writer.add_topic("/robot/objects", OBJECTS)
                for order, each in enumerate(objects):
                    writer.write("/robot/objects", order, encode_objects(each))
        return path

    return write


def test_the_same_tracks_pass_under_other_numbers_and_confirmed_a_little_later(bag):
    renamed = bag([(-1, 1)] * 2 + [(70, 1)] * 18, scenes(places=[(5, 1.1, 1), (5, 0, 1)], ids=(1, 70)))
    found = to_json(compare(bag(STEADY, scenes()), renamed))
    assert found["failures"] == [] and found["cameras"]["front"]["ids"] == {"compared": 40, "changed": 0}
    assert (found["objects"]["same"], found["objects"]["farthest_m"]) == (40, pytest.approx(0.1))


@pytest.mark.parametrize(
    ("ending", "changed"), [((2, 1), 10), ((1, 3), 5), ((1, -1), 3)], ids=["switch", "split", "lost"]
)
def test_a_change_of_track_fails_in_either_bag_unless_it_is_allowed(bag, ending, changed):
    for pair in itertools.permutations([bag(), bag(STEADY[:15] + [ending] * 5)]):
        (failure,) = failures(compare(*pair))
        assert failure.startswith(f"front: {changed} of 40 tracked boxes are on another track")
        assert failures(compare(*pair, Tolerances(max_id_changes=changed / 40))) == []


def test_what_only_one_bag_has_is_noted_and_not_judged(bag):
    found = to_json(compare(bag(STEADY, scenes()), bag([None] * 20)))
    assert found["passed"] and "objects" not in found and "ids" not in found["cameras"]["front"]
    assert [note.split(",")[0] for note in found["notes"]] == [
        "Only the reference has track ids",
        "Only the reference has objects in metres",
    ]


def test_a_run_that_tracked_but_confirmed_nothing_fails(bag):
    (failure,) = failures(compare(bag(), bag([(-1, -1)] * 20, track=True)))
    assert "1 as none (18), 2 as none (18)" in failure


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (scenes(15, places=[(5, 0, 1), (5, 1, 1.3)]), "5 are more than 0.2 m from their partner, 0 missed and 0 extra"),
        (scenes(15, places=[(5, 0, 1)], ids=[1]), "5 missed and 0 extra"),
        (scenes(15, places=[(5, 0, 1), (5, 1, 1), (5, 1, 1)], ids=[1, 2, 3]), "0 missed and 5 extra"),
        (scenes(15, places=[(5, 0, 1), (np.nan, 1, 1)]), "5 missed and 5 extra"),
        (scenes(15, name="dog"), "10 missed and 10 extra"),
        (scenes(15, ids=(2, 1)), "10 of 40 objects are on another track"),
        (scenes(frame="map"), "in odom, the candidate's in map"),
        (scenes()[3:], "3 of 20 lists missing"),
        ([], "no list of objects is in both bags"),
    ],
)
def test_changed_objects_fail(bag, candidate, words):
    (failure,) = failures(compare(bag(objects=scenes()), bag(objects=candidate)))
    assert failure.startswith("objects: ") and words in failure


def test_lists_pair_by_stamp_and_then_by_order(bag):
    first, second, later = scene(1), scene(1, places=[(9, 0, 1), (9, 1, 1)]), scene(2, places=[(0, 0, 1), (0, 1, 1)])
    reference = bag(objects=[first, second, later])
    assert failures(compare(reference, bag(objects=[later, scene(0), first, second, first]))) == []
    assert failures(compare(reference, bag(objects=[second, first, later])))


def test_the_command_takes_the_tolerance_in_metres_and_reports(bag, tmp_path):
    pair = bag(objects=scenes()), bag(objects=scenes(places=[(6.5, 0, 1), (6.5, 1, 1)]))
    failed = tkdnn("compare", *pair, "--html", tmp_path / "report.html")
    assert failed.returncode == 1 and "0 of 40 ids changed. 40 of 40 objects changed." in failed.stdout
    assert "1.500" in (tmp_path / "report.html").read_text()
    passed = tkdnn("compare", *pair, "--position-tolerance", 1.6, "--json")
    assert passed.returncode == 0 and json.loads(passed.stdout)["objects"]["same"] == 40
