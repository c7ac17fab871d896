"""`compare` on masks, keypoints, angles and maps, in bags where one thing is changed on purpose."""

import base64
import json
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest

from support import bags
from support.cli import assert_refused, tkdnn
from tkdnn_ros.bags.results_writer import writing_bag
from tkdnn_ros.detections import Attribute
from tkdnn_ros.messages.results import Header, encode_detections, encode_image, encode_keypoints, encode_label_info
from tkdnn_ros.messages.topics import CLOUD, DETECTIONS, IMAGE, LABEL_INFO, MAP_ENCODINGS
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.tolerances import Tolerances
from tkdnn_ros.tools.compare.verdict import failures

BOXES = [("person", 0.9, (10, 10, 70, 90)), ("dog", 0.89, (40, 10, 100, 90))]
TWO, NONE = bags.detections_of(BOXES), bags.detections_of([])
NAMES = ("road", "grass", "person")


def picture(kind, fill, *regions):
    """Each region is a value and its slices, and covers the earlier ones."""
    pixels = np.full((100, 200), fill, kind)
    for value, place in regions:
        pixels[place] = value
    return pixels


def masks(*regions, boxes=TWO):
    return {"detections": boxes, "instances": picture("u2", 0, *regions)}


def points(x=0.0, score=0.0, count=3):
    keypoints = np.tile(np.float32([50, 50, 0.8]), (2, count, 1))
    keypoints[1, -1] += (x, 0, score)
    return {"detections": TWO, "keypoints": keypoints}


def turned(angle, sides=(80, 60)):
    return {"detections": replace(TWO[:1], xywhr=np.float32([[100, 50, *sides, angle]]))}


def classes(border=100, person=6, ids=(0, 1, 2), confidence=200):
    pixels = picture("u1", ids[0], (ids[1], np.s_[:, border:]), (ids[2], np.s_[:person, :person]))
    return {"classes": pixels, "confidence": picture("u1", confidence)}


def depth(*regions, name="depth"):
    return {name: picture("f4", 5, (np.nan, np.s_[:10]), *regions)}


PERSON, DOG = (1, np.s_[10:90, 10:70]), (2, np.s_[10:90, 40:100])
SWAPPED = bags.detections_of([("dog", 0.9, BOXES[1][2]), ("person", 0.89, BOXES[0][2])])


def write(path, *frames, names=NAMES, backwards=False, stamps=None):
    """A recording of one camera. `backwards` puts each topic's messages before all boxes."""
    messages = [("label_info", LABEL_INFO, encode_label_info(Header(0, 0, ""), names, 0.3))]
    for second, frame in zip(stamps or range(1, len(frames) + 1), frames, strict=True):
        header = Header(second, 0, "")
        for name, value in {"detections": NONE, **frame}.items():
            if name in MAP_ENCODINGS:
                messages.append((f"front/{name}", IMAGE, encode_image(header, value, MAP_ENCODINGS[name])))
            else:
                kind, encode = (CLOUD, encode_keypoints) if name == "keypoints" else (DETECTIONS, encode_detections)
                messages.append((f"front/{name}", kind, encode(header, value)))
    with writing_bag(path) as writer:
        for name, kind in dict.fromkeys(message[:2] for message in messages):
            writer.add_topic(f"/detector/{name}", kind)
        for at, (name, _, data) in enumerate(sorted(messages, key=lambda each: backwards and each[1] == DETECTIONS)):
            writer.write(f"/detector/{name}", bags.EPOCH_NS + at, data)
    return path


