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
