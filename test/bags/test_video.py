import pytest

from support import bags, toy
from support.video import KEY_FRAME_PERIOD, video_entries
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.video import image_messages
from tkdnn_ros.tools.replay import Job, replay


@pytest.fixture
def stamps_of(toy_model, tmp_path):
    """Replays the entries, checks each box against its stamp, and returns the stamps and the count of bad frames."""

    def run(entries, window=WHOLE):
        job = Job(bags.write_bag(tmp_path / "drive", entries), tmp_path / "out", window=window, with_images=True)
        summary = replay(job, {"model": toy_model, "backend": "cpu"})
        assert "jpeg_decoder" not in summary.identity, "nvJPEG would have cost a second of start-up"
        topics, stamps = bags.decode_with_mcap(job.output), []
        for _, array in topics["/detector/front/detections"]:
            (found,), index = array.detections, array.header.stamp.sec
            centre, (x1, y1, x2, y2) = found.bbox.center.position, toy.box(index % 8, index // 8)
            assert (centre.x, centre.y) == pytest.approx(((x1 + x2) / 2, (y1 + y2) / 2))
            stamps.append(index)
        assert {image.encoding for _, image in topics["/front/image_raw/ffmpeg"]} == {"bgr8"}
        return sorted(stamps), summary.cameras["front"].skipped

    return run


@pytest.mark.parametrize(
    ("recorder", "codec", "b_frames"),
    [("isaac", "h264", 0), ("ffmpeg", "h264", 2), ("ffmpeg", "h265", 0), ("foxglove", "h265", 2)],
)
def test_each_frame_of_a_video_stream_gets_its_own_box(stamps_of, recorder, codec, b_frames):
    assert stamps_of(video_entries(recorder, codec, 20, b_frames=b_frames)) == (list(range(20)), 0)


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_what_was_recorded_before_the_first_key_frame_is_counted(stamps_of, codec):
    entries = list(video_entries("foxglove", codec, 20))[3:]
    assert stamps_of(entries) == (list(range(KEY_FRAME_PERIOD, 20)), KEY_FRAME_PERIOD - 3)


def test_a_stretch_that_starts_between_key_frames_is_whole(stamps_of):
    assert stamps_of(video_entries("isaac", "h264", 20), Window(0.3, 1)) == (list(range(3, 13)), 0)


def test_frames_of_video_keep_their_places_among_the_other_messages(tmp_path):
    entries = [*video_entries("isaac", "h264", 20, b_frames=2), *bags.toy_drive(range(20), [bags.REAR])]
    with Bag(bags.write_bag(tmp_path / "drive", sorted(entries, key=lambda entry: entry[1]))) as bag:
        recorded = [message.topic for message in bag.messages(bag.topics)]
        messages = list(image_messages(bag, bag.topics))
    assert [message.topic for message in messages] == recorded
    assert [message.decode().header.sec for message in messages if message.video_frame] == list(range(20))
