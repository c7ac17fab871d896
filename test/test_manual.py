"""What the README and the other pages tell users to type."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from support import bags, deep_toy, manual, toy
from support.cli import tkdnn, tkdnn_process
from support.data import REPOSITORY
from support.toy_onnx import write_export
from tkdnn_ros.cli.arguments import given_options
from tkdnn_ros.cli.main import make_parser
from tkdnn_ros.frame import ENCODINGS
from tkdnn_ros.models.load import load_model
from tkdnn_ros.options import PARAMETERS, Options, PipelineOptions, declared, option_named, parse_options
from tkdnn_ros.pipeline.stats import DROPS
from tkdnn_ros.system.yaml_files import read_parameters

README, DOCS = REPOSITORY / "README.md", REPOSITORY / "docs"
CPU = 'backend="cpu"'
ZOO_MODEL = "yolox_s"
each_page = pytest.mark.parametrize("page", manual.PAGES, ids=manual.name_of)


@each_page
def test_links_lead_somewhere(page):
    for link in manual.links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in manual.anchors(target), link


def test_the_checks_of_each_page_find_something_to_check():
    """They loop over what a pattern finds, so one that matched nothing would let every page pass."""
    pages = [README, *DOCS.glob("*.md")]
    for program in ("tkdnn", "make", "ros2 (?:launch|run) tkdnn_ros"):
        assert [words for page in pages for words in manual.commands(page, program)], program
    assert [words for page in pages for words in manual.quoted_commands(page, "tkdnn")]


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= set(manual.links(README))


def test_the_generated_references_are_current():
    run = subprocess.run([sys.executable, "dev/write_reference.py", "--check"], cwd=REPOSITORY, capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()


def test_every_parameter_encoding_and_reason_for_a_drop_is_listed():
    tables = [table for table in manual.tables(DOCS / "node.md") if table[0][0] == "parameter"]
    assert [row[0].strip("`") for table in tables for row in table[1:]] == list(PARAMETERS)
    for page, names in (("cameras.md", ENCODINGS), ("node.md", DROPS)):
        assert [name for name in names if f"`{name}`" not in (DOCS / page).read_text()] == []


def test_the_pages_that_messages_and_comments_cite_exist():
    folders = ("tkdnn_ros", "config", "deploy", "launch", "examples")
    files = [path for folder in folders for path in (REPOSITORY / folder).rglob("*") if path.suffix != ".pyc"]
    texts = [path.read_text(errors="ignore") for path in files if path.is_file()]
    cited = {page for text in texts for page in re.findall(r"\bdocs/([\w-]+\.md)", text)}
    assert cited and cited <= {page.name for page in DOCS.glob("*.md")}


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (DOCS / "architecture.md").read_text())
    assert paths and [path for path in paths if not (REPOSITORY / "tkdnn_ros" / path).exists()] == []


def speed_rows(page):
    [(heading, *rows)] = (table for table in manual.tables(page) if table[0][0] == "cameras")
    return [set(zip(heading, row, strict=True)) for row in rows]


def test_the_readmes_figures_are_those_of_the_performance_page():
    measured = speed_rows(DOCS / "performance.md")
    for row in speed_rows(README):
        assert any(row <= each for each in measured), row


def test_the_readmes_accuracy_is_that_of_the_performance_page():
    section = README.read_text().partition("## Accuracy")[2].partition("##")[0]
    figures = re.findall(r"\d+\.\d+", section)
    [table] = (table for table in manual.tables(DOCS / "performance.md") if "one camera" in table[0])
    measured = {cell.split()[0].rstrip("%") for row in table[1:] for cell in row[1:] if cell}
    assert figures and set(figures) <= measured


@each_page
def test_tkdnn_commands_parse(page):
    parser = make_parser()
    for words in manual.commands(page, "tkdnn"):
        given = given_options(parser.parse_args(words[1:]))
        parse_options(PipelineOptions, {name: given.pop(name) for name in declared(PipelineOptions) if name in given})
        parse_options(Options, given)
    verbs = parser._subparsers._group_actions[0].choices
    for _, verb, *words in manual.quoted_commands(page, "tkdnn"):
        if verb != "VERB":
            known = (parser if verb.startswith("-") else verbs[verb])._option_string_actions
            assert [word for word in (verb, *words) if word.startswith("-") and word not in known] == []


@each_page
def test_launch_arguments_and_parameters_exist(page):
    options = PARAMETERS
    for words in manual.commands(page, "ros2 (?:launch|run) tkdnn_ros"):
        # Read as text, since launch itself comes only with a sourced ROS 2.
        files = [f"launch/{words[3]}", "tkdnn_ros/node/launch_actions.py"] if words[1] == "launch" else []
        source = "".join((REPOSITORY / file).read_text() for file in files)
        others = re.findall(r'(?:DeclareLaunchArgument\(\s*|^    (?="\w+": ))"(\w+)"', source, re.MULTILINE)
        for name, value in (word.split(":=") for word in words if ":=" in word):
            if name not in others:
                options[name].parse(value)


def test_the_parameter_files_have_only_options_with_good_values(tmp_path):
    texts = [text for page in manual.PAGES for text in manual.blocks(page, "yaml") if "ros__parameters" in text]
    assert texts
    for text in texts:
        (tmp_path / "robot.yaml").write_text(text)
        for name, value in read_parameters(tmp_path / "robot.yaml").items():
            option_named(name).parse(value)


@each_page
def test_make_targets_and_scripts_exist(page):
    for words in manual.commands(page, "make"):
        subprocess.run([*words, "--dry-run"], cwd=REPOSITORY, check=True, capture_output=True)
        for variable in (word.partition("=")[0] for word in words if "=" in word):
            assert variable in (REPOSITORY / "Makefile").read_text()
    for path in re.findall(r"\b(?:benchmarks|test|examples|config|dev|deploy)/[\w/]+\.\w+", page.read_text()):
        assert (REPOSITORY / path).exists()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current folder, with each file that the pages name. Returns the toy model that stands in for the zoo's."""
    monkeypatch.chdir(tmp_path)
    pictures = deep_toy.pictures(12)
    for name, picture in zip(("street", "front", "rear"), pictures, strict=False):
        cv2.imwrite(f"{name}.jpg", picture)
    for folder in ("frames", "other_frames", "images", "val2017"):
        Path(folder).mkdir()
        for number, picture in enumerate(pictures[:4]):
            cv2.imwrite(f"{folder}/{number}.png", picture)
    video = cv2.VideoWriter("drive.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (320, 240))
    for picture in pictures:
        video.write(picture)
    video.release()
    bags.write_bag(tmp_path / "drive", bags.toy_drive(range(4)))
    bags.write_bag(tmp_path / "night_bag", bags.toy_drive(range(40)))
    write_export(tmp_path, "yolov8").rename("best.onnx")
    truth = {
        "images": [{"id": 0, "file_name": "0.png", "width": 320, "height": 240}],
        "categories": [{"id": 1, "name": "red"}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [0, 0, 40, 30]}],
    }
    Path("instances_val2017.json").write_text(json.dumps(truth))
    return deep_toy.write_model(tmp_path)


