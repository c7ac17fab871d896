"""A message on `~/obstacles` means that every required camera has just looked, and this is all that it found.

Seeded faults befall the inputs of cameras that run at different rates. No message may then lack what has stood in a
required camera's view for longer than that camera's timeout, and messages must come again once the faults are over.
"""

import math
from typing import NamedTuple

import numpy as np
import pytest
from rosbags.rosbag2 import Reader

from support import bags, toy
from support import geometry_messages as wire
from support.faults import CONTENT_FAULTS, LATENCY_S, STAMP_FAULTS, Fault, messages, random_faults, timeout_s
from support.ray_cast import Body, Camera, cuboid, moved, pose_of
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.tools.replay import Job, replay

RECOVERY_S = 1.5
SLACK_S = LATENCY_S + 1e-3


def stamp_ns(message):
    return 0 if message.stamp is None else bags.EPOCH_NS + round(message.stamp * 1e9)


def spoken_for(arrival, stamp):
    """The time that a message speaks for. One that comes late is honest, as long as its stamp says so."""
    return min(arrival, (stamp - bags.EPOCH_NS) / 1e9)


def feed_freshness(rates, required, faults, seconds):
    """Each message that would go out: its arrival, and for how long each required camera had then not looked."""
    freshness = Freshness(list(rates))
    freshness.required = required
    streams = [messages(name, rates[name], 0.013 * number, seconds, faults) for number, name in enumerate(rates)]
    looked = {}
    for frame in sorted(each for stream in streams for each in stream):
        try:
            if freshness.check_stamp(frame.stream, stamp_ns(frame), frame.arrival):
                looked.clear()
            if frame.is_black:
                raise GeometryError("dark", "the picture is dark.")
        except GeometryError as error:
            freshness.note_fault(frame.stream, error)
            continue
        freshness.note_look(frame.stream, stamp_ns(frame), frame.arrival)
        looked[frame.stream] = frame.taken
        if not freshness.missing(frame.arrival):
            now = max(spoken_for(frame.arrival, freshness.stamp_ns), *looked.values())
            yield frame.arrival, {name: now - looked.get(name, -math.inf) for name in required}


def breach_of_freshness(rates, required, faults, until=4.0):
    """How the contract was broken, if it was."""
    settled = until + RECOVERY_S + 1 / min(rates.values())
    sent = list(feed_freshness(rates, required, faults, settled + 1))
    for arrival, ages in sent:
        for name, age in ages.items():
            if age > timeout_s(rates[name]) + SLACK_S:
                return f"at {arrival:.2f} s, {name} had not looked for {age:.2f} s"
    arrivals = [settled, *(arrival for arrival, _ in sent if arrival > settled), settled + 1]
    if np.diff(arrivals).max() > 1 / max(rates[name] for name in required) + SLACK_S:
        return "the messages did not resume"
    return None


def random_cameras(random):
    names = "abc"[: random.integers(2, 4)]
    rates = {name: int(random.choice([2, 5, 10, 15, 30])) for name in names}
    return rates, [name for name in names if name == "a" or random.random() < 0.7]


@pytest.mark.parametrize("kind", [*STAMP_FAULTS, "black", "any"])
def test_freshness_never_vouches_for_a_camera_that_has_not_just_looked(kind):
    random = np.random.default_rng(0)
    breaches = []
    kinds = [*STAMP_FAULTS, "black", "jump", "jump"] if kind == "any" else [kind]
    for _ in range(600 if kind == "any" else 30):
        rates, required = random_cameras(random)
        faults = random_faults(random, list(rates), kinds, until=4.0)
        if breach := breach_of_freshness(rates, required, faults):
            breaches.append(f"{breach}: {rates}, required {required}, {faults}")
    assert not breaches, f"{len(breaches)} breaches, such as {min(breaches, key=len)}"


@pytest.mark.parametrize("jump_s", [-1000, -5, -0.8, -0.2, 0.8, 5, 1000])
@pytest.mark.parametrize("rates", [{"a": 10}, {"a": 30, "b": 5}, {"a": 2, "b": 10, "c": 15}], ids=str)
def test_messages_resume_when_the_clock_of_all_cameras_is_set(rates, jump_s):
    faults = [Fault(name, "jump", 3.0, math.inf, jump_s) for name in rates]
    assert breach_of_freshness(rates, list(rates), faults, until=3.0) is None


