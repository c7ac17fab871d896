"""The dispatcher's schedule, in simulated time: cameras that always have a frame, and a device with a queue."""

from itertools import count
from types import SimpleNamespace

import pytest

from tkdnn_ros.detections import Timing
from tkdnn_ros.pipeline.live import dispatcher
from tkdnn_ros.pipeline.live.batcher import Batcher


class Rig:
    def __init__(self, monkeypatch, upload_s, device_s, is_fresh=lambda _: True):
        self.now = self.device_free_at = 0.0
        self.upload_s, self.device_s = upload_s, device_s
        self.numbers = count()
        self.submitted, self.delivered, self.finished_at = [], [], {}
        monkeypatch.setattr(dispatcher, "time", SimpleNamespace(sleep=self.pass_time))
        self.dispatcher = dispatcher.Dispatcher(Batcher(1, 1, 0), is_fresh, self.submit, self.deliver, lambda: self.now)
        self.pass_time(0)
        self.dispatcher.run()

    def pass_time(self, seconds):
        self.now += seconds + 1e-9
        self.dispatcher.offer(0, (next(self.numbers), self.now))

    def submit(self, frames):
        self.pass_time(self.upload_s)
        device_s = self.device_s(len(self.submitted))
        finish = self.finished_at[frames[0]] = self.device_free_at = max(self.now, self.device_free_at) + device_s
        self.submitted += frames

        def result():
            self.pass_time(max(0, finish - self.now))
            return [
                SimpleNamespace(frame=frames[0], detections=SimpleNamespace(timing=Timing(inference_ms=device_s * 1e3)))
            ]

        return SimpleNamespace(ready=lambda: self.now >= finish, result=result)

    def deliver(self, results, _):
        (result,) = results
        self.delivered.append((result.frame, self.now))
        if len(self.delivered) == 50:
            self.dispatcher.stop()

    def longest_hold_s(self):
        return max(at - self.finished_at[frame] for frame, at in self.delivered)


def test_a_slow_device_is_kept_busy_without_ageing_frames_in_its_queue(monkeypatch):
    rig = Rig(monkeypatch, upload_s=0.004, device_s=lambda _: 0.030)
    assert [frame for frame, _ in rig.delivered] == rig.submitted
    assert rig.now / len(rig.delivered) == pytest.approx(0.030, rel=0.02)
    assert max(at - taken for (_, taken), at in rig.delivered) < 0.004 + 0.030 + 0.001
    assert rig.longest_hold_s() < 0.001


def test_a_fast_device_has_its_results_delivered_before_the_next_upload(monkeypatch):
    assert Rig(monkeypatch, upload_s=0.004, device_s=lambda _: 0.001).longest_hold_s() < 1e-6


def test_a_device_that_speeds_up_is_not_waited_for_in_vain(monkeypatch):
    rig = Rig(monkeypatch, upload_s=0.001, device_s=lambda number: 0.100 if number < 10 else 0.010)
    assert rig.longest_hold_s() < 0.0021
