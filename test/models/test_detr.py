"""DETR's loader, on a checkpoint of the real layout and a tiny size."""

import json
import struct

import cv2
import numpy as np
import onnx
import pytest

from support.boxes import assert_same_boxes
from support.cli import flags, tkdnn
from support.data import coco_images
from tkdnn_ros import Detections, Detector
from tkdnn_ros.backends.cpu import CpuRunner
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.detr import load_detr
from tkdnn_ros.models.head import IGNORED
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import ModelSpec
from tkdnn_ros.options import Options

DEPTH = 16
QUERIES = 5
PETS = ("cat", "dog")


def tensor_shapes(slots):
    shapes = {"model.query_position_embeddings.weight": (QUERIES, DEPTH)}

    def layer(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def conv(block, name, norm, *shape):
        prefix = f"model.backbone.conv_encoder.model.{block}"
        shapes[f"{prefix}{name}.weight"] = shape
        shapes.update(
            {f"{prefix}{norm}.{part}": shape[:1] for part in ("weight", "bias", "running_mean", "running_var")}
        )

    conv("", "conv1", "bn1", 4, 3, 7, 7)
    for stage in (1, 2, 3, 4):
        for number, size in ((1, 1), (2, 3), (3, 1)):
            conv(f"layer{stage}.0.", f"conv{number}", f"bn{number}", 4, 4, size, size)
        conv(f"layer{stage}.0.", "downsample.0", "downsample.1", 4, 4, 1, 1)
    layer("model.input_projection", DEPTH, 4, 1, 1)
    for side, attentions in {"encoder": ["self_attn"], "decoder": ["self_attn", "encoder_attn"]}.items():
        for name in ("fc1", "fc2", *(f"{kind}.{part}_proj" for kind in attentions for part in ("q", "k", "v", "out"))):
            layer(f"model.{side}.layers.0.{name}", DEPTH, DEPTH)
        for name in ("final", *attentions):
            layer(f"model.{side}.layers.0.{name}_layer_norm", DEPTH)
    layer("model.decoder.layernorm", DEPTH)
    layer("class_labels_classifier", slots + 1, DEPTH)
    layer("bbox_predictor.layers.0", 4, DEPTH)
    return shapes


def write_checkpoint(folder, slots=2, shapes=None):
    random = np.random.default_rng(0)
    table = {"__metadata__": {"format": "pt"}}
    content = b""
    for name, shape in (shapes or tensor_shapes(slots)).items():
        values = random.uniform(0.5 if name.endswith("var") else -1, 1, shape).astype("<f4").tobytes()
        table[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(content), len(content) + len(values)]}
        content += values
    header = json.dumps(table).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + content)
    return folder / "model.safetensors"


def load(path, labels=PETS, size=None):
    return load_detr(ModelSpec("tiny", {"weights": path}, "detr", labels, size))


@pytest.mark.parametrize("size", [(64, 96), (101, 33)])
def test_a_batch_equals_its_frames_at_any_size(tmp_path, size):
    network = load(write_checkpoint(tmp_path), size=size).network
    onnx.checker.check_model(network.make_graph(), full_check=True)
    runner = CpuRunner(network, Options(max_batch=3))
    frames = np.random.default_rng(1).normal(size=(3, 3, *size[::-1])).astype(np.float32)
    frames *= np.float32([0.1, 1, 10])[:, None, None, None]
    together = runner.run({"pixel_values": frames})["logits"]
    assert together.shape == (3, QUERIES, 3) and not np.allclose(together[0], together[2], atol=1e-3)
    for frame, expected in zip(frames, together, strict=True):
        np.testing.assert_allclose(runner.run({"pixel_values": frame[None]})["logits"][0], expected, atol=1e-4)


def test_the_80_coco_names_stand_at_their_category_numbers(data, tmp_path):
    model, _ = load_model({"model": "detr_r50", "weights": write_checkpoint(tmp_path, slots=91)})
    categories = json.loads((data / "coco" / "instances.json").read_text())["categories"]
    named = {slot: model.labels[index] for slot, index in enumerate(model.head.class_ids) if index != IGNORED}
    assert named == {category["id"]: category["name"] for category in categories}


