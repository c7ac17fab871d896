import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from support import bags, toy
from support.cli import assert_refused, tkdnn
from tkdnn_ros.tools.compare.comparison import compare
from tkdnn_ros.tools.compare.report import write_report
from tkdnn_ros.tools.replay import Job, replay

ODD_NAME = '</title></svg><script>alert("é")</script> [red]&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def pictures(self):
        urls = (attributes["href"] for name, attributes in self.tags if name == "image")
        return [cv2.imdecode(np.frombuffer(base64.b64decode(url.partition(",")[2]), np.uint8), 1) for url in urls]


def test_the_command_exits_1_and_names_stay_text_everywhere(tmp_path):
    kept, lost = ("person", 0.9, (0, 0, 9, 9)), (ODD_NAME + "\x01", 0.9, (20, 0, 29, 9))
    before = bags.write_results(tmp_path / "<b>before", {"front": [(1, [kept, lost])]})
    after = bags.write_results(tmp_path / "after", {"front": [(1, [kept])]})

    result = tkdnn("compare", before, after, "--junit", tmp_path / "junit.xml", "--html", tmp_path / "report.html")

    assert result.returncode == 1
    assert ODD_NAME in result.stdout and "REGRESSION" in result.stdout
    (failed,) = ElementTree.parse(tmp_path / "junit.xml").findall("testcase[failure]")
    assert (failed.get("classname"), failed.get("name")) == ("front", "missed boxes")
    assert ODD_NAME in failed[0].get("message")
    page = Page(tmp_path / "report.html")
    assert page.text.count(ODD_NAME) >= 3 and "<b>before" in page.text
    assert not {"script", "b", "link"} & {name for name, _ in page.tags}
    assert all(attributes["href"].startswith("#") for _, attributes in page.tags if "href" in attributes)

    allowed = tkdnn("compare", before, after, "--max-missed", "0.5", "--json")
    assert allowed.returncode == 0 and json.loads(allowed.stdout)["passed"]
    assert_refused(tkdnn("compare", before, after, "--html", after / "after.mcap"), "must not replace")


@pytest.mark.parametrize("with_images", [False, True])
def test_the_worst_frame_shows_its_own_picture_even_with_zero_stamps(toy_model, tmp_path, with_images):
    squares = [("red", 0, 0), ("red", 1, 1), ("red", 2, 2), ("green", 3, 3), ("red", 4, 4)]
    messages = [bags.image_message(bags.FRONT, toy.picture(square), 0) for square in squares]
    messages[1].height = 999  # a bad frame has no result, and must not shift the rest
    drive = bags.write_bag(tmp_path / "drive", [(bags.FRONT, 10**9 * at, each) for at, each in enumerate(messages)])
    for name, classes in (("before", ""), ("after", "red")):
        job = Job(drive, tmp_path / name, camera_names=["bow"], with_images=with_images)
        replay(job, {"model": toy_model, "backend": "cpu", "classes": classes})

    write_report(tmp_path / "r.html", compare(tmp_path / "before", tmp_path / "after"), None if with_images else drive)

    page = Page(tmp_path / "r.html")
    (picture,) = page.pictures()
    assert np.abs(picture.astype(int) - toy.picture(squares[3])).mean() < 1
    assert "1. bow at 3.00 s" in page.text and "classes" in page.text


def test_a_report_on_two_empty_bags(tmp_path):
    empty = bags.write_results(tmp_path / "empty", {"front": []})
    write_report(tmp_path / "r.html", compare(empty, empty))
    assert "no frame in common" in Page(tmp_path / "r.html").text


def test_classes_leave_the_others_out_and_a_misspelt_one_is_refused(tmp_path):
    person, car = ("person", 0.9, (0, 0, 9, 9)), ("car", 0.9, (20, 0, 29, 9))
    before = bags.write_results(tmp_path / "before", {"front": [(1, [car, person])]})
    after = bags.write_results(tmp_path / "after", {"front": [(1, [person])]})
    passed = tkdnn("compare", before, after, "--classes", "person")
    assert passed.returncode == 0 and "Only these classes were compared: person." in passed.stdout
    assert tkdnn("compare", before, after, "--classes", "person, car").returncode == 1
    assert compare(before, after, classes="car").cameras["front"].boxes.reference == 1
    assert_refused(tkdnn("compare", before, after, "--classes", "persn"), "Did you mean 'person'")


def test_no_caption_covers_another_in_a_crowd(tmp_path):
    crowd = [("person", 0.9, (300 + 8 * step, 200 + step, 340 + 8 * step, 300)) for step in range(12)]
    corner = ("car", 0.9, (600, 0, 640, 480))
    before = bags.write_results(tmp_path / "before", {"front": [(1, [*crowd, corner])]})
    write_report(
        tmp_path / "report.html", compare(before, bags.write_results(tmp_path / "after", {"front": [(1, [])]}))
    )
    captions = [each for name, each in Page(tmp_path / "report.html").tags if name == "text" and "textlength" in each]
    assert len(captions) == 13
    ink = np.zeros((600, 800), int)
    for each in captions:
        x, baseline, width, size = (round(float(each[key])) for key in ("x", "y", "textlength", "font-size"))
        ink[baseline - size + 2 : baseline + 2, x : x + width] += 1
    assert ink.max() == 1 and not ink[:, 673:].any()
