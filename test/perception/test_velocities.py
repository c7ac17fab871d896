"""What moves gets its true velocity, and what stands gets exactly none."""

import math

import numpy as np
import pytest

from support.cases import some_of
from support.ray_cast import Body, Chair, Person, cuboid, pose_of
from support.rig import STANDING, Rig, driving, mount, moving

ROBOTS = {"standing": STANDING, "driving": driving(0.6), "turning": driving(0.5, 0.15)}
CART = cuboid(0, 0, (0.9, 0.6, 0.9))
CAR = cuboid(0, 0, (4.4, 1.8, 1.5), name="car")
SETTLED_S = 1.0


def errors(steps, velocity, index=0, since=SETTLED_S, within=0.7):
    found = [step.of("velocity", index, within)[:2] for step in steps if step.time >= since]
    return np.linalg.norm(np.subtract(found, velocity), axis=1)


def assert_follows(steps, velocity, index=0, tolerance=0.25, **more):
    """In nine frames of ten the velocity is within the tolerance, and it is never 0."""
    error = errors(steps, velocity, index, **more)
    assert np.quantile(error, 0.9) < tolerance, error.round(2).tolist()
    assert not np.isclose(error, math.hypot(*velocity)).any(), error.round(2).tolist()


def assert_all_still(steps):
    assert any(len(step.scene.objects) for step in steps)
    for step in steps:
        objects = step.scene.objects
        fast = np.flatnonzero(objects.velocity.any(axis=1))
        assert not len(fast), (step.time, objects.class_id[fast], objects.position[fast], objects.velocity[fast])


def walker_through(x, y, velocity, at=1.25):
    """A person who is at a place at a time."""
    return moving(Person(x - velocity[0] * at, y - velocity[1] * at), velocity)


WAYS = {"crossing": (0, 1.2), "approaching": (-1.2, 0), "receding": (1.2, 0), "strolling": (0.35, -0.35)}


@some_of(
    4,
    way=list(WAYS),
    setup=[
        ("depth", 3.5, "standing", 10),
        ("depth", 4, "turning", 30),
        ("lidar16", 5, "standing", 10),
        ("lidar16", 10, "driving", 10),
        ("lidar16", 20, "turning", 10),
        ("lidar64", 10, "standing", 10),
        ("lidar64", 20, "driving", 10),
        ("lidar64", 30, "turning", 10),
    ],
)
def test_a_walker_gets_the_true_velocity(way, setup):
    kind, x, robot, rate_hz = setup
    steps = Rig(kind, rate_hz=rate_hz).run(2.3, [walker_through(x, 0.3, WAYS[way])], ROBOTS[robot])
    assert_follows(steps, WAYS[way])


@some_of(3, way=["crossing", "approaching", "receding"], robot=list(ROBOTS))
def test_one_camera_gives_a_walker_about_the_true_velocity(robot, way):
    steps = Rig("ground").run(2.5, [walker_through(5, 0.3, WAYS[way])], ROBOTS[robot])
    assert_follows(steps, WAYS[way], tolerance=0.4)


@pytest.mark.parametrize("way", ["crossing", "approaching", "receding"])
def test_a_walker_is_followed_from_a_car(way):
    steps = Rig("lidar64").run(2.0, [walker_through(25, 3, WAYS[way])], driving(8.0))
    assert_follows(steps, WAYS[way], tolerance=0.3)


@some_of(
    3,
    setup=[("depth", 3), ("lidar16", 8), ("lidar64", 20), ("ground", 4)],
    way=["crossing", "receding"],
)
def test_a_walker_who_starts_and_stops_is_noticed_within_a_second(way, setup):
    kind, x = setup
    steps = Rig(kind).run(4.6, [moving(Person(x, -1), WAYS[way], start=1.0, stop=3.0)])
    assert_all_still(steps[:10])
    assert_follows(steps[:30], WAYS[way], since=2.0, tolerance=0.35)
    assert steps[16].of("velocity").any()
    assert_all_still(steps[40:])


