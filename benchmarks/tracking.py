"""The tracker's HOTA and id switches on recorded boxes, and its time. The exit status is 1 if a target is missed.

TrackEval needs numpy 2, so it gets an environment of its own. `--reid` and `--time-only` do without it.

    python3 -m venv /tmp/trackeval && /tmp/trackeval/bin/pip install trackeval==1.3.0 numba
    /tmp/trackeval/bin/python benchmarks/tracking.py
    python benchmarks/tracking.py --reid

The data is the folder `tracking` of the test data: GROUP/SEQUENCE/{det.txt.gz, gt.txt.gz, seqinfo.ini, drop30.txt}.
"""

import argparse
import configparser
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from support.data import ROOT
from tkdnn_ros import Detections, ReidGallery, Tracker
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.tracker import warm_up

GROUPS = ("kitti", "mot17", "mot15")
THIRDS = {"every third": 1, "every third, from the second": 2, "every third, from the third": 3}
"""The first frame of each. The three share no frame, so they show how much of a figure is chance."""
LEAST_HOTA = {"all": 56.2, **dict.fromkeys(THIRDS, 54.6), "30% dropped": 54.4}
MOST_SWITCHES = {"all": 276, **dict.fromkeys(THIRDS, 200), "30% dropped": 279}
MOST_MS_WITH_30 = 0.15
MOST_MS_WITH_REID = 0.25
"""Of the 1 ms that a frame may cost, the crops and a slower host take the rest."""
KITTI_CLASSES = {"car": 1, "van": 2, "pedestrian": 4, "person": 5}
MOT_CLASSES = {"pedestrian": 1, "person_on_vehicle": 2, "static_person": 7, "distractor": 8, "reflection": 12}


def corners(rows):
    return np.column_stack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]])


def tracked_frames(sequence, mode):
    """Yields the truth, and the boxes that got an id, for each frame that the tracker is given."""
    ini = configparser.ConfigParser()
    ini.read(sequence / "seqinfo.ini")
    rate, length = ini.getfloat("Sequence", "frameRate"), ini.getint("Sequence", "seqLength")
    boxes, truth = (np.loadtxt(sequence / name, delimiter=",", ndmin=2) for name in ("det.txt.gz", "gt.txt.gz"))
    boxes = boxes[np.argsort(-boxes[:, 6], kind="stable")]
    numbers = range(THIRDS.get(mode, 1), length + 1, 3 if mode in THIRDS else 1)
    tracker = Tracker()
    for number in np.loadtxt(sequence / "drop30.txt") if mode == "30% dropped" else numbers:
        rows = boxes[boxes[:, 0] == number]
        found = Detections(np.float32(corners(rows)), np.float32(rows[:, 6]), np.int32(rows[:, 7]), ())
        tracked = tracker.update(found, (number - 1) / rate)
        yield truth[truth[:, 0] == number], tracked[tracked.track_id >= 0]


def benchmark_rules(group):
    """TrackEval's rules for what a benchmark ignores. Their constructors look for its own folders, so none is run."""
    from trackeval import datasets

    kind = datasets.Kitti2DBox if group == "kitti" else datasets.MotChallenge2DBox
    rules = kind.__new__(kind)
    if group == "kitti":
        vars(rules).update(class_name_to_class_id=KITTI_CLASSES, max_occlusion=2, max_truncation=0, min_height=25)
    else:
        vars(rules).update(class_name_to_class_id=MOT_CLASSES, valid_class_numbers=range(1, 14))
        vars(rules).update(benchmark=group.upper(), do_preproc=True)
    return rules


def trackeval_frame(group, truth, tracked):
    """One frame under TrackEval's keys."""
    from trackeval.datasets import Kitti2DBox

    labelled, found = truth[truth[:, 1] >= 0], np.float64(tracked.xyxy)
    extras = {"truncation": 9, "occlusion": 10} if group == "kitti" else {"zero_marked": 6}
    return {
        "gt_ids": labelled[:, 1].astype(int),
        "gt_classes": labelled[:, 7].astype(int),
        "gt_dets": corners(labelled),
        "gt_extras": {name: labelled[:, column] for name, column in extras.items()},
        "gt_crowd_ignore_regions": corners(truth[truth[:, 1] < 0]),
        "tracker_ids": tracked.track_id,
        "tracker_classes": tracked.class_id,
        "tracker_confidences": tracked.score,
        "tracker_dets": found,
        "similarity_scores": Kitti2DBox._calculate_box_ious(corners(labelled), found, box_format="x0y0x1y1"),
    }


def score(folder, mode):
    """HOTA, IDF1 and id switches, pooled over a group's sequences. KITTI's is the mean of cars and pedestrians."""
    from trackeval.metrics import CLEAR, HOTA, Identity

    rules, sequences = benchmark_rules(folder.name), []
    for sequence in sorted(folder.iterdir()):
        frames = [trackeval_frame(folder.name, *frame) for frame in tracked_frames(sequence, mode)]
        columns = {key: [frame[key] for frame in frames] for key in frames[0]}
        sequences.append({"seq": sequence.name, "num_timesteps": len(frames), **columns})
    figures = []
    for name in ("car", "pedestrian") if folder.name == "kitti" else ("pedestrian",):
        judged = [rules.get_preprocessed_seq_data(sequence, name) for sequence in sequences]
        pooled = {}
        for metric in (HOTA(), Identity({"PRINT_CONFIG": False}), CLEAR({"PRINT_CONFIG": False})):
            pooled |= metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, judged))))
        figures.append((100 * pooled["HOTA"].mean(), 100 * pooled["IDF1"], pooled["IDSW"]))
    return summed(figures)


