"""What `tracking.py --reid` measures: whether people keep their ids with `reid_model`, on PETS09-S2L1.

Its 19 labels are 10 people, since whoever leaves the image comes back under a new label. An id that rightly comes
back is so an error by the labels as they are. Hence three IDF1s:

- by visit: each id is cut in two where its person's next visit begins, so a return counts neither way;
- by person: the labels of one person are joined, so each return must be recognised;
- as labelled: each recognised return counts against it.
"""

from collections import Counter, defaultdict
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation
from tracking import corners

from support import bags
from support import geometry_messages as wire
from support.data import ROOT
from tkdnn_ros import CropModel, Detections, ReidGallery, Tracker, read_frames
from tkdnn_ros.perception.matching import pairwise_iou
from tkdnn_ros.tools.replay import Job, replay

VIDEO = ROOT / "video" / "vtest.avi"
OSNET = ROOT / "reid" / "osnet_x0_25.yaml"
BOXES = ROOT / "tracking" / "nano" / "PETS09-S2L1+yolox_nano" / "det.txt.gz"
SEQUENCE = ROOT / "tracking" / "mot15" / "PETS09-S2L1"
DETECTORS = {
    "yolov8n": {"model": str(ROOT / "tasks" / "yolov8n.onnx")},
    "yolox_nano": {"model": "yolox_nano", "weights": str(ROOT / "models" / "yolox_nano.onnx")},
}
RATE_HZ = 7
FIRST_LABEL = {5: 9, 14: 15, 18: 15, 8: 15, 1: 19, 3: 11, 4: 12, 2: 13, 6: 10}
"""For each label of a later visit, that of the person's first. Model-labelled, from the crops."""
ENTERING_FRAMES = 8
"""A detector boxes someone who comes in this much before their label begins."""
POST = np.float32([[31, 110, 48, 142]])
"""A post on the lawn, which yolox_nano takes for a person in nearly every frame."""
LEAST_IDF1 = {1: 84, 3: 82}
"""By the step from one frame to the next."""
MOST_MISLED = 1
AWAY_S = 6
LEAST_KEPT = 0.7
MOST_CONFUSED = 0.05


class Scored(NamedTuple):
    """One frame's boxes that have an id, beside its labels."""

    number: int
    ids: np.ndarray
    labels: np.ndarray
    iou: np.ndarray

    @classmethod
    def of(cls, number, ids, xyxy, truth):
        rows = truth[truth[:, 0] == number]
        return cls(number, ids[ids >= 0], rows[:, 1].astype(int), pairwise_iou(xyxy[ids >= 0], corners(rows)))

    def pairs(self):
        """The row, id and label of each box that shows a labelled person."""
        rows, columns = linear_sum_assignment(-self.iou * (self.iou >= 0.5))
        return [
            (row, self.ids[row], self.labels[at])
            for row, at in zip(rows, columns, strict=True)
            if self.iou[row, at] >= 0.5
        ]


def person_of(label):
    return FIRST_LABEL.get(label, label)


def idf1(frames):
    """As TrackEval's `Identity` has it."""
    shared = np.zeros((max(frame.ids.max(initial=0) for frame in frames) + 1, 20))
    for frame in frames:
        rows, columns = np.nonzero(frame.iou >= 0.5)
        np.add.at(shared, (frame.ids[rows], frame.labels[columns]), 1)
    return 200 * shared[linear_sum_assignment(-shared)].sum() / sum(len(each.ids) + len(each.labels) for each in frames)


def owners(frames):
    """The person whom each id shows most often."""
    shown = defaultdict(Counter)
    for frame in frames:
        for _, track_id, label in frame.pairs():
            shown[track_id][person_of(label)] += 1
    return {track_id: people.most_common(1)[0][0] for track_id, people in shown.items()}


def by_person(frames):
    return [frame._replace(labels=np.array([person_of(label) for label in frame.labels])) for frame in frames]


def by_visit(frames, truth):
    returns = defaultdict(list)
    for label, person in FIRST_LABEL.items():
        returns[person].append(truth[truth[:, 1] == label, 0].min() - ENTERING_FRAMES)
    owner = owners(frames)

    def cut(track_id, number):
        return track_id * len(FIRST_LABEL) + sum(number >= start for start in returns[owner.get(track_id)])

    return [frame._replace(ids=np.array([cut(each, frame.number) for each in frame.ids], int)) for frame in frames]


def misled(frames, frames_a_second):
    """For how many labels a follower goes after someone else, for a second in all.

    It locks on to the first id that the label has had for a second. A box that is on both people does not count.
    """
    shown = Counter()
    locks = {}
    astray = Counter()
    for frame in frames:
        for row, object_id, label in frame.pairs():
            shown[label, object_id] += 1
            if shown[label, object_id] >= frames_a_second:
                locks.setdefault(label, object_id)
            in_box = {person_of(each) for each in frame.labels[frame.iou[row] > 0.2]}
            astray.update(each for each, lock in locks.items() if lock == object_id and person_of(each) not in in_box)
    return sum(count >= frames_a_second for count in astray.values())


