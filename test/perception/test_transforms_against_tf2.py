"""The transform buffer against Debian's tf2, on seeded trees."""

import json
import math
import subprocess
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.data import REPOSITORY
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.transforms import Transform, TransformBuffer

ORACLE = ["/usr/bin/python3", "-I", REPOSITORY / "test" / "support" / "tf2_oracle.py"]
START_NS = 100 * 10**9  # small, since this tf2 interpolates in float seconds
EXCEPTIONS = {
    "unknown_frame": "LookupException",
    "unconnected_frames": "ConnectivityException",
    "transform_late": "ExtrapolationException",
    "stamp_too_old": "ExtrapolationException",
}


def ask_tf2(trees):
    with suppress(FileNotFoundError):
        result = subprocess.run(ORACLE, input=json.dumps(trees), capture_output=True, text=True, timeout=60)
        if "ModuleNotFoundError" not in result.stderr:
            assert result.returncode == 0, result.stderr
            return json.loads(result.stdout)
    pytest.skip("needs Debian's tf2: apt install python3-tf2 python3-rospy python3-geometry-msgs")


def ask_ours(transforms, lookups):
    buffer = TransformBuffer()
    for *fields, is_static in transforms:
        with suppress(GeometryError):
            buffer.add(Transform(*fields), is_static)
    for lookup in lookups:
        try:
            yield buffer.lookup(*lookup)
        except GeometryError as error:
            yield EXCEPTIONS[error.cause]


def random_tree(seed):
    """Static and moving edges of 4 to 14 s, which arrive out of order, and some of which change their parent."""
    random = np.random.default_rng(seed)
    transforms = []
    for child in range(1, 9):
        is_static, parents = bool(random.random() < 0.4), random.integers(0, child, 2)
        changes_at, step = (20 if random.random() < 0.2 else math.inf), random.choice([1e-7, 0.05, 2])
        rotation = Rotation.from_quat(random.normal(size=4))
        gaps = random.integers(1, 400_000_000, 2 if is_static else random.integers(20, 70))
        for index, stamp_ns in enumerate((START_NS + gaps.cumsum()).tolist()):
            rotation *= Rotation.from_rotvec(random.normal(size=3) * step)
            motion = random.normal(size=3).tolist(), (rotation.as_quat() * random.choice([-1, 1])).tolist()
            slash = "/" * (index % 7 == 0)
            transforms.append(
                [f"{slash}f{parents[int(index > changes_at)]}", f"{slash}f{child}", stamp_ns, *motion, is_static]
            )
    transforms.sort(key=lambda transform: transform[2] + int(random.integers(0, 500_000_000)))
    transforms.append(["apart", "f9", 0, [0, 0, 0], [0, 0, 0, 1], True])
    stamps = (START_NS + random.integers(0, 9 * 10**9, 100)).tolist()
    stamps += [
        transforms[index][2] + int(random.integers(-1, 2)) for index in random.integers(0, len(transforms) - 1, 50)
    ]
    return transforms, [[f"f{a}", f"f{b}", stamp] for stamp in stamps for a, b in [random.choice(11, 2, replace=False)]]


def test_lookups_agree():
    trees, outcomes = [random_tree(seed) for seed in range(20)], Counter()
    for tree, answers in zip(trees, ask_tf2(trees), strict=True):
        for lookup, ours, theirs in zip(tree[1], ask_ours(*tree), answers, strict=True):
            assert isinstance(ours, str) == isinstance(theirs, str), (lookup, ours, theirs)
            if not isinstance(theirs, str):
                expected = np.eye(4)
                expected[:3, :3], expected[:3, 3] = Rotation.from_quat(theirs[3:]).as_matrix(), theirs[:3]
                assert np.abs(ours - expected).max() < 1e-6, lookup
            elif ours != "ConnectivityException":  # tf2 may name a late edge first, though it would not help
                assert ours == theirs, lookup
            outcomes[theirs if isinstance(theirs, str) else "found"] += 1
    assert len(outcomes) == 4 and min(outcomes.values()) > 100, outcomes


def test_the_same_transforms_are_refused():
    still, upright = [0, 0, 0], [0, 0, 0, 1]
    cases = [("a", "b", still, [0, 0, 0, w]) for w in (0, 0.99, 0.996, 1, 1.004, 1.01, -1, math.nan)]
    cases += [("a", "b", [0, math.nan, 0], upright), ("", "b", still, upright), ("/b", "b", still, upright)]
    trees = [([[parent, child, 5, *motion, False]], [["a", "b", 5]]) for parent, child, *motion in cases]
    theirs = [answer == "LookupException" for (answer,) in ask_tf2(trees)]
    assert [isinstance(next(ask_ours(*tree)), str) for tree in trees] == theirs
    assert theirs.count(False) == 4