CHANGES = {
    "half a mask": (masks(DOG, PERSON), masks(DOG, (1, np.s_[10:50, 10:70])), "masks changed"),
    "an empty mask": (masks(DOG, PERSON), masks(PERSON), "1 of 2 masks changed"),
    "two masks exchanged": (masks(DOG, PERSON), masks((1, DOG[1]), (2, PERSON[1])), "2 of 2 masks changed"),
    "no masks": (masks(DOG, PERSON), {"detections": TWO}, "only the reference has masks"),
    "a point moved": (points(), points(x=4.5), "1 of 2 sets of keypoints changed"),
    "a point re-scored": (points(), points(score=-0.1), "keypoints changed"),
    "a point that is no number": (points(), points(x=np.nan), "keypoints changed"),
    "fewer points": (points(), points(count=2), "2 of 2 sets"),
    "no points": (points(), {"detections": TWO}, "only the reference has sets of keypoints"),
    "a mirrored angle, with the same bounds": (turned(0.2), turned(-0.2), "boxes moved"),
    "a square turned within its bounds": (turned(0, (60, 60)), turned(0.2, (51, 51)), "boxes moved"),
    "a border moved": (classes(), classes(border=103), "Up to 1.5% of a map's pixels"),
    "a small class lost": (classes(), classes(person=0), "1 of 1 class maps changed"),
    "less confidence": (classes(), classes(confidence=180), "confidence maps changed"),
    "a map of another size": (classes(), {name: each[:50] for name, each in classes().items()}, "class maps changed"),
    "a patch further off": (depth(), depth((5.2, np.s_[50:70, :10])), "depth maps changed"),
    "a patch with no depth": (depth(), depth((np.nan, np.s_[50:70, :10])), "depth maps changed"),
    "other relative depth": (*(depth((far, np.s_[50:]), name="relative_depth") for far in (7, 8)), "maps changed"),
    "metres lost": (depth(), depth(name="relative_depth"), "only the reference has depth maps"),
    "no depth at all": (*[depth((np.nan, np.s_[:]))] * 2, "no map with any value"),
}
ROUNDING = {
    "a thin mask a pixel aside": (masks((1, np.s_[10:90, 20:22])), masks((1, np.s_[10:90, 21:23]))),
    "two scores swapped": (masks(DOG, PERSON), masks((2, PERSON[1]), (1, DOG[1]), boxes=SWAPPED)),
    "masks gained": ({"detections": TWO}, masks(DOG, PERSON)),
    "a point": (points(), points(x=3.5, score=0.04)),
    "the same box with its sides exchanged": (turned(0.2), turned(0.2 - np.pi / 2, (60, 80))),
    "an angle": (turned(0), turned(0.01)),
    "a border": (classes(), classes(border=101, person=5, confidence=190)),
    "depth": (depth(), depth((5.1, np.s_[10:]), (9, np.s_[50:60, :10]))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_fails_and_is_named(tmp_path, name):
    before, after, words = CHANGES[name]
    found = failures(compare(write(tmp_path / "a", before), write(tmp_path / "b", after)))
    assert words in " ".join(found)


@pytest.mark.parametrize("name", ROUNDING)
def test_what_is_within_the_tolerances_passes(tmp_path, name):
    assert failures(compare(*map(write, (tmp_path / "a", tmp_path / "b"), ROUNDING[name]))) == []


def test_classes_go_by_name_and_can_be_chosen(tmp_path):
    reference = write(tmp_path / "a", classes())
    assert not failures(compare(reference, write(tmp_path / "b", classes(ids=(2, 1, 0)), names=NAMES[::-1])))
    assert failures(compare(reference, write(tmp_path / "c", classes(), names=NAMES[::-1])))
    moved = write(tmp_path / "d", classes(border=150))
    assert failures(compare(reference, moved, classes="grass")) and not failures(
        compare(reference, moved, classes="person")
    )


def test_masks_stay_with_their_boxes_when_classes_are_chosen(tmp_path):
    pair = write(tmp_path / "a", masks(DOG, PERSON)), write(tmp_path / "b", masks((2, np.s_[10:30, 70:100]), PERSON))
    assert failures(compare(*pair, classes="dog")) and not failures(compare(*pair, classes="person"))


def test_a_recorder_may_take_topics_in_any_order_but_a_lost_message_counts(tmp_path):
    frames = [depth((metres, np.s_[50:])) for metres in (1, 2, 3, 4)]
    pair = write(tmp_path / "a", *frames), write(tmp_path / "b", frames[0], {}, *frames[2:], backwards=True)
    assert failures(compare(*pair)) == [
        "front: 1 of 4 frames lack their depth message in the candidate (25%); max_missing_frames allows 0%."
    ]
    assert not failures(compare(*pair, Tolerances(max_missing_frames=0.25)))
    assert "Only the candidate has depth maps for 1 frames" in compare(*pair[::-1]).notes[0]


@pytest.mark.parametrize(
    "stamps",
    [range(30, 0, -1), [*range(1, 5), *range(25, 31)], [99, *range(1, 31)], range(1, 4)],
    ids=["backwards", "with a gap", "after a frame of its own", "cut short"],
)
def test_maps_meet_their_partners_however_long_they_must_wait(tmp_path, stamps):
    reference = write(tmp_path / "a", *(depth((2.0**second, np.s_[:])) for second in range(1, 31)))
    frames = [depth((2.0**second + (second == 3), np.s_[:])) for second in stamps]
    camera = compare(reference, write(tmp_path / "b", *frames, stamps=stamps)).cameras["front"]
    paired = len(set(stamps) - {99})
    assert (camera.details["depth"].compared, camera.details["depth"].changed) == (paired, 1)
    assert (camera.missing_frames, camera.added_frames) == (30 - paired, 99 in stamps)


@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (3, 70_000), (700, 211)])
def test_the_share_of_pixels_that_differ_is_counted_in_maps_of_any_shape(tmp_path, shape):
    rng = np.random.default_rng(3)
    ours, theirs = rng.integers(3, size=(2, *shape))  # 0 is no value
    ours[-1, -1] = 1
    theirs[-1, -1] = 2
    values = {
        "classes": np.uint8([255, 0, 1]),
        "confidence": np.uint8([0, 90, 200]),
        "depth": np.float32([np.nan, 2, 3]),
    }
    frames = [{name: each[side] for name, each in values.items()} for side in (ours, theirs)]
    details = compare(*map(write, (tmp_path / "a", tmp_path / "b"), frames)).cameras["front"].details
    share = (ours != theirs).sum() / (ours + theirs > 0).sum()
    assert {name: counts.worst_share for name, counts in details.items()} == dict.fromkeys(values, share)


