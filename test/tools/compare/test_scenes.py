"""`compare` on what a planner is told: ids, objects, obstacles and silence."""

import base64
import itertools
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from support import bags
from support.cli import assert_refused, tkdnn
from support.random_objects import random_objects
from tkdnn_ros.bags.results_writer import Provenance, writing_bag
from tkdnn_ros.messages.results import (
    Header,
    encode_cloud,
    encode_detections,
    encode_object_states,
    encode_objects,
    encode_obstacles,
)
from tkdnn_ros.messages.topics import CLOUD, DETECTIONS, OBJECTS
from tkdnn_ros.perception.objects import UNKNOWN_CLASS, Scene
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.tables import to_json
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.compare.verdict import failures

MS = 10**6
BOXES = [("person", 0.9, (0, 0, 50, 100)), ("person", 0.8, (200, 0, 250, 100))]
STEADY = [(1, 2)] * 20
ENCODERS = {"objects": encode_objects, "object_states": encode_object_states, "obstacles": encode_obstacles}
STATES = ("objects", "object_states")
OBSTACLES = ("obstacles",)


def line(start, end, step=0.05):
    count = round(np.linalg.norm(np.subtract(end, start)) / step) + 1
    return np.linspace((*start, 0.5), (*end, 0.5), count)


def post(x, y):
    return np.linspace((x, y, 0.1), (x, y, 0.4), 4)


def outline(x, y, side=0.5):
    corners = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1), (1, 1)]) * side / 2 + (x, y)
    return np.vstack([line(*ends) for ends in itertools.pairwise(corners)])


WALLS = np.vstack([line((0, 4), (9, 4)), line((0, -4), (9, -4)), line((9, -4), (9, 4))])


def scene(ms, places=((5, 0, 1), (5, 1, 1)), ids=(1, 2), frame="odom", name="person", points=(WALLS,), **columns):
    """Each of `columns` is one value for all objects, or one for each."""
    objects = replace(random_objects(len(places), labels=(name,)), id=np.array(ids, int))
    plain = {"velocity": 0, "size": (0.5, 0.5, 1.8), "heading": 0, "score": 0.9, "covariance": np.eye(3) / 1000}
    for key, value in {**plain, "position": np.reshape(places, (-1, 3)), **columns}.items():
        getattr(objects, key)[:] = value
    return Scene(ms * MS, frame, objects, obstacles=np.vstack([np.empty((0, 3)), *points]).astype(np.float32))


def scenes(start=0, stop=None, count=20, **changes):
    """A scene every 100 ms. Those from `start` to `stop` have the changes."""
    changed = range(count)[start:stop]
    return [scene(100 * number, **(changes if number in changed else {})) for number in range(count)]


@pytest.fixture
def bag(tmp_path):
    numbers = itertools.count()

    def write(said=None, topics=("objects",), ids=STEADY, cameras=None, boxes=None, encoders=ENCODERS, **options):
        """`cameras` gives each one's stamps in ms. `boxes` gives the frames that have other boxes, by their stamp."""
        path = tmp_path / str(next(numbers))
        with writing_bag(path) as writer:
            writer.describe(Provenance(options=options))
            for name, stamps in (cameras or {"front": range(0, 100 * max(20, len(said or ())), 100)}).items():
                for topic in (f"/robot/{name}/detections", f"/robot/{name}/located"):
                    writer.add_topic(topic, DETECTIONS)
                    for ms, pair in zip(stamps, itertools.cycle(ids)):
                        found = bags.detections_of((boxes or {}).get(ms, BOXES))
                        found = replace(found, track_id=pair and np.array([*pair, -1][: len(found)], int))
                        writer.write(topic, ms * MS, encode_detections(Header.at(ms * MS), found))
            for name in topics if said is not None else ():
                writer.add_topic(f"/robot/{name}", OBJECTS if name == "objects" else CLOUD)
                for order, each in enumerate(said):
                    writer.write(f"/robot/{name}", order, encoders[name](each))
        return path

    return write


def only_failure(*arguments):
    (failure,) = failures(compare(*arguments))
    return failure


def test_the_same_tracks_pass_under_other_numbers_and_confirmed_a_little_later(bag):
    renamed = bag(scenes(places=[(5, 1.1, 1), (5, 0, 1)], ids=(1, 70)), ids=[(-1, 1)] * 2 + [(70, 1)] * 18)
    found = to_json(compare(bag(scenes()), renamed))
    assert found["failures"] == [] and found["cameras"]["front"]["ids"] == {"compared": 40, "changed": 0}
    assert (found["objects"]["same"], found["objects"]["farthest_m"]) == (40, pytest.approx(0.1))
    assert list(found["cameras"]) == ["front"], "located is no camera"


