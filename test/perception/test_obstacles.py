"""What is on `~/obstacles`: all that was measured, each box, and what has gone out of sight near the robot."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest

from support.cases import some_of
from support.ray_cast import Body, Person, cuboid, moved, pose_of
from support.rig import Rig, driving, fuse, mount, moving
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.view import IgnoreMask
from tkdnn_ros.perception.frame_view import ImageRegion

SENSORS = ["depth", "lidar16"]
KINDS = [*SENSORS, "ground"]
POST = Body(0, 0, (0.07, 0.07, 0.4))
LOG = Body(0, 0, (0.6, 0.2, 0.2), math.pi / 2, "lying")
CRATE = cuboid(0, 0, (0.5, 0.5, 0.8))
WALL = cuboid(5.1, 0, (0.2, 20, 2.5))


def last(rig, *bodies):
    return rig.run(0.4, bodies)[-1]


def until(time, body):
    """The body is taken away at a time."""
    return lambda now: body if now < time else body.at(-500, 0)


def drive_then_stop(speed, distance):
    return lambda time: pose_of((min(speed * time, distance), 0, 0))


@pytest.mark.parametrize("kind", KINDS)
def test_a_person_is_an_obstacle_from_the_first_box(kind):
    (step,) = Rig(kind).run(0.1, [Person(3, 0.5)])
    assert len(step.points_on(within=0.3)) >= 4


@some_of(2, distance=[0.45, 0.6, 1.0, 2.0], name=["person", "car", None])
def test_the_nearest_point_is_the_measured_surface_whatever_the_class(distance, name):
    person = Person(distance, 0, name=name)
    points = last(Rig(mount("depth", 1.0)), person).scene.obstacles
    assert points[abs(points[:, 1]) < 0.2, 0].min() == pytest.approx(distance - 0.15, abs=0.06)


@pytest.mark.parametrize("kind", KINDS)
def test_a_person_who_lies_across_the_way_blocks_all_of_it(kind):
    lying = Body(3.5, 0, (1.7, 0.4, 0.3), math.pi / 2, "lying", name="person")
    across = np.sort(last(Rig(kind), lying).points_on(within=0.5)[:, 1])
    assert across[0] < -0.7 and across[-1] > 0.7 and np.diff(across).max() < 0.2


@pytest.mark.parametrize("kind", ["depth", "lidar16"])
def test_a_door_of_90_cm_stays_open(kind):
    walls = [cuboid(3, side * 2.45, (0.12, 4, 2.5)) for side in (-1, 1)]
    lintel = cuboid(3, 0, (0.12, 0.9, 0.45), lift=2.05)
    for step in Rig(kind, rate_hz=5).run(7, [*walls, lintel, WALL.at(7, 0)], driving(0.5)):
        ahead = step.scene.obstacles[:, 0] - 0.5 * step.time
        in_the_way = (abs(step.scene.obstacles[:, 1]) < 0.3) & (ahead > -0.3) & (ahead < 1.2)
        assert not in_the_way.any(), (step.time, step.scene.obstacles[in_the_way])


@pytest.mark.parametrize("kind", SENSORS)
@pytest.mark.parametrize(("lift", "highest", "counts"), [(2.2, 2.0, False), (1.5, 2.0, True), (1.5, 1.2, False)])
def test_an_overhang_counts_only_inside_the_band(kind, lift, highest, counts):
    beam = cuboid(5, 0, (0.5, 6, 0.4), lift=lift)
    step = last(Rig(mount(kind, 1.0), obstacle_max_height=highest), beam)
    assert (len(step.points_on(within=0.3)) >= 4) == counts
    assert counts or not len(step.scene.obstacles)


def test_a_ceiling_is_no_obstacle():
    step = last(Rig(mount("depth", 1.0, -15)), cuboid(0, 0, (40, 40, 0.1), lift=2.4))
    assert not len(step.scene.obstacles)


@pytest.mark.parametrize(("lowest", "height", "counts"), [(0.1, 0.06, False), (0.03, 0.08, True), (0.3, 0.2, False)])
def test_the_least_height_decides_on_low_things(lowest, height, counts):
    step = last(Rig(mount("depth", 0.4, 15), obstacle_min_height=lowest), cuboid(1.2, 0, (0.2, 0.4, height)))
    assert (len(step.points_on()) >= 4) == counts
    assert not len(step.phantoms())


@pytest.mark.parametrize(
    ("kind", "reach", "near", "far"),
    [("depth", None, 5, 7.5), ("depth", 3.0, 2.5, 3.6), ("depth", 10.0, 8, 11.5), ("lidar64", None, 35, 45)],
)
def test_points_count_up_to_the_range(kind, reach, near, far):
    step = last(Rig(kind, obstacle_range_m=reach), cuboid(near, 1, (0.5, 1, 1.5)), cuboid(far, -1, (0.5, 1, 1.5)))
    assert len(step.points_on(0, 0.3)) >= 4 and not len(step.points_on(1, 0.5))


@pytest.mark.parametrize("kind", SENSORS)
def test_obstacle_source_objects_leaves_out_what_has_no_box(kind):
    step = last(Rig(kind, obstacle_source="objects"), Person(3, 1), CRATE.at(3, -1), WALL)
    assert len(step.points_on(0)) >= 4
    assert len(step.points_on(0, 0.5)) == len(step.scene.obstacles)


@pytest.mark.parametrize("kind", SENSORS)
@pytest.mark.parametrize("how", ["crop", "ignore"])
def test_what_is_cropped_or_ignored_is_no_obstacle(kind, how, tmp_path):
    mask = np.zeros((90, 160), np.uint8)
    mask[:, :80] = 255
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    regions = {
        "crop": ImageRegion((640, 0, 1280, 720)),
        "ignore": ImageRegion((0, 0, 1280, 720), IgnoreMask(tmp_path / "mask.png")),
    }
    step = last(Rig(mount(kind, region=regions[how])), CRATE.at(3, 1), CRATE.at(3, -1))
    assert not len(step.points_on(0, 0.5)) and len(step.points_on(1)) >= 4
    assert len(step.scene.objects) == 1


def test_what_enters_the_ignored_part_near_the_robot_is_remembered(tmp_path):
    mask = np.zeros((90, 160), np.uint8)
    mask[66:] = 255
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    region = ImageRegion((0, 0, 1280, 720), IgnoreMask(tmp_path / "mask.png"))
    steps = Rig(mount("depth", 0.6, region=region)).run(6, [POST.at(3.5, 0)], drive_then_stop(0.5, 2.9))
    assert min(len(step.points_on(within=0.2)) for step in steps) >= 4


@pytest.mark.parametrize("kind", KINDS)
def test_classes_never_thin_the_obstacles(kind):
    rig = Rig(kind)
    for time in np.arange(0, 0.5, 0.1):
        frame = rig.frame("0", time, [Person(3, 0)], np.eye(4), np.eye(4))
        fuse(rig.fusion, frame._replace(is_listed=np.zeros(len(rig.classes.labels) + 1, bool)))
    scene = rig.fusion.scene(frame.stamp_ns, ["0"])
    assert not len(scene.objects) and (Person(3, 0).distance(scene.obstacles) < 0.3).sum() >= 4


def test_a_box_that_cannot_be_ranged_blocks_its_line_of_sight():
    drone = Body(3, 0.6, (0.3, 0.3, 0.3), lift=1.2, name="gadget")
    step = last(Rig("ground"), drone)
    assert len(step.points_on(within=0.1)) >= 4
    assert step.scene.obstacles[:, 0].min() < 0.5


@pytest.mark.parametrize("kind", SENSORS)
def test_a_glass_body_with_a_box_is_an_obstacle(kind):
    assert len(last(Rig(kind), Person(3, 0, is_glass=True), WALL).points_on(within=0.3)) >= 4


@pytest.mark.parametrize("blind", [0.0, np.nan, np.inf, -1.0])
def test_a_depth_image_with_no_readings_is_no_usable_frame(blind):
    rig = Rig("depth")
    before = last(rig, POST.at(1.5, 0)).scene
    frame = rig.frame("0", 0.4, [], np.eye(4), np.eye(4))
    scan = frame.geometry.scan
    scan = replace(scan, image=replace(scan.image, pixels=np.full(scan.image.pixels.shape, blind, np.float32)))
    with pytest.raises(GeometryError, match="no valid reading"):
        fuse(rig.fusion, frame._replace(geometry=replace(frame.geometry, scan=scan)))
    assert np.array_equal(rig.fusion.scene(before.stamp_ns, ["0"]).obstacles, before.obstacles)


@some_of(
    2,
    where=[("depth", 0.3), ("depth", 0.6), ("depth", 1.4), ("lidar16", 0.8), ("lidar64", 1.6)],
    thing={"post": POST, "log": LOG},
)
def test_what_sinks_out_of_view_or_comes_too_near_is_kept(where, thing):
    start = 1.5 + 2.2 * where[1]
    steps = Rig(mount(*where), rate_hz=5).run(start + 2.5, [thing.at(start, 0.05)], drive_then_stop(1.0, start - 0.3))
    first = next(number for number, step in enumerate(steps) if len(step.points_on(within=0.15)))
    assert first < 5
    for step in steps[first + 5 :]:
        assert len(step.points_on(within=0.15)) >= 4, step.time


def too_near(then=(0, 0), since=math.inf):
    """A person who walks up to the robot, has no box within 0.6 m, and later goes on at a velocity."""

    def person(time):
        gone = np.multiply(then, max(time - since, 0))
        x = max(2.5 - time, 0.35) + gone[0]
        return Person(x, gone[1], name="person" if math.hypot(x, gone[1]) > 0.6 else None, walked_m=2.5 - x)

    return person


def assert_is_in_the_way(steps):
    for step in steps:
        points = step.scene.obstacles
        is_before = (points[:, 0] > 0) & (points[:, 0] < step.bodies[0].x + 0.3)
        assert ((abs(points[:, 1]) < 0.3) & is_before).sum() >= 4, step.time


@pytest.mark.parametrize("kind", KINDS)
def test_a_person_who_comes_too_near_for_the_model_and_the_sensor_is_kept(kind):
    assert_is_in_the_way(Rig(kind, rate_hz=5).run(6, [too_near(), WALL]))


def test_one_camera_keeps_who_is_too_near_through_a_long_wait_a_stall_and_passers_by():
    rig = Rig("ground", rate_hz=5)
    rig.boxes_hidden_bodies = True
    bodies = [too_near(), moving(Person(5, -6), (0, 1), start=18)]
    assert_is_in_the_way(rig.run(30, bodies))
    rig.frames += 100
    assert_is_in_the_way(rig.run(2, bodies))


@pytest.mark.parametrize("how", ["walks back", "walks back and aside", "the robot backs off"])
def test_one_camera_lets_go_of_who_was_too_near(how):
    rig = Rig("ground", rate_hz=5)
    person = too_near((1, 0) if how == "walks back" else (0.6, 0.6), since=15)
    rig.run(15, [person])
    if how == "the robot backs off":
        scene = rig.run(5, [], lambda time: pose_of((0.5 * (15 - time), 0, 0)))[-1].scene
    else:
        scene = rig.run(5, [person])[-1].scene
    assert not (np.hypot(*scene.obstacles[:, :2].T) < 1.5).any()


@some_of(2, kind=KINDS, behind={"open": [], "wall": [WALL]})
def test_what_is_taken_away_in_plain_view_is_cleared(kind, behind):
    thing = Person(1.3, 0) if kind == "ground" else CRATE.at(1.4, 0)
    steps = Rig(kind, rate_hz=5).run(3.4, [until(1, thing), *behind])
    assert len(steps[4].points_on(within=0.3))
    assert not (steps[-1].scene.obstacles[:, 0] < 4).any()


@some_of(
    5,
    where=[("depth", 0.2), ("depth", 0.6), ("depth", 1.4), ("lidar16", 0.8), ("ground", 1.0)],
    behind={"open": [], "wall": [WALL]},
    way=["across", "across near", "away", "up and aside"],
)
def test_a_walker_leaves_no_trail_that_strands_the_robot(where, behind, way):
    def up_and_aside(time):
        if time < 1.5:
            return moving(Person(2.2, 0), (-1, 0))(time)
        return moving(Person(0.7, 0), (0, 1), start=1.5)(time)

    walker = {
        "across": moving(Person(1.4, -1.5), (0, 1.2)),
        "across near": moving(Person(0.6, -1.5), (0, 1.2)),
        "away": moving(Person(0.7, 0), (1, 0), stop=3.5),
        "up and aside": up_and_aside,
    }[way]
    points = Rig(mount(*where)).run(4.5, [walker, *behind])[-1].scene.obstacles
    in_the_way = (abs(points[:, 1]) < 0.3) & (points[:, 0] < 3)
    assert not in_the_way.any(), points[in_the_way].round(2).tolist()


@pytest.mark.parametrize("kind", SENSORS)
def test_no_trail_follows_a_walker_in_view(kind):
    for step in Rig(kind).run(2.5, [moving(Person(1.4, -1.2), (0, 1.0)), WALL])[8:]:
        points = step.phantoms(beyond=0.5)
        assert not ((points[:, 0] < 4) & (abs(points[:, 1]) < 0.7 * points[:, 0])).any(), step.time


def test_what_the_robot_has_left_is_forgotten():
    steps = Rig("depth", rate_hz=4).run(4, [POST.at(1.5, 0.4)], driving(1.0))
    assert len(steps[7].points_on()) >= 4 and not len(steps[-1].scene.obstacles)


def test_what_is_beside_the_robot_is_kept_while_it_turns_away():
    steps = Rig("depth", rate_hz=5).run(3, [CRATE.at(1, 0)], driving(0, 1.0))
    assert min(len(step.points_on()) for step in steps) >= 4


@pytest.mark.parametrize(
    "jump", [pose_of((0.3, 0.2, 0)), pose_of((20, -7, 0), yaw=70), pose_of((0, 0, 0.4))], ids=["small", "large", "up"]
)
def test_what_is_remembered_follows_a_jump_of_the_pose(jump):
    rig = Rig("depth")
    true = drive_then_stop(1.0, 1.7)
    rig.run(2.5, [LOG.at(2.2, 0)], true)
    (*_, step) = rig.run(0.3, [LOG.at(2.2, 0)], true, believed=lambda time: jump @ true(time))
    points = moved(np.linalg.inv(jump), step.scene.obstacles)
    assert len(points) >= 4 and step.bodies[0].distance(points).max() < 0.15
    assert points[:, 2].min() > 0 and points[:, 2].max() < 0.3


def test_obstacles_are_as_exact_far_from_the_origin_of_the_map():
    far = pose_of((40_000, -25_000, 300), yaw=33)
    (*_, step) = Rig("depth").run(0.4, [POST.at(1.5, 0)], believed=lambda _: far)
    points = moved(np.linalg.inv(far), step.scene.obstacles)
    assert len(points) >= 4 and step.bodies[0].distance(points).max() < 0.06


def test_a_camera_that_has_stopped_leaves_only_what_is_near():
    rig = Rig("depth", mount("depth", yaw=180))
    stamp_ns = last(rig, CRATE.at(-1.2, 0), CRATE.at(-4, 2)).scene.stamp_ns
    points = rig.fusion.scene(stamp_ns, ["0"]).obstacles
    assert len(points) >= 4 and CRATE.at(-1.2, 0).distance(points).max() < 0.1
