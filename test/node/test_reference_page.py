"""docs/node.md against what the node declares."""

import re

from support.data import REPOSITORY
from tkdnn_ros.frame import ENCODINGS
from tkdnn_ros.options import PARAMETERS, format_value
from tkdnn_ros.pipeline.stats import DROPS

PAGE = (REPOSITORY / "docs" / "node.md").read_text()


def table(first_heading):
    lines = re.search(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1].splitlines()
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def test_the_table_of_parameters_is_that_of_the_declared_options():
    options = PARAMETERS
    expected = {name: [format_value(option.default), "yes" * option.live] for name, option in options.items()}
    expected["max_batch"][0] = "number of cameras"
    assert {name: [default, live] for name, default, live, _ in table("parameter")} == expected


def test_every_encoding_and_every_reason_for_a_drop_is_listed():
    assert [name for name in (*ENCODINGS, *DROPS) if f"`{name}`" not in PAGE] == []