@some_of(2, setup=[("depth", 5), ("lidar16", 9)], behind={"open": [], "wall": [cuboid(0.7, 0, (0.2, 12, 2.5))]})
def test_who_breaks_into_a_run_at_the_robot_is_not_taken_to_be_hidden(behind, setup):
    kind, x = setup
    steps = Rig(kind).run(2.2, [moving(Person(x, 0.3), (-3, 0), start=1), *(each.at(x + each.x, 0) for each in behind)])
    assert len({step.of("id", within=0.8) for step in steps[3:]}) == 1
    assert_follows(steps, (-3, 0), since=1.8, tolerance=0.5, within=0.3)


@some_of(3, setup=[("depth", 3.5), ("lidar16", 8), ("lidar64", 18)], way=["crossing", "approaching"])
def test_each_of_a_group_gets_its_velocity_and_keeps_its_id(way, setup):
    kind, x = setup
    places = [(x, -0.65), (x + 0.1, 0), (x, 0.65)] if way == "approaching" else [(x, -0.5), (x + 0.65, 0), (x, 0.6)]
    steps = Rig(kind).run(2.2, [walker_through(*place, WAYS[way]) for place in places])
    for index in range(3):
        assert_follows(steps, WAYS[way], index, tolerance=0.3, within=0.35)
        assert len({step.of("id", index, 0.35) for step in steps[10:]}) == 1
    assert {len(step.scene.objects) for step in steps[10:]} == {3}


@some_of(
    5,
    setup=[("depth", 3), ("lidar16", 7), ("lidar64", 15)],
    gap=[-1.0, -0.55, 0.55],
    still={"person": Person(0, 0), "chair": Chair(0, 0), "post": Body(0, 0, (0.3, 0.3, 1.2))},
)
def test_a_walker_lends_no_speed_and_no_id_to_what_is_passed(gap, still, setup):
    kind, x = setup
    steps = Rig(kind).run(3, [walker_through(x + gap, 0, (0, 1.1), at=1.6), still.at(x, 0)])
    for index in (0, 1):
        assert steps[7].of("id", index) == steps[-1].of("id", index)
    still_id = steps[7].of("id", 1)
    for step in steps:
        assert not step.scene.objects.velocity[step.scene.objects.id == still_id].any(), step.time
    assert np.median(errors(steps, (0, 1.1))) < 0.2


@some_of(
    3,
    setup=[("depth", 3), ("lidar16", 7), ("lidar64", 15)],
    screen={"cart": cuboid(0, 0, (0.4, 1.2, 1.1)), "pillar": Body(0, 0, (0.25, 0.25, 2.5))},
)
def test_a_walkers_box_does_not_take_the_readings_of_what_hides_it(screen, setup):
    kind, x = setup
    rig = Rig(kind)
    rig.boxes_hidden_bodies = True
    steps = rig.run(2.6, [walker_through(x + 0.8, 0, (0, 1.0), at=1.4), screen.at(x, 0)])
    assert len({step.of("id", within=0.3) for step in steps[5:]}) == 1
    assert_follows(steps, (0, 1.0), tolerance=0.3, within=0.3)


@some_of(
    5,
    setup=[("depth", "standing", 30), ("depth", "turning", 10), ("lidar16", "driving", 10)],
    velocity=[(0, 0.3), (-0.3, 0), (0.3, 0), (0, -1.0), (0.7, 0.7)],
    thing={"chair": Chair(0, 0, heading=0.4), "cart": CART},
)
def test_a_pushed_thing_gets_its_true_velocity(thing, velocity, setup):
    kind, robot, rate_hz = setup
    pushed = moving(thing.at(3.5 - 1.25 * velocity[0], 0.2 - 1.25 * velocity[1]), velocity)
    steps = Rig(kind, rate_hz=rate_hz).run(2.4, [pushed], ROBOTS[robot])
    assert_follows(steps, velocity, tolerance=0.1 + 0.1 * math.hypot(*velocity), since=1.2)


