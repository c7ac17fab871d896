"""Class names."""

from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import read_text
from tkdnn_ros.system.yaml_files import YamlEntry

_COCO_SPELLING = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def read_labels(path: Path) -> tuple[str, ...]:
    """The names in a class list, which has one on each line, or under `names` in a data set's YAML file."""
    if path.suffix.lower() in (".yaml", ".yml"):
        root = YamlEntry.read(path, "data set's file")
        if "names" not in root.mapping():
            raise root.error("has no `names`. List the classes under that key.")
        return listed_labels(root.mapping()["names"])
    lines = (line.partition("#")[0].strip() for line in read_text(path, "class list").splitlines())
    labels = tuple(line for line in lines if line)
    if not labels:
        raise TkdnnError(f"{path}: the class list is empty. Write one class name on each line.")
    return labels


def listed_labels(entry: YamlEntry) -> tuple[str, ...]:
    """The names in a YAML list, or in a mapping that numbers them from 0."""
    if entry.is_list:
        names = entry.items()
    else:
        numbered = entry.mapping()
        if set(numbered) != {str(number) for number in range(len(numbered))}:
            raise entry.error("must be numbered from 0, with no gap.")
        names = [numbered[str(number)] for number in range(len(numbered))]
    if not names:
        raise entry.error("is empty. List the class names, or name a file that does.")
    return tuple(name.text() for name in names)


def without_background(labels: tuple[str, ...]) -> tuple[str, ...]:
    """The names without a first one for the background, which the class lists of SSDs often have."""
    if labels and labels[0].strip("_").lower() == "background":
        return labels[1:]
    return labels


def coco_spelling(name: str) -> str:
    """The name by which classes compare across models: Darknet's `sofa` is COCO's `couch`."""
    return _COCO_SPELLING.get(name, name)
