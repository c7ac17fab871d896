import json

import pytest

from support import deep_toy
from support.calibrations import write_scales
from tkdnn_ros import Detector, TkdnnError


def test_a_calibration_notices_another_preprocess_unless_it_is_of_version_1(tmp_path):
    def load(preprocess):
        text = f"version: 1\nfiles: {{cfg: {cfg.name}}}\npreprocess: {{{preprocess}}}"
        (tmp_path / "model.yaml").write_text(text)
        return Detector(tmp_path / "model.yaml", backend="cpu", precision="int8", calibration=path).identity[
            "precision"
        ]

    cfg = deep_toy.write_model(tmp_path)
    path = write_scales({"model": cfg}, deep_toy.pictures(2), tmp_path / "int8.json")
    assert load("scale: 0.00392157, mean: [0, 0, 0], pad: 7") == "int8"  # the same input, written in another way
    for change, named in (
        ("scale: 1", "scale was"),
        ("channels: bgr", "was rgb and is bgr"),
        ("mean: 0.5", "mean was"),
    ):
        with pytest.raises(TkdnnError, match=named):
            load(change)
    content = json.loads(path.read_text())
    del content["preprocess"]
    path.write_text(json.dumps({**content, "version": 1}))
    assert load("scale: 1") == "int8"
