import numpy as np
import pytest

from support import toy
from tkdnn_ros import Detector, TkdnnError


def test_a_variance_a_hair_under_zero_is_zero_and_a_really_negative_one_is_damage(tmp_path):
    def boxes(variance):
        # The toy's only layer gets a batch norm that changes nothing. Its first filter is dead.
        norm = np.concatenate([np.ones(8), np.zeros(8), [variance, *np.ones(7)]]).astype("<f4")
        cfg.with_suffix(".weights").write_bytes(plain[:52] + norm.tobytes() + plain[52:])
        with Detector(cfg, backend="cpu") as detector:
            return detector.detect([toy.picture(("red", 2, 3))])[0].xyxy.tolist()

    cfg = toy.write_model(tmp_path)
    cfg.write_text(toy.CFG.replace("filters=8", "filters=8\nbatch_normalize=1"))
    plain = cfg.with_suffix(".weights").read_bytes()
    assert boxes(-7e-44) == boxes(0) == [toy.box(2, 3)]
    with pytest.raises(TkdnnError, match="negative variance"):
        boxes(-0.01)
