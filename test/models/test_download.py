"""Downloads, from a server on this machine."""

import hashlib
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import pytest

from support import toy
from support.cli import assert_refused, tkdnn, tkdnn_process
from support.toy_onnx import write_export
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.load import darknet_architecture, load_model
from tkdnn_ros.models.model_file import read_model_file, zoo_files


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