@pytest.mark.parametrize(
    ("ending", "changed"), [((2, 1), 10), ((1, 3), 5), ((1, -1), 3)], ids=["switch", "split", "lost"]
)
def test_a_change_of_track_fails_in_either_bag_unless_it_is_allowed(bag, ending, changed):
    for pair in itertools.permutations([bag(), bag(ids=STEADY[:15] + [ending] * 5)]):
        assert only_failure(*pair).startswith(f"front: {changed} of 40 tracked boxes are on another track")
        assert failures(compare(*pair, Tolerances(max_id_changes=changed / 40))) == []


def test_an_output_that_is_lost_fails_whatever_is_allowed_and_one_that_is_gained_is_noted(bag):
    whole, bare = bag(scenes(), ENCODERS), bag(ids=[None])
    outputs = ["track ids", "objects in metres", "object states", "obstacles"]
    lost = failures(compare(whole, bare, Tolerances(max_missing_frames=1, max_id_changes=1)))
    assert [each.split(".")[0] for each in lost] == [f"bags: only the reference has {each}" for each in outputs]
    gained = to_json(compare(bare, whole))
    assert gained["passed"] and "objects" not in gained and "ids" not in gained["cameras"]["front"]
    assert [note.split(",")[0] for note in gained["notes"]] == [f"Only the candidate has {each}" for each in outputs]


def test_a_run_that_tracked_but_confirmed_nothing_fails(bag):
    assert "1 as none (18), 2 as none (18)" in only_failure(bag(), bag(ids=[(-1, -1)], track=True))


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (scenes(15, places=[(5, 0, 1), (5, 1, 1.3)]), "5 are more than 0.2 m from their partner, 0 missed and 0 extra"),
        (scenes(15, places=[(5, 0, 1)], ids=[1]), "5 missed and 0 extra"),
        (scenes(15, places=[(5, 0, 1), (5, 1, 1), (5, 1, 1)], ids=[1, 2, 3]), "0 missed and 5 extra"),
        (scenes(15, places=[(5, 0, 1), (np.nan, 1, 1)]), "5 missed and 5 extra"),
        (scenes(places=[], ids=[]), "40 missed and 0 extra"),
        (scenes(15, name="dog"), "10 missed and 10 extra"),
        (scenes(15, ids=(2, 1)), "10 of 40 objects are on another track"),
        (scenes(15, size=(0.5, 0.13, 1.8)), "10 of 40 objects have another size"),
        (scenes(15, size=(0.5, 0.5, np.nan)), "By class: person 10."),
        (scenes(frame="map"), "in odom, the candidate's in map"),
        (scenes()[3:], "3 of 20 messages missing"),
        ([], "no message is in both bags"),
    ],
)
def test_changed_objects_fail(bag, candidate, words):
    failure = only_failure(bag(scenes()), bag(candidate))
    assert failure.startswith("objects: ") and words in failure


CAR = {"size": (4.4, 1.8, 1.5), "heading": 0.3}
WALKING = {"velocity": (0, 1.2, 0)}


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        (CAR, {**CAR, "heading": 0.3 + np.radians(20)}, "40 of 40 oblong objects have turned"),
        (CAR, {**CAR, "size": (1.8, 4.4, 1.5)}, "40 of 40 oblong objects have turned"),
        (CAR, {**CAR, "heading": 0.4 - np.pi}, None),
        (CAR, {"size": (1.9, 4.0, 1.6), "heading": 0.3 + np.pi / 2}, None),
        ({}, {"heading": 0.8, "size": (0.59, 0.42, 1.7)}, None),
        (WALKING, {}, "36 of 40 moving objects have another velocity"),
        ({}, {"velocity": [(0.5, 0, 0), (0, 0, 0)]}, "18 of 20 moving objects have another velocity"),
        (WALKING, {"velocity": (1.2, 0, 0)}, "another velocity"),
        (WALKING, {"velocity": np.nan}, "another velocity"),
        (WALKING, {"velocity": (0.2, 1.4, 0)}, None),
        (WALKING, {**WALKING, "start": 2}, None),
        ({"velocity": (12, 0, 0)}, {"velocity": (13, 0, 0)}, None),
    ],
)
def test_headings_count_where_a_footprint_has_one_and_velocities_where_it_moves(bag, reference, candidate, words):
    found = failures(compare(bag(scenes(**reference), STATES), bag(scenes(**candidate), STATES)))
    assert (len(found) == 1 and words in found[0]) if words else found == []