@pytest.mark.parametrize("kind", [*STAMP_FAULTS, "black"])
@pytest.mark.parametrize("jump_s", [-5, -0.8, 0.8, 5])
def test_a_camera_that_is_not_required_never_silences_the_others(kind, jump_s):
    sent = feed_freshness({"a": 10, "b": 15}, ["a"], [Fault("b", kind, 1.0, 3.0, jump_s)], 6)
    assert np.diff([0, *(arrival for arrival, _ in sent), 6]).max() < 0.1 + SLACK_S


def test_nothing_is_vouched_for_until_each_required_camera_has_looked():
    sent = feed_freshness({"a": 30, "b": 10}, ["a", "b"], [Fault("b", "drop", 0, 2.0)], 3)
    assert 2.0 < next(sent)[0] < 2.1


def test_a_camera_on_another_clock_is_named_and_takes_over_once_it_is_alone():
    freshness = Freshness(["a", "b"])
    for now in (0, 0.7, 1.4):
        stamp = bags.EPOCH_NS + round(now * 1e9)
        freshness.check_stamp("a", stamp + 30 * 10**9, now)
        freshness.note_look("a", stamp + 30 * 10**9, now)
        with pytest.raises(GeometryError, match=r"30\.0 s behind"):
            freshness.check_stamp("b", stamp, now)
    assert freshness.check_stamp("b", bags.EPOCH_NS + 3 * 10**9, 3.0)
    freshness.note_look("b", bags.EPOCH_NS + 3 * 10**9, 3.0)
    assert freshness.current(3.0) == ["b"]


class Station(NamedTuple):
    """A camera of a robot that stands. Before it, one more thing appears every `APPEARS_S`, and stays."""

    name: str
    rate_hz: int
    locate: str
    yaw: int

    @property
    def camera(self):
        return Camera((0, 0, 0.75), yaw=self.yaw, size=(64, 64), focal=48.0)

    def places(self, time):
        """Where the things that have appeared by a time stand. The toy model's row 5 ends 2.25 m ahead."""
        columns = COLUMNS[: max(int(time / APPEARS_S) + 1, 0)]
        return moved(pose_of(yaw=self.yaw), np.reshape([(2.25, (3.5 - each) * 0.375, 0) for each in columns], (-1, 3)))


APPEARS_S = 0.45
COLUMNS = (3, 5, 1, 4, 2, 6, 0, 7)
STATIONS = [Station("front", 10, "depth", 0), Station("left", 15, "ground", 120), Station("right", 5, "depth", 240)]
FAULTS_END_S = 3.0
FROZEN_S = 0.25


def picture_of(station, message):
    """Grey noise, in which only a camera with no depth finds the things."""
    random = np.random.default_rng(round(message.taken * 1e4))
    pixels = random.integers(20, 70, (64, 64, 1), np.uint8).repeat(3, axis=2)
    for column in COLUMNS[: len(station.places(message.taken))] if station.locate == "ground" else ():
        pixels[40:48, 8 * column : 8 * column + 8] = toy.BGR["red"]
    return pixels * np.uint8(not message.is_black)


def depth_of(station, camera, message):
    random = np.random.default_rng(round(message.taken * 1e4))
    posts = [Body(x, y, (0.15, 0.15, 1.0)) for x, y, _ in station.places(message.taken)]
    x, y, _ = moved(pose_of(yaw=station.yaw), np.array([4, 0, 0]))
    wall = cuboid(x, y, (0.2, 8, 4), math.radians(station.yaw))
    pixels = camera.scan([*posts, wall]).image.pixels + random.integers(0, 8, (64, 64), np.uint16)
    return pixels * np.uint16(not message.is_black)


def topics_of(station):
    names = ["image_raw", "camera_info"] + ["depth/image_raw", "depth/camera_info"] * (station.locate == "depth")
    return [f"/{station.name}/{name}" for name in names]


def entries_of(stations, faults, seconds):
    yield "/tf_static", 0.0, wire.transforms([("base_link", each.name, each.camera.pose) for each in stations], 0)
    for message in messages("/tf", 20, -0.05 + 1e-3, seconds + 0.1, faults):
        yield "/tf", message.arrival + 0.03, wire.transforms([("odom", "base_link", np.eye(4))], stamp_ns(message))
    for number, station in enumerate(stations):
        camera = station.camera
        for topic in topics_of(station):
            for message in messages(topic, station.rate_hz, 0.013 * number, seconds, faults):
                header = wire.header(station.name, stamp_ns(message))
                if topic.endswith("info"):
                    content = wire.camera_info(header, camera.size, camera.model.matrix)
                elif "depth" in topic:
                    content = wire.image(header, depth_of(station, camera, message))
                else:
                    content = wire.image(header, picture_of(station, message))
                yield topic, message.arrival, content


