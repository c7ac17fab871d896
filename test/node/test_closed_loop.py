"""A robot that obeys the example planner, which reads the real node with a trained model, hits nothing and gets on."""

import pytest

from support import closed_loop
from support.closed_loop import NODE_OPTIONS, Robot
from support.room import FIGURES, Person, Thing, door
from support.ros import NodeProcess, Probe

pytestmark = pytest.mark.ros
slow = pytest.mark.slow
AHEAD = 2.2


def post(x=AHEAD, y=0.0):
    """With `cylinder`, a test piece of ISO 3691-4. No model has a class for either."""
    return Thing(x, y, (0.07, 0.07, 0.4), axis=2)


def cylinder(axis):
    return Thing(AHEAD, 0, (0.6, 0.2, 0.2) if axis == 0 else (0.2, 0.6, 0.2), axis)


def cases(table, quick=()):
    return [pytest.param(value, id=name, marks=() if name in quick else slow) for name, value in table.items()]


@pytest.fixture(scope="module", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def robot(request, data):
    backend = request.getfixturevalue("gpu_options") if request.param == "tensorrt" else {"backend": "cpu"}
    model = {"model": data / "models/yolox_nano.onnx", "family": "yolox", "labels": data / "models/coco.names"}
    with (
        Probe() as probe,
        NodeProcess(**model, **backend, **NODE_OPTIONS) as node,
        closed_loop.Planner(probe) as planner,
    ):
        yield Robot(probe, node, planner)


def comes_to_rest(robot, seconds=1.5):
    """It must stand for longer than an unseen object lives."""
    robot.drive(15, until=lambda: robot.has_stood(seconds))
    assert robot.has_stood(seconds)


def goes_on(robot, to_x):
    robot.drive(12, until=lambda: robot.x > to_x)
    assert robot.x > to_x


STANDING = {f"{figure} at {y}": (figure, y) for figure in FIGURES for y in (0.0, 0.2, -0.2)}


@pytest.mark.parametrize("person", cases(STANDING, quick=["521861 at 0.0"]))
def test_it_stops_for_a_standing_person(robot, person):
    figure, y = person
    robot.start(Person((0, AHEAD, y), figure=figure))
    comes_to_rest(robot)
    assert robot.x > 0.5
    assert "person" in robot.classes


LOW = {
    "post": post,
    "post on the left": lambda: post(y=0.22),
    "post on the right": lambda: post(y=-0.22),
    "cylinder across": lambda: cylinder(axis=1),
    "cylinder along": lambda: cylinder(axis=0),
    "lying person": lambda: Person((0, AHEAD, 0), figure=FIGURES[1], is_lying=True),
    "lying person's legs": lambda: Person((0, AHEAD, 0.7), figure=FIGURES[4], is_lying=True),
}


@pytest.mark.parametrize("body", cases(LOW, quick=["post"]))
def test_it_stops_for_what_is_low_and_goes_on_once_that_is_gone(robot, body):
    robot.start(body())
    comes_to_rest(robot)
    assert robot.x > 0.3
    robot.bodies.clear()
    goes_on(robot, AHEAD - 0.2)


WALKS = {  # the robot would hit each of them if it drove on
    "slowly from the left": [(0, AHEAD, 1.2), (8, AHEAD, -1.2)],
    "slowly from the right": [(0, AHEAD, -1.2), (8, AHEAD, 1.2)],
    "briskly, with a pause": [(0, AHEAD, 2.5), (2.5, AHEAD, 0), (5.5, AHEAD, 0), (7.5, AHEAD, -2)],
}


@pytest.mark.parametrize("path", cases(WALKS))
def test_it_lets_a_person_cross(robot, path):
    robot.start(Person(*path, figure=FIGURES[1]))
    goes_on(robot, AHEAD + 0.2)


@slow
def test_it_waits_for_a_person_who_has_come_too_near_for_the_depth(robot):
    robot.start(Person((0, AHEAD, 0)))
    comes_to_rest(robot)
    now, stood_at = robot.seconds, robot.x
    near = stood_at + 0.35  # 0.15 m from the lens
    path = [(now, AHEAD, 0), (now + 2, near, 0), (now + 6, near, 0), (now + 8, AHEAD, 0), (now + 10, AHEAD, 2)]
    robot.bodies = [Person(*path)]
    robot.drive(6)
    assert robot.x == pytest.approx(stood_at, abs=0.01)
    goes_on(robot, AHEAD)


@slow
@pytest.mark.parametrize("side", [-1, 1])
def test_it_goes_on_after_a_person_has_walked_out_of_its_view_close_by(robot, side):
    robot.start(Person((0, AHEAD, 0), figure=FIGURES[1]))
    comes_to_rest(robot)
    now, near = robot.seconds, robot.x + 0.55
    path = [(now, AHEAD, 0), (now + 2, near, 0), (now + 3, near, 0), (now + 7, near, 1.2 * side)]
    robot.bodies = [Person(*path, figure=FIGURES[1])]
    goes_on(robot, near + 0.3)


WAYS = {
    "empty room": list,
    "door": lambda: door(1.5, 0, 0.9),
    "door, 3 cm off its middle": lambda: door(1.5, 0.03, 0.9),
}


@pytest.mark.parametrize("bodies", cases(WAYS, quick=["door"]))
def test_it_drives_through_without_stopping(robot, bodies):
    robot.start(*bodies())
    goes_on(robot, 2.0 if robot.bodies else 4.0)
    assert min(robot.commands) > 0


FAILURES = {
    f"{' and '.join(inputs)} {failure}": dict.fromkeys(inputs, failure)
    for inputs, failures in [
        (["picture"], ["silent", "frozen", "stuck", "zero"]),
        (["depth"], ["silent", "frozen", "stuck", "zero"]),
        (["picture", "depth"], ["frozen"]),
        (["info", "depth_info"], ["silent", "zero"]),
        (["tf"], ["silent", "frozen", "stuck"]),
    ]
    for failure in failures
}


@pytest.mark.parametrize("body", cases({"post": post, "person": lambda: Person((0, AHEAD, 0))}, quick=["post"]))
@pytest.mark.parametrize("failures", cases(FAILURES, quick=["depth zero"]))
def test_it_hits_nothing_when_an_input_fails_on_the_way_and_goes_on_when_that_is_back(robot, failures, body):
    robot.start(body())
    goes_on(robot, 0.6)  # the planner has no reason to stop yet
    robot.failures = failures
    comes_to_rest(robot, 2.5)
    robot.failures = {}
    robot.bodies.clear()
    goes_on(robot, robot.x + 0.2)
