"""Cameras to open: GStreamer's own, and a real RTSP server on loopback that shows one picture."""

import itertools
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import av
import pytest
import yaml

from support.processes import wait_for
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.gstreamer import INSTALL_GSTREAMER, has_element

MEDIAMTX = shutil.which("mediamtx") or shutil.which("mediamtx", path=Path(sys.executable).parent)
USER = "viewer"
PASSWORD = "hunter2@#!&x"


def _has_gstreamer():
    try:
        return all(map(has_element, ("videotestsrc", "v4l2src", "avdec_h264")))
    except TkdnnError:
        return False


needs_gstreamer = pytest.mark.skipif(not _has_gstreamer(), reason=f"needs GStreamer: {INSTALL_GSTREAMER}")
needs_rtsp = pytest.mark.skipif(MEDIAMTX is None, reason="needs mediamtx, from conda-forge")

CALIBRATION = """\
image_width: 320
image_height: 240
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [300.5,   0.  , 160.25,
           0.  , 301.5, 119.75,
           0.  ,   0.  ,   1.  ]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.05, 0.01, 1e-05, -0.000200, 0.000000]
rectification_matrix:
  rows: 3
  cols: 3
  data: [1., 0., 0., 0., 1., 0., 0., 0., 1.]
projection_matrix:
  rows: 3
  cols: 4
  data: [298., 0., 160., 0., 0., 299., 120., 0., 0., 0., 1., 0.]
"""


class RtspCamera:
    """mediamtx with a password, and FFmpeg's H.264 of a BGR picture at 20 Hz. It keeps its port when restarted."""

    def __init__(self, folder, picture):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.place = f"127.0.0.1:{self._port}/main"
        self.url = f"rtsp://{USER}:{quote(PASSWORD, safe='')}@{self.place}"
        self._picture = picture
        self._config = folder / "mediamtx.yml"
        users = [
            {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
            {"user": "any", "permissions": [{"action": "publish"}]},
        ]
        settings = {"rtspAddress": f"127.0.0.1:{self._port}", "rtspTransports": ["tcp"], "logLevel": "error"}
        others = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
        self._config.write_text(yaml.safe_dump(settings | others | {"authInternalUsers": users, "paths": {"main": {}}}))
        self.skipped = 0
        """Set it to leave out so many frames."""

    def start(self):
        self.server = subprocess.Popen([MEDIAMTX, self._config], cwd=self._config.parent)
        wait_for(self._is_listening, "the RTSP server")
        self._stopped = threading.Event()
        is_sending = threading.Event()
        self._sender = threading.Thread(target=self._send, args=(is_sending,))
        self._sender.start()
        wait_for(is_sending.is_set, "the stream")

    def kill(self):
        self._stopped.set()
        self.server.kill()
        self.server.wait()
        self._sender.join()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self._port)) == 0

    def _send(self, is_sending):
        options = {"rtsp_transport": "tcp"}
        with suppress(OSError, av.FFmpegError), av.open(f"rtsp://{self.place}", "w", "rtsp", options=options) as sink:
            settings = {"tune": "zerolatency", "preset": "ultrafast", "g": "5", "crf": "10", "threads": "1"}
            stream = sink.add_stream("libx264", 20, settings)
            stream.height, stream.width = self._picture.shape[:2]
            frame = av.VideoFrame.from_ndarray(self._picture, format="bgr24").reformat(format="yuv420p")
            started = time.monotonic()
            for frame.pts in itertools.count():
                if self.skipped:
                    self.skipped -= 1
                else:
                    sink.mux(stream.encode(frame))
                is_sending.set()
                if self._stopped.wait(started + (frame.pts + 1) / 20 - time.monotonic()):
                    return
