"""Model files, and the download of the files that they name."""

import hashlib
import json
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import pytest

from support import toy
from support.boxes import assert_same_boxes
from support.cli import assert_refused, tkdnn, tkdnn_process
from support.data import coco_images
from support.toy_onnx import write_export
from tkdnn_ros import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Nms
from tkdnn_ros.models.labels import coco_spelling, read_labels
from tkdnn_ros.models.load import darknet_architecture, load_model
from tkdnn_ros.models.model_file import read_model_file, zoo_files

PLAIN = "version: 1\nfamily: darknet\nfiles:\n  cfg: toy.cfg\n  weights: toy.weights\nlabels: toy.names\n"


@pytest.fixture
def write(tmp_path):
    toy.write_model(tmp_path)

    def write(text):
        (tmp_path / "robot.yaml").write_text(text)
        return tmp_path / "robot.yaml"

    return write


def names(model, **options):
    with Detector(model, backend="cpu", **options) as detector:
        return list(detector.detect([toy.picture(("red", 1, 2))])[0].class_name)


def test_paths_start_at_the_model_file(write, tmp_path):
    model, options = load_model({"model": write(PLAIN + "calibration: int8/robot.json\n")})
    assert (model.name, model.labels) == ("robot", toy.LABELS)
    assert options.calibration == tmp_path / "int8" / "robot.json"


def test_an_argument_beats_the_model_file_which_beats_the_fallback(write):
    path = write(PLAIN + "input_size: 128x32\ndefaults: {threshold: 0.6, max_batch: 3, classes: [red, blue]}\n")
    model, options = load_model({"model": path, "threshold": 0.9, "input_size": ""}, {"max_batch": 2, "device": 1})
    assert (options.threshold, options.max_batch, options.device, options.classes) == (0.9, 3, 1, ("red", "blue"))
    assert model.preprocess.shape == (3, 32, 128)
    assert load_model({"model": path, "input_size": "32x16"})[0].preprocess.shape == (3, 16, 32)


def test_preprocess_and_nms_change_the_model(write):
    path = write(PLAIN + "preprocess: {channels: BGR, scale: 2/255, std: [2, 2, 2]}\nnms: {kind: diou, beta: 0.8}\n")
    assert names(path) == ["blue"]
    head = load_model({"model": path})[0].head
    assert (head.nms, head.nms_beta) == (Nms.DIOU, 0.8)
    assert load_model({"model": write(PLAIN + "nms: none\n")})[0].head.nms is Nms.NONE


@pytest.mark.parametrize("labels", ["[no, 007, null]", "{1: 007, 0: no, 2: 'null'}"])
def test_class_names_stay_as_written(write, labels):
    assert load_model({"model": write(PLAIN.replace("toy.names", labels))})[0].labels == ("no", "007", "null")


def test_package_urls(write, tmp_path, monkeypatch):
    share = tmp_path / "install" / "share"
    (share / "ament_index/resource_index/packages").mkdir(parents=True)
    (share / "ament_index/resource_index/packages/my_robot").touch()
    (share / "my_robot").mkdir()
    toy.write_model(share / "my_robot")
    (share / "my_robot" / "door.yaml").write_text(PLAIN)
    (share / "my_robot" / "other.names").write_text("a\nb\nc\n")
    monkeypatch.setenv("AMENT_PREFIX_PATH", f"{tmp_path / 'elsewhere'}:{tmp_path / 'install'}")
    assert names("package://my_robot/door.yaml") == ["red"]
    assert names("package://my_robot/toy.cfg", labels="package://my_robot/other.names") == ["a"]
    assert names(write(PLAIN.replace("toy.names", "package://my_robot/other.names"))) == ["a"]
    with pytest.raises(TkdnnError, match="'my_rover' is not on AMENT_PREFIX_PATH"):
        load_model({"model": "package://my_rover/door.yaml"})


def test_files_as_people_save_them_load_the_same(write, tmp_path):
    def save(path, text):
        lines = (f"{line}  # für Jürgen \r\n\r\n" for line in text.splitlines())
        path.write_bytes(("\ufeff" + "".join(lines)).encode())

    clean, _ = load_model({"model": write(PLAIN)})
    folder = tmp_path / "Türen und Tore"
    folder.mkdir()
    toy.write_model(folder, "mein Netz ü")
    save(folder / "mein Netz ü.cfg", toy.CFG.replace("=", " =\t").replace(",", ", "))
    save(folder / "mein Netz ü.names", " rot ä \n緑\ntraffic light")
    save(folder / "Tür.YML", PLAIN.replace("toy", "mein Netz ü"))
    model, _ = load_model({"model": folder / "Tür.YML"})
    assert model.labels == ("rot ä", "緑", "traffic light")
    assert (model.network.digest, model.preprocess) == (clean.network.digest, clean.preprocess)
    assert names(folder / "Tür.YML") == ["rot ä"]


