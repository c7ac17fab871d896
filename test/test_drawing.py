from dataclasses import replace

import cv2
import numpy as np

from tkdnn_ros import Detections, Frame
from tkdnn_ros.drawing import Caption, draw, figure_of, id_colour, write_captions
from tkdnn_ros.perception.matching import bounds

GREY = Frame.from_array(np.full((360, 640, 3), 90, np.uint8))


def people(*boxes, **columns):
    count, columns = len(boxes), {name: np.array(values) for name, values in columns.items()}
    scores, classes = np.full(count, 0.9, np.float32), np.zeros(count, np.int32)
    return Detections(np.array(boxes, np.float32), scores, classes, ("person",), **columns)


def written(text, colour, corner=(100, 100)):
    canvas = GREY.to_bgr().copy()
    write_captions(canvas, [Caption(text, colour, corner)])
    return canvas


def test_a_caption_gives_the_id_and_the_range_where_they_are_known():
    box = (100, 100, 150, 200)
    plain = draw(GREY, people(box))
    assert np.array_equal(draw(GREY, people(box, track_id=[-1], range_m=[np.nan])), plain)
    for columns, text, number in [
        ({"track_id": [7]}, "#7 person 0.90", 7),
        ({"track_id": [7], "object_id": [9], "range_m": [4.26]}, "#9 person 0.90 4.3m", 9),
    ]:
        drawn = draw(GREY, people(box, **columns))
        assert np.array_equal(drawn[:98], written(text, id_colour(number))[:98])
        assert tuple(drawn[200, 120]) == id_colour(number) != tuple(plain[200, 120])


def test_the_captions_of_a_crowd_are_all_whole_and_inside_the_picture():
    corners = np.random.default_rng(0).integers(0, 40, (3, 6, 2)) + np.array([[[0, 0]], [[300, 150]], [[600, 320]]])
    boxes = [(x, y, x + 30, y + 60) for x, y in corners.reshape(-1, 2).tolist()]
    drawn = draw(GREY, people(*boxes, track_id=range(len(boxes))))
    for number in range(len(boxes)):
        alone = written(f"#{number} person 0.90", id_colour(number))
        x, y, width, height = cv2.boundingRect((alone == id_colour(number)).all(axis=2).astype(np.uint8))
        patch = alone[y + 1 : y + height - 2, x + 2 : x + width - 1]
        _, _, (x, y), _ = cv2.minMaxLoc(cv2.matchTemplate(drawn, patch, cv2.TM_SQDIFF))
        assert np.array_equal(drawn[y : y + patch.shape[0], x : x + patch.shape[1]], patch)


def test_more_boxes_than_there_is_room_for_keep_the_best_caption_and_every_outline():
    drawn = draw(GREY, people(*[(100, 100, 150, 200)] * 299, (100, 100, 500, 350), track_id=range(300)))
    assert np.array_equal(drawn[84:98, 103:200], written("#0 person 0.90", id_colour(0))[84:98, 103:200])
    assert tuple(drawn[350, 400]) == id_colour(299)


def test_a_crowd_of_oriented_boxes_is_not_buried_under_captions():
    xywhr = np.array([(40 + 25 * number, 200, 10, 40, 0.2) for number in range(21)], np.float32)
    boxes = replace(people(*bounds(xywhr)), xywhr=xywhr)
    crowd, few = ((draw(GREY, each) != GREY.to_bgr()).any(axis=2) for each in (boxes, boxes[:20]))
    assert crowd[:174, :150].any() and not crowd[:174, 150:].any() and few[:174, 150:].any()


def test_the_figure_over_the_frame_is_the_whole_drawing_unless_the_frame_is_tinted():
    random = np.random.default_rng(0)
    image = random.integers(0, 256, (720, 1280, 3), np.uint8)
    corners = np.vstack([random.uniform(0, 200, (20, 2)), [[0, 0], [1230, 670]]])
    found = people(*np.hstack([corners, corners + 50]), keypoints=random.uniform(0, 700, (22, 17, 3)))
    canvas = image.copy()
    figure_of(np.zeros_like(image), found).paint(canvas)
    np.testing.assert_array_equal(canvas, draw(Frame.from_array(image), found))
    assert figure_of(canvas, replace(found, depth=np.ones((720, 1280), np.float32))) is None
