"""The service's unit, as systemd reads it."""

import shutil
import subprocess

import pytest

from support.data import REPOSITORY

UNIT = REPOSITORY / "deploy" / "tkdnn@.service"


def values(key):
    return [line.partition("=")[2] for line in UNIT.read_text().splitlines() if line.startswith(f"{key}=")]


def test_the_service_starts_after_the_network_and_keeps_its_shared_memory_at_a_logout():
    assert "network-online.target" in " ".join(values("Wants")).split()
    assert {"network-online.target", "systemd-logind.service"} <= set(" ".join(values("After")).split())
    assert not values("Requires"), "a robot may have no network"
    assert values("ExecStartPre") == ["-+loginctl enable-linger %i"]


@pytest.mark.skipif(shutil.which("systemd-analyze") is None, reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = shutil.copy(UNIT, tmp_path / "tkdnn@robot.service")
    run = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert run.returncode == 0 and "tkdnn@" not in run.stderr, run.stderr
