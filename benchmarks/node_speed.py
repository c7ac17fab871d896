"""The whole node at camera rate, with default settings: frames with a result, CPU time and age.

    python benchmarks/node_speed.py yolov8n.onnx video.avi --json speed.json
    python benchmarks/node_speed.py yolov8n.onnx video.avi --case rgbd-8 jpeg-8 -p jpeg_decoder:=gpu
    python benchmarks/node_speed.py yolo11n-seg.onnx video.avi --case raw-1 --topics instances classes

The cameras are triggered together, and each has a process of its own. They run once for the node, and once for the
floor: a process that only takes the same messages. Each case has a time limit. The exit status is 1 if a case fails
or misses a target. The targets are for a desktop GPU with 16 cores.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import node_rig as rig
import node_scene as scene
import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from node_cameras import Child, Stream, run_camera, take_and_drop
from rclpy.serialization import deserialize_message

from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, COMPRESSED_IMAGE, DETECTIONS, IMAGE, OBJECTS, TIMING
from tkdnn_ros.node.subscriptions import share_out
from tkdnn_ros.options import Options, declared
from tkdnn_ros.pipeline.outputs import OUTPUTS, When

_MAX_BATCH = 8  # for every case, so that one engine serves them all
_FLOOR_WARM_UP_S = 1.0
_LAST_RESULTS_S = 0.4
_LEAST_SHARE_SENT = 0.99
_RANGE_TOPICS = {"depth": "depth/image_rect_raw", "cloud": "points"}
_REID_CASE = "reid-4"
_TYPES = {output.name: output.type for output in OUTPUTS if output.when is When.AFTER}
_HD = (1280, 720)
_ALL_FRAMES = 0.995
_ALL = {"frames_with_result": _ALL_FRAMES}


@dataclass(frozen=True)
class Case:
    cameras: int
    size: tuple = (1920, 1080)
    depth_size: tuple | None = None
    locate: str = "depth"
    """With a `depth_size`: whether the readings come as a depth image or as a cloud."""
    codec: str = ""
    """jpeg or h264, or nothing for raw images."""
    moments: int = 0
    """As for `read_images`. A mosaic of one moment of `vtest.avi` has 22 to 25 boxes, and one of four about 30."""
    parameters: dict = field(default_factory=dict)
    has_profile: bool = True
    """Whether the user has set the Fast DDS profile, for the cameras and for the node."""
    is_watched: bool = False
    """Whether each camera's annotated/compressed has a subscriber."""
    at_least: dict = field(default_factory=_ALL.copy)
    at_most: dict = field(default_factory=dict)


_WITH_OBJECTS = _ALL | {"rounds_with_objects": _ALL_FRAMES, "rounds_with_obstacles": _ALL_FRAMES}
CASES = {
    "boxes-8": Case(8, _HD),
    "rgbd-1": Case(1, _HD, (848, 480), moments=1, at_least=_WITH_OBJECTS, at_most={"objects_after_boxes_ms": 2}),
    "rgbd-4": Case(4, _HD, (848, 480), moments=1, at_least=_WITH_OBJECTS),
    "rgbd-8": Case(
        8,
        _HD,
        (848, 480),
        moments=1,
        at_least=_WITH_OBJECTS,
        at_most={"cpu_ms": 6, "objects_after_boxes_ms": 5, "objects_after_boxes_p99_ms": 15},
    ),
    "rgbd-8-crowded": Case(8, _HD, (848, 480), moments=4, at_least=_WITH_OBJECTS),
    "rgbd-vga-no-profile": Case(1, (640, 480), (640, 480), moments=1, has_profile=False, at_least=_WITH_OBJECTS),
    "cloud-1": Case(1, _HD, (480, 270), "cloud", moments=1, at_least=_WITH_OBJECTS),
    "raw-1": Case(1),
    "raw-4": Case(4),
    "raw-4-no-profile": Case(4, has_profile=False, at_most={"boxes_age_ms": 35}),
    "raw-4-watched": Case(4, is_watched=True, at_most={"preview_cpu_ms": 4}),
    "raw-16": Case(16, at_least={"frames_with_result": 0.95}),
    "jpeg-8": Case(8, codec="jpeg", at_most={"cpu_ms": 3.5}),
    "h264-8": Case(8, codec="h264"),
    "tracks-4": Case(4, moments=4, parameters={"track": True, "max_batch": 4}),
    _REID_CASE: Case(4, moments=4, parameters={"max_batch": 4}),
}