def test_clutter_does_not_hide_a_lost_person(bag):
    def room(count):
        places = [(x, 3, 1) for x in range(60)] + [(5, 0, 1)]
        classes = [UNKNOWN_CLASS] * 60 + [0]
        return bag(scenes(places=places[:count], ids=range(count), class_id=classes[:count]), STATES)

    assert only_failure(room(61), room(60)).startswith("objects: 20 of 20 objects changed")
    assert "unknown objects: 100 of 1200" in failures(compare(room(60), room(55)))[0]


def test_states_are_read_by_the_names_of_their_fields(bag):
    def encode(each, names=("unseen_s", "vz", "vy", "vx")):
        layout = np.dtype([("id", "<u4"), *((name, "<f4") for name in names)])
        rows = np.array([(number, 7, 0, 1.2, 0) for number in each.objects.id], layout)
        return encode_cloud(Header.at(each.stamp_ns, "odom"), layout, rows[None])

    reference = bag(scenes(**WALKING), STATES)
    found = compare(reference, bag(scenes(), STATES, encoders=ENCODERS | {"object_states": encode}))
    assert failures(found) == [] and found.objects.moving == 40
    broken = bag(scenes(), STATES, encoders=ENCODERS | {"object_states": lambda each: encode(each, "abcd")})
    assert_refused(tkdnn("compare", reference, broken), "object_states: it is no whole cloud with the fields id, vx")


def test_messages_pair_by_stamp_and_where_frames_repeat_it_by_order(bag):
    first, second, later = scene(1), scene(1, places=[(9, 0, 1), (9, 1, 1)]), scene(2, places=[(0, 0, 1), (0, 1, 1)])
    looped = {"cameras": {"front": [1, 1, 2]}}
    reference = bag([first, second, later], **looped)
    assert failures(compare(reference, bag([later, first, second], **looped))) == []
    assert failures(compare(reference, bag([second, first, later], **looped)))
    assert "1 of 3 messages missing" in only_failure(reference, bag([first, later], **looped))


def crossing(stamps):
    """A cyclist at 6 m/s, beside a wall that comes into view at 4 m/s."""
    said = []
    for ms in stamps:
        y = 6 * ms / 1000
        points = (outline(5, y), line((0, -4), (1 + 4 * ms / 1000, -4)))
        said.append(scene(ms, [(5, y, 1)], [1], points=points, velocity=(0, 6, 0)))
    return said


RIGS = {
    "15 and 12 Hz": {"left": list(range(0, 2000, 67)), "right": list(range(30, 2000, 83))},
    "synchronised": {"left": list(range(0, 2000, 100)), "right": list(range(0, 2000, 100))},
    "1 ms apart": {"left": list(range(0, 2000, 100)), "right": list(range(1, 2000, 100))},
}


@pytest.mark.parametrize("cameras", RIGS.values(), ids=RIGS)
def test_runs_that_form_other_batches_pass_and_a_silence_in_either_fails(bag, cameras):
    def run(stamps):
        return bag(crossing(stamps), ENCODERS, cameras=cameras)

    each_frame = run(sorted(cameras["left"] + cameras["right"]))
    after_left, after_right = run(cameras["left"]), run(cameras["right"])
    for pair in ((each_frame, after_right), (after_left, after_right), (after_left, each_frame)):
        found = compare(*pair)
        assert failures(found) == [] and found.objects.same >= 20 and found.obstacles.compared >= 20
    with_gap = run([ms for ms in cameras["right"] if not 1000 <= ms < 1300])
    assert ["messages missing" in each for each in failures(compare(each_frame, with_gap))] == [True] * 3
    assert ["reference is silent" in each for each in failures(compare(with_gap, after_left))] == [True] * 3


def test_a_message_between_two_of_the_other_bag_is_judged_too(bag):
    cameras = RIGS["15 and 12 Hz"]
    said = crossing(sorted(cameras["left"] + cameras["right"]))
    said = [scene(670, points=()) if each.stamp_ns == 670 * MS else each for each in said]
    reference = bag(crossing(cameras["right"]), OBSTACLES, cameras=cameras)
    assert "false all-clear" in failures(compare(reference, bag(said, OBSTACLES, cameras=cameras)))[0]


def test_speaking_on_after_a_camera_has_died_fails_but_frames_that_the_reference_lacks_do_not(bag):
    dying = {"cameras": {"front": range(0, 1000, 100), "rear": range(0, 2000, 100)}}
    careful, careless = bag(scenes(count=12), OBSTACLES, **dying), bag(scenes(), OBSTACLES, **dying)
    assert "7 of 20 messages come while the reference is silent" in only_failure(careful, careless)
    assert failures(compare(careful, careless, Tolerances(max_missing_frames=1)))
    assert not failures(compare(careful, careless, Tolerances(max_extra_messages=0.35)))
    assert "The candidate is first silent at 1.30 s" in only_failure(careless, careful)
    shorter = bag(scenes(count=12), OBSTACLES, cameras={"front": range(0, 1200, 100)})
    assert failures(compare(shorter, bag(scenes(), OBSTACLES))) == []