def test_a_python_tag_runs_nothing(write, tmp_path):
    with pytest.raises(TkdnnError, match="description must be one value"):
        load_model({"model": write(PLAIN + f"description: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]\n")})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("files: [", "not valid YAML"),
        ("- 1", "must hold `key: value` lines"),
        (PLAIN.replace("version: 1\n", ""), "Start it with `version: 1`"),
        (PLAIN.replace("1", "2") + "novelty: 1", "is 2, and this tkdnn_ros reads version 1"),
        (PLAIN.replace("labels", "lables"), "robot.yaml:6: .* Did you mean 'labels'"),
        (PLAIN.replace("weights:", "weight:"), "robot.yaml:5: .* Did you mean 'weights'"),
        (PLAIN + "labels: [a, b, c]", "robot.yaml:7: .* labels twice"),
        (PLAIN + "defaults: {treshold: 0.5}", "Did you mean 'threshold'"),
        (PLAIN + "defaults:\n  threshold: 50", "robot.yaml:8: threshold cannot be '50'"),
        (PLAIN + "input_size: 64\ndefaults: {input_size: 32}", "in defaults too"),
        (PLAIN + "preprocess: {resize: leterbox}", "Did you mean 'letterbox'"),
        (PLAIN + "preprocess: {std: [1, 0, 1]}", "std cannot be '0'"),
        (PLAIN + "preprocess: {scale: 1/0}", "scale cannot be '1/0'"),
        (PLAIN + "preprocess: {mean: [1, 2]}", "each of the 3 channels"),
        (PLAIN + "preprocess: {channels: gray}", "Use rgb or bgr"),
        (PLAIN + "nms: soft", "none, iou, diou"),
        (PLAIN.replace("toy.names", "[a, b]"), "robot.yaml: 2 names"),
        (PLAIN.replace("toy.names", "{0: a, 2: b, 3: c}"), "no gap"),
        (PLAIN.replace("darknet", "yolox"), "family darknet, not yolox"),
        (PLAIN.replace("  cfg: toy.cfg\n", ""), "needs its cfg"),
        (PLAIN.replace("toy.weights", "toy.pt"), "can run code"),
        (PLAIN.replace("toy.weights", "http://127.0.0.1/w"), "pins a download"),
        (PLAIN.replace("toy.weights", "{url: 'http://127.0.0.1/w'}"), "needs a url and one hash"),
        (PLAIN.replace("toy.weights", "{url: 'http://127.0.0.1/w', sha256: 12}"), "64 hexadecimal digits"),
        (PLAIN.replace("toy.weights", f"{{url: 'http://127.0.0.1/w', sha1: {'a' * 40}, name: ../w}}"), "plain file"),
    ],
)
def test_a_bad_model_file(write, text, message):
    with pytest.raises(TkdnnError, match=message):
        load_model({"model": write(text)})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "yolov4-tiny"}, "Did you mean 'yolo4tiny'"),
        ({"model": "missing.yaml"}, "missing.yaml: cannot read the model file"),
        ({"model": "best.pt"}, "yolo export"),
        ({"model": "best.engine"}, "the .onnx file that it was built from"),
        ({"model": "yolov4.weights"}, "weights alone are no model"),
        ({"model": "http://127.0.0.1/best.onnx"}, "pin it with its hash"),
        ({"model": "yolo4", "weights": "yolo4_fp32.rt"}, "tkDNN engine"),
        ({"model": "yolo4", "weights": "best.onnx"}, "Give it as the model"),
        ({"model": "best.onnx", "weights": "yolov4.weights"}, "Leave weights out"),
        ({"model": "yolo4_csp"}, "comes with no weights"),
        ({"model": "dla34_cnet"}, "exported layers/ folder"),
    ],
)
def test_a_bad_model_option_is_refused_before_any_download(tmp_path, given, message):
    with pytest.raises(TkdnnError, match=message):
        load_model({**given, "model_dir": tmp_path / "models"})
    assert not (tmp_path / "models").exists()


# The zoo's entries. Nothing here reaches their URLs.


PROMISED = """yolo2 yolo2tiny yolo3 yolo3tiny yolo4 yolo4_320 yolo4_416 yolo4_512 yolo4_608 yolo4tiny yolo4x yolo4_csp
    csresnext50_panet_spp mobilenetv2ssd mobilenetv2ssd512 resnet101_cnet dla34_cnet yolo_fastest yolox_nano
    yolox_tiny yolox_s detr_r50"""
ZOO = {name: read_model_file(path) for name, path in zoo_files().items()}


