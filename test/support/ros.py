"""A real detector process, and a node in the test's own process that talks to it over DDS.

with Probe() as probe, NodeProcess(model=toy_model, cameras="/front/image_raw") as node:
    front = probe.camera("/front/image_raw", results="/detector/front")
    boxes = front.detect(toy.picture(("red", 1, 2)))

rclpy is imported only when it is used, so that tests can import this module and be skipped.
"""

import itertools
import os
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from support.data import REPOSITORY
from support.processes import PATIENCE_S, NodeProcess, Process, wait_for
from support.ros_messages import boxes_of, compressed_message, encoded_message, image_message, squares_of, values_of

__all__ = [
    "PATIENCE_S",
    "NodeProcess",
    "Probe",
    "Process",
    "boxes_of",
    "compressed_message",
    "encoded_message",
    "image_message",
    "squares_of",
    "values_of",
    "wait_for",
]

_PROFILE = REPOSITORY / "config" / "fastdds_large_images.xml"
_numbers = itertools.count(1)


class Probe:
    """A node that spins in the background. The first in a process decides on the profile for large images."""

    def __init__(self, large_images=True):
        import rclpy
        from rclpy.executors import SingleThreadedExecutor

        self._context = rclpy.Context()
        self._context.init(args=[])
        name = f"probe_{os.getpid()}_{next(_numbers)}"
        # On Humble, the profile's own UDP transport would reach past loopback.
        use_profile = large_images and os.environ.get("ROS_LOCALHOST_ONLY") != "1"
        with patch.dict(os.environ, {"FASTRTPS_DEFAULT_PROFILES_FILE": str(_PROFILE)} if use_profile else {}):
            self.node = rclpy.create_node(name, context=self._context, start_parameter_services=False)
        self._executor = SingleThreadedExecutor(context=self._context)
        self._executor.add_node(self.node)
        self._clients = {}
        self._diagnostics = None
        self._closing = False
        self._spinner = threading.Thread(target=self._spin, daemon=True)
        self._spinner.start()

    def _spin(self):
        while not self._closing:
            self._executor.spin_once()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing = True
        self._executor.create_task(lambda: None)  # a plain wake does not end spin_once
        self._spinner.join()
        self._executor.shutdown()
        self.node.destroy_node()
        self._context.shutdown()

    def publisher(self, message_type, topic, qos=10):
        from tkdnn_ros.node.rclpy_internals import advertise

        return advertise(self.node, message_type, topic, qos)

    def listen(self, message_type, topic, latched=False, raw=False):
        """A list that grows by each message, or with `raw` by its bytes."""
        from rclpy.qos import DurabilityPolicy, QoSProfile

        durability = DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE
        messages = []
        qos = QoSProfile(depth=500, durability=durability)
        self.node.create_subscription(message_type, topic, lambda message: messages.append(message), qos, raw=raw)
        return messages

    def camera(self, topic, results=None, reliable=True):
        """`results` is where its results appear, such as /detector/front."""
        return Camera(self, topic, results, reliable)

    def call(self, service_type, name, timeout=PATIENCE_S, **fields):
        if name not in self._clients:
            self._clients[name] = self.node.create_client(service_type, name)
            wait_for(self._clients[name].service_is_ready, f"the service {name}")
        futures, next_try = [], time.monotonic()

        def answered():
            nonlocal next_try
            # A reply is lost if the server has not discovered the client yet. A question can be asked again.
            if not futures or (service_type.__name__.startswith("Get") and time.monotonic() > next_try):
                futures.append(self._clients[name].call_async(service_type.Request(**fields)))
                next_try = time.monotonic() + 2
            return [future for future in futures if future.done()]

        return wait_for(answered, f"an answer from {name}", timeout)[0].result()

    def set_parameter(self, name, value, node="/detector"):
        """The result, with `successful` and `reason`."""
        from rcl_interfaces.srv import SetParameters
        from rclpy.parameter import Parameter

        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return self.call(SetParameters, f"{node}/set_parameters", parameters=parameters).results[0]

    def get_parameter(self, name, node="/detector"):
        from rcl_interfaces.srv import GetParameters
        from rclpy.parameter import parameter_value_to_python

        return parameter_value_to_python(self.call(GetParameters, f"{node}/get_parameters", names=[name]).values[0])

    def state(self, node="/detector"):
        from lifecycle_msgs.srv import GetState

        return self.call(GetState, f"{node}/get_state").current_state.label

    def transition(self, label, node="/detector", timeout=PATIENCE_S):
        """Whether it succeeded."""
        from lifecycle_msgs.msg import Transition
        from lifecycle_msgs.srv import ChangeState

        return self.call(ChangeState, f"{node}/change_state", timeout, transition=Transition(label=label)).success

    @property
    def diagnostics(self):
        """Every message on /diagnostics since this was first read."""
        from diagnostic_msgs.msg import DiagnosticArray

        if self._diagnostics is None:
            self._diagnostics = self.listen(DiagnosticArray, "/diagnostics")
        return self._diagnostics

    def diagnostic(self, name, condition=lambda _: True, timeout=PATIENCE_S, since=None):
        """The next status called `name` that meets the condition: its values, `level` and `message` in one dict."""
        start = len(self.diagnostics) if since is None else since

        def find():
            statuses = (status for message in self.diagnostics[start:] for status in message.status)
            return next(filter(condition, (values_of(status) for status in statuses if status.name == name)), None)

        return wait_for(find, f"a fitting diagnostic from {name}", timeout)


