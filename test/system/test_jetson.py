import time
from dataclasses import asdict

import pytest

from support.boards import AGX_ORIN, ORIN_NANO, THOR, over_current, write_board
from tkdnn_ros.system.jetson import BoardSampler, PowerMode, board_warnings, read_board, summarise

NANO_CLOCK = "sys/class/devfreq/17000000.ga10b/cur_freq"
NANO_CURRENT = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1/curr1_input"


def fixes(state, since=None):
    return {warning.kind: warning.fix for warning in board_warnings(state, since)}


def test_agx_orin_at_full_speed(tmp_path):
    state = read_board(write_board(tmp_path, AGX_ORIN))
    assert (state.model, state.release) == ("NVIDIA Jetson AGX Orin Developer Kit", "36.4.4")
    assert state.power_mode == PowerMode(0, "MAXN")
    assert (state.gpu_mhz, state.gpu_load_percent, state.temperature_c) == (1300.5, 87.4, 53.5)
    assert state.power_w == pytest.approx(20 + 4 + 6)  # the memory's rail is part of the 5 V one
    assert (state.over_current_events, state.thermal_throttling) == (0, False)
    assert board_warnings(state) == []


def test_mode_0_is_capped_on_an_orin_nano(tmp_path):
    state = read_board(write_board(tmp_path, ORIN_NANO))
    assert (str(state.power_mode), state.gpu_mhz, state.gpu_load_percent) == ("15W", 306, 0)
    assert state.power_w == pytest.approx(7)
    mode, clocks, current = map(str, board_warnings(state))
    assert "15W" in mode and mode.endswith("sudo nvpmodel -m 2")
    assert "306 and 612 MHz" in clocks and clocks.endswith("sudo jetson_clocks")
    assert "42 times since boot" in current
    assert "over_current" not in fixes(state, since=state)


def test_a_hot_thor(tmp_path):
    state = read_board(write_board(tmp_path, THOR))
    assert (state.release, state.gpu_mhz, state.gpu_load_percent) == ("38.2.1", 1386, None)
    assert (state.temperature_c, state.power_w, state.over_current_events) == (109.5, pytest.approx(90), None)
    assert fixes(state) == {"mode": "sudo nvpmodel -m 0", "heat": "sudo jetson_clocks --fan"}


@pytest.mark.parametrize(("mode", "fix"), [(0, "sudo nvpmodel -m 1"), (1, None), (2, None)])
def test_without_maxn_the_most_watts_are_the_fastest(tmp_path, mode, fix):
    modes = "".join(f"< POWER_MODEL ID={n} NAME={name} >\n" for n, name in enumerate(["7W", "15W", "15W_4CORE"]))
    files = {**ORIN_NANO, "etc/nvpmodel.conf": modes, "var/lib/nvpmodel/status": f"pmode:000{mode} fmode:quiet"}
    assert fixes(read_board(write_board(tmp_path, files))).get("mode") == fix


@pytest.mark.parametrize("files", [{}, {"sys/firmware/devicetree/base/model": "Raspberry Pi 5 Model B\0"}])
def test_other_machines_are_no_jetson(tmp_path, files):
    with BoardSampler(write_board(tmp_path, files)) as sampler:
        assert read_board(tmp_path) is None
    assert sampler.summary() is None


@pytest.mark.parametrize("board", [AGX_ORIN, ORIN_NANO, THOR], ids=["agx_orin", "orin_nano", "thor"])
@pytest.mark.parametrize("damage", ["missing", "unreadable", "garbage"])
def test_one_bad_file_costs_only_its_own_readings(tmp_path, board, damage):
    whole = read_board(write_board(tmp_path, board))
    for name, text in board.items():
        path = tmp_path / name
        path.unlink()
        if damage == "unreadable":
            path.mkdir()  # permissions would not stop root
        elif damage == "garbage":
            path.write_bytes(b"\xff\xfe?")
        state = read_board(tmp_path)
        assert sum(value != asdict(whole)[key] for key, value in asdict(state).items()) <= 4, name
        assert set(fixes(state)) <= set(fixes(whole)), name
        if damage == "unreadable":
            path.rmdir()
        path.write_text(text)


def test_a_rail_that_cannot_be_read_gives_no_power_rather_than_too_little(tmp_path):
    write_board(tmp_path, AGX_ORIN)
    (tmp_path / NANO_CURRENT).unlink()
    assert read_board(tmp_path).power_w is None


def test_a_container_that_shows_only_the_release(tmp_path):
    state = read_board(write_board(tmp_path, {"etc/nv_tegra_release": AGX_ORIN["etc/nv_tegra_release"]}))
    assert {key: value for key, value in asdict(state).items() if value is not None} == {"release": "36.4.4"}
    run = summarise([state, state])
    assert (run.mean_power_w, run.mean_gpu_mhz, run.warnings) == (None, None, ())


def test_a_summary_keeps_what_happened_in_the_middle_of_a_run(tmp_path):
    hot = {"sys/class/thermal/cooling_device0/cur_state": "1", "sys/class/thermal/thermal_zone0/temp": "99000"}
    busy = {NANO_CLOCK: "612000000", NANO_CURRENT: "3200", **hot, **over_current(0, 2, 45)}
    steps = [ORIN_NANO, busy, {**ORIN_NANO, **over_current(0, 2, 45)}]
    run = summarise([read_board(write_board(tmp_path, files)) for files in steps])
    assert (run.lowest_gpu_mhz, run.mean_gpu_mhz, run.highest_gpu_mhz) == (306, 408, 612)
    assert (run.power_mode, run.highest_temperature_c, run.mean_power_w) == ("15W", 99, pytest.approx(10))
    assert run.over_current_events == 5
    assert [warning.kind for warning in run.warnings] == ["mode", "clocks", "over_current", "heat"]


def test_the_sampler_reads_while_the_block_runs(tmp_path):
    with BoardSampler(write_board(tmp_path, ORIN_NANO), period_s=0.005) as sampler:
        write_board(tmp_path, {NANO_CLOCK: "612000000"})
        deadline = time.monotonic() + 30
        while sampler.states[-1].gpu_mhz != 612 and time.monotonic() < deadline:
            time.sleep(0.005)
        write_board(tmp_path, {NANO_CLOCK: "306000000", **over_current(1, 2, 40)})
    run = sampler.summary()
    assert (run.highest_gpu_mhz, run.over_current_events) == (612, 1)
    time.sleep(0.05)
    assert sampler.summary() == run