def stock(model_dir, name, *sources):
    """Copies an entry's files in by hand, as on a robot with no network."""
    for source in sources:
        shutil.copy(source, model_dir)
    assert all(remote.find(model_dir) for remote in list(ZOO[name].files.values())[: len(sources)]), "wrong pin"


@pytest.fixture
def model_dir(data, tmp_path):
    stock(tmp_path, "yolo_fastest", *(data / "models" / f"yolo-fastest-1.1.{kind}" for kind in ("cfg", "weights")))
    return tmp_path


@pytest.mark.parametrize("name", [name for name, file in ZOO.items() if file.family == "darknet"])
def test_each_darknet_entry_pins_a_published_cfg_that_loads_in_silence(data, tmp_path, caplog, name):
    stock(tmp_path, name, next(data.rglob(ZOO[name].files["cfg"].name)))
    _, architecture = darknet_architecture({"model": name, "model_dir": tmp_path})
    assert architecture.classes == len(read_labels(ZOO[name].labels))
    assert architecture.input[:0:-1] == ZOO[name].defaults["input_size"]
    assert not caplog.text


@pytest.mark.parametrize(("name", "darknets"), [("yolo4", "coco.names"), ("mobilenetv2ssd", "voc.names")])
def test_classes_have_darknets_order_and_cocos_spelling(data, name, darknets):
    labels = read_labels(ZOO[name].labels)
    assert labels == tuple(map(coco_spelling, read_labels(data / "cfg" / "tkdnn" / darknets)))
    assert {"motorcycle", "couch", "tv"} <= set(labels)


@pytest.mark.parametrize(
    ("name", "file", "own"), [("yolo_fastest", "yolo-fastest-1.1.cfg", False), ("yolox_nano", "yolox_nano.onnx", True)]
)
def test_a_name_gives_the_boxes_of_its_file(data, model_dir, name, file, own):
    def detect(model, **options):
        with Detector(model, backend="cpu", model_dir=model_dir, **options) as detector:
            return detector.detect([cv2.imread(str(coco_images()[0]))])[0]

    path = data / "models" / file
    expected = detect(path, labels=data / "models" / "coco.names", family=ZOO[name].family)
    assert len(expected) > 3
    assert_same_boxes(detect(name, weights=path if own else None), expected, pixels=0, score=0)


def test_models_lists_each_promised_name(tmp_path):
    entries = json.loads(tkdnn("models", "--json", "--model-dir", tmp_path).stdout)["models"]
    assert sorted(entry["name"] for entry in entries) == sorted(PROMISED.split())
    for entry in entries:
        assert entry["input_size"] and entry["license"] and entry["classes"] in (20, 80) and not entry["cached"]


def test_models_calls_only_whole_files_cached(model_dir):
    def row():
        lines = tkdnn("models", "--model-dir", model_dir).stdout.splitlines()
        return " ".join(next(line for line in lines if "yolo_fastest" in line).split())

    assert row() == "yolo_fastest Yolo-Fastest 1.1 320x320 80 public domain yes"
    (model_dir / "yolo-fastest-1.1.weights").write_bytes(b"half")
    assert row().endswith(" no")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.send_header("ETag", '"1"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path.startswith("/gone/"):
            self.send_error(404)
            return
        if self.path.startswith("/page/"):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>My home page</html>")
            return
        self.do_HEAD()
        self.wfile.write(self.server.content[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(toy_model, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = toy_model.with_suffix(".weights").read_bytes()
        server.status = 200
        server.cut = None
        server.requests = []
        server.root = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pin(server, toy_model, tmp_path):
    def pin(url=f"{server.root}/v1/toy.weights?raw=1", algorithm="sha256"):
        digest = hashlib.new(algorithm, server.content).hexdigest()
        path = tmp_path / "model.yaml"
        path.write_text(
            f"version: 1\nfiles:\n  cfg: {toy_model}\n  weights:\n    url: {url}\n    {algorithm}: {digest}\n"
        )
        return {"model": path, "model_dir": tmp_path / "models"}

    return pin


def stored(given):
    folder = given["model_dir"]
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"
    )


def detect(given, **run_options):
    image = given["model"].with_name("image.png")
    cv2.imwrite(str(image), toy.picture(("green", 1, 1)))
    run = tkdnn_process if run_options else tkdnn
    return run("detect", given["model"], image, "--model-dir", given["model_dir"], "--backend=cpu", **run_options)


@pytest.mark.parametrize("algorithm", ["sha256", "sha1"])
def test_a_file_is_downloaded_once_with_progress(server, pin, toy_model, caplog, algorithm):
    caplog.set_level(logging.INFO, "tkdnn_ros")
    given = pin(algorithm=algorithm)
    digests = {load_model(options)[0].network.digest for options in (given, given, {"model": toy_model})}
    assert len(digests) == 1
    assert server.requests == ["/v1/toy.weights?raw=1"]
    assert stored(given) == ["toy.weights"]
    assert "toy.weights: 100%" in caplog.text


def test_starts_at_the_same_time_share_one_download(server, pin):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load_model, [pin()] * 4))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"status": 404}, "cannot download .* 404"),
        ({"cut": 1000}, "cannot download|pinned sha256"),
        ({"content": b"<html>Log in to use this network</html>"}, "does not have the pinned sha256"),
    ],
)
def test_a_failed_download_leaves_nothing(server, pin, fault, message):
    given = pin()
    vars(server).update(fault)
    with pytest.raises(TkdnnError, match=message):
        load_model(given)
    assert stored(given) == []


