"""Four cameras at twice what the node can take, which die, return, change size and send 1% bad frames.

    python benchmarks/soak.py MODEL coco/images --seconds 600 -p backend:=cpu
    python benchmarks/soak.py MODEL coco/images --frames 50000 --cycle 8 --side 320

With --every-feature, all four have tracks and depth, one sends JPEG, one H.264, and two have tiles. The node opens a
fifth itself. Each cycle has a reload, and reopens that camera. Add -p reid_model:=FILE and -p classifier:=FILE for the
second models.
After the warm-up, at least five more cycles follow on a GPU. Device memory is that of the whole GPU, so run nothing
else on it. Host memory rises while the node's subscriptions get ports of their own, which with every feature takes 30
cycles. So give a long run --warm-up 32.
"""

import argparse
import multiprocessing
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import node_rig as rig
import numpy as np
from soak_camera import CAMERAS, OpenedCamera, codec_of, run_camera, topic_of
from soak_geometry import depth_topic
from soak_memory import LEAST_CYCLES, LEAST_HOST_CYCLES, device_mb, trend_check
from std_srvs.srv import Trigger
from vision_msgs.msg import Detection3DArray

from tkdnn_ros.bags.results_reader import read_boxes
from tkdnn_ros.perception.matching import match_boxes

OVERLOAD = 2.0
MAX_GROWTH_MB = 20
MIN_SHARE = 0.85
MAX_ATTRIBUTE_SPREAD = 0.01
EMPTY_SCENE_BYTES = 100
"""A `Detection3DArray` with no object is shorter, and one with any is longer."""

_STARTED = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _STARTED:6.1f} s: {text}", flush=True)


def node_parameters(args, opened):
    parameters = {"cameras": ",".join(topic_of(number, args) for number in range(CAMERAS + bool(opened)))}
    if opened:
        parameters |= opened.parameters
        parameters |= {"locate": "depth", "camera.cam0.tiles": "2x1", "camera.cam1.tiles": "2x1"}
        parameters |= {f"camera.cam{number}.depth": depth_topic(number) for number in range(CAMERAS)}
    return parameters | rig.node_parameters(args)


def drive(args, shared, probe, node, on_gpu, opened):
    """Holds the cameras' rate above twice the node's. Returns what was sampled after the warm-up."""
    start, history = time.monotonic(), []
    samples = SimpleNamespace(host=[], results=[], times=[], reloads=[], scenes=0)
    device = defaultdict(list)
    host = defaultdict(list)
    scenes = probe.listen(Detection3DArray, "/detector/objects", raw=True)
    reload_at = start + args.cycle / 2
    while True:
        time.sleep(0.25)
        now, results = time.monotonic(), sum(shared.results)
        history = [*history[-8:], (now, results)]
        if now - start > 0.4:
            # The margin covers the camera that is dead, and the frames that a returning one loses.
            taken_hz = (results - history[0][1]) / (now - history[0][0])
            shared.rate_hz.value = max(5.0, 1.35 * OVERLOAD * taken_hz / CAMERAS)
        samples.scenes += sum(len(scenes.pop()) > EMPTY_SCENE_BYTES for _ in range(len(scenes)))
        if opened:
            opened.check_results()
        if opened and now > reload_at:
            # No memory is sampled meanwhile, since two models are loaded.
            samples.reloads.append(probe.call(Trigger, "/detector/reload", timeout=600).success)
            opened.reopen()
            say(f"reloaded in {time.monotonic() - now:.1f} s, after {results} results")
            reload_at = max(reload_at + args.cycle, time.monotonic() + args.cycle / 2)  # however slow a reload is
            continue
        cycle = (now - start) // args.cycle
        host[cycle].append(node.resident_mb())
        if cycle < args.warm_up:
            continue
        if on_gpu and (len(samples.times) % 4 == 0 or cycle not in device):
            device[cycle].append(device_mb())
        samples.host.append(host[cycle][-1])
        samples.results.append(results)
        samples.times.append(now)
        is_long_enough = now - samples.times[0] >= args.seconds and results - samples.results[0] >= args.frames
        if is_long_enough and (not on_gpu or len(device) > LEAST_CYCLES):
            samples.device = list(device.values())[:-1]  # the last cycle is not whole
            samples.host_by_cycle = list(host.values())[:-1]
            return samples