@pytest.mark.parametrize(
    ("page", "verbs", "made"),
    [
        ("commands.md", "detect", "boxes/street.jpg"),
        pytest.param("commands.md", "demo", "demo-output/drive_000011.jpg", marks=pytest.mark.ros),
        ("precision.md", "calibrate verify eval", "yolox_s.int8.json verify.xml curves.png"),
        ("replay.md", "replay compare", "report.html junit.xml"),
    ],
)
def test_commands_run_on_the_toy_model(workspace, page, verbs, made):
    """On the CPU: all that name the default model, or what it gave."""
    for _, verb, *words in manual.commands(DOCS / page, "tkdnn"):
        if verb in verbs.split() and {ZOO_MODEL, "candidate"} & set(words):
            more = [] if verb == "compare" else ["--model-dir=models"] + ["--backend=cpu"] * (verb != "calibrate")
            run = tkdnn_process if verb == "demo" else tkdnn
            result = run(verb, *(workspace if word == ZOO_MODEL else word for word in words), *more)
            assert result.returncode == 0, (verb, words, result.stdout, result.stderr)
    assert [name for name in made.split() if not Path(name).exists()] == []


def run_python_example(page, model):
    [code] = manual.blocks(DOCS / page, "python")
    Path("example.py").write_text(code.replace(f'"{ZOO_MODEL}"', repr(str(model))).replace('precision="fp16"', CPU))
    return runpy.run_path("example.py")


def test_the_python_example_runs(workspace, capsys):
    run_python_example("commands.md", workspace)
    printed = capsys.readouterr().out
    assert all(printed.count(repr(name)) == 2 for name in toy.LABELS)
    tracked = printed.splitlines()[-12:]
    assert tracked[0] == "0.0 [-1 -1 -1]" and tracked[1] == "0.1 [ 1  2 -1]"


def test_the_pytest_example_runs(workspace):
    assert tkdnn("replay", workspace, "drive", "-o", "baseline", "--backend=cpu").returncode == 0
    run_python_example("replay.md", workspace)["test_drive"]()
    assert Path("report.html").exists()


def test_the_json_example_has_the_real_keys(workspace):
    shown = json.loads(*manual.blocks(DOCS / "commands.md", "json"))
    real = json.loads(tkdnn("detect", workspace, "street.jpg", "--backend=cpu", "--json").stdout)
    assert list(shown) == list(real) and list(shown["detections"][0]) == list(real["detections"][0])


def test_the_model_file_example_loads(tmp_path):
    toy.write_model(tmp_path, "door")
    [text] = (text for text in manual.blocks(DOCS / "models.md", "yaml") if "door" in text)
    (tmp_path / "door.yaml").write_text(text.replace("[door, handle]", "[door, handle, hinge]"))  # the toy has three
    model, options = load_model({"model": tmp_path / "door.yaml"})
    assert (model.preprocess.shape, options.threshold) == ((3, 320, 544), 0.4)
