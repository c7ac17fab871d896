"""Finds the files in which an ONNX model keeps its weights."""

from pathlib import Path

from tkdnn_ros.errors import TkdnnError


def weight_file(model: Path, name: str) -> Path:
    """The file that a model names. It must really lie in the model's folder, whatever links lead to it.

    A model that is a link has two folders, since Hugging Face's cache and colcon's --symlink-install link each file.
    """
    file = model.parent / name
    is_inside = any(map(file.resolve().is_relative_to, (model.parent.resolve(), model.resolve().parent)))
    if Path(name).is_absolute() or ".." in Path(name).parts or not is_inside:
        raise TkdnnError(
            f"{model}: it asks for weights in {name!r}, outside its own folder. "
            "Export it again with the weights beside it, or copy them there in place of the link."
        )
    if not file.is_file():
        raise TkdnnError(f"{file}: {model.name} keeps its weights in this file, which is missing. Copy it there too.")
    return file
