"""Writes the generated drive's folder: the bag, the model, the node's parameters and the truth."""

import json
from pathlib import Path
from typing import Any

import yaml

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.staging import Staging
from tkdnn_ros.tools.drive.model import write_model
from tkdnn_ros.tools.drive.recording import write_bag
from tkdnn_ros.tools.drive.rig import COLOUR, DEPTH
from tkdnn_ros.tools.drive.world import PEOPLE, START_NS, WORLD_FRAME, truth

SHORTEST_S = 0.1
LONGEST_S = 60.0


def write_drive(folder: Path | str, seconds: float = 6.0, *, lidar: bool = False, seed: int = 0) -> None:
    """Writes bag, model.yaml, model.onnx, params.yaml and truth.json into a folder that has none of them yet.

    The people are in view for the first six seconds. `seed` chooses the sensors' noise and latencies.
    """
    if not SHORTEST_S <= seconds <= LONGEST_S:
        raise TkdnnError(f"a drive of {seconds} s cannot be made. Choose from {SHORTEST_S:g} to {LONGEST_S:g} s.")
    folder = Path(folder).resolve()
    camera = COLOUR["left"]
    with Staging() as staging:
        bag = staging.add(folder / "bag", _refuse)
        graph = staging.add(folder / "model.onnx", _refuse)
        model_file = staging.add(folder / "model.yaml", _refuse)
        parameters = staging.add(folder / "params.yaml", _refuse)
        answers = staging.add(folder / "truth.json", _refuse)
        write_bag(bag, seconds, lidar, seed)
        write_model(graph, model_file, camera.width, camera.height)
        parameters.write_text(yaml.safe_dump(_parameters(folder), sort_keys=False, default_flow_style=None, width=999))
        answers.write_text(json.dumps(_truth_json(), indent=2) + "\n")


def _refuse(path: Path) -> None:
    raise TkdnnError(f"{path} exists already. Choose a new folder, or remove the earlier drive.")


def _parameters(folder: Path) -> dict[str, Any]:
    values = {
        "model": str(folder / "model.yaml"),
        "cameras": [camera.topic for camera in COLOUR.values()],
        "camera_names": list(COLOUR),
        "locate": "depth",
        "target_frame": WORLD_FRAME,
        **{f"camera.{name}.depth": camera.topic for name, camera in DEPTH.items()},
    }
    return {"/**": {"ros__parameters": values}}


def _truth_json() -> dict[str, Any]:
    """The people at the start, which says it all, since their velocities never change."""
    people = {}
    for person in PEOPLE:
        position, velocity = truth(START_NS)[person.name]
        size = [person.width, person.width, person.height]
        people[person.name] = {"position": position.tolist(), "velocity": velocity.tolist(), "size": size}
    return {"frame_id": WORLD_FRAME, "stamp_ns": START_NS, "people": people}
