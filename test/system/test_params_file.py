import re

import pytest

from support.data import REPOSITORY
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import PARAMETERS, NodeOptions, Options, PipelineOptions, declared, parse_options
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.system.yaml_files import read_parameters, warn_of_unknown

SHIPPED = REPOSITORY / "config" / "detector.yaml"
OPTIONS = PARAMETERS
NODES = ["/detector", "/eyes", "/robot/detector", "/fleet/robot/detector"]
KEYS = ["/**", "**", "/*", "detector", "/detector", "/robot/detector", "robot/detector", "/**/detector", "/*/detector"]
KEYS += ["/robot/*", "/robot/**", "/fleet/**/detector", "/detect"]


def section(key, values):
    return f'"{key}":\n  ros__parameters:\n    {values}\n'


@pytest.fixture(scope="module")
def rcl_reading():
    """What a real node of the given name gets from a file."""
    import rclpy

    context = rclpy.Context()
    context.init(args=[])
    rclpy.create_node("keeps_the_participant_alive", context=context)

    def read(path, full_name):
        namespace, _, name = full_name.rpartition("/")
        node = rclpy.create_node(
            name,
            namespace=namespace,
            context=context,
            cli_args=["--ros-args", "--params-file", str(path)],
            automatically_declare_parameters_from_overrides=True,
            start_parameter_services=False,
            enable_rosout=False,
        )
        values = {name: parameter.value for name, parameter in node.get_parameters_by_prefix("").items()}
        node.destroy_node()
        return {name: value for name, value in values.items() if name in OPTIONS}

    yield read
    context.shutdown()


def checked(parameters):
    return {name: OPTIONS[name].parse(value) for name, value in parameters.items() if name in OPTIONS}


def our_reading(path, full_name):
    try:
        return read_parameters(path, full_name)
    except TkdnnError as error:
        if "nothing is addressed" not in str(error):
            raise
        return {}


FILES = {
    **{key: section(key, "threshold: 0.5") for key in KEYS},
    "nested": "robot:\n  detector:\n    ros__parameters:\n      threshold: 0.5\n",
    "named, then any": section("detector", "threshold: 0.1") + section("/**", "threshold: 0.2"),
    "any, then named": section("/**", "{threshold: 0.1, qos: reliable}") + section("detector", "threshold: 0.2"),
    "one key twice": section("/**", "{threshold: 0.1, precision: int8}") + section("/**", "threshold: 0.2"),
    "a key that comes back": "".join(
        section(key, f"device: {number}") for number, key in enumerate(["/**", "/detector", "/**"])
    ),
    "as people type": section("/**", "{threshold: 1, nms_iou: 5e-1, input_size: 416x416, allow_build: no, model: 'a'}"),
    "lists": section("/**", "cameras:\n    - /a/image\n    - /b/image\n    classes: person, traffic light"),
    "from Windows": "\ufeff" + section("/**", "classes: [café]  # note").replace("\n", "\r\n"),
    "other nodes' settings": section("/**", "{qos_overrides: {/image: {depth: 1}}, threshold: 0.5}"),
}


@pytest.mark.ros
@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_a_file_reads_as_it_does_for_a_real_node(rcl_reading, tmp_path, text):
    path = tmp_path / "robot.yaml"
    path.write_bytes(text.encode())
    for node in NODES:
        assert checked(our_reading(path, node)) == checked(rcl_reading(path, node)), node


@pytest.mark.ros
@pytest.mark.parametrize("node", NODES)
def test_the_shipped_file_holds_for_any_node_and_masks_no_default_of_a_model(rcl_reading, node):
    assert checked(rcl_reading(SHIPPED, node)) == {"model": Options.model, "cameras": NodeOptions.cameras}


def test_the_shipped_file_shows_every_option_with_its_default(tmp_path):
    path = tmp_path / "all.yaml"
    path.write_text(re.sub(r"^    # (?=\w+: )", "    ", SHIPPED.read_text(), flags=re.M))
    shown = read_parameters(path)
    assert shown.keys() == OPTIONS.keys()
    for group in (Options, NodeOptions, PipelineOptions):
        assert parse_options(group, {name: shown[name] for name in declared(group)}) == group()


def test_the_batch_follows_the_cameras():
    settings = Settings({"cameras": "/a, /b, /c", "precision": "int8", "track": True})
    given, fallback = settings.model_arguments(settings.node_cameras())
    assert (given, fallback) == ({"precision": "int8"}, {"max_batch": 3})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("threshold: 0.5", "no `ros__parameters` section"),
        ("", "no `ros__parameters` section"),
        (section("/eyes", "threshold: 0.5"), "nothing is addressed to /detector, only to /eyes"),
        ("/**: [", "not valid YAML"),
    ],
)
def test_a_file_that_gives_the_node_nothing_is_refused(tmp_path, text, message):
    (tmp_path / "robot.yaml").write_text(text)
    with pytest.raises(TkdnnError, match=message):
        read_parameters(tmp_path / "robot.yaml")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("front.rotate", "camera.front.rotate"),
        ("cameras.front.rotate", "camera.front.rotate"),
        ("camera.front.color.Rotate", "camera.front.color.rotate"),
        ("camera.rotate", "rotate"),
        ("rotat", "rotate"),
        ("engine.precision", "precision"),
    ],
)
def test_a_near_miss_for_one_camera_is_not_told_to_set_them_all(caplog, typed, meant):
    warn_of_unknown([typed])
    assert f"Did you mean {meant!r}?" in caplog.text


@pytest.mark.parametrize("line", ["\trotate: 90", "    rotate:\xa090\n    tiles: 2x1"])
def test_white_space_that_cannot_be_seen_is_named(tmp_path, line):
    (tmp_path / "robot.yaml").write_text(f"/**:\n  ros__parameters:\n{line}\n", encoding="utf-8")
    with pytest.raises(TkdnnError, match="tabs or no-break spaces"):
        read_parameters(tmp_path / "robot.yaml")
