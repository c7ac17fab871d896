"""The floor is no obstacle, however the robot sees it, and low things on it are."""

import math

import numpy as np
import pytest

from support.cases import some_of
from support.ray_cast import Body, Terrain, cuboid, pose_of
from support.rig import STANDING, Rig, driving, mount

MOUNTS = [
    ("depth", 0.2, 0),
    ("depth", 0.6, 0),
    ("depth", 1.0, 15),
    ("depth", 1.6, 0),
    ("depth", 1.6, 30),
    ("lidar16", 0.4, 0),
    ("lidar16", 0.8, 0),
    ("lidar64", 1.6, 0),
]
POST = Body(0, 0, (0.07, 0.07, 0.4))
LOG = Body(0, 0, (0.6, 0.2, 0.2), math.pi / 2, "lying")
PALLET = cuboid(0, 0, (1.2, 0.8, 0.12))


def assert_empty(steps):
    for step in steps:
        assert not len(step.scene.obstacles), (
            f"at {step.time} s: {len(step.scene.obstacles)} {step.scene.obstacles[:3]}"
        )
        assert not len(step.scene.objects)


@some_of(4, where=MOUNTS, tilts=[(0, 0), (2, 2), (4, 0), (-4, 0), (0, 4)])
def test_a_mount_that_is_askew_gives_no_phantom(where, tilts):
    pitch, roll = tilts
    assert_empty(Rig(mount(*where, error=pose_of(pitch=pitch, roll=roll))).run(0.4))


@some_of(3, where=MOUNTS)
def test_a_robot_that_pitches_gives_no_phantom(where):
    level = driving(1.0)
    assert_empty(Rig(mount(*where)).run(1, [], lambda time: level(time) @ pose_of(pitch=3 * math.sin(9 * time)), level))


@some_of(3, where=MOUNTS, tilt=[0, 2])
def test_the_ground_frame_may_be_at_the_axles(where, tilt):
    kind, height, pitch = where
    rig = Rig(mount(kind, height - 0.15, pitch, error=pose_of(pitch=tilt)))
    assert_empty(rig.run(0.3, [], lambda _: pose_of((0, 0, 0.15))))


def over(terrain, speed):
    """The pose of a robot with axles 0.5 m apart that drives along x."""

    def pose_at(time):
        rear, front = terrain.height(speed * time + np.array([-0.25, 0.25]))
        return pose_of((speed * time, 0, (rear + front) / 2), pitch=math.degrees(math.atan2(rear - front, 0.5)))

    return pose_at


@some_of(5, where=MOUNTS, slope=[0.08, 0.15, -0.08, -0.15])
def test_a_ramp_gives_no_phantom_from_before_it_to_past_it(where, slope):
    terrain = Terrain.ramp(4, slope, length=4)
    rig = Rig(mount(*where), rate_hz=2, terrain=terrain)
    assert_empty(rig.run(9, [], over(terrain, 1.0), believed=driving(1.0)))


@pytest.mark.parametrize("height", [0.2, 1.0])
def test_a_far_floor_is_no_obstacle_at_a_depth_cameras_full_size(height):
    assert_empty(Rig(mount("full depth", height, error=pose_of(pitch=-2)), obstacle_range_m=10.0).run(0.2))


def in_view_from(where):
    """The nearest x at which a mount sees the floor."""
    kind, height, pitch = where
    lowest = {"depth": 27 + pitch, "lidar16": 15, "lidar64": 24}[kind]
    return (height + 0.1) / math.tan(math.radians(lowest))


@some_of(3, where=MOUNTS, tilt=[0, 3, -3], thing={"post": POST, "log": LOG, "pallet": PALLET})
def test_a_low_thing_has_enough_points_to_stop_a_robot(where, tilt, thing):
    x = max(in_view_from(where) + 0.3, 1.5) + thing.size[0] / 2
    if thing is PALLET and where[0] == "lidar16":
        x = (where[1] + 0.1 - 0.12) / math.tan(math.radians(11 + tilt))  # where a beam meets its top
    if thing is PALLET and where == ("depth", 1.6, 0):  # at 4 m, its height is only 4 sigma. See the next test
        thing = cuboid(0, 0, (1.2, 0.8, 0.16))
    rig = Rig(mount(*where, error=pose_of(pitch=tilt)))
    for step in rig.run(0.3, [thing.at(x, 0.2)], STANDING):
        assert len(step.points_on(within=0.2)) >= 4
        assert not len(step.phantoms())


@some_of(1, tilt=[0, 3, -3], seed=[0, 1])
def test_a_pallet_that_noise_hides_in_some_frames_is_known_before_the_robot_is_there(tilt, seed):
    rig = Rig(mount("depth", 1.6, error=pose_of(pitch=tilt)), seed=seed)
    for step in rig.run(3.6, [PALLET.at(4.6, 0.2)], driving(1.0))[15:]:
        assert len(step.points_on(within=0.2)) >= 4, step.time


@some_of(
    2,
    where=[("depth", 0.6, 0), ("depth", 1.0, 15), ("lidar64", 1.0, 0)],
    slope=[0.1, -0.1],
    thing={"post": POST, "log": LOG, "pallet": PALLET},
)
def test_a_low_thing_on_a_ramp_is_an_obstacle(where, slope, thing):
    terrain = Terrain.ramp(1.5, slope)
    # It is level, and has its full height where the ramp is highest.
    top = terrain.height([3 - thing.size[0] / 2, 3 + thing.size[0] / 2] if thing is PALLET else [3]).max()
    pieces = [Body(3, 0.2, thing.size, thing.heading, thing.shape, top)]
    if thing is PALLET:
        pieces = [cuboid(x, 0.2, (0.1, 0.8, 0.12), lift=terrain.height(x)) for x in np.arange(2.45, 3.6, 0.1)]
    for step in Rig(mount(*where), terrain=terrain).run(0.3, pieces):
        assert (thing.at(3, 0.2).distance(step.scene.obstacles) < 0.2).sum() >= 4
        assert not len(step.phantoms())


@pytest.mark.parametrize("kind", ["depth", "lidar16"])
@pytest.mark.parametrize("height", [0.15, 0.3])
def test_a_platform_that_fills_most_of_the_view_is_not_taken_for_the_floor(kind, height):
    platform = cuboid(6.8, 0, (10, 20, height))
    (step,) = Rig(mount(kind, 0.4)).run(0.1, [platform])
    points = step.scene.obstacles
    assert ((abs(points[:, 1]) < 0.3) & (points[:, 0] < 2.2)).sum() >= 4


@pytest.mark.parametrize(
    "where", [("depth", 0.6, 0), ("depth", 1.6, 0), ("depth", 1.2, 20), ("lidar16", 0.8, 0)], ids=str
)
@pytest.mark.parametrize("distance", [0.5, 1.0, 2.0])
def test_a_wall_that_hides_all_of_the_floor_is_an_obstacle(where, distance):
    (step,) = Rig(mount(*where)).run(0.1, [cuboid(distance + 0.1, 0, (0.2, 20, 2.5))])
    assert (abs(step.points_on()[:, 1]) < 0.3).sum() >= 4


@pytest.mark.parametrize("height", [0.45, 0.75])
def test_a_table_top_that_hides_the_floor_is_an_obstacle(height):
    top = cuboid(1.6, 0, (2.4, 4, 0.04), lift=height)
    (step,) = Rig(mount("depth", 1.2, 30)).run(0.1, [top])
    assert (step.points_on()[:, 0] < 1).sum() >= 4
