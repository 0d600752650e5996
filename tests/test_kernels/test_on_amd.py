"""The bundled spaces against an MI300X, through Triton's compiler for gfx942."""

import runpy

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from autotune_kernels import conv2d, fused_moe, gemm

pytestmark = pytest.mark.standin  # The interpreter cannot compile.

# The constants of a launch on contiguous operands, with its strides of 1.
KERNELS = {
    "gemm": (
        gemm,
        gemm.gemm_kernel,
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


def shared_memory(kernel, constants, config, dtype):
    """With every address and size a multiple of 16, which lets the compiler pipeline the loads."""
    values = dict(config)
    options = {name: values.pop(name) for name in ("num_warps", "num_stages")}
    constants = constants | values
    types = dict.fromkeys(["a", "b", "c", "x", "w", "weight", "out"], f"*{dtype}") | {"order": "*i64", "ends": "*i32"}
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if name not in constants}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("hip", "gfx942", 64), options).metadata.shared


@pytest.mark.parametrize("name", KERNELS)
def test_the_largest_two_stage_tile_fits_in_64_kib_in_float32(name, monkeypatch):
    module, kernel, constants = KERNELS[name]
    assert all(config["num_stages"] > 2 for config in module.SPACE)  # NVIDIA is spared compiling them.
    with monkeypatch.context() as on_rocm:
        on_rocm.setattr(torch.version, "hip", "7.2")
        space = runpy.run_path(module.__file__, run_name="autotune_kernels.on_rocm")["SPACE"]
    weights = 2 if name == "moe" else 1
    largest = max(
        (config for config in space if config["num_stages"] == 2),
        key=lambda config: ((config["BLOCK_M"] + weights * config["BLOCK_N"]) * config["BLOCK_K"], config["num_warps"]),
    )
    assert 32 << 10 < shared_memory(kernel.fn, constants, largest, "fp32") <= 64 << 10
