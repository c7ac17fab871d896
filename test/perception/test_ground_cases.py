"""Steps, shiny floors, blind patches, odd clouds and odd frames: what a scan shows beyond ramps and low things."""

from dataclasses import replace

import numpy as np
import pytest

from support.ray_cast import Body, Lidar, Person, StereoCamera, Terrain, cuboid, moved, pose_of
from support.rig import Mount, Rig, fuse, mount, moving
from tkdnn_ros.perception.scans import CloudScan

POST = Body(0, 0, (0.07, 0.07, 0.4))
CRATE = cuboid(0, 0, (0.5, 0.5, 0.8))
WALL = cuboid(5.1, 0, (0.2, 20, 2.5))
SENSORS = [("depth", 0.3), ("depth", 1.0, 15), ("lidar16", 0.5), ("lidar64", 1.0)]


def in_the_way(points, within_m):
    return points[(abs(points[:, 1]) < 0.3) & (points[:, 0] < within_m)]


def obstacles_of(rig, bodies, change):
    """The obstacles of one frame whose scan is changed first."""
    frame = rig.frame("0", 0, bodies, np.eye(4), np.eye(4))
    fuse(rig.fusion, frame._replace(geometry=replace(frame.geometry, scan=change(frame.geometry.scan))))
    return rig.fusion.scene(frame.stamp_ns, ["0"]).obstacles


@pytest.mark.parametrize("where", SENSORS, ids=str)
@pytest.mark.parametrize("start", [2.3, 2.45, 2.6])
def test_stairs_that_lead_up_are_an_obstacle_from_their_foot(where, start):
    stairs = [cuboid(start + 0.28 * step + 2, 0, (4, 3, 0.17), lift=0.17 * step) for step in range(8)]
    (step,) = Rig(mount(*where)).run(0.1, stairs)
    assert len(in_the_way(step.scene.obstacles, start + 0.35)) >= 4
    assert not len(step.phantoms())


@pytest.mark.parametrize("where", [("depth", 0.6), ("lidar64", 0.5)], ids=str)
@pytest.mark.parametrize("start", [1.5, 1.6, 1.7, 2.5])
def test_a_near_kerb_is_an_obstacle(where, start):
    (step,) = Rig(mount(*where)).run(0.1, [cuboid(start + 5, 0, (10, 20, 0.15))])
    assert len(in_the_way(step.scene.obstacles, start + 0.15)) >= 4


@pytest.mark.parametrize("drop", [0.17, 0.3, 1.0])
def test_the_floor_of_a_landing_is_no_obstacle_when_a_lower_one_fills_the_view(drop):
    terrain = Terrain(((-1e4, 0.0), (1.8, 0.0), (1.801, -drop), (1e4, -drop)))
    for step in Rig("depth", terrain=terrain).run(0.3):
        assert not len(step.scene.obstacles)


@pytest.mark.parametrize("where", SENSORS, ids=str)
def test_a_reflection_under_a_shiny_floor_is_no_obstacle_and_makes_none(where):
    rig = Rig(mount(*where))
    sensor = rig.mounts["0"].sensor
    image = cuboid(3.5, 0, (0.5, 1, 1.2), lift=-1.2)
    deep = Terrain(((-1e4, -50.0), (1e4, -50.0)))
    mirrored = sensor.scan([image], terrain=deep, random=np.random.default_rng(1))

    def shine(scan):
        if isinstance(scan, CloudScan):
            below = mirrored.points[moved(scan.pose, mirrored.points)[:, 2] > -2]
            return replace(scan, points=np.concatenate([scan.points, below]))
        pixels = np.maximum(scan.image.pixels, mirrored.image.pixels)
        return replace(scan, image=replace(scan.image, pixels=pixels))

    thing = replace(image, lift=0.0)
    points = obstacles_of(rig, [thing], shine)
    assert len(points) >= 4 and thing.distance(points).max() < 0.3


@pytest.mark.parametrize("across", [0.0, 0.06, -0.08])
def test_a_nameless_thing_that_was_always_too_near_is_an_obstacle_until_it_goes(across):
    rig = Rig("depth")
    (step,) = rig.run(0.1, [Body(0.2, across, (0.08, 0.08, 1.5)), WALL])
    assert len(in_the_way(step.scene.obstacles, 0.3)) >= 4
    assert not len(in_the_way(rig.run(0.3, [WALL])[-1].scene.obstacles, 4))


def test_the_blind_margins_of_an_aligned_depth_image_are_no_obstacle():
    def narrow(scan):
        pixels = scan.image.pixels.copy()
        pixels[:, :30] = pixels[:, -30:] = 0
        return replace(scan, image=replace(scan.image, pixels=pixels))

    assert not len(obstacles_of(Rig("depth"), [], narrow))