def calibration():
    """The camera's matrix and its pose on the ground, from Tsai's parameters. Its slight distortion is left out."""
    values = {
        name: float(value)
        for part in ElementTree.parse(SEQUENCE / "View_001.xml").getroot()
        for name, value in part.items()
    }
    matrix = np.diag([values["focal"] * values["sx"] / values["dpx"], values["focal"] / values["dpy"], 1])
    matrix[:2, 2] = values["cx"], values["cy"]
    to_camera = np.eye(4)
    to_camera[:3, :3] = Rotation.from_euler("xyz", [values[f"r{axis}"] for axis in "xyz"]).as_matrix()
    to_camera[:3, 3] = [values[f"t{axis}"] / 1000 for axis in "xyz"]
    return matrix, np.linalg.inv(to_camera)


def bag_entries(step):
    matrix, pose = calibration()
    for index, each in islice(enumerate(read_frames([VIDEO])), 0, None, step):
        stamp = bags.EPOCH_NS + round(index / RATE_HZ * 1e9)
        header = wire.header("camera", stamp)
        yield "/tf", stamp, wire.transforms([("odom", "base_link", np.eye(4)), ("base_link", "camera", pose)], stamp)
        yield "/front/camera_info", stamp, wire.camera_info(header, (each.frame.width, each.frame.height), matrix)
        yield "/front/image_rect", stamp, wire.image(header, each.frame.to_bgr())


def replayed(bag, options, truth):
    """The frames of a replay, with the ids of tracks, and with those of objects."""
    with TemporaryDirectory() as folder:
        replay(Job(bag, Path(folder) / "out"), {"locate": "ground", **options})
        topics = {topic.rpartition("/")[2]: each for topic, each in bags.decode_with_mcap(Path(folder) / "out").items()}
    return [[scored_message(message, truth) for _, message in topics[name]] for name in ("detections", "located")]


def scored_message(message, truth):
    people = [each for each in message.detections if each.results[0].hypothesis.class_id == "person"]
    ids = np.array([int(each.id or -1) for each in people], int)
    centres = np.reshape([(each.bbox.center.position.x, each.bbox.center.position.y) for each in people], (-1, 2))
    halves = np.reshape([(each.bbox.size_x / 2, each.bbox.size_y / 2) for each in people], (-1, 2))
    number = round((wire.stamp_ns_of(message) - bags.EPOCH_NS) / 1e9 * RATE_HZ) + 1
    return Scored.of(number, ids, np.hstack([centres - halves, centres + halves]), truth)


def judge_replays(truth):
    """Prints the figures of `replay` with default settings, and yields each missed target."""
    print("| detector | frames | reid_model | IDF1 by visit | by person | as labelled | follower misled, of 19 |")
    print("|---" * 7 + "|")
    for step, least in LEAST_IDF1.items():
        with TemporaryDirectory() as folder:
            bag = bags.write_bag(Path(folder) / "in", bag_entries(step))
            for name, detector in DETECTORS.items():
                for reid in ({}, {"reid_model": str(OSNET)}):
                    tracks, objects = replayed(bag, detector | reid, truth)
                    scores = [idf1(each) for each in (by_visit(tracks, truth), by_person(tracks), tracks)]
                    wrong = misled(objects, RATE_HZ / step)
                    cells = [
                        name,
                        f"1 in {step}",
                        "OSNet" if reid else "none",
                        *(f"{each:.1f}" for each in scores),
                        wrong,
                    ]
                    print("|", " | ".join(map(str, cells)), "|", flush=True)
                    if reid and scores[0] < least:
                        yield f"{name}, 1 frame in {step}: IDF1 {scores[0]:.1f}, against {least}"
                    if reid and wrong > MOST_MISLED:
                        yield f"{name}, 1 frame in {step}: {wrong} followers misled, against {MOST_MISLED}"


def embedded_boxes():
    """yolox_nano's recorded boxes and their embeddings, by the frame's number."""
    table = np.loadtxt(BOXES, delimiter=",")
    frames = {}
    with CropModel(OSNET) as osnet:
        for number, each in enumerate(read_frames([VIDEO]), 1):
            rows = table[table[:, 0] == number]
            found = Detections(np.float32(corners(rows)), np.float32(rows[:, 6]), np.zeros(len(rows), np.int32), ())
            frames[number] = found, osnet.embed(each.frame, found.xyxy)
    return frames