def soak(args, probe, opened):
    context = multiprocessing.get_context("spawn")
    shared = SimpleNamespace(
        rate_hz=context.RawValue("d", 100.0),
        results=context.RawArray("q", CAMERAS),
        one_at_a_time=context.Lock(),
        ready=context.Barrier(CAMERAS + 1),
        stop=context.Event(),
        records=context.Queue(),
    )
    with rig.start_node(node_parameters(args, opened), CAMERAS) as node:
        node.wait_for_log("Active.", timeout=3600)
        say("the node is active")
        for number in range(CAMERAS):
            context.Process(target=run_camera, args=(number, args, shared), daemon=True).start()
        engine, threshold = probe.diagnostic("/detector: engine"), probe.get_parameter("threshold")
        shared.ready.wait(300)
        say("the cameras know their images' boxes")
        samples = drive(args, shared, probe, node, engine["backend"] == "tensorrt", opened)
        shared.stop.set()
        say("stopping")
        records = dict(shared.records.get(timeout=300) for _ in range(CAMERAS))
        accounts = [probe.diagnostic(f"/detector: camera cam{number}") for number in range(CAMERAS)]
        status = node.stop()[0]
    if opened:
        opened.check_results()

    def read(data):
        """A result's frame id and boxes, without the weak ones that only continue a track."""
        header, boxes, _ = read_boxes(memoryview(data))
        return header.frame_id, boxes[boxes.score >= threshold]

    return engine, read, samples, [records[number] for number in range(CAMERAS)], accounts, status


def count_misplaced(records, read):
    """Results with another camera's frame id, or whose boxes fit some other image better than their own."""
    references = {key: read(data)[1] for record in records for key, data in record.references.items()}
    if sum(len(boxes) > 0 for boxes in references.values()) < 0.75 * len(references):
        sys.exit("Too few images have boxes to tell them apart. Give other images, or -p threshold:=0.1.")

    def likeness(reference, boxes):
        pairs = len(match_boxes(reference, boxes, min_iou=0.9).pairs)
        return 2 * pairs / (len(reference) + len(boxes)) if len(reference) + len(boxes) else 1.0

    verdicts = {}

    def fits(key, boxes):
        """Few results differ in more than their ids, so each set of boxes is judged once."""
        same = (key, boxes.xyxy.tobytes(), *boxes.class_name)
        if same not in verdicts:
            best = max(likeness(reference, boxes) for reference in references.values())
            verdicts[same] = likeness(references[key], boxes) >= max(best, 0.5)
        return verdicts[same]

    misplaced = sum(record.strays for record in records)
    for record in records:
        for (key, data), times in record.answers.items():
            frame_id, boxes = read(data)
            if frame_id != f"cam{key[0]}" or not fits(key, boxes):
                misplaced += times
    return misplaced


def opened_checks(opened, has_classifier):
    between = np.diff([0, *opened.reopenings, opened.record.answers.total()])
    yield between.min() > 0, f"the opened camera's results between its reopenings: {between.tolist()}"
    if has_classifier:
        spreads = [max(scores) - min(scores) for scores in opened.attribute_scores()]
        spread = max(spreads, default=np.nan)
        yield spread <= MAX_ATTRIBUTE_SPREAD, f"the attributes of its {len(spreads)} boxes varied by {spread:.4f}"


