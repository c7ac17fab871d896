"""A folder of frames with their boxes drawn."""

from collections.abc import Sequence
from pathlib import Path

import cv2

from tkdnn_ros.detections import Detections
from tkdnn_ros.drawing import draw
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.sources import SourceFrame


class Gallery:
    def __init__(self, folder: Path, inputs: Sequence[Path] = ()) -> None:
        if folder.resolve() in {(path if path.is_dir() else path.parent).resolve() for path in inputs}:
            raise TkdnnError(f"{folder} holds inputs, which drawings could overwrite. Draw into another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._stems: dict[str, str] = {}
        self._taken: set[str] = set()

    def save(self, item: SourceFrame, detections: Detections) -> Path:
        stem = self._stem(item.source, item.camera.replace("/", "_") or Path(item.source).stem)
        path = self._folder / (f"{stem}.jpg" if item.is_still else f"{stem}_{item.index:06d}.jpg")
        path.write_bytes(cv2.imencode(".jpg", draw(item.frame, detections))[1].tobytes())
        return path

    def _stem(self, source: str, wanted: str) -> str:
        """Sources that share a name, such as left/0.jpg and right/0.jpg, each get their own."""
        if source not in self._stems:
            stem = wanted
            number = 1
            while stem in self._taken:
                number += 1
                stem = f"{wanted}-{number}"
            self._stems[source] = stem
            self._taken.add(stem)
        return self._stems[source]
