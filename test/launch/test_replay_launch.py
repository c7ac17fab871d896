import pytest

from support import bags
from support.launching import Launch, install, needs_launch
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.verdict import failures
from tkdnn_ros.tools.drive import write_drive
from tkdnn_ros.tools.replay import Job, replay

pytestmark = [pytest.mark.ros, needs_launch]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"), player="tkdnn_ros.playback.player")


@pytest.fixture
def drive(tmp_path):
    return bags.write_bag(tmp_path / "my drive", bags.toy_drive(range(8)))


def test_it_plays_the_whole_bag_records_and_ends(environment, toy_model, drive, tmp_path):
    arguments = {"model": toy_model, "backend": "cpu", "namespace": "robot", "rate": 0, "record": tmp_path / "live"}
    with Launch(environment, "replay.launch.py", bag=drive, **arguments) as launch:
        assert launch.wait() == 0
    assert "process has died" not in launch.log
    replay(Job(drive, tmp_path / "offline"), {"model": toy_model, "backend": "cpu"})
    comparison = compare(tmp_path / "offline", tmp_path / "live")
    assert failures(comparison) == []
    assert [camera.paired_frames for camera in comparison.cameras.values()] == [8, 8]
    assert comparison.candidate.provenance.options["model"] == str(toy_model)
    # By the wall clock, these stamps would be years old.
    assert abs(comparison.candidate.latencies["front", "age_ms"][0]) < 1000


def test_a_bad_bag_fails_before_anything_starts(environment, toy_model, tmp_path):
    with Launch(environment, "replay.launch.py", bag=tmp_path / "nowhere", model=toy_model) as launch:
        assert launch.wait() != 0
    assert "no such bag" in launch.log
    assert "process started" not in launch.log


def test_a_detector_that_cannot_start_fails_the_launch_and_leaves_no_recording(environment, drive, tmp_path):
    arguments = {"bag": drive, "model": tmp_path / "absent.cfg", "record": tmp_path / "live"}
    with Launch(environment, "replay.launch.py", **arguments) as launch:
        assert launch.wait() != 0
    assert "the detector ended before the bag did" in launch.log
    assert list(tmp_path.iterdir()) == [drive]


def test_the_generated_drive_gives_objects_at_its_own_pace(environment, tmp_path):
    write_drive(tmp_path, seconds=2)
    files = {"bag": tmp_path / "bag", "params_file": tmp_path / "params.yaml", "record": tmp_path / "live"}
    with Launch(environment, "replay.launch.py", backend="cpu", **files) as launch:
        assert launch.wait() == 0
    topics = bags.decode_with_mcap(tmp_path / "live")
    assert {"/detector/left/detections", "/detector/right/detections", "/detector/markers"} <= topics.keys()
    assert [each.results[0].hypothesis.class_id for each in topics["/detector/objects"][-1][1].detections] == [
        "person"
    ] * 2
