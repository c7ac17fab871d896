"""What the `model` and `weights` options name."""

from pathlib import Path

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.model_file import ModelFile, read_model_file, zoo_files
from tkdnn_ros.models.package_path import resolve_path

_FORMS = "Give a zoo name (see `tkdnn models`), a model .yaml file, a Darknet .cfg or an .onnx file."
_PYTORCH = (
    "a PyTorch checkpoint, which can run code when it is loaded. Export it to ONNX, "
    "as with `yolo export model=best.pt format=onnx opset=17`, and give the .onnx file."
)
_ENGINE = "a built TensorRT engine, which holds no head or preprocessing. Give the .onnx file that it was built from."
_REFUSED = {
    ".rt": (
        "a tkDNN engine, which works only with tkDNN's plugins and the TensorRT that built it. Give what it was built "
        "from: the cfg or zoo name as the model, and the .weights file or the exported layers/ folder as weights."
    ),
    ".engine": _ENGINE,
    ".plan": _ENGINE,
    ".trt": _ENGINE,
    ".pt": _PYTORCH,
    ".pth": _PYTORCH,
    ".ckpt": _PYTORCH,
    ".pkl": _PYTORCH,
}


def locate(model: str) -> ModelFile:
    zoo = zoo_files()
    if model in zoo:
        return read_model_file(zoo[model])
    if "://" in model and not model.startswith("package://"):
        raise TkdnnError(f"{model}: a URL is no model. Download it, or pin it with its hash in a model file.")
    path = resolve_path(model)
    refuse_foreign(path)
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return read_model_file(path)
    if suffix == ".cfg":
        return ModelFile(path.stem, path, {"cfg": path})
    if suffix == ".onnx":
        return ModelFile(path.stem, path, {"onnx": path})
    if suffix in (".weights", ".safetensors") or path.is_dir():
        raise TkdnnError(f"{path}: weights alone are no model. Give the cfg or the zoo name, and these as weights.")
    if path.exists() or len(path.parts) > 1:
        raise TkdnnError(f"{path}: this is no kind of model. {_FORMS}")
    raise TkdnnError(f"the zoo has no model {model!r}. {suggest(model, zoo)} {_FORMS}")


def refuse_foreign(path: Path) -> None:
    """Files that people have at hand, and that cannot be used."""
    if reason := _REFUSED.get(path.suffix.lower()):
        raise TkdnnError(f"{path}: this is {reason}")