def replay_obstacles(folder, model, stations, faults, seconds):
    """Each message on `~/obstacles`: when it was sent, its stamp and its points."""
    entries = sorted(entries_of(stations, faults, seconds), key=lambda entry: entry[1])
    bags.write_bag(folder / "in", [(topic, bags.EPOCH_NS + round(time * 1e9), each) for topic, time, each in entries])
    options = {"model": str(model), "backend": "cpu", "frozen_s": FROZEN_S}
    for station in stations:
        options[f"camera.{station.name}.locate"] = station.locate
        if station.locate == "depth":
            options[f"camera.{station.name}.depth"] = f"/{station.name}/depth/image_raw"
    pictures = [topics_of(station)[0] for station in stations]
    replay(Job(folder / "in", folder / "out", pictures, [station.name for station in stations]), options)
    with Reader(folder / "out") as reader:
        for connection, time_ns, data in reader.messages():
            if connection.topic.endswith("/obstacles"):
                cloud = bags.ROS2.deserialize_cdr(data, connection.msgtype)
                yield (time_ns - bags.EPOCH_NS) / 1e9, wire.stamp_ns_of(cloud), wire.fields_of(cloud, "x", "y")


def assert_contract(folder, model, stations, faults):
    settled = FAULTS_END_S + RECOVERY_S
    sent = list(replay_obstacles(folder, model, stations, faults, settled + 0.4))
    # Equal pixels are a freeze only after `frozen_s`.
    slack_s = SLACK_S + FROZEN_S * any(fault.kind == "freeze" for fault in faults)
    for arrival, stamp, points in sent:
        for station in stations:
            for place in station.places(spoken_for(arrival, stamp) - timeout_s(station.rate_hz) - slack_s):
                apart = np.linalg.norm(points - place[:2], axis=1).min(initial=np.inf)
                assert apart < 0.16, f"at {arrival:.2f} s, a thing before {station.name} is missing, with {faults}"
    assert sum(arrival > settled for arrival, _, _ in sent) >= 3, f"the messages did not resume after {faults}"
    return sent


def test_with_no_fault_messages_come_at_the_rate_of_the_fastest_camera(toy_model, tmp_path):
    arrivals = [arrival for arrival, _, _ in assert_contract(tmp_path, toy_model, STATIONS, [])]
    assert arrivals[0] < 0.15 and np.diff(arrivals).max() < 0.07


@pytest.mark.parametrize(
    ("topic", "kind"),
    [
        ("/front/image_raw", "drop"),
        ("/front/depth/image_raw", "black"),
        ("/front/depth/image_raw", "freeze"),
        ("/left/image_raw", "black"),
        ("/left/image_raw", "freeze"),
        ("/tf", "drop"),
    ],
)
def test_one_failed_input_silences_the_topic_until_it_is_back(toy_model, tmp_path, topic, kind):
    sent = assert_contract(tmp_path, toy_model, STATIONS[:2], [Fault(topic, kind, 1.0, FAULTS_END_S)])
    assert not [arrival for arrival, _, _ in sent if 1.7 < arrival < FAULTS_END_S - 0.1]


def test_a_dark_room_does_not_silence_a_camera_whose_depth_works(toy_model, tmp_path):
    sent = assert_contract(tmp_path, toy_model, STATIONS[:1], [Fault("/front/image_raw", "black", 0.0, math.inf)])
    assert np.diff([arrival for arrival, _, _ in sent]).max() < 0.11


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
def test_no_message_lacks_what_a_required_camera_has_had_in_view(toy_model, tmp_path, seed):
    random = np.random.default_rng(seed)
    stations = STATIONS[: random.integers(2, 4)]
    topics = [topic for station in stations for topic in topics_of(station)]
    likelier = [topic for topic in topics if "image" in topic]
    faults = random_faults(random, ["/tf", *topics, *likelier], STAMP_FAULTS + CONTENT_FAULTS, FAULTS_END_S)
    assert_contract(tmp_path, toy_model, stations, faults)
