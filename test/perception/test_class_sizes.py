"""The file of class sizes."""

import numpy as np
import pytest

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.perception.class_sizes import class_sizes


def sizes_from(tmp_path, text, labels=("car", "person")):
    (tmp_path / "sizes.yaml").write_text(text, encoding="utf-8", newline="")
    return class_sizes(tmp_path / "sizes.yaml", labels)


def test_the_shipped_file_has_all_of_coco_in_both_spellings(data):
    from pycocotools.coco import COCO

    official = [category["name"] for _, category in sorted(COCO(data / "coco" / "instances.json").cats.items())]
    darknet = (data / "models" / "yolo-fastest-1.1.names").read_text().splitlines()
    assert official != darknet and len(official) == 80
    assert (class_sizes(None, official) == class_sizes(None, darknet)).all()


def test_a_class_that_is_not_listed_has_no_size():
    sizes = class_sizes(None, ["forklift", "Traffic_Light", "person"])
    assert np.isnan(sizes).all(axis=1).tolist() == [True, False, False] and sizes[2, 2] == 1.7
    assert class_sizes(None, []).shape == (0, 3)


@pytest.mark.parametrize(
    "text",
    [
        "car: [4, 2, 1.5]\n",
        '\ufeff# sizes\r\n"Car": ["4", 2e0, 1.50]\r\ntram: [30, 2.4, 3.5]\r\n',
        "car:\n  height: 1.5\n  length: 4\n  width: 2\n",
        "van: &van [4, 2, 1.5]\ncar: *van\n",
    ],
)
def test_a_users_file_replaces_the_shipped_one(tmp_path, text):
    np.testing.assert_array_equal(sizes_from(tmp_path, text), [[4, 2, 1.5], [np.nan] * 3])


def test_a_misspelt_class_among_good_ones_is_named(tmp_path, caplog):
    sizes_from(tmp_path, "car: [4, 2, 1.5]\ncart: [1, 1, 1]\ntram: [30, 2.4, 3.5]\nPersn: [1, 1, 2]\n")
    [warning] = caplog.messages
    assert "no class 'Persn'. Did you mean 'person'" in warning


def test_names_stay_text(tmp_path):
    assert sizes_from(tmp_path, "no: [1, 1, 1]\n007: [2, 2, 2]\n", ["007", "no"])[:, 0].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no class sizes"),
        ("- car", "holds no class sizes"),
        ("car: [4, 2", "not valid YAML"),
        ("[car]: [4, 2, 1]", "no class name"),
        ("person: [1, 1, 2]\ncar: 4.4", "line 2: the size of 'car' is not three numbers"),
        ("car: [4,4, 1,8, 1,5]", "not three numbers"),
        ("car: [4, [2], 1]", "not three numbers"),
        ("car: {length: 4, depth: 2, height: 1}", "not three numbers"),
        ("car: [4400, 1800, 1500]", "in metres"),
        ("car: [4, 0, 1]", "in metres"),
        ("car: [4, nan, 1]", "in metres"),
        ("car: [4, 2, 1]\nCar: [4, 2, 1]", "line 2: the class 'Car' has a size already"),
        ("persons: [1, 1, 2]", "Did you mean 'person'"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, text, message):
    with pytest.raises(TkdnnError, match=message):
        sizes_from(tmp_path, text)