@pytest.mark.parametrize("velocity", [(10, 0), (-10, 0), (0, 6), (2, 0)], ids=str)
def test_a_car_gets_its_true_velocity_from_another(velocity):
    car = cuboid(30 - velocity[0], 3.5 - velocity[1], CAR.size, math.atan2(velocity[1], velocity[0]), name="car")
    steps = Rig("lidar64").run(1.8, [moving(car, velocity)], driving(5.0))
    assert_follows(steps, velocity, tolerance=0.6, within=1.5)


ROOM = [
    Person(4, 1.2),
    Chair(3, -1.0, heading=0.5),
    Chair(3.6, -1.3, heading=2),
    CART.at(5, -0.7),
    Body(2.5, 0.8, (0.07, 0.07, 0.9)),
    cuboid(4.5, 2.5, (1.6, 0.8, 0.75), 0.3),
    cuboid(7, 0, (0.2, 12, 2.5)),
]


@some_of(
    4,
    kind=["depth", "lidar16", "ground"],
    setup={
        "standing": (STANDING, 30),
        "driving": (driving(1.0), 10),
        "turning": (driving(0.8, 0.3), 10),
        "spinning": (driving(0, 0.8), 30),
    },
)
def test_nothing_moves_in_a_still_room(kind, setup):
    robot, rate_hz = setup
    assert_all_still(Rig(kind, rate_hz=rate_hz).run(40 / rate_hz, ROOM, robot))


@some_of(
    1,
    kind=["lidar16", "lidar64", "ground"],
)
def test_parked_cars_and_waiting_people_stand_still_and_keep_their_ids(kind):
    street = [CAR.at(10 + 5.5 * number, -3) for number in range(5)] + [Person(14 + 6 * n, 3.5) for n in range(3)]
    steps = Rig(mount(kind, 1.6)).run(3, street, driving(7.0))
    assert_all_still(steps)
    owners = {}
    for step in steps:
        for number, position in zip(step.scene.objects.id, step.scene.objects.position, strict=True):
            owners.setdefault(number, set()).add(np.argmin([body.distance([position])[0] for body in street]))
    assert all(len(each) == 1 for each in owners.values()), owners


@pytest.mark.parametrize("kind", ["depth", "lidar16", "ground"])
def test_a_robot_that_pitches_gives_nothing_a_speed(kind):
    level = driving(0.5)
    steps = Rig(kind).run(3, ROOM, lambda time: level(time) @ pose_of(pitch=2 * math.sin(7 * time)), level)
    assert_all_still(steps)


@some_of(
    3,
    kind=["depth", "lidar16", "ground"],
    jump={
        "12 cm": pose_of((0.12, 0, 0)),
        "40 cm": pose_of((0.3, 0.3, 0)),
        "4 degrees": pose_of(yaw=4),
        "far": pose_of((20, -7, 0), yaw=70),
    },
)
def test_a_jump_of_the_pose_gives_no_speed_and_no_twins(kind, jump):
    rig = Rig(kind)
    true = driving(0.3)
    before = rig.run(1, ROOM[:2], true)[-1].scene.objects
    steps = rig.run(1.2, ROOM[:2], true, believed=lambda time: jump @ true(time))
    assert_all_still(steps)
    assert all(step.scene.objects.id.tolist() == before.id.tolist() for step in steps)


@pytest.mark.parametrize("kind", ["depth", "lidar16", "ground"])
def test_speed_std_covers_the_error_and_shrinks(kind):
    steps = Rig(kind).run(2, [walker_through(4, 0.8, (0, 1.0), at=0.5), Person(3, -1)])
    listed = [step for step in steps if step.row_of(0) is not None]
    spreads = np.array([step.of("speed_std") for step in listed])
    assert (errors(listed, (0, 1.0), since=0) < 3 * spreads).all()
    assert listed[-1].of("speed_std", 1) < min(0.5, listed[0].of("speed_std", 1))