class Camera:
    """Publishes frames, and gathers the results in `detections` and `timing`."""

    def __init__(self, probe, topic, results, reliable):
        from diagnostic_msgs.msg import DiagnosticArray
        from rclpy.qos import QoSProfile, ReliabilityPolicy
        from sensor_msgs.msg import CompressedImage, Image
        from vision_msgs.msg import Detection2DArray

        self._probe = probe
        self._compressed = topic.endswith("/compressed")
        self._connected = False
        self.frame_id = topic.strip("/").replace("/", "_")
        qos = QoSProfile(
            depth=10, reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        )
        self.publisher = probe.publisher(CompressedImage if self._compressed else Image, topic, qos)
        if results:
            self.detections = probe.listen(Detection2DArray, f"{results}/detections")
            self.timing = probe.listen(DiagnosticArray, f"{results}/timing")

    def send(self, picture, stamp_ns=None):
        """Publishes a BGR array or a ready message, stamped now unless told otherwise. Returns its header."""
        message = picture
        if isinstance(picture, np.ndarray):
            message = compressed_message(picture) if self._compressed else image_message(picture)
        stamp = message.header.stamp
        stamp.sec, stamp.nanosec = divmod(time.time_ns() if stamp_ns is None else stamp_ns, 10**9)
        message.header.frame_id = self.frame_id
        self.publisher.publish(message)
        return message.header

    def connect(self, picture=None, timeout=PATIENCE_S):
        """Sends frames until results come back, since discovery loses the first. Then forgets those results."""
        picture = np.zeros((16, 16, 3), np.uint8) if picture is None else picture
        deadline = time.monotonic() + timeout
        while True:
            header = self.send(picture)
            patience = time.monotonic() + (0.5 if self.publisher.get_subscription_count() else 0.05)
            while time.monotonic() < patience:
                if all(results and results[-1].header == header for results in (self.detections, self.timing)):
                    self.detections.clear()
                    self.timing.clear()
                    self._connected = True
                    return self
                time.sleep(0.005)
            assert time.monotonic() < deadline, f"no results for {self.frame_id}"

    def result(self, header, since=0):
        """Waits for the `Detection2DArray` with this header."""
        return wait_for(lambda: [m for m in self.detections[since:] if m.header == header], f"boxes for {header}")[0]

    def detect(self, picture, stamp_ns=None):
        """Sends one frame, and waits for its `Detection2DArray`."""
        if not self._connected:
            self.connect()
        since = len(self.detections)
        return self.result(self.send(picture, stamp_ns), since)

    @contextmanager
    def streaming(self, picture, period_s=0.05):
        """Sends the picture again and again while the block runs."""
        stop = threading.Event()

        def stream():
            while not stop.wait(period_s):
                self.send(picture)

        thread = threading.Thread(target=stream)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def close(self):
        self._probe.node.destroy_publisher(self.publisher)
