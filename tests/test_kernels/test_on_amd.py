"""The bundled spaces against an MI300X, through Triton's compiler for gfx942."""

import re
import runpy

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from autotune_kernels import conv2d, fused_moe, gemm, scaled_gemm

pytestmark = pytest.mark.standin  # The interpreter cannot compile.

# The constants of a launch on contiguous operands, with its strides of 1.
KERNELS = {
    "gemm": (
        gemm,
        gemm.gemm_kernel,
        {"stride_ak": 1, "stride_bn": 1, "stride_cn": 1, "A_ROW_MAJOR": True, "B_ROW_MAJOR": True, "WIDE": False},
    ),
    "batched gemm": (
        gemm,
        gemm.batched_gemm_kernel,
        {"stride_ak": 1, "stride_bn": 1, "stride_cn": 1, "A_ROW_MAJOR": True, "B_ROW_MAJOR": True, "WIDE": False},
    ),
    "conv2d": (
        conv2d,
        conv2d.conv2d_kernel,
        {"x_c": 1, "w_c": 1, "out_f": 1, "CHANNELS_LAST": True, "TAPS": (3, 3)}
        | dict.fromkeys(["STRIDE", "PADDING", "DILATION"], (1, 1)),
    ),
    "moe": (
        fused_moe,
        fused_moe.grouped_gemm_kernel,
        {"scale": None, "EXPERTS": 8, "TOP_K": 2, "PADDED_EXPERTS": 8},
    ),
}


def compiled(kernel, constants, config, dtype, **pointers):
    """With every address and size a multiple of 16, which lets the compiler pipeline the loads."""
    values = dict(config)
    options = {name: values.pop(name) for name in ("num_warps", "num_stages")}
    constants = constants | values
    types = dict.fromkeys(["a", "b", "c", "x", "w", "weight", "out"], f"*{dtype}") | {"order": "*i64", "ends": "*i32"}
    types |= pointers
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if name not in constants}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("hip", "gfx942", 64), options)


def space_on_rocm(module, monkeypatch):
    with monkeypatch.context() as on_rocm:
        on_rocm.setattr(torch.version, "hip", "7.2")
        return runpy.run_path(module.__file__, run_name="autotune_kernels.on_rocm")["SPACE"]


@pytest.mark.parametrize("name", KERNELS)
def test_the_largest_two_stage_tile_fits_in_64_kib_in_float32(name, monkeypatch):
    module, kernel, constants = KERNELS[name]
    assert all(config["num_stages"] > 2 for config in module.SPACE)  # NVIDIA is spared compiling them.
    space = space_on_rocm(module, monkeypatch)
    weights = 2 if name == "moe" else 1
    largest = max(
        (config for config in space if config["num_stages"] == 2),
        key=lambda config: ((config["BLOCK_M"] + weights * config["BLOCK_N"]) * config["BLOCK_K"], config["num_warps"]),
    )
    assert 32 << 10 < compiled(kernel.fn, constants, largest, "fp32").metadata.shared <= 64 << 10


# fp8e4b8 is float8_e4m3fnuz. Triton widens float8_e4m3fn to float16 here, which is slow to compile for a large tile.
@pytest.mark.parametrize(
    ("dtype", "operands", "pick"), [("i8", "_i8", max), ("fp8e4b8", "_fp8_fp8", max), ("fp8e4nv", "_f16", min)]
)
def test_the_scaled_gemm_uses_matrix_cores_and_fits_in_64_kib(dtype, operands, pick, monkeypatch):
    constants = dict.fromkeys(["stride_ak", "stride_bk", "stride_cn"], 1)
    constants |= {"A_ROW_MAJOR": True, "B_ROW_MAJOR": False, "WIDE": False}
    config = pick(
        (config for config in space_on_rocm(scaled_gemm, monkeypatch) if config["num_stages"] == 2),
        key=lambda config: (config["BLOCK_M"] + config["BLOCK_N"]) * config["BLOCK_K"],
    )
    pointers = {"a_scale": "*fp32", "b_scale": "*fp32", "c": "*bf16"}
    binary = compiled(scaled_gemm.scaled_gemm_kernel.fn, constants, config, dtype, **pointers)
    assert binary.metadata.shared <= 64 << 10
    assert re.search(rf"v_mfma_\w+{operands} ", binary.asm["amdgcn"])