def streams_of(case, video, boxes):
    """What each camera sends. The image comes first."""
    images = scene.read_images(video, case.size, case.moments)
    if case.codec == "h264":
        return [Stream("image_raw/compressed", COMPRESSED_IMAGE, scene.h264_messages(scene.there_and_back(images)))]
    messages = scene.there_and_back([scene.image_message(image, case.codec == "jpeg") for image in images])
    if case.codec:
        return [Stream("image_raw/compressed", COMPRESSED_IMAGE, messages)]
    streams = [Stream("image_raw", IMAGE, messages)]
    if case.depth_size:
        random = np.random.default_rng(0)
        depths = [scene.render_depth(each, case.depth_size, random) for each in boxes[case.moments]]
        kind, encode = (IMAGE, scene.depth_message) if case.locate == "depth" else (CLOUD, scene.cloud_message)
        streams += [
            Stream("camera_info", CAMERA_INFO, [scene.info_message(case.size)]),
            Stream(_RANGE_TOPICS[case.locate], kind, scene.there_and_back(list(map(encode, depths)))),
        ]
        if case.locate == "depth":
            streams.append(Stream("depth/camera_info", CAMERA_INFO, [scene.info_message(case.depth_size)]))
    return streams


def parameters_of(case, args):
    parameters = {"max_batch": _MAX_BATCH} | case.parameters
    if case.depth_size:
        parameters["locate"] = case.locate
        for number in range(case.cameras):
            parameters[f"camera.cam{number}.{case.locate}"] = f"/cam{number}/{_RANGE_TOPICS[case.locate]}"
    return parameters | rig.node_parameters(args)


def results_of(case, args):
    """The subscriber's topics, in a group for each of its threads."""
    names = [f"/detector/cam{number}" for number in range(case.cameras)]
    results = [(f"{name}/detections", DETECTIONS) for name in names]
    others = [("/diagnostics", TIMING)]
    if case.depth_size:
        results += [("/detector/objects", OBJECTS), ("/detector/obstacles", CLOUD)]
    others += [(f"{name}/{topic}", _TYPES[topic]) for name in names for topic in args.topics]
    if case.is_watched:
        others += [(f"{name}/annotated/compressed", COMPRESSED_IMAGE) for name in names]
    return [results, others]


def inputs_of(case, streams):
    """The floor's topics, shared out among threads as the node's are."""
    topics = [[(stream.topic(number), stream.type) for number in range(case.cameras)] for stream in streams]
    groups = share_out(topics[0], is_raw=lambda _: not case.codec)
    geometry = [topic for each in topics[1:] for topic in each]
    return [*groups, geometry] if geometry else groups


def run(cameras, taker, pid, rate_hz, warm_up_s, seconds):
    """Each camera's ticks by stamp, what the taker got, and the CPU time of process `pid`, all after the warm-up."""
    taker.link.send("start")
    taker.link.recv()
    for camera in cameras:
        camera.link.send("connect")
    for camera in cameras:
        camera.link.recv()
    start_ns = time.time_ns() + round((warm_up_s + 0.1) * 1e9)
    for camera in cameras:
        camera.link.send((start_ns, range(-round(warm_up_s * rate_hz), round(seconds * rate_hz))))
    time.sleep(max(0, start_ns - time.time_ns()) / 1e9)
    used = rig.cpu_ms_by_thread(pid)
    time.sleep(seconds)
    used = rig.cpu_ms_by_thread(pid) - used
    sent = [{stamp: tick for stamp, tick in camera.link.recv().items() if tick >= 0} for camera in cameras]
    time.sleep(_LAST_RESULTS_S)
    taker.link.send("stop")
    return sent, *taker.link.recv(), used


def percentiles(name, values_ms):
    if not values_ms:
        return {}
    median, p99 = np.percentile(values_ms, [50, 99])
    return {f"{name}_ms": median, f"{name}_p99_ms": p99}


def ages_ms(arrivals):
    return [(each.at_ns - each.stamp_ns) / 1e6 for each in arrivals]


def of_cameras(sent, arrivals, pattern):
    """For each camera, the arrivals on its topic that are of a measured frame."""
    return [
        [each for each in arrivals[pattern.format(number)] if each.stamp_ns in ticks]
        for number, ticks in enumerate(sent)
    ]


def frame_figures(sent, by_camera, used, name):
    frames = [each for arrivals in by_camera for each in arrivals]
    figures = {"frames_with_result": len(frames) / max(1, sum(map(len, sent)))}
    if frames:
        figures["cpu_ms"] = used.total() / len(frames)
        figures["cpu_ms_by_thread"] = {thread: ms / len(frames) for thread, ms in used.most_common(8)}
    return figures | percentiles(name, ages_ms(frames))