def judge(args, opened, engine, read, samples, records, accounts, status):
    received, processed, dropped, rejected = (
        sum(int(account[key]) for account in accounts) for key in ("received", "processed", "dropped", "rejected")
    )
    seconds, frames = samples.times[-1] - samples.times[0], samples.results[-1] - samples.results[0]
    rates = [record.answers.total() / record.alive_s for record in records]
    # A video's packets must all be decoded, and so wait for each other.
    prompt = [record for number, record in enumerate(records) if codec_of(number, args) != "h264"]
    total_ms, batch_ms = np.array([timing for record in prompt for timing in record.timings]).T
    records = [*records, opened.record] if opened else records
    bound_ms = 3 * batch_ms.max() + 50  # a frame waits for the batch before its own, and for nothing else
    growth, misplaced = max(samples.host) - samples.host[0], count_misplaced(records, read)
    checked, bad = sum(record.answers.total() for record in records), sum(record.bad for record in records)
    print(", ".join(f"{key} {engine[key]}" for key in ("model", "backend", "device", "precision", "runtime")))
    print(f"{frames} frames processed in {seconds:.0f} s after the warm-up: {frames / seconds:.0f} a second")
    print(f"{sum(record.sent for record in records)} sent in all, {bad} of them bad")
    peaks = [round(max(cycle)) for cycle in samples.host_by_cycle]
    print(f"host memory's peak in each cycle, in MB: {peaks[: args.warm_up]}, and then {peaks[args.warm_up :]}")
    checks = [
        (received >= OVERLOAD * processed, f"the node received {received / processed:.2f} times what it processed"),
        (
            received == processed + dropped + rejected and 0 < rejected <= bad,
            f"{received} received: {processed} processed, {dropped} dropped, {rejected} rejected",
        ),
        (growth < MAX_GROWTH_MB, f"host memory peaked {growth:.1f} MB above its {samples.host[0]:.0f} MB"),
        (min(rates) >= MIN_SHARE * max(rates), f"results a second, while alive: {np.round(rates, 1).tolist()}"),
        (
            total_ms.max() <= bound_ms,
            "total_ms p50 {:.1f}, p99 {:.1f}, max {:.1f}; ".format(*np.percentile(total_ms, [50, 99, 100]))
            + f"the slowest batch took {batch_ms.max():.1f}",
        ),
        (misplaced == 0, f"{misplaced} of {checked} results on the wrong camera, stamp or image"),
        (status == 0, f"exit status {status} on SIGINT"),
    ]
    if opened:
        checks += opened_checks(opened, "classifier" in rig.node_parameters(args))
        located = sum(int(account["located"]) for account in accounts)
        checks += [
            (all(samples.reloads), f"{sum(samples.reloads)} of {len(samples.reloads)} reloads succeeded"),
            (located >= MIN_SHARE * processed, f"{located} of the processed frames were located"),
            (samples.scenes > 0, f"{samples.scenes} messages on ~/objects had objects"),
        ]
    if samples.device:
        print(f"device memory's peak in each cycle, in MB: {list(map(max, samples.device))}")
        checks.append(trend_check("device", samples.device))
    if len(peaks) >= args.warm_up + LEAST_HOST_CYCLES:
        checks.append(trend_check("host", samples.host_by_cycle[args.warm_up :]))
    return rig.print_verdicts(checks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    rig.add_node_arguments(parser)
    parser.add_argument("--seconds", type=float, default=0, help="Run at least this long after the warm-up.")
    parser.add_argument("--frames", type=int, default=0, help="Process at least this many after the warm-up.")
    parser.add_argument("--cycle", type=float, default=40, help="Seconds in which each camera dies once.")
    parser.add_argument("--warm-up", type=int, default=1, help="Cycles before the memory is judged.")
    parser.add_argument("--side", type=int, default=640, help="The longer side of the largest frames.")
    parser.add_argument("--step", type=int, default=1, help="Use every Nth image, so that a video's differ.")
    parser.add_argument(
        "--every-feature", action="store_true", help="Add tracks, depth, other sources, tiles, reloads."
    )
    args = parser.parse_args()
    if not (args.seconds or args.frames):
        parser.error("give --seconds or --frames")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Ended by SIGTERM."))  # the node is stopped on the way out
    with rig.Probe() as probe, tempfile.TemporaryDirectory() as folder:
        opened = OpenedCamera(probe, Path(folder), args) if args.every_feature else None
        return judge(args, opened, *soak(args, probe, opened))


if __name__ == "__main__":
    sys.exit(main())
