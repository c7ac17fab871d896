import itertools

import pytest

from support import bags
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results_writer import writing_bag
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.tables import headline, to_json
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.compare.verdict import failures


def person(place, score=0.8, shift=0):
    return "person", score, (200 * place + shift, 0, 200 * place + shift + 100, 100)


def walk(stamps):
    """One person, somewhere else in each frame."""
    return [(stamp, [person(stamp)]) for stamp in stamps]


@pytest.fixture
def bag(tmp_path):
    numbers = itertools.count()
    return lambda frames, **settings: bags.write_results(
        tmp_path / str(next(numbers)), frames if isinstance(frames, dict) else {"front": frames}, **settings
    )


def only_failure(comparison):
    (failure,) = failures(comparison)
    return failure


def test_frames_pair_by_stamp_whatever_their_order_and_the_nodes_name(bag):
    live = bag({"zed/left": walk([3, 1, 2, 4])}, node="/robot/vision/yolo")
    comparison = compare(bag({"zed/left": walk([1, 2, 3])}), live)
    assert failures(comparison) == []
    assert to_json(comparison)["cameras"]["zed/left"]["frames"] == {"compared": 3, "missing": 0, "added": 1}


@pytest.mark.parametrize("stamps", [[0, 0, 0, 0], [1, 2, 1, 2]], ids=["zero", "looped"])
def test_frames_with_one_stamp_pair_by_order(bag, stamps):
    frames = [(stamp, [person(place)]) for place, stamp in enumerate(stamps)]
    assert failures(compare(bag(frames), bag(frames))) == []
    swapped = [frames[2], frames[1], frames[0], frames[3]]
    assert to_json(compare(bag(frames), bag(swapped)))["cameras"]["front"]["boxes"]["missed"] == 2


def test_dropped_frames_fail_unless_they_are_allowed(bag):
    whole, dropped = bag(walk(range(10))), bag(walk([0, 1, 2, 4, 5, 7, 8]))
    assert "3 of 10 frames missing (30%)" in only_failure(compare(whole, dropped))
    assert failures(compare(whole, dropped, Tolerances(max_missing_frames=0.3))) == []


def test_a_lost_camera_fails_whatever_is_allowed(bag):
    comparison = compare(bag({"front": walk([1]), "rear": walk([1])}), bag(walk([1])), Tolerances(max_missing_frames=1))
    assert only_failure(comparison).startswith("rear: none of its 1 frames")


def test_one_lost_box_of_many_fails_but_one_moved_box_does_not(bag):
    frames = walk(range(100))
    reference = bag([*frames, (100, [("stop sign", 0.9, (0, 0, 9, 9)), person(1)])])
    comparison = compare(reference, bag([*frames, (100, [person(1, shift=10)])]))
    assert "1 of 102 boxes missed" in only_failure(comparison) and "stop sign 1" in only_failure(comparison)
    classes = to_json(comparison)["cameras"]["front"]["classes"]
    assert (classes["stop sign"]["missed"], classes["person"]["missed"], classes["person"]["moved"]) == (1, 0, 1)
    shifted = bag([(stamp, [person(stamp, shift=10)]) for stamp in range(100)])
    assert "100 of 100 boxes moved" in only_failure(compare(bag(frames), shifted))


@pytest.mark.parametrize(
    ("reference", "candidate", "message"),
    [
        ([], [], "no frame in common"),
        ([], walk([1]), "no frame in common"),
        (walk([1]), walk([2]), "no frame in common"),
        (walk([1]), {"rear": walk([1])}, "no camera in common"),
        ([(1, [])], [(1, [])], "neither bag has a box"),
        ([(1, [person(0, 0.31)])], [(1, [])], "no box in common"),
    ],
)
def test_bags_with_nothing_in_common_never_pass(bag, reference, candidate, message):
    anything = Tolerances(0, 1, max_missed=1, max_extra=1, max_moved=1, max_rescored=1, max_missing_frames=1)
    assert message in failures(compare(bag(reference), bag(candidate), anything))[0]


def test_the_threshold_comes_from_the_bag_or_else_from_the_other_or_the_caller(bag):
    faint, plain = [(1, [person(0), person(1, 0.52)])], [(1, [person(0)])]
    assert failures(compare(bag(faint, threshold=0.5), bag(plain, threshold=0.5))) == []
    assert failures(compare(bag(faint, threshold=None), bag(plain, threshold=0.5))) == []
    unknown = bag(faint, threshold=None), bag(plain, threshold=None)
    assert failures(compare(*unknown)) and not failures(compare(*unknown, threshold=0.5))
    raised = compare(bag(faint, threshold=0.3), bag(plain, threshold=0.6))
    assert "missed" in only_failure(raised) and raised.notes == ["The thresholds differ: 0.3 and 0.6."]


def test_the_headline_counts_excused_boxes_and_names_thresholds_that_differ(bag):
    comparison = compare(bag([(1, [person(0), person(1, 0.32)])]), bag([(1, [person(0)])], threshold=0.31))
    assert "1 more are within rounding. The thresholds differ: 0.3 and 0.31." in headline(comparison)


def test_the_threshold_cannot_excuse_most_of_a_cameras_boxes(bag):
    frames = [(stamp, [person(0, 0.93)]) for stamp in range(12)]
    blind = [frames[0], *((stamp, []) for stamp in range(1, 12))]
    assert "11 boxes are in one bag only" in only_failure(
        compare(bag(frames, threshold=0.9), bag(blind, threshold=0.9))
    )


def test_latency_is_reported_and_checked_only_when_asked(bag):
    frames = walk(range(101))
    fast, slow = bag(frames, total_ms=range(101)), bag(frames, total_ms=range(0, 202, 2))
    assert to_json(compare(fast, slow))["candidate"]["latency"]["front"]["total_ms"] == {
        "p50": 100,
        "p95": 190,
        "p99": 198,
    }
    assert failures(compare(fast, slow)) == failures(compare(fast, slow, Tolerances(max_slowdown=1))) == []
    assert "from 95.00 to 190.00" in only_failure(compare(fast, slow, Tolerances(max_slowdown=0.9)))
    assert "timing topic" in only_failure(compare(fast, bag(frames), Tolerances(max_slowdown=1)))


def test_two_detectors_in_one_bag(bag, tmp_path):
    with writing_bag(tmp_path / "both") as writer:
        for part in (Bag(bag(walk([1, 2]), node="/old")), Bag(bag(walk([1]), node="/new", threshold=None))):
            for topic in part.topics.values():
                writer.add_topic(topic.name, topic.type)
            for message in part.messages(part.topics):
                writer.write(message.topic, message.time_ns, message.data)
    both = tmp_path / "both", tmp_path / "both"
    with pytest.raises(TkdnnError, match="several detectors: /new, /old"):
        compare(*both)
    assert "1 of 2 frames missing" in only_failure(compare(*both, reference_node="old", candidate_node="/new"))


def test_a_recording_without_results_is_refused(bag, tmp_path):
    with pytest.raises(TkdnnError, match=r"(?s)no detections. Run `tkdnn replay`.*/front/image_raw"):
        compare(bags.write_bag(tmp_path / "drive", bags.toy_drive([0])), bag(walk([1])))