def summed(figures):
    hota, idf1, switches = zip(*figures, strict=True)
    return np.mean(hota), np.mean(idf1), int(sum(switches))


def milliseconds(count, gallery=None, height_px=None, frames=150):
    """The median CPU time of an update, while people walk about a 1080p picture at 30 Hz and a tenth go unseen.

    With a gallery, a second figure is the mean time after the boxes are out, to ask for embeddings and take them.
    """
    random = np.random.default_rng(0)
    place, speed = random.uniform(0, (1920, 1080), (count, 2)), random.normal(0, 1.5, (count, 2))
    size = random.uniform(0.5, 1.5, (count, 1)) * (0.4, 1) * (height_px or min(125, 1250 / count**0.5))
    looks = random.normal(size=512) + random.normal(size=(count, 512))
    tracker = Tracker(gallery=gallery)
    before = []
    after = []
    for frame in range(frames):
        corner = place + frame * speed
        xyxy = np.float32(np.hstack([corner, corner + size]) + random.normal(0, 0.03, (count, 4)) * size[:, :1])
        scores = np.float32(np.sort(random.uniform(0.2, 1, count))[::-1])
        found = Detections(xyxy, scores, np.zeros(count, np.int32), ("person",))[random.random(count) > 0.1]
        timed(before, tracker.update, found, frame / 30)
        if request := timed(after, tracker.embedding_request):
            people = (request.xyxy[:, None] == xyxy).all(axis=2).argmax(axis=1)
            timed(after, request.answer, np.float32(random.normal(looks[people], 0.5)))
    return 1e3 * np.median(before), 1e3 * sum(after) / frames


def timed(seconds, function, *arguments):
    began = time.process_time()
    result = function(*arguments)
    seconds.append(time.process_time() - began)
    return result


def judge_accuracy(data):
    """Prints the scores, and yields each missed target. Groups other than `GROUPS` are shown, but are in no mean."""
    print("| frames | data | HOTA | IDF1 | id switches |\n|---|---|---|---|---|")
    for mode, least in LEAST_HOTA.items():
        rows = {folder.name: score(folder, mode) for folder in sorted(data.iterdir()) if folder.is_dir()}
        hota, _, switches = rows["mean of " + ", ".join(GROUPS)] = summed(rows[group] for group in GROUPS)
        for name, figures in rows.items():
            print("| {} | {} | {:.1f} | {:.1f} | {} |".format(mode, name, *figures), flush=True)
        if hota < least or switches > MOST_SWITCHES[mode]:
            yield f"{mode}: HOTA {hota:.2f} with {switches} switches, against {least} with {MOST_SWITCHES[mode]}"


def judge_time():
    """Prints the times, and yields each missed target. In a crowd, ten times the boxes have no more room."""
    warm_up()
    scenes = {f"{count}": (count, None) for count in (1, 20, 30, 100, 300, MAX_DETECTIONS)}
    scenes |= {f"{count}, in a crowd": (count, 300) for count in (22, 220)}
    print("\n| objects | ms a frame | with re-identification | and after the boxes are out |\n|---|---|---|---|")
    plain = {}
    with_reid = {}
    for name, (count, height_px) in scenes.items():
        plain[name], _ = milliseconds(count, None, height_px)
        before, after = milliseconds(count, ReidGallery(), height_px)
        with_reid[name] = before + after
        print(f"| {name} | {plain[name]:.2f} | {before:.2f} | {after:.2f} |")
    if plain["30"] > MOST_MS_WITH_30:
        yield f"{plain['30']:.2f} ms with 30 objects, against {MOST_MS_WITH_30}"
    if with_reid["20"] > MOST_MS_WITH_REID:
        yield f"{with_reid['20']:.2f} ms with 20 people and re-identification, against {MOST_MS_WITH_REID}"
    for times in (plain, with_reid):
        if (ratio := times["220, in a crowd"] / times["22, in a crowd"]) > 10:
            yield f"ten times the boxes take {ratio:.1f} times the CPU"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=ROOT / "tracking")
    parser.add_argument("--time-only", action="store_true", help="needs neither TrackEval nor the data")
    parser.add_argument("--reid", action="store_true", help="scores reid_model instead, on the images of PETS09")
    args = parser.parse_args()
    missed = []
    if args.reid:
        from reid import judge_reid  # it needs all of the package's dependencies

        missed += judge_reid()
    elif not args.time_only:
        if not all((args.data / group).is_dir() for group in GROUPS):
            sys.exit(f"{args.data} lacks one of {', '.join(GROUPS)}. Set TKDNN_TEST_DATA, or pass --data.")
        try:
            import trackeval  # noqa: F401
        except ImportError:
            sys.exit("TrackEval is not installed. --help says how to install it.")
        missed += judge_accuracy(args.data)
    missed += judge_time()
    sys.exit("\n".join(f"MISSED: {line}" for line in missed) or 0)


if __name__ == "__main__":
    main()