def test_one_silent_frame_of_one_camera_counts(bag):
    said = scenes()
    assert "1 of 20 messages missing" in only_failure(bag(said, OBSTACLES), bag(said[:7] + said[8:], OBSTACLES))


def test_another_grid_and_its_noise_pass(bag):
    random = np.random.default_rng(0)
    measured = np.vstack([WALLS, outline(3, 0), post(2, 2)]).repeat(5, axis=0)

    def run(cell):
        said = []
        for ms in range(0, 2000, 100):
            offset = random.uniform(0, cell, 3)
            points = np.round((measured + random.normal(0, 0.01, measured.shape) - offset) / cell) * cell + offset
            said.append(scene(ms, points=(np.unique(points, axis=0), random.uniform(-3, 3, (3, 3)))))
        return bag(said, OBSTACLES)

    found = compare(run(0.05), run(0.1))
    assert failures(found) == [] and found.obstacles.lost.unmatched_points > 0


def test_the_unmatched_points_are_those_that_a_search_of_all_pairs_finds(bag):
    ours, theirs = np.random.default_rng(1).uniform(-6, 6, (2, 900, 3)).astype(np.float32)
    found = compare(*(bag([scene(0, points=[each])], OBSTACLES) for each in (ours, theirs))).obstacles
    is_far = cdist(ours[:, :2], theirs[:, :2]) > 0.2
    assert found.lost.unmatched_points == is_far.all(axis=1).sum() > 100
    assert found.extra.unmatched_points == is_far.all(axis=0).sum()


def test_a_post_that_is_lost_for_a_moment_fails_a_long_drive(bag):
    with_post = bag(scenes(300, 307, count=360, points=(WALLS, post(2, -1))), OBSTACLES)
    without = bag(scenes(count=360), OBSTACLES)
    assert "is lost for 0.60 s from 30.00 s on, near x 2.0, y -1.0" in only_failure(with_post, without)
    assert "is extra for 0.60 s" in only_failure(without, with_post)
    assert failures(compare(with_post, without, Tolerances(obstacle_tolerance_s=0.6))) == []


def test_brief_changes_count_by_their_share_and_lost_ones_sooner(bag):
    said = [scene(100 * number, points=(WALLS, outline(3, 0))[: 1 + (number % 25 == 0)]) for number in range(100)]
    flickering, without = bag(said, OBSTACLES), bag(scenes(count=100), OBSTACLES)
    assert "4 of 100 messages lack an obstacle" in only_failure(flickering, without)
    assert failures(compare(without, flickering)) == []
    assert "4 of 100 messages add an obstacle" in only_failure(without, flickering, Tolerances(max_extra_obstacles=0))


@pytest.mark.parametrize("points", [(), (WALLS * np.nan,), (WALLS * 1e30,), (WALLS[:10],)])
def test_one_false_all_clear_fails(bag, points):
    pair = bag(scenes(count=100), OBSTACLES), bag(scenes(50, 51, count=100, points=points), OBSTACLES)
    assert "1 of 100 messages lack most of the reference's points" in only_failure(*pair)


def test_a_box_at_the_threshold_excuses_its_footprint_but_no_lasting_loss(bag):
    faint = [*BOXES, ("dog", 0.31, (400, 0, 450, 50))]
    empty = bag([scene(ms, points=()) for ms in range(0, 2000, 100)], OBSTACLES)

    def run(stamps, boxes=faint):
        said = [scene(ms, points=[outline(3, 0)] * (ms in stamps)) for ms in range(0, 2000, 100)]
        return bag(said, OBSTACLES, boxes=dict.fromkeys(stamps, boxes))

    assert failures(compare(run([300, 900, 1500]), empty)) == []
    assert failures(compare(run([300, 900, 1500], BOXES), empty))
    assert "is lost for 0.90 s" in only_failure(run(range(0, 1000, 100)), empty)


def standing(x, **columns):
    return {"places": [(x, 0, 1)], "ids": [1], "points": (WALLS, outline(x, 0)), **columns}


NOBODY = {"places": [], "ids": []}
UNSURE = {"covariance": np.eye(3)}


