"""A folder of frames with their boxes drawn."""

from collections.abc import Sequence
from pathlib import Path

import cv2

from tkdnn_ros.detections import Detections
from tkdnn_ros.drawing import draw
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.sources import SourceFrame
from tkdnn_ros.system.files import replacing

_MARK = b"\xff\xfe\x00\x0btkdnn_ros"  # a JPEG comment
_JFIF_HEADER_BYTES = 20


class Gallery:
    """Saves drawings in a folder. Of the files that are there, it replaces only earlier drawings."""

    def __init__(self, folder: Path, inputs: Sequence[Path] = ()) -> None:
        places = (place for path in inputs for place in (path, path.resolve()))
        if folder.resolve() in {(path if path.is_dir() else path.parent).resolve() for path in places}:
            raise TkdnnError(f"{folder} holds inputs, which drawings could overwrite. Draw into another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._stems: dict[str, str] = {}
        self._taken: set[str] = set()

    def save(self, item: SourceFrame, detections: Detections) -> Path:
        """Draws the boxes on the frame, and returns the file."""
        stem = self._stem(item.source, item.camera.replace("/", "_") or Path(item.source).stem)
        stem += "" if item.is_still else f"_{item.index:06d}"
        path = self._folder / f"{stem}.jpg"
        while path.exists() and not _is_drawing(path):
            path = path.with_suffix(".boxes.jpg")
        image = cv2.imencode(".jpg", draw(item.frame, detections))[1].tobytes()
        with replacing(path) as scratch:
            scratch.write_bytes(image[:_JFIF_HEADER_BYTES] + _MARK + image[_JFIF_HEADER_BYTES:])
        return path

    def _stem(self, source: str, wanted: str) -> str:
        """A file name for a source. Those that share a name, such as left/0.jpg and right/0.jpg, get one each."""
        if source not in self._stems:
            stem = wanted
            number = 1
            while stem in self._taken:
                number += 1
                stem = f"{wanted}-{number}"
            self._stems[source] = stem
            self._taken.add(stem)
        return self._stems[source]


def _is_drawing(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_JFIF_HEADER_BYTES + len(_MARK)).endswith(_MARK)