@pytest.mark.parametrize("height", [0.4, 1.2])
def test_a_depth_cameras_cloud_is_allowed_a_depth_cameras_noise(height):
    def as_cloud(scan):
        depth = scan.image.metres().ravel()
        points = (sensor.rays / sensor.rays[2] * depth).T[np.isfinite(depth)]
        return CloudScan(np.ascontiguousarray(points, np.float32), scan.pose, scan.stamp_ns)

    sensor = StereoCamera((0, 0, height), size=(424, 240))
    post = POST.at(3, 0.2)
    points = obstacles_of(Rig(Mount(mount("depth", height).camera, sensor)), [post], as_cloud)
    assert len(points) >= 4 and post.distance(points).max() < 0.3


@pytest.mark.parametrize("tilts", [(0, 0), (-3, 3), (-9, -5)], ids=str)
@pytest.mark.parametrize("distance", [1.0, 2.0])
def test_a_cloud_of_few_rings_shows_a_wall(tilts, distance):
    lidar = Lidar((0, 0, 0.5), 1 if tilts[0] == tilts[1] else 2, tilts, 0.2, 50, 0.015)
    (step,) = Rig(Mount(mount("lidar16", 0.4).camera, lidar)).run(0.1, [WALL.at(distance + 0.1, 0)])
    assert len(in_the_way(step.scene.obstacles, distance + 0.1)) >= 4


@pytest.mark.parametrize("distance", [1.5, 3.0, 8.0])
def test_the_one_ring_of_a_low_and_level_scanner_is_never_the_ground(distance):
    lidar = Lidar((0, 0, 0.15), 1, (0, 0), 0.2, 50, 0.015)
    (step,) = Rig(Mount(mount("lidar16", 0.3).camera, lidar)).run(0.1, [WALL.at(distance + 0.1, 0)])
    assert len(in_the_way(step.scene.obstacles, distance + 0.1)) >= 4


@pytest.mark.parametrize("kind", ["depth", "lidar16"])
def test_a_large_range_leaves_what_is_near_as_fine(kind):
    near, far = (Rig(kind, obstacle_range_m=reach).run(0.1, [CRATE.at(2, 0)])[0] for reach in (None, 500.0))
    assert len(far.points_on()) == len(near.points_on()) >= 4


def test_the_floor_is_found_when_the_ground_frame_is_the_cameras_own():
    crate = cuboid(2.5, 0, (0.5, 0.5, 0.4))
    (step,) = Rig(mount("depth", 1e-6, 15)).run(0.1, [crate], lambda _: pose_of((0, 0, 0.75)))
    assert len(step.points_on()) >= 4 and not len(step.phantoms())


@pytest.mark.parametrize("kind", ["depth", "lidar16"])
@pytest.mark.parametrize("speed", [0.3, -0.3, 1.0])
def test_a_walker_who_leaves_the_view_as_the_robot_creeps_on_is_forgotten(kind, speed):
    walker = moving(Person(0.9, -0.3 * np.sign(speed)), (0, speed))
    steps = Rig(kind, rate_hz=5).run(3 + 1.5 / abs(speed), [walker, WALL], lambda time: pose_of((0.06 * time, 0, 0)))
    points = steps[-1].scene.obstacles
    assert not (points[:, 0] < 2).any(), points[points[:, 0] < 2]


@pytest.mark.parametrize("robot", [lambda time: pose_of(yaw=-40 * time), lambda time: pose_of((0.4 * time, 0, 0))])
def test_a_post_that_a_walker_has_passed_is_kept_beside_or_under_the_view(robot):
    walker = moving(Person(1.4, -1.0), (0, 1), start=1)
    steps = Rig("depth", rate_hz=5).run(
        7, [POST.at(1.0, 0), walker, WALL], lambda time: robot(min(max(time - 2.5, 0), 2))
    )
    assert len(steps[-1].points_on()) >= 4


def test_a_camera_that_looks_elsewhere_does_not_keep_what_another_sees_gone():
    rig = Rig("depth", mount("depth", yaw=180), rate_hz=5)
    assert len(rig.run(0.4, [cuboid(1.2, 0, (0.3, 0.3, 0.4), lift=0.62)])[-1].points_on()) >= 4
    assert not len(rig.run(1.6)[-1].scene.obstacles)


def test_a_dog_that_lies_down_and_sinks_under_the_view_stays_an_obstacle():
    dog = moving(cuboid(4.5, 0, (0.5, 0.25, 0.35)), (-1, 0), stop=1)
    steps = Rig(mount("depth", 1.4), rate_hz=5).run(15, [dog], lambda time: pose_of((min(time, 2.6), 0, 0)))
    for step in steps[8:]:
        assert len(step.points_on(within=0.15)) >= 4, step.time