def test_addresses_are_tried_in_turn_until_one_has_the_right_file(server, pin, caplog):
    paths = [f"/{folder}/toy.weights" for folder in ("gone", "page", "v1", "v2")]
    given = pin(str([server.root + path for path in paths]))
    load_model(given)
    assert (server.requests, stored(given)) == (paths[:3], ["toy.weights"])
    assert "404" in caplog.text and "page/toy.weights failed: it sent another file" in caplog.text


@pytest.mark.parametrize(
    ("urls", "message"),
    [
        ("['{0}/page/a', '{0}/gone/a']", "cannot download .*gone/a.* 404"),
        ("['{0}/v1/a', 'a.weights']", "url must be http"),
        ("[]", "url must be http"),
    ],
)
def test_a_list_with_no_good_address_or_a_malformed_one_is_refused(server, pin, urls, message):
    given = pin(urls.format(server.root))
    with pytest.raises(TkdnnError, match=message):
        load_model(given)
    assert stored(given) == []


def test_with_no_network_the_message_says_what_to_put_where(server, pin):
    given = pin()
    server.shutdown()
    server.server_close()
    assert_refused(detect(given), f"{server.root}/v1/toy.weights", f"put it in {given['model_dir']} as toy.weights")
    (given["model_dir"] / "toy.weights").write_bytes(server.content)
    assert "green" in detect(given).stdout


def test_another_file_of_that_name_is_neither_used_nor_lost(server, pin):
    given = pin()
    given["model_dir"].mkdir()
    (given["model_dir"] / "toy.weights").write_bytes(b"a week of training")
    load_model(given)
    load_model(given)
    assert (given["model_dir"] / "toy.weights").read_bytes() == b"a week of training"
    assert len(server.requests) == 1


def test_what_a_killed_download_left_is_removed(pin):
    given = pin()
    given["model_dir"].mkdir()
    (given["model_dir"] / ".toy.weights.1.partial").write_bytes(b"half")
    load_model(given)
    assert stored(given) == ["toy.weights"]


def test_weights_that_are_not_needed_are_not_downloaded(server, pin, toy_model):
    load_model({**pin(), "weights": toy_model.with_suffix(".weights")})
    assert darknet_architecture(pin())[1].classes == 3
    assert server.requests == []


def test_a_model_dir_that_cannot_be_made(pin):
    given = pin()
    given["model_dir"].touch()
    with pytest.raises(TkdnnError, match=r"cannot store toy.weights: .* or set model_dir"):
        load_model(given)


def test_hugging_face(server, pin, tmp_path):
    given = pin("hf://owner/detector/toy.weights")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.root, "HF_HOME": str(tmp_path / "hub")}
    server.status = 503
    refused = detect(given, env=environment)
    assert_refused(refused, f"{server.root}/owner/detector/resolve/main/toy.weights")
    assert "Retrying" not in refused.stderr
    server.status = 200
    assert "green" in detect(given, env=environment).stdout
    assert stored(given) == ["toy.weights"]


def test_the_default_models_second_address_serves_where_its_first_fails(server, tmp_path):
    """YOLOX-S's own entry, with both hosts on this machine and a toy export in the pinned file's place."""
    pinned = read_model_file(zoo_files()["yolox_s"]).files["onnx"]
    server.content = write_export(tmp_path, "yolox").read_bytes()
    text = zoo_files()["yolox_s"].read_text().replace("https://github.com", f"{server.root}/gone")
    text = text.replace(pinned.digest, hashlib.sha256(server.content).hexdigest())
    (tmp_path / "model.yaml").write_text(text.replace("coco.names", "yolox.names").replace("640x640", "64x64"))
    given = {"model": tmp_path / "model.yaml", "model_dir": tmp_path / "models"}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.root, "HF_HOME": str(tmp_path / "hub")}
    assert detect(given, env=environment).returncode == 0
    assert server.requests[0].endswith("/releases/download/0.1.1rc0/yolox_s.onnx")
    assert server.requests[-1] == "/opencv/object_detection_yolox/resolve/main/object_detection_yolox_2022nov.onnx"
    assert "yolox_s.onnx" in stored(given)
