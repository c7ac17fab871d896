"""Which objects there are, with which footprints and ids."""

import math
from dataclasses import replace

import numpy as np
import pytest

from support.cases import some_of
from support.ray_cast import Body, Chair, Person, cuboid
from support.rig import CLASSES, Rig, driving, mount, moving
from tkdnn_ros.perception.fusion import Classes

SENSORS = ["depth", "lidar16"]
KINDS = [*SENSORS, "ground"]
POST = Body(0, 0, (0.07, 0.07, 0.4))
CART = cuboid(0, 0, (0.9, 0.6, 0.9))
WALL = cuboid(5.6, 0, (0.2, 20, 2.5))


def last(rig, *bodies):
    return rig.run(0.6, bodies)[-1]


def nameless_between(start, end, body):
    """The detector misses the body for a while."""

    def body_at(time):
        now = body(time) if callable(body) else body
        return replace(now, name=None) if start <= time < end else now

    return body_at


@pytest.mark.parametrize("kind", SENSORS)
def test_a_post_and_a_cart_are_unknown_objects_and_a_wall_is_not(kind):
    step = last(Rig(mount(kind, 0.4)), POST.at(2, 1), CART.at(3, -1), WALL)
    assert step.scene.objects.class_name == ["unknown"] * 2
    assert step.of("size", 0, within=0.1)[2] == pytest.approx(0.4, abs=0.1)
    assert step.of("size", 1)[2] == pytest.approx(0.9, abs=0.12)


@pytest.mark.parametrize("kind", ["depth", "lidar16", "lidar64"])
def test_the_walls_of_a_corridor_give_no_objects(kind):
    walls = [cuboid(20, side, (60, 0.2, 2.5)) for side in (-1.3, 1.1)]
    for step in Rig(kind, rate_hz=5).run(3, walls, driving(0.7)):
        assert not len(step.scene.objects), (step.time, step.scene.objects.position)


@pytest.mark.parametrize("kind", SENSORS)
def test_a_wall_that_shadows_cut_into_pieces_gives_no_objects(kind):
    people = [Person(2, y) for y in (-0.8, 0, 0.8)]
    assert last(Rig(kind), *people, WALL).scene.objects.class_name == ["person"] * 3


@pytest.mark.parametrize("kind", SENSORS)
def test_a_person_who_stands_against_a_wall_is_one_object_of_a_persons_size(kind):
    step = last(Rig(kind), Person(3.7, 0.3), WALL.at(4, 0))
    assert step.scene.objects.class_name == ["person"]
    assert step.of("size", within=0.25)[:2].max() < 0.8


POSES = {
    "standing": Person(3.2, 0.3),
    "child": Person(3.2, 0.3, (0.2, 0.3, 1.0)),
    "sitting": Body(3.2, 0.3, (0.7, 0.5, 0.9), name="person"),
    "lying across": Body(3.4, 0.3, (1.7, 0.45, 0.3), math.pi / 2, "lying", name="person"),
    "lying askew": Body(3.6, 0.3, (1.7, 0.45, 0.3), 0.8, "lying", name="person"),
    "lying along": Body(3.8, 0.3, (1.7, 0.45, 0.3), 0, "lying", name="person"),
}


@some_of(2, kind=["depth", "lidar64", "ground"], pose=list(POSES))
def test_a_person_in_any_pose_has_the_true_near_side_and_height(kind, pose):
    person = POSES[pose]
    step = last(Rig(mount(kind, 1.0)), person)
    assert step.scene.objects.class_name == ["person"]
    x, y, _ = step.scene.objects.position[0]
    found = Body(x, y, step.scene.objects.size[0], step.scene.objects.heading[0])
    slack = 0.45 if kind == "ground" else 0.2
    assert found.distance([(0, 0)]) == pytest.approx(person.distance([(0, 0)]), abs=slack)
    assert found.size[2] == pytest.approx(person.size[2], abs=slack)
    if kind != "ground":
        assert max(found.size[:2]) == pytest.approx(max(person.size[:2]), abs=0.35)


@some_of(2, heading=[0, 20, 45, 70, 90, 135], kind=["lidar16", "lidar64"])
def test_a_car_has_its_true_footprint(kind, heading):
    car = cuboid(12, 3, (4.4, 1.8, 1.5), math.radians(heading), name="car")
    step = last(Rig(kind), car)
    assert len(step.scene.objects) == 1
    assert step.of("size", within=0.3)[:2] == pytest.approx(car.size[:2], abs=0.3)
    assert abs(math.sin(step.of("heading") - car.heading)) < 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_a_box_that_comes_and_goes_is_always_an_obstacle_and_soon_an_object(kind):
    def person(time):
        return Person(3, 0, name="person" if round(time * 10) % 2 == 0 else None)

    steps = Rig(kind, obstacle_source="objects").run(1.5, [person])
    assert min(len(step.points_on(within=0.3)) for step in steps) >= 4
    assert all(step.scene.objects.class_name == ["person"] for step in steps[5:])
    assert len({step.of("id") for step in steps[5:]}) == 1