def scene_figures(name, sent, boxes, arrivals):
    """A round is one trigger of all cameras. Its last objects, or obstacles, are timed from its last boxes."""
    ticks = {stamp: tick for camera in sent for stamp, tick in camera.items()}
    scenes = [each for each in arrivals[f"/detector/{name}"] if each.stamp_ns in ticks]
    last_scene = {ticks[each.stamp_ns]: each.at_ns for each in scenes}
    last_boxes = {ticks[each.stamp_ns]: each.at_ns for each in sorted(boxes, key=lambda each: each.at_ns)}
    delays_ms = [(last_scene[tick] - last_boxes[tick]) / 1e6 for tick in last_scene.keys() & last_boxes.keys()]
    figures = {f"rounds_with_{name}": len(last_scene) / max(1, len(set(ticks.values())))}
    if name == "objects":
        figures["object_lists"] = len(scenes)
        figures["objects_in_a_list"] = sum(each.length for each in scenes) / max(1, len(scenes))
    return figures | percentiles(f"{name}_age", ages_ms(scenes)) | percentiles(f"{name}_after_boxes", delays_ms)


def node_figures(case, args, sent, arrivals, last, used):
    by_camera = of_cameras(sent, arrivals, "/detector/cam{}/detections")
    boxes = [each for camera in by_camera for each in camera]
    figures = {
        "frames_sent": sum(map(len, sent)) / (case.cameras * round(args.seconds * args.rate)),
        **frame_figures(sent, by_camera, used, "boxes_age"),
        "boxes_in_a_frame": sum(each.length for each in boxes) / max(1, len(boxes)),
    }
    if case.depth_size:
        figures |= scene_figures("objects", sent, boxes, arrivals)
        figures |= scene_figures("obstacles", sent, boxes, arrivals)
    for topic in args.topics:
        messages = [each for camera in of_cameras(sent, arrivals, "/detector/cam{}/" + topic) for each in camera]
        figures[f"frames_with_{topic}"] = len(messages) / max(1, sum(map(len, sent)))
        figures |= percentiles(f"{topic}_age", ages_ms(messages))
    if case.is_watched:
        previews = of_cameras(sent, arrivals, "/detector/cam{}/annotated/compressed")
        figures["frames_annotated"] = sum(map(len, previews)) / max(1, len(boxes))
        figures["preview_cpu_ms"] = used["preview"] / max(1, sum(map(len, previews)))
    if "/diagnostics" in last:
        statuses = deserialize_message(last["/diagnostics"], DiagnosticArray).status
        figures["diagnostics"] = {each.name: rig.values_of(each) for each in statuses}
        for count in ("lost", "dropped"):
            figures[f"{count}_since_start"] = sum(int(each.get(count, 0)) for each in figures["diagnostics"].values())
    return figures


def measure(report, case, args, boxes):
    """Runs one case, and gives `report` each part of its figures as soon as it is known."""
    streams = streams_of(case, args.pictures, boxes)
    with ExitStack() as stack:
        settings = (streams, case.has_profile, bool(case.depth_size), args.rate)
        cameras = [stack.enter_context(Child(run_camera, number, *settings)) for number in range(case.cameras)]
        subscriber = stack.enter_context(Child(take_and_drop, results_of(case, args), case.has_profile, 100))
        floor = stack.enter_context(Child(take_and_drop, inputs_of(case, streams), case.has_profile, 4))
        started = time.monotonic()
        with rig.start_node(parameters_of(case, args), case.cameras, streams[0].name, case.has_profile) as node:
            report({"pid": node.popen.pid})
            try:
                node.wait_for_log("Active.", args.start_limit)
                report({"start_s": time.monotonic() - started})
                outcome = run(cameras, subscriber, node.popen.pid, args.rate, args.warm_up, args.seconds)
                report(node_figures(case, args, *outcome))
            finally:
                report({"log": node.log.splitlines()[-40:]})
        report({"pid": None})
        if args.floor:
            sent, arrivals, _, used = run(cameras, floor, floor.process.pid, args.rate, _FLOOR_WARM_UP_S, args.floor)
            by_camera = of_cameras(sent, arrivals, streams[0].topic("{}"))
            report({"floor": frame_figures(sent, by_camera, used, "age")})
        for camera in cameras:  # so that they end side by side
            camera.link.send(None)


