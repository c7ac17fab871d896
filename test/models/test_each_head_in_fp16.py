"""`tkdnn verify` on one model of each head type that has no trained weights at hand."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cli import flags, tkdnn_process
from support.exported import write_centernet_export, write_ssd_export


def conv(filters, stride=1, activation="mish"):
    shape = f"filters={filters}\nsize=3\nstride={stride}\npad=1\n"
    return f"[convolutional]\nbatch_normalize={int(activation == 'mish')}\n{shape}activation={activation}\n"


BODY = "width=128\nheight=128\nchannels=3\n" + conv(16, 2) + conv(32, 2) + conv(32, 2)
DARKNET = {
    "region": f"[net]\n{BODY}[reorg]\nstride=2\n{conv(64)}{conv(16, activation='linear')}"
    "[region]\nanchors=1.5,2, 3,2.5\nclasses=3\nnum=2\nsoftmax=1\n",
    "new_coords": f"[net]\nletter_box=1\n{BODY}[avgpool]\n{conv(32, activation='logistic')}[scale_channels]\nfrom=-3\n"
    f"{conv(64, 2, 'swish')}{conv(16, activation='logistic')}"
    "[yolo]\nmask=0,1\nanchors=24,32, 48,40\nclasses=3\nnum=2\nscale_x_y=2.0\nnew_coords=1\nnms_kind=diounms\n",
}


def models(folder):
    """The arguments that name each model."""
    labels = folder / "three.names"
    labels.write_text("one\ntwo\nthree\n")
    for name, text in DARKNET.items():
        (folder / f"{name}.cfg").write_text(text)
    exports = {
        "mobilenetv2ssd": [write_ssd_export(folder / "ssd", classes=3)],
        "dla34_cnet": [write_centernet_export(folder / "dla", "dla34", classes=3), "--input-size=160x96"],
    }
    return {
        **{name: [folder / f"{name}.cfg", "--random-weights"] for name in DARKNET},
        **{name: [name, "--labels", labels, "--weights", *more] for name, more in exports.items()},
    }


def assert_all_pass(folder, options, workers):
    def verify(arguments):
        result = tkdnn_process("verify", *arguments, "--batch=1", "--json", "--model-dir", folder, *flags(options))
        print(result.stdout or result.stderr, flush=True)
        return result

    arguments = models(folder)
    with ThreadPoolExecutor(workers) as pool:  # engines build side by side
        results = dict(zip(arguments, pool.map(verify, arguments.values()), strict=True))
    for name, result in results.items():
        assert result.returncode == 0, name
        (cell,) = json.loads(result.stdout)["cells"]
        assert cell["status"] == "pass" and cell["boxes"]["expected"] > 0, name


@pytest.mark.slow
def test_each_head_type_passes_on_the_cpu(tmp_path):
    assert_all_pass(tmp_path, {"backend": "cpu", "precision": "fp32"}, workers=1)


@pytest.mark.gpu
def test_each_head_type_passes_in_fp16(tmp_path, gpu_options):
    assert_all_pass(tmp_path, {**gpu_options, "precision": "fp16"}, workers=4)