def test_a_list_may_name_each_of_the_91_slots(tmp_path):
    model = load(write_checkpoint(tmp_path, slots=91), tuple(map(str, range(91))))
    assert model.head.class_ids == (*range(91), IGNORED)


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: path.write_bytes(b""), "no safetensors"),
        (lambda path: path.write_bytes(b"PK\x03\x04" * 100), "no safetensors"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: write_checkpoint(path.parent, shapes={"other": (1,)}), "not DETR"),
        (lambda path: write_checkpoint(path.parent, slots=3), "3 classes, but 2 names"),
        (lambda path: path.with_name("config.json").write_text('{"dilation": true}'), "dilation is True"),
    ],
)
def test_refuses_what_it_cannot_build(tmp_path, damage, phrase):
    path = write_checkpoint(tmp_path)
    damage(path)
    with pytest.raises(TkdnnError, match=phrase):
        load(path)


def test_refuses_a_size_whose_attention_would_not_fit(tmp_path):
    with pytest.raises(TkdnnError, match="too large"):
        load(write_checkpoint(tmp_path), size=(4096, 4096))


# The trained DETR from Hugging Face, against `transformers` and in FP16.


@pytest.fixture(scope="module")
def theirs():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers").DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()


def assert_agrees(detector, theirs, count):
    import torch
    from transformers import DetrImageProcessor

    processor = DetrImageProcessor(do_resize=False)
    size = detector.model.preprocess.width, detector.model.preprocess.height
    images = [cv2.imread(str(path)) for path in coco_images()[:count]]
    results = detector.detect(images)
    for image, found in zip(images, results, strict=True):
        inputs = processor(cv2.cvtColor(cv2.resize(image, size), cv2.COLOR_BGR2RGB), return_tensors="pt")
        with torch.no_grad():
            [result] = processor.post_process_object_detection(theirs(**inputs), 0.7, [image.shape[:2]])
        class_ids = np.array([detector.labels.index(theirs.config.id2label[int(slot)]) for slot in result["labels"]])
        xyxy = result["boxes"].numpy().clip(0, image.shape[1::-1] * 2)
        assert_same_boxes(found, Detections(xyxy, result["scores"].numpy(), class_ids, ()), pixels=0.1, score=0.001)
    assert sum(map(len, results)) > 3 * count


@pytest.mark.parametrize(("size", "count"), [(None, 8), ("500x333", 2)])
@pytest.mark.slow
def test_agrees_with_transformers(data, theirs, size, count):
    with Detector("detr_r50", backend="cpu", input_size=size, threshold=0.7, max_batch=2) as detector:
        assert_agrees(detector, theirs, count)


@pytest.mark.slow
def test_an_onnx_export_agrees_with_transformers(data, theirs, tmp_path):
    pytest.importorskip("onnxscript")
    import torch

    inputs = torch.rand(1, 3, 320, 416), torch.ones(1, 320, 416, dtype=torch.long)
    names = {"input_names": ["pixel_values", "pixel_mask"], "output_names": ["logits", "pred_boxes"]}
    torch.onnx.export(theirs, inputs, tmp_path / "detr.onnx", **names)
    options = {"weights": tmp_path / "detr.onnx", "input_size": "416x320", "model_dir": tmp_path}
    with Detector("detr_r50", backend="cpu", threshold=0.7, max_batch=2, **options) as detector:
        assert_agrees(detector, theirs, 2)


@pytest.mark.gpu
@pytest.mark.slow
def test_passes_verify_in_fp16(data, gpu_options):
    arguments = ("--precision=fp16", "--batch=1", "--images", data / "coco" / "images")
    result = tkdnn("verify", "detr_r50", *arguments, *flags(gpu_options))
    print(result.stdout)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