def prepare(report, args):
    """Builds the engine, and finds the boxes that the depth is made to fit."""
    parameters = {"max_batch": _MAX_BATCH} | rig.node_parameters(args)
    options = {name: value for name, value in parameters.items() if name in declared(Options)}
    report({"boxes": scene.find_boxes(args.pictures, _HD, options)})


def within(limit_s, function, *arguments):
    """All that `function(report, *arguments)` reports from a new process, with an `error` if it does not finish."""
    context = multiprocessing.get_context("spawn")
    link, far_end = context.Pipe()
    process = context.Process(target=_in_own_group, args=(far_end, function, arguments))
    process.start()
    far_end.close()
    deadline = time.monotonic() + limit_s
    figures = {"error": f"it did not finish within {limit_s:g} s"}
    try:
        while link.poll(max(0, deadline - time.monotonic())) and (part := link.recv()):
            figures |= part
    except EOFError:
        figures["error"] = "its process died"
    finally:
        for group in filter(None, (process.pid, figures.pop("pid", None))):  # the node leads a group of its own
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        process.kill()
        process.join()
    return figures


def _in_own_group(link, function, arguments):
    os.setpgrp()
    sys.stdout = None  # the node's log goes into the report
    try:
        function(link.send, *arguments)
        link.send({"error": None})
    except Exception:
        link.send({"error": traceback.format_exc()})
    link.send(None)


def misses(case, figures):
    least = {"frames_sent": _LEAST_SHARE_SENT} | case.at_least
    missed = [f"{key} is under {limit}" for key, limit in least.items() if figures.get(key, 0) < limit]
    return missed + [
        f"{key} is over {limit}" for key, limit in case.at_most.items() if figures.get(key, np.inf) > limit
    ]


def in_words(figures):
    parts = [f"{key} {value:.3g}" for key, value in figures.items() if isinstance(value, int | float)]
    threads = [f"{name} {ms:.2f}" for name, ms in figures.get("cpu_ms_by_thread", {}).items() if ms >= 0.005]
    return f"{', '.join(parts)}; by thread: {', '.join(threads)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    rig.add_node_arguments(parser)
    parser.add_argument("--case", nargs="+", choices=CASES, metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--reid-model", help=f"The model for {_REID_CASE}, which is left out without it.")
    parser.add_argument(
        "--topics", nargs="+", choices=_TYPES, default=[], help="Further topics of each camera to take."
    )
    parser.add_argument("--cameras", type=int, help="In place of each case's own number.")
    parser.add_argument("--rate", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=5, help="How long each case is measured.")
    parser.add_argument("--warm-up", type=float, default=4, help="How long the cameras run before that.")
    parser.add_argument("--floor", type=float, default=2, help="How long its floor is measured. 0 leaves that out.")
    parser.add_argument("--start-limit", type=float, default=180, help="The seconds that a build or a start may take.")
    parser.add_argument("--json", type=Path, help="A file for all figures, written after each case.")
    args = parser.parse_args()
    names = args.case or [name for name in CASES if args.reid_model or name != _REID_CASE]
    if _REID_CASE in names and not args.reid_model:
        parser.error(f"{_REID_CASE} needs --reid-model")

    prepared = within(args.start_limit, prepare, args)
    if prepared["error"]:
        return rig.print_verdicts([(False, f"the model did not run: {prepared['error']}")])
    report = {"parameters": rig.node_parameters(args), "rate_hz": args.rate, "cores": os.cpu_count(), "cases": {}}
    verdicts = []
    for name in names:
        case = replace(CASES[name], cameras=args.cameras or CASES[name].cameras)
        case = replace(case, at_least=case.at_least | {f"frames_with_{topic}": _ALL_FRAMES for topic in args.topics})
        if name == _REID_CASE:
            case = replace(case, parameters=case.parameters | {"reid_model": args.reid_model})
        limit_s = args.start_limit + args.warm_up + args.seconds + 30
        figures = {"cameras": case.cameras} | within(limit_s, measure, case, args, prepared["boxes"])
        figures["misses"] = misses(case, figures)
        report["cases"][name] = figures
        if args.json:
            args.json.write_text(json.dumps(report, indent=1))
        print(f"{name}: {in_words(figures)}\n  floor: {in_words(figures.get('floor', {}))}", flush=True)
        if figures["error"]:
            print(*figures.get("log", []), figures["error"], sep="\n", flush=True)
        problems = ["it failed"] if figures["error"] else figures["misses"]
        verdicts.append((not problems, "; ".join([name, *problems])))
    return rig.print_verdicts(verdicts)


if __name__ == "__main__":
    sys.exit(main())
