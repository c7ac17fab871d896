from dataclasses import replace

from support.boards import ORIN_NANO, write_board
from tkdnn_ros.messages.results import DiagnosticLevel
from tkdnn_ros.node.diagnostics import board_status
from tkdnn_ros.system.jetson import read_board


def test_the_board_is_reported_and_only_new_throttling_raises_a_warning(tmp_path):
    write_board(tmp_path, ORIN_NANO)
    state = replace(read_board(tmp_path), over_current_events=4, thermal_throttling=False, temperature_c=51.26)
    calm = board_status("board", state, since=state)
    assert calm.level is DiagnosticLevel.OK and "Orin Nano" in calm.hardware_id
    assert (calm.values["power_mode"], calm.values["temperature_c"]) == (state.power_mode.name, "51.3")
    for change, phrase in (({"over_current_events": 6}, "2 times"), ({"thermal_throttling": True}, "Heat")):
        status = board_status("board", replace(state, **change), since=state)
        assert status.level is DiagnosticLevel.WARN and phrase in status.message
