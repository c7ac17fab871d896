"""No number that a driver or a model can send crashes `Fusion`, or reaches the planner as NaN."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.ray_cast import Chair, Person, cuboid, pose_of
from support.rig import Rig, fuse
from tkdnn_ros import Detections
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.scans import CloudScan, DepthScan

pytestmark = pytest.mark.filterwarnings("error")

ROOM = [Person(1.5, 0.5), Chair(2, -1), cuboid(3, 0, (0.5, 0.5, 0.8))]
FRAMES = {kind: Rig(kind).frame("0", 0, ROOM, np.eye(4), np.eye(4)) for kind in ("depth", "lidar16", "ground")}
HUGE = [0.0, 1e-30, 1e-3, 999.0, 1e6, -1e6, 1e30, -3e38]
ANY = [*HUGE, np.nan, np.inf, -np.inf]

edges = st.floats(-100, 1400, width=32) | st.sampled_from([*ANY, 720, 1280])
box = st.tuples(st.tuples(edges, edges, edges, edges), st.integers(0, 4), st.sampled_from([-1, 1001, 1002, 1003]))
boxes = st.lists(box, max_size=4, unique_by=lambda each: each[2])
places = st.tuples(*[st.sampled_from([0.0, 0.0, 0.5, -2.0, 300.0, 1e5, -1e7])] * 3)
angles = st.sampled_from([0, 0, 0, 45, 90, -90, 180])
poses = st.builds(pose_of, places, angles, angles, angles)
options = st.builds(
    PipelineOptions,
    obstacle_range_m=st.sampled_from([None, 0.5, 200.0]),
    obstacle_min_height=st.sampled_from([0.1, 0.01, 10.0]),
    obstacle_max_height=st.sampled_from([2.0, 0.1, 100.0]),
    obstacle_horizon_s=st.sampled_from([0.0, 10.0]),
    object_lifetime_s=st.sampled_from([1.0, 0.0, 60.0]),
)
changes = st.fixed_dictionaries(
    {"step_s": st.sampled_from([0.1, 0.1, 0, 1e-9, -0.2, 1e6])},
    optional={"boxes": boxes, "robot": poses, "camera": poses, "sensor": poses, "readings": st.sampled_from(ANY)},
)


def with_readings(scan, value):
    """A part of the scan has this value. A cloud's points are finite."""
    if isinstance(scan, DepthScan):
        pixels = scan.image.metres().astype(np.float32)
        pixels[20:60, 40:100] = value
        return replace(scan, image=replace(scan.image, pixels=pixels))
    if isinstance(scan, CloudScan) and np.isfinite(value):
        points = scan.points.copy()
        points[::3, 0] = value
        points[::5, 2] = value
        return replace(scan, points=points)
    return scan


def changed(frame, change, stamp_ns):
    robot, camera, sensor = (change.get(name, np.eye(4)) for name in ("robot", "camera", "sensor"))
    scan = frame.geometry.scan
    if scan:
        scan = with_readings(scan, change["readings"]) if "readings" in change else scan
        scan = replace(scan, pose=robot @ camera @ sensor @ scan.pose, stamp_ns=stamp_ns)
    geometry = replace(frame.geometry, pose=robot @ camera @ frame.geometry.pose, ground=robot, scan=scan)
    found = frame.boxes
    if change.get("boxes"):
        xyxy, class_ids, track_ids = zip(*change["boxes"], strict=True)
        scores = np.ones(len(xyxy), np.float32)
        found = Detections(
            np.float32(xyxy), scores, np.int32(class_ids), found.labels, track_id=np.array(track_ids, np.int64)
        )
    return frame._replace(stamp_ns=stamp_ns, geometry=geometry, boxes=found)


@pytest.mark.parametrize("kind", FRAMES)
@given(options, st.lists(changes, min_size=3, max_size=6))
def test_any_frames_give_a_finite_scene_or_a_clear_refusal(kind, options, changes):
    fusion = Rig("ground", **vars(options)).fusion
    stamp_ns = FRAMES[kind].stamp_ns
    for change in changes:
        stamp_ns += round(change["step_s"] * 1e9)
        try:
            fuse(fusion, changed(FRAMES[kind], change, stamp_ns)._replace(options=options))
        except GeometryError:
            continue
        scene = fusion.scene(stamp_ns, ["0"])
        objects = scene.objects
        assert np.isfinite(scene.obstacles).all() and len(scene.obstacles) < 10**6
        for name in ("position", "velocity", "size", "heading", "covariance", "speed_std", "unseen_s"):
            assert np.isfinite(getattr(objects, name)).all(), name
        assert len(set(objects.id)) == len(objects)