def tracked_frame(tracker, number, given, frames, truth):
    """Tracks some of a frame's boxes. As in the node, it gets only the embeddings that it asks for, afterwards."""
    found, embeddings = frames[number]
    tracked = tracker.update(given, number / RATE_HZ)
    if request := tracker.embedding_request():
        request.answer(embeddings[pairwise_iou(request.xyxy, found.xyxy).argmax(axis=1)])
    return Scored.of(number, tracked.track_id, tracked.xyxy, truth)


def with_right_ids(frame):
    """The frame with each box's label for its id, and 0 for a box that shows nobody."""
    ids = np.zeros_like(frame.ids)
    for row, _, label in frame.pairs():
        ids[row] = label
    return frame._replace(ids=ids)


def print_limits(frames, truth):
    """Prints how much of what IDF1 lacks is the detector's doing, on the recorded boxes."""
    print(
        "\n| frames | memory, s | the post | IDF1 by visit | as labelled | with every id right |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for step, memory_s, has_post in product(LEAST_IDF1, (30, 3), (True, False)):
        tracker = Tracker(gallery=ReidGallery(memory_s))
        scored = []
        for number in range(1, len(frames) + 1, step):
            found = frames[number][0]
            given = found if has_post else found[pairwise_iou(found.xyxy, POST)[:, 0] < 0.3]
            scored.append(tracked_frame(tracker, number, given, frames, truth))
        scores = [f"{idf1(each):.1f}" for each in (by_visit(scored, truth), scored, list(map(with_right_ids, scored)))]
        print(f"| 1 in {step} | {memory_s} | {'kept' if has_post else 'left out'} |", " | ".join(scores), "|")


def absence(frames, truth, leaves, labels, changes_camera):
    """What becomes of the ids of some people whose boxes are left out for `AWAY_S`, from the frame `leaves` on."""
    returns = leaves + AWAY_S * RATE_HZ
    gallery = ReidGallery()
    tracker = Tracker(gallery=gallery)
    scored = []
    for number in range(max(leaves - 8 * RATE_HZ, 1), returns + 3 * RATE_HZ):
        given = found = frames[number][0]
        if leaves <= number < returns:
            if changes_camera:
                continue
            every = Scored.of(number, np.zeros(len(found)), found.xyxy, truth)
            given = found[~np.isin(every.labels[every.iou.argmax(axis=1)], labels) | (every.iou.max(axis=1) < 0.05)]
        if changes_camera and number == returns:
            tracker = Tracker(gallery=gallery)
        scored.append(tracked_frame(tracker, number, given, frames, truth))

    def usual_id(label, first, last):
        ids = Counter(
            each for frame in scored if first <= frame.number < last for _, each, its in frame.pairs() if its == label
        )
        return max(ids, key=ids.get, default=None)

    owner = owners([frame for frame in scored if frame.number < returns])
    for label in labels:
        before = usual_id(label, leaves - 2 * RATE_HZ, leaves)
        after = usual_id(label, returns, np.inf)
        if before is not None:
            is_anothers = owner.get(after, person_of(label)) != person_of(label)
            yield "kept" if after == before else "another's" if is_anothers else "new"


def judge_absences(frames, truth):
    """Prints what becomes of people who are away and come back where they have walked meanwhile."""
    print(
        f"\n| away for {AWAY_S} s, and back in | people | their id | a new one | another's |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for name, changes_camera in (("the same camera", False), ("another camera", True)):
        outcomes = Counter()
        for trial, leaves in enumerate(range(4 * RATE_HZ, len(frames) - (AWAY_S + 3) * RATE_HZ, 2 * RATE_HZ)):
            moments = (leaves - 2 * RATE_HZ, leaves + (AWAY_S + 2) * RATE_HZ)
            staying = np.intersect1d(*(truth[truth[:, 0] == number, 1] for number in moments)).astype(int)
            outcomes.update(absence(frames, truth, leaves, staying[trial % 2 :: 2], changes_camera))
        kept, new, confused = (outcomes[each] / outcomes.total() for each in ("kept", "new", "another's"))
        print(f"| {name} | {outcomes.total()} | {kept:.0%} | {new:.0%} | {confused:.1%} |", flush=True)
        if kept < LEAST_KEPT:
            yield f"{name}: {kept:.0%} keep their id, against {LEAST_KEPT:.0%}"
        if confused > MOST_CONFUSED:
            yield f"{name}: {confused:.1%} get another's id, against {MOST_CONFUSED:.0%}"


def judge_reid():
    """Prints all figures, and yields each missed target."""
    truth = np.loadtxt(SEQUENCE / "gt.txt.gz", delimiter=",")
    yield from judge_replays(truth)
    frames = embedded_boxes()
    print_limits(frames, truth)
    yield from judge_absences(frames, truth)