@pytest.mark.parametrize(
    "frame",
    [masks((3, DOG[1])), {**points(), "detections": TWO[:1]}, {"depth": picture("u1", 0)}],
    ids=["a third mask", "a second row", "too few bytes"],
)
def test_a_message_that_does_not_fit_its_frame_is_damage(tmp_path, frame):
    assert_refused(tkdnn("compare", *[write(tmp_path / "a", frame)] * 2), "is partial", "/detector/front/")


def test_the_command_counts_and_shows_where_a_map_differs(tmp_path):
    pair = write(tmp_path / "a", classes(), classes()), write(tmp_path / "b", classes(), classes(border=150))
    result = tkdnn("compare", *pair, "--json", "--html", tmp_path / "report.html")
    counts = json.loads(result.stdout)["cameras"]["front"]["details"]["classes"]
    assert result.returncode == 1 and (counts["compared"], counts["changed"], counts["worst_share"]) == (2, 1, 0.25)
    embedded = re.findall(r"base64,([^\"]+)", (tmp_path / "report.html").read_text())
    before, after, where = (cv2.imdecode(np.frombuffer(base64.b64decode(each), "u1"), 1) for each in embedded)
    assert (cv2.absdiff(before, after)[95, [20, 125, 190]].max(axis=1) > 15).tolist() == [False, True, False]
    assert (where[95, [20, 125, 190], 2] > 100).tolist() == [False, True, False]
    assert (
        "PASSED: Both bags have 2 frames. 1 of 2 class maps" in tkdnn("compare", *pair, "--max-changed-maps=0.5").stdout
    )


def lights(*attributes):
    """A frame with a track for each attribute, which is a name and a score, or None."""
    boxes = bags.detections_of([("light", 0.6, (20 * at, 0, 20 * at + 10, 30)) for at in range(len(attributes))])
    column = np.array([each and Attribute(*each) for each in attributes], object)
    return {"detections": replace(boxes, track_id=np.arange(len(boxes)) + 1, attribute=column)}


STOP, GO = ("stop", 0.9), ("go", 0.95)


@pytest.mark.parametrize(
    ("reference", "candidate", "expected"),
    [
        ([lights(STOP)] * 20, [lights(("stop", 0.8))] * 20, []),
        ([lights(STOP)] * 20, [lights(None)] * 3 + [lights(STOP)] * 17, []),
        ([lights(STOP)] * 20 + [lights(GO)] * 20, [lights(STOP)] * 22 + [lights(GO)] * 18, []),
        ([lights(None)] * 20, [lights(STOP)] * 20, []),
        ([lights(None)] * 15 + [lights(STOP)] * 5, [lights(STOP)] * 20, ["has none as stop (12)"]),
        ([lights(STOP)] * 20, [lights(("stop", 0.5))] * 20, ["has stop re-scored (20)"]),
        ([lights(STOP)] * 20, [lights(GO)] * 20, ["has stop as go (20)", "1 of 1 tracks"]),
        ([lights(STOP, GO)] * 20, [lights(STOP, None)] * 20, ["has go as none (17)"]),
        ([lights(STOP)] * 20, [lights(None)] * 20, ["only the reference has attributes"]),
        ([lights(STOP, *[GO] * 24)] * 5, [lights(*[GO] * 25)] * 5, ["1 of 25 tracks have another attribute"]),
        ([lights(("stop", 0.55), GO)] * 20, [lights(("go", 0.45), GO)] * 20, []),
        ([lights(("stop", 0.3))] * 20, [lights(("go", 0.3))] * 20, ["20 of 20 boxes have another attribute"]),
    ],
    ids=[
        "score",
        "late_start",
        "late_change",
        "new",
        "far_too_early",
        "rescored",
        "other",
        "lost",
        "none",
        "one_in_a_crowd",
        "near_tie",
        "all_ties",
    ],
)
def test_attributes_are_judged(tmp_path, reference, candidate, expected):
    comparison = compare(write(tmp_path / "a", *reference), write(tmp_path / "b", *candidate))
    found = failures(comparison)
    assert len(found) == len(expected) and all(map(str.__contains__, found, expected)), found
    assert list(comparison.cameras["front"].classes) == ["light"]  # though the attribute's score is higher


def test_a_changed_attribute_is_in_the_json_and_the_report(tmp_path):
    paths = [write(tmp_path / name, *[lights(each)] * 5) for name, each in (("a", STOP), ("b", ("<go>", 0.95)))]
    run = tkdnn("compare", *paths, "--json", "--html", tmp_path / "report.html")
    counts = json.loads(run.stdout)["cameras"]["front"]["attributes"]
    assert (run.returncode, counts) == (1, {"compared": 5, "changed": 5, "near_ties": 0, "tracks": 1, "relabelled": 1})
    page = (tmp_path / "report.html").read_text()
    assert "light 0.60, &lt;go&gt; 0.95" in page and "<go>" not in page
    assert tkdnn("compare", *paths, "--max-attribute-changes=1", "--max-relabelled-tracks=1").returncode == 0