@pytest.mark.parametrize("kind", SENSORS)
def test_an_unknown_object_keeps_its_id_when_a_box_names_it(kind):
    steps = Rig(kind).run(1.6, [nameless_between(0, 1, Person(3, 0))])
    assert steps[9].scene.objects.class_name == ["unknown"] and steps[-1].scene.objects.class_name == ["person"]
    assert len({step.of("id") for step in steps[5:]}) == 1


@pytest.mark.parametrize("kind", SENSORS)
def test_a_walker_whom_the_model_loses_is_followed_by_the_sensor(kind):
    steps = Rig(kind).run(3.4, [nameless_between(1, 2.8, moving(Person(3.5, -1.7), (0, 1))), WALL])
    assert len({step.of("id", within=0.3) for step in steps[5:]}) == 1
    assert {len(step.scene.objects) for step in steps[5:]} == {1}
    assert all(step.of("velocity")[1] == pytest.approx(1, abs=0.3) for step in steps[8:])
    assert steps[-1].scene.objects.class_name == ["person"]


@some_of(3, kind=KINDS, lifetime_s=[0.5, 1.0, 2.0])
def test_unseen_s_counts_up_until_the_lifetime_ends(kind, lifetime_s):
    rig = Rig(kind, rate_hz=8, object_lifetime_s=lifetime_s)
    assert last(rig, Person(3, 0)).scene.objects.unseen_s.tolist() == [0]
    unseen = [step.scene.objects.unseen_s.tolist() for step in rig.run(lifetime_s + 0.25)]
    assert unseen == [[number / 8] for number in range(1, round(8 * lifetime_s) + 1)] + [[], []]


@some_of(2, kind=KINDS, width=[0.5, 1.0])
def test_a_walker_keeps_the_id_behind_a_pillar(kind, width):
    steps = Rig(kind).run(4, [moving(Person(4.5, -2.2), (0, 1.1)), cuboid(2.7, 0, (0.4, width, 2.5)), WALL])
    assert steps[5].of("id") == steps[-1].of("id")
    assert max(step.scene.objects.class_name.count("person") for step in steps) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_walkers_who_meet_keep_their_ids(kind):
    walkers = [moving(Person(3.5, -1.6), (0, 1.1)), moving(Person(4.1, 1.6), (0, -1.1)), WALL]
    steps = Rig(kind).run(3, walkers)
    assert all(steps[5].of("id", index) == steps[-1].of("id", index) for index in (0, 1))
    assert max(len(step.scene.objects) for step in steps) == 2


@some_of(
    3,
    kinds=[("depth", "depth"), ("depth", "ground"), ("ground", "ground"), ("lidar16", "depth")],
    yaw={"overlap": 30, "gap": 48},
)
def test_a_walker_is_one_object_from_one_camera_to_the_next(kinds, yaw):
    rig = Rig(mount(kinds[0], 0.8, yaw=-yaw * (kinds[0] != "lidar16")), mount(kinds[1], 0.8, yaw=yaw))
    steps = rig.run(3.6, [moving(Person(3, -2), (0, 1.2))])
    assert len({step.of("id") for step in steps[3:]}) == 1
    assert {len(step.scene.objects) for step in steps[3:]} == {1}


@pytest.mark.parametrize("kind", KINDS)
def test_two_classes_on_one_thing_are_one_object(kind):
    step = last(Rig(kind), Person(3, 0), Person(3.001, 0, name="gadget"))
    assert len(step.scene.objects) == 1


@pytest.mark.parametrize("kind", SENSORS)
def test_a_person_on_a_chair_gives_both(kind):
    step = last(Rig(kind), Chair(3.2, 0, heading=math.pi), Body(3.1, 0, (0.35, 0.42, 0.85), lift=0.48, name="person"))
    assert "person" in step.scene.objects.class_name and "unknown" not in step.scene.objects.class_name


@some_of(
    3,
    kind=KINDS,
    order={"same": [0, 1], "reordered": [1, 0], "fewer": [0]},
)
def test_objects_keep_their_ids_when_the_model_is_reloaded(kind, order):
    rig = Rig(kind)
    bodies = [moving(Person(3, 0.3), (0, 0.6)), Chair(3, -1)]
    before = last(rig, *bodies)
    rig.reload(Classes(tuple(CLASSES.labels[index] for index in order), CLASSES.sizes[order]))
    steps = rig.run(0.6, bodies)
    for step in steps:
        assert step.of("id") == before.of("id") and step.of("class_name") == "person"
        assert len(step.scene.objects) <= 2
    if len(order) == 2:
        assert steps[-1].of("id", 1) == before.of("id", 1) and steps[-1].of("class_name", 1) == "chair"


@pytest.mark.parametrize("kind", KINDS)
def test_each_box_is_told_its_objects_id_and_position(kind):
    rig = Rig(kind)
    step = last(rig, Person(3, 1), Chair(2.5, -1))
    located = rig.located["0"]
    assert located.object_id.tolist() == [step.of("id", 0), step.of("id", 1)]
    assert located.position == pytest.approx(np.array([body.centre for body in step.bodies]), abs=0.25)
