"""`measure` against ray-cast scenes, whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from support.ranging import FAR_WALL, errors, locate
from support.ray_cast import Body, Camera, Lidar, cuboid, pose_of
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.scans import CloudScan, DepthImage, DepthScan

pytestmark = pytest.mark.filterwarnings("error")

PERSON, CAR, UNKNOWN = (0.55, 0.4, 1.7), (4.4, 1.8, 1.5), (np.nan,) * 3
LEVEL = Camera()
AT_THE_CAMERA = pose_of((0, 0, 1.0))
"""A ground frame that says nothing of the ground."""
LIDAR = Lidar((-0.2, 0.1, 1.3))
CAMERAS = {
    "level": LEVEL,
    "tilted down": Camera((0, 0, 2.5), pitch=25),
    "low and tilted up": Camera((0, 0, 0.3), pitch=-10),
    "on its side": Camera(roll=90),
    "on its other side": Camera(roll=-90),
    "upside down": Camera(roll=180, pitch=5),
    "askew": Camera(roll=20),
    "fisheye": Camera(focal=130, is_fisheye=True),
}


def scan_of(camera, bodies, sensor):
    beside = Camera(camera.pose[:3, 3] + [0.02, 0.15, 0.05], pitch=5, size=(212, 160), focal=90)
    sensors = {"depth": beside if camera.is_fisheye else camera, "depth beside": beside, "lidar": LIDAR}
    return sensors[sensor].scan([*bodies, FAR_WALL]) if sensor in sensors else None


def run(camera, bodies, sizes, sensor, **more):
    located = locate(camera.boxes(bodies), sizes, camera, scan_of(camera, bodies, sensor), **more)
    return located, *errors(located, bodies)


@pytest.mark.parametrize("sensor", ["depth", "depth beside", "lidar", "ground"])
@pytest.mark.parametrize("name", CAMERAS)
def test_it_finds_the_centres_of_people(name, sensor):
    located, metres, sigmas = run(CAMERAS[name], [Body(4, 1), Body(6, -1.5, heading=1)], [PERSON] * 2, sensor)
    assert (metres < (0.3 if sensor == "ground" else 0.1)).all() and (sigmas < 3).all()
    assert located.is_measured.tolist() == [sensor != "ground"] * 2
    assert located["size"][:, 2] == pytest.approx(1.7, abs=0.1)


@pytest.mark.parametrize("heading", [0, 25, 50, 90, 140])
def test_a_car_is_placed_by_its_centre_at_any_heading(heading):
    _, metres, sigmas = run(LEVEL, [cuboid(10, 2, CAR, np.radians(heading))], [CAR], "lidar")
    assert metres < 0.7 and sigmas < 3  # its near side is 0.9 to 2.2 m from its centre


@pytest.mark.parametrize("sensor", ["depth", "lidar", "ground"])
def test_a_class_of_unknown_size_is_placed_and_measured(sensor):
    located, metres, sigmas = run(LEVEL, [Body(4, 0.5, (0.6, 0.6, 0.9))], [UNKNOWN], sensor)
    assert metres < 0.15 and sigmas < 3
    assert located["size"][0] == pytest.approx([0.6, 0.6, 0.9], abs=0.1)


@pytest.mark.parametrize("size", [PERSON, UNKNOWN])
def test_depth_needs_no_ground(size):
    located, metres, _ = run(LEVEL, [Body(4, 1)], [size], "depth", ground=AT_THE_CAMERA)
    assert metres < 0.1 and located.is_measured.all()


def test_only_a_box_that_nothing_can_range_is_nan():
    boxes = [[100, 20, 120, 60], [100, 100, 130, 180], [200, 20, 220, 60]]  # the first and last are in the sky
    located = locate(boxes, [UNKNOWN, UNKNOWN, PERSON], LEVEL)
    assert np.isnan(located.position).any(axis=1).tolist() == [True, False, False]
    located = locate(boxes, [UNKNOWN, UNKNOWN, PERSON], LEVEL, ground=AT_THE_CAMERA)
    assert np.isnan(located.position).any(axis=1).tolist() == [True, True, False]


@pytest.mark.parametrize("size", [PERSON, UNKNOWN])
def test_glass_is_ranged_from_the_ground_and_not_by_what_is_around_it(size):
    bodies = [Body(5, 0)]
    boxes = np.add(LEVEL.boxes(bodies), [-3, -1, 3, 1])
    seen = locate(boxes, [size], LEVEL, scan_of(LEVEL, bodies, "depth"))
    unseen = locate(boxes, [size], LEVEL, scan_of(LEVEL, [Body(5, 0, is_glass=True)], "depth"))
    assert seen.is_measured.all() and not unseen.is_measured.any()
    assert errors(unseen, bodies)[0] < 0.4
    assert unseen.covariance[0, 0, 0] > 2 * seen.covariance[0, 0, 0]


@pytest.mark.parametrize("sensor", ["depth", "lidar"])
def test_a_sensor_that_shows_no_body_changes_nothing(sensor):
    arguments = LEVEL.boxes([Body(4, 0)]), [PERSON], LEVEL
    located = locate(*arguments, scan_of(LEVEL, [], sensor))
    assert not located.is_measured.any()
    assert located.position == pytest.approx(locate(*arguments).position)


@pytest.mark.parametrize(
    "scan",
    [
        *(
            DepthScan(DepthImage("", np.full((240, 320), value, "f4")), LEVEL.model, LEVEL.pose, 0)
            for value in (0, np.nan, np.inf, -1.0)
        ),
        CloudScan(np.empty((0, 3), "f4"), LIDAR.pose, 0),
        CloudScan(np.zeros((500, 3), "f4"), pose_of((0.2, 0, 1)), 0),
    ],
)
def test_a_scan_with_no_readings_is_refused(scan):
    with pytest.raises(GeometryError, match="no valid reading"):
        locate(LEVEL.boxes([Body(4, 0)]), [PERSON], LEVEL, scan)


def test_a_low_thing_is_not_lost_in_the_ground():
    camera = Camera((0, 0, 0.6), pitch=20)
    located, metres, _ = run(camera, [Body(1.5, 0.2, (0.2, 0.2, 0.1))], [UNKNOWN], "depth")
    assert located.is_measured.all() and metres < 0.06


@pytest.mark.parametrize("sensor", ["depth", "lidar"])
@pytest.mark.parametrize("is_detected", [True, False])
def test_what_stands_before_an_object_is_not_taken_for_it(sensor, is_detected):
    bodies = [Body(7, 0), cuboid(4, 0, (0.5, 0.8, 1.0))]
    scan = scan_of(LEVEL, bodies, sensor)
    count = 1 + is_detected
    located = locate(LEVEL.boxes(bodies[:count]), [PERSON, UNKNOWN][:count], LEVEL, scan)
    assert errors(located, bodies[:count])[0][0] < 0.15


@pytest.mark.parametrize("height", [0.9, 1.2])
def test_a_child_is_not_taken_for_an_adult_further_off(height):
    child = [Body(3, 0.3, (0.35, 0.25, height))]
    located, metres, _ = run(LEVEL, child, [PERSON], "depth")
    assert metres < 0.1 and located["size"][0, 2] == pytest.approx(height, abs=0.1)
    _, metres, sigmas = run(LEVEL, child, [PERSON], "ground")
    assert metres < 0.4 and sigmas < 3


@pytest.mark.parametrize("sensor", ["depth", "ground"])
def test_a_cup_on_a_table_is_not_pulled_to_the_floor(sensor):
    cup = (0.09, 0.09, 0.1)
    _, metres, sigmas = run(Camera((0, 0, 1.2), pitch=20), [Body(1, 0.1, cup, lift=0.75)], [cup], sensor)
    assert metres < (0.03 if sensor == "depth" else 0.12) and sigmas < 3


@pytest.mark.parametrize("sensor", ["depth", "ground"])
def test_a_camera_may_look_straight_down(sensor):
    _, metres, sigmas = run(Camera((0, 0, 5), pitch=90), [Body(0.3, 0.6), Body(-1, -1.5)], [PERSON] * 2, sensor)
    assert (metres < 0.25).all() and (sigmas < 3).all()


@pytest.mark.parametrize("sensor", ["depth", "lidar", "ground"])
@pytest.mark.parametrize("roll", [0, 180])
@pytest.mark.parametrize(
    ("height", "x", "y"),
    [(1, 4, 3.1), (1, 4, 3.25), (1, 4, -3.4), (1.5, 1.8, 0), (0.3, 1.8, 0.3), (0.9, 1.1, 0), (1.5, 2, 1.6)],
    ids=["a little", "half", "most", "feet", "head", "feet and head", "feet and a side"],
)
def test_a_box_that_the_border_cuts_does_not_mislead(height, x, y, roll, sensor):
    _, metres, sigmas = run(Camera((0, 0, height), roll=roll), [Body(x, y)], [PERSON], sensor)
    assert metres < (0.5 if sensor == "ground" else 0.22) and sigmas < 3


def test_the_border_of_a_crop_cuts_as_the_pictures_does():
    bodies, view = [Body(4, 0)], (0, 0, 320, 140)
    boxes = np.minimum(LEVEL.boxes(bodies), view[2:] * 2)
    told, untold = (locate(boxes, [PERSON], LEVEL, view=seen) for seen in (view, None))
    assert errors(told, bodies)[0] < 0.6 and errors(untold, bodies)[0] > 1.5


@pytest.mark.parametrize("sensor", ["depth", "ground"])
def test_the_covariance_is_honest_for_varied_people_and_noisy_boxes(sensor):
    random, camera, ratios = np.random.default_rng(0), Camera(size=(160, 120), focal=140), []
    for _ in range(100):
        x = random.uniform(2.5, 8)
        size = random.normal([0.55, 0.35, 1.7], [0.08, 0.05, 0.09])
        bodies = [Body(x, x * random.uniform(-0.55, 0.55), size, random.uniform(0, 3))]
        boxes = camera.boxes(bodies)
        boxes = boxes + random.normal(0, 0.02, 4) * np.tile(boxes[0, 2:] - boxes[0, :2], 2)
        ground = pose_of(pitch=random.normal(0, 0.7))
        located = locate(boxes, [PERSON], camera, scan_of(camera, bodies, sensor), ground)
        apart = located.position[0] - bodies[0].centre
        ratios.append(abs(apart) / np.sqrt(np.diag(located.covariance[0])))
    assert (np.mean(np.less(ratios, 2), axis=0) > 0.9).all()
    assert (np.mean(np.less(ratios, 0.25), axis=0) < 0.6).all()


@pytest.mark.parametrize("box", [[0, 0, 1, 1], [200, 239, 201, 240]])
def test_a_speck_at_the_border_is_not_put_behind_the_camera(box):
    position = locate([box], [PERSON], LEVEL).position
    assert (position[0] - LEVEL.pose[:3, 3]) @ LEVEL.pose[:3, :3] @ LEVEL.model.rays(box[:2]) > 0


SCANS = [scan_of(LEVEL, [Body(4, 1)], sensor) for sensor in ("ground", "depth", "lidar")]


@pytest.mark.parametrize("scan", SCANS)
def test_no_boxes_give_no_rows(scan):
    located = locate(np.empty((0, 4)), np.empty((0, 3)), LEVEL, scan)
    assert located.position.shape == (0, 3) and located.covariance.shape == (0, 3, 3)


@given(
    arrays(float, (3, 4), elements=st.floats(-50, 400) | st.sampled_from([0, 240, 320, np.nan, np.inf])),
    st.lists(st.sampled_from([PERSON, CAR, UNKNOWN, (0.001, 100, 0.001)]), min_size=3, max_size=3),
    st.sampled_from(SCANS),
)
def test_any_box_gives_a_sound_row_or_nan_and_spares_the_others(boxes, sizes, scan):
    bodies = [Body(4, 1)]
    located = locate([*boxes, *LEVEL.boxes(bodies)], [*sizes, PERSON], LEVEL, scan)
    is_placed = np.isfinite(located.position).all(axis=1)
    assert np.isnan(located.position[~is_placed]).all() and not located.is_measured[~is_placed].any()
    assert (np.linalg.eigvalsh(located.covariance[is_placed]) > 0).all() and (located["size"][is_placed] > 0).all()
    assert located.position[-1] == pytest.approx([4, 1, 0.85], abs=0.3)