@pytest.mark.parametrize(
    ("reference", "candidate", "is_lost"),
    [
        (standing(3), NOBODY, True),
        (standing(3, score=0.32), NOBODY, False),
        (standing(3, score=0, class_id=UNKNOWN_CLASS), NOBODY, True),
        (standing(3, **UNSURE), NOBODY, True),
        (standing(0.55), standing(0.82), True),
        (standing(7, **UNSURE), standing(7.6, **UNSURE), False),
        (standing(7, **UNSURE), standing(7, **UNSURE, points=[WALLS]), True),
    ],
    ids=["sure", "faint", "unknown", "unsure and gone", "the near side", "a far range", "listed but no obstacle"],
)
def test_only_a_footprint_that_rounding_can_change_is_left_to_the_objects_checks(bag, reference, candidate, is_lost):
    found = failures(compare(bag(scenes(**reference), ENCODERS), bag(scenes(**candidate), ENCODERS)))
    assert any(each.startswith("obstacles: an obstacle is lost") for each in found) == is_lost


def test_a_footprint_that_shifts_briefly_counts_once_as_an_object(bag):
    steady = bag(scenes(**standing(3)), ENCODERS)
    twitching = bag([scene(ms, **standing(3.9 if ms == 700 else 3)) for ms in range(0, 2000, 100)], ENCODERS)
    assert only_failure(steady, twitching).startswith("objects: 1 of 20 objects changed")


def test_the_fringe_of_an_obstacle_counts_only_if_it_stays(bag):
    whole, shorter = (scenes(points=[line((5, -2), (5, end))]) for end in (2, 1.61))
    ring = bag(whole, OBSTACLES)
    assert failures(compare(ring, bag(shorter[:2] + whole[2:], OBSTACLES))) == []
    assert "is lost for 0.70 s" in only_failure(ring, bag(shorter[:8] + whole[8:], OBSTACLES))


def test_obstacles_alone_are_something_to_compare_but_not_in_two_frames_or_with_classes(bag):
    unboxed = bag(scenes(), OBSTACLES, boxes={ms: [] for ms in range(0, 2000, 100)})
    assert failures(compare(unboxed, unboxed)) == []
    pair = bag(scenes(), OBSTACLES), bag(scenes(frame="map"), OBSTACLES)
    assert only_failure(*pair).startswith("obstacles: the reference's are in odom")
    assert "Obstacles have no class, so they were not compared." in compare(*pair, classes="person").notes


def test_the_command_takes_the_tolerance_in_metres_and_reports(bag, tmp_path):
    pair = bag(scenes()), bag(scenes(places=[(6.5, 0, 1), (6.5, 1, 1)]))
    failed = tkdnn("compare", *pair, "--html", tmp_path / "report.html")
    assert failed.returncode == 1 and "0 of 40 ids changed. 40 of 40 objects changed." in failed.stdout
    assert "1.500" in (tmp_path / "report.html").read_text()
    passed = tkdnn("compare", *pair, "--position-tolerance", 1.6, "--json")
    assert passed.returncode == 0 and json.loads(passed.stdout)["objects"]["same"] == 40


def test_the_command_shows_a_lost_obstacle_in_every_form(bag, tmp_path):
    reference = bag(scenes(points=(WALLS, post(6, 1)), frame="<i>odom"), OBSTACLES)
    candidate = bag(scenes(points=(WALLS, post(4, -1)), frame="<i>odom")[:-1], OBSTACLES)
    result = tkdnn("compare", reference, candidate, "--junit", tmp_path / "j.xml", "--html", tmp_path / "r.html")
    assert result.returncode == 1 and re.search(r"lost +19 +1.80 +76 ", result.stdout)
    assert "19 of 19 clouds lack an obstacle, and 19 add one. Only the candidate was silent 1" in result.stdout
    failed = ElementTree.parse(tmp_path / "j.xml").findall("testcase[@classname='obstacles'][failure]")
    assert {"missing messages", "obstacles that stay lost"} <= {each.get("name") for each in failed}
    record = json.loads(tkdnn("compare", reference, candidate, "--json").stdout)
    assert record["obstacles"]["lost"]["longest_at"] == [6, 1] and record["messages"]["obstacles"]["missing"] == 1

    page = (tmp_path / "r.html").read_text()
    assert "1 messages missing" in page and "&lt;i&gt;odom" in page and "<i>" not in page
    assert re.findall(r"At ([\d.]+) s", page) == ["0.00", "1.00"]
    image = cv2.imdecode(np.frombuffer(base64.b64decode(re.search(r"png;base64,([^\"]+)", page)[1]), "u1"), 1)
    assert image[180, 180].tolist() == [82, 82, 255] and image[300, 300].tolist() == [255, 168, 46]  # 60 px a metre
