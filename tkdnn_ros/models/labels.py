"""Class names."""

from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import read_text

_COCO_SPELLING = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def read_labels(path: Path) -> tuple[str, ...]:
    """One name a line, taken as written. `#` starts a comment."""
    lines = (line.partition("#")[0].strip() for line in read_text(path, "class list").splitlines())
    labels = tuple(line for line in lines if line)
    if not labels:
        raise TkdnnError(f"{path}: the class list is empty. Write one class name on each line.")
    return labels


def coco_spelling(name: str) -> str:
    """For comparing classes across models: Darknet's `sofa` is COCO's `couch`."""
    return _COCO_SPELLING.get(name, name)
