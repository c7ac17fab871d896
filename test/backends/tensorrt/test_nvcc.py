import re
import subprocess

import pytest

from tkdnn_ros.backends.tensorrt import kernels

pytestmark = pytest.mark.skipif(kernels.find_nvcc() is None, reason="needs nvcc")

STRUCTS = ["Tap", "FrameParams", "SelectionParams", "View", "Level", "Head", "Counts", "StageClock", "Result"]
STRUCTS += ["Task", "Kept", "Sampling", "OutputBuffer", "CropAxis", "CropParams", "Mark", "Annotation"]


@pytest.mark.parametrize("architecture", ["sm_87", "sm_90", "sm_110"])
@pytest.mark.parametrize("source", sorted(kernels.KERNELS.glob("*.cu")), ids=lambda path: path.name)
def test_each_kernel_compiles_without_warnings(source, architecture):
    if architecture not in subprocess.check_output([kernels.find_nvcc(), "--list-gpu-code"], text=True).split():
        pytest.skip(f"this nvcc is too old for {architecture}")
    code = kernels.compile_kernel(source, architecture, ["-Werror", "all-warnings"])
    assert code.startswith(b"\x7fELF")
    names = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(\w+\)\s+)?(\w+)\(', source.read_text())
    assert names and all(name.encode() in code for name in names)


def test_numpy_lays_the_structs_out_as_nvcc_does(tmp_path):
    lines = ["#include <stddef.h>", '#include "structs.cuh"']
    for name in STRUCTS:
        dtype = getattr(kernels, "".join("_" + c if c.isupper() else c for c in name)[1:].upper())
        lines.append(f"static_assert(sizeof({name}) == {dtype.itemsize});")
        lines += [f"static_assert(offsetof({name}, {field}) == {at});" for field, (_, at) in dtype.fields.items()]
    (tmp_path / "layout.cu").write_text("\n".join(lines))
    assert kernels.compile_kernel(tmp_path / "layout.cu", "sm_87", ["-I", str(kernels.KERNELS)])


def test_a_shipped_cubin_is_used_and_a_cut_off_one_is_not(tmp_path):
    own, shipped = tmp_path / "own", tmp_path / "shipped"
    code = kernels.cubin("preprocess", "sm_87", 13, [shipped])
    assert kernels.cubin("preprocess", "sm_87", 13, [own, shipped]) == code
    assert not own.exists()

    (path,) = shipped.iterdir()
    path.write_bytes(code[:1000])
    assert len(kernels.cubin("preprocess", "sm_87", 13, [own, shipped])) == len(code)
    assert (own / path.name).exists()


def test_a_cubin_made_under_cuda_13_is_not_given_to_a_driver_for_12(tmp_path):
    for major in (13, 12, 13):
        kernels.cubin("maps", "sm_87", major, [tmp_path])
    assert sorted(path.name.split("-")[2] for path in tmp_path.iterdir()) == ["cuda12", "cuda13"]
