"""From the `model` option to a `Model`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.centernet import load_centernet
from tkdnn_ros.models.darknet import load_darknet
from tkdnn_ros.models.darknet_cfg import Architecture, read_architecture, read_cfg
from tkdnn_ros.models.detr import load_detr
from tkdnn_ros.models.head import Nms
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.models.model import CROP_TASKS, Model, ModelSpec, check_task
from tkdnn_ros.models.model_file import ModelFile, RemoteFile, obtain, read_model_file, zoo_files
from tkdnn_ros.models.onnx_export.load import load_onnx
from tkdnn_ros.models.onnx_export.plausibility import checked
from tkdnn_ros.models.ssd import load_ssd
from tkdnn_ros.options import TASKS, Options, parse_options, view_count
from tkdnn_ros.system.files import resolve_path

_WEIGHTS_OF = {
    "darknet": "a .weights file, or tkDNN's exported layers/ folder",
    "detr": "a .safetensors file, or an ONNX export",
    "ssd": "tkDNN's exported layers/ folder, or an ONNX export",
    "centernet": "tkDNN's exported layers/ folder, or an ONNX export",
}
"""The families whose graph is built here."""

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

_SHARED_WITH_CROPS = ("backend", "device", "model_dir", "engine_dir", "allow_build")
"""The options that say where a second model runs and is kept, which its own file cannot change."""


def load_model(
    given: Mapping[str, Any], fallback: Mapping[str, Any] | None = None, tasks: Collection[str] = TASKS
) -> tuple[Model, Options]:
    """Reads a model, and works out the options in force. A pinned file that `model_dir` lacks is downloaded.

    Args:
        given: Fields of `Options`, as values or as text. `model` is a name in the zoo, or the path of a model file,
            a Darknet cfg or an ONNX file. These go over the model file's defaults.
        fallback: Values for the options that neither `given` nor the model file sets.
        tasks: The tasks that the caller can run. A model of another one is refused.

    Returns:
        The model, and the options with their paths resolved. No engine is built yet.

    Raises:
        TkdnnError: If an option is wrong, or a file is missing, damaged or does not fit the others.

    Example:
        model, options = load_model({"model": "yolox_s", "threshold": 0.5})
        print(model.labels, model.preprocess.width, options.precision)
    """
    file, options = _describe(given, fallback or {})
    spec = _make_spec(file, options, tasks)
    model = _adjust(_load_family(spec), file)
    if "onnx" in spec.files and not model.head.vector:  # the other graphs are built here, to fit their heads
        model = checked(model, spec, options.model_dir, is_nms_given="nms" in file.nms)
    return model, options


def load_crop_model(model: str | Path, task: str | None, detector: Options, max_batch: int) -> tuple[Model, Options]:
    """Reads a second model, which looks at each box of a detector.

    Args:
        model: The path of a model file, or of an ONNX file that describes itself.
        task: `embed` or `classify`. None takes either.
        detector: The detector's options. The second model runs where the detector does, and by default in its
            precision. Beside a detector in INT8, a model with no calibration of its own runs in FP16.
        max_batch: The most crops in a batch.

    Returns:
        The model, and the options of its engine.

    Raises:
        TkdnnError: If the model is of another task, or its output or class list does not fit the task.

    Example:
        osnet, osnet_options = load_crop_model("osnet_x0_25.yaml", "embed", options, max_batch=32)
    """
    given = {name: getattr(detector, name) for name in _SHARED_WITH_CROPS}
    fallback = {name: getattr(detector, name) for name in ("precision", "optimization_level", "dla_core")}
    if detector.precision == "int8" and not locate(str(model)).defaults.get("calibration"):
        fallback["precision"] = "fp16"
    return load_model(
        {**given, "model": str(model), "max_batch": max_batch}, fallback, tasks=[task] if task else CROP_TASKS
    )


def darknet_architecture(given: Mapping[str, Any]) -> tuple[Path, Architecture]:
    """The cfg that the options name, and its layers at their input size. No weights are read or downloaded."""
    file, options = _describe(given, {})
    if "cfg" not in file.files:
        raise TkdnnError(f"{file.name} is no Darknet model. Give a cfg, or a Darknet model from `tkdnn models`.")
    source = file.files["cfg"]
    cfg = obtain(source, options.model_dir)[0] if isinstance(source, RemoteFile) else source
    return cfg, read_architecture(read_cfg(cfg), options.input_size)


def _describe(given: Mapping[str, Any], fallback: Mapping[str, Any]) -> tuple[ModelFile, Options]:
    typed = parse_options(Options, {**fallback, **given})
    file = locate(typed.model)
    # A blank value, such as a parameter file's `calibration: ""`, names nothing that could beat the model file's.
    named = {name: value for name, value in given.items() if getattr(typed, name) is not None}
    options = parse_options(Options, {"max_batch": view_count(typed.tiles), **fallback, **file.defaults, **named})
    paths: dict[str, Any] = {
        name: resolve_path(value) for name, value in vars(options).items() if isinstance(value, Path)
    }
    return file, replace(options, **paths)


def _make_spec(file: ModelFile, options: Options, tasks: Collection[str]) -> ModelSpec:
    family = options.family.lower() if options.family else file.family
    sources = _sources(file, options.weights)
    if "cfg" in sources:
        if family not in (None, "darknet"):
            raise TkdnnError(f"{file.path}: a cfg is of the family darknet, not {family}. Leave family out.")
        family = "darknet"
    task = options.task or file.task
    if task or "onnx" not in sources:  # before any download. Otherwise the export may name its task
        check_task(file.path, task or "detect", tasks)
    _check_sources(file, family, sources)
    if task not in (None, "detect") and "onnx" not in sources:
        raise TkdnnError(f"{file.name} gives boxes alone, so its task cannot be {task}. Use an ONNX model for that.")
    labels = options.labels or file.labels
    names = read_labels(labels) if isinstance(labels, Path) else labels
    files = {}
    hashes = {}
    for role, source in sources.items():
        if isinstance(source, RemoteFile):
            files[role], hashes[role] = obtain(source, options.model_dir)
        else:
            _refuse_foreign(source)
            files[role] = source
    origin = labels if isinstance(labels, Path) else file.path
    return ModelSpec(
        file.name,
        files,
        family,
        names,
        options.input_size,
        checked=hashes,
        labels_origin=str(origin),
        cache_dir=options.model_dir,
        task=task,
        keypoints=file.keypoints,
        output=file.output,
        states_input=bool(file.preprocess.keys() - {"resize", "pad"}),
        usable_tasks=tasks,
    )


def _sources(file: ModelFile, weights: Path | None) -> dict[str, Path | RemoteFile]:
    """The model's files by role, with the `weights` option in its place."""
    sources = dict(file.files)
    if weights is None:
        if "cfg" in sources and isinstance(cfg := sources["cfg"], Path):
            sources.setdefault("weights", cfg.with_suffix(".weights"))
        return sources
    _refuse_foreign(weights)
    is_onnx = weights.suffix.lower() == ".onnx"
    if is_onnx and "cfg" in sources:
        raise TkdnnError(f"{weights}: an ONNX file is a model of its own. Give it as the model, not as weights.")
    if not is_onnx and "onnx" in sources:
        raise TkdnnError(f"{weights}: {file.name} is an ONNX model, which holds its weights. Leave weights out.")
    return {"onnx": weights} if is_onnx else {**sources, "weights": weights}


def _check_sources(file: ModelFile, family: str | None, sources: Mapping[str, object]) -> None:
    """Refuses files that make no model of the family, before any download."""
    if "onnx" in sources:
        return
    if family not in _WEIGHTS_OF:
        raise TkdnnError(
            f"{file.path}: with no cfg or onnx under files, the family cannot be {family or 'left out'}. "
            f"Add the file, or change the family. {suggest(family or '', _WEIGHTS_OF)}"
        )
    if family == "darknet" and "cfg" not in sources:
        raise TkdnnError(f"{file.path}: a darknet model needs its cfg. Add `cfg:` under files.")
    if "weights" not in sources:
        raise TkdnnError(f"{file.name} comes with no weights. Give {_WEIGHTS_OF[family]}, with the weights option.")


def _load_family(spec: ModelSpec) -> Model:
    if "onnx" in spec.files:
        return load_onnx(spec)
    loaders = {"darknet": load_darknet, "detr": load_detr, "ssd": load_ssd, "centernet": load_centernet}
    return loaders[str(spec.family)](spec)


def _adjust(model: Model, file: ModelFile) -> Model:
    """The model with what its model file says of preprocessing and NMS."""
    preprocess = replace(model.preprocess, **file.preprocess)
    channels = model.preprocess.shape[0]
    if preprocess.shape[0] != channels:
        raise TkdnnError(
            f"{file.path}: preprocess has channels: {preprocess.channels}, but the network takes {channels}. "
            f"Use {'gray' if channels == 1 else 'rgb or bgr'}."
        )
    if not {len(preprocess.mean), len(preprocess.std)} <= {1, channels}:
        raise TkdnnError(f"{file.path}: give mean and std one number, or one for each of the {channels} channels.")
    head = replace(model.head, **file.nms)
    if head.task == "obb" and (preprocess.resize == "stretch" or head.nms is Nms.DIOU):
        raise TkdnnError(
            f"{file.path}: oriented boxes need a letterbox, since a stretch skews them, and have no nms of kind diou. "
            "Leave resize and nms out."
        )
    if preprocess.resize == "centre_crop" and not head.vector:
        raise TkdnnError(
            f"{file.path}: centre_crop would hide the image's edges from a model of the task {head.task}. "
            "Use stretch or letterbox, and the crop option to look at a part of the frame."
        )
    applies = {"keypoints": head.task in ("pose", "detect"), "output": not head.levels, "nms": bool(head.levels)}
    for key, does_apply in applies.items():
        if getattr(file, key) and not does_apply:
            raise TkdnnError(f"{file.path}: {key} has no meaning for the task {head.task}. Leave it out, or set task.")
    network = replace(model.network, preprocess=preprocess, head=head)
    return replace(model, network=network, preprocess=preprocess, head=head, defaults=file.defaults)


def locate(model: str) -> ModelFile:
    zoo = zoo_files()
    if model in zoo:
        return read_model_file(zoo[model])
    if "://" in model and not model.startswith("package://"):
        raise TkdnnError(f"{model}: a URL is no model. Download it, or pin it with its hash in a model file.")
    path = resolve_path(model)
    _refuse_foreign(path)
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


def _refuse_foreign(path: Path) -> None:
    """Files that people have at hand, and that cannot be used."""
    if reason := _REFUSED.get(path.suffix.lower()):
        raise TkdnnError(f"{path}: this is {reason}")
