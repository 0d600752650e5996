"""What a config will need of the device, learnt from its TTGIR, before LLVM and the assembler have run."""

import math
import re
import tempfile
from dataclasses import dataclass
from typing import Any

from triton._C import libtriton
from triton._C.libtriton import ir, passes
from triton.runtime.errors import OutOfResources

from autotune.backends.triton.fast_launch import VERSION

_MOST_THREADS = 1024
_PADDING = 1.25
_TENSOR = r"tensor<((?:\d+x)+)[a-z]+(\d+)(?:, [^<>]*)?>"
_DOT_RESULT = re.compile(rf"\b(?:tt\.dot|tt\.dot_scaled|ttng\.warp_group_dot) .*-> ({_TENSOR})")
_BUFFER = re.compile(r"\bttg\.local_alloc .*-> !ttg\.memdesc<((?:\d+x)+)[a-z]+(\d+)")
_ANY_TENSOR = re.compile(r"tensor<((?:\d+x)+)[a-z]+(\d+)")
_LOOP_RESULTS = re.compile(r"\bscf\.for .*\) -> \((.*)\)")


@dataclass(frozen=True)
class Needs:
    shared_bytes: int
    tensor_memory: int  # Columns, on Blackwell.
    threads: int
    accumulators: int  # The registers that each thread keeps results of dots in, throughout one loop.

    def shortage(self, target: Any, shared_limit: int) -> OutOfResources | None:
        """The error that Triton raises on loading such a binary, if it does."""
        limits = (
            (self.shared_bytes, shared_limit, "shared memory"),
            (self.tensor_memory, 576 if target.arch == 107 else 512, "tensor memory"),
            (self.threads, _MOST_THREADS, "threads"),
        )
        return next((OutOfResources(*each) for each in limits if each[0] > each[1]), None)

    def spill(self, target: Any) -> str | None:
        """Why the binary is certain to spill in its loop, or None."""
        if self.accumulators < (limit := registers_per_thread(target, self.threads)):
            return None
        return f"it would spill: its accumulators alone take {self.accumulators} registers a thread, of {limit}"


def registers_per_thread(target: Any, threads: int) -> int:
    """The most that a thread can have, in a block of this many."""
    if target.backend == "cuda":
        return min(255, 65536 // threads)
    if target.arch.startswith("gfx9"):  # A CDNA unit has four SIMDs, and the waves on one share its 512.
        return 512 // math.ceil(threads / (4 * 64))
    return 1024 if target.arch.startswith("gfx125") else 256


def most_needs(ttgir: str, target: Any, options: Any) -> Needs | None:
    """A generous estimate from the text alone: all buffers at once, and the largest tensor as scratch."""
    if "ttng.tmem_alloc" in ttgir or "ttg.warp_specialize" in ttgir:
        return None
    buffers = sum(_bits(*found) for found in _BUFFER.findall(ttgir))
    scratch = max((_bits(*found) for found in set(_ANY_TENSOR.findall(ttgir))), default=0)
    threads = options.num_warps * target.warp_size
    return Needs(int(_PADDING * (buffers + scratch) / 8), 0, threads, accumulators(ttgir, threads * options.num_ctas))


def needs_of(module: Any, ttgir: str, target: Any, options: Any) -> Needs:
    """Run the first passes of `make_llir`, up to the allocation of memory, on a copy of the module."""
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:  # Triton parses only files.
        file.write(module.str_nodebug())
        file.flush()
        copy = ir.parse_mlir_module(file.name, module.context)
    manager = ir.pass_manager(module.context)
    (_add_nvidias_passes if target.backend == "cuda" else _add_amds_passes)(manager, target, options)
    manager.run(copy, "allocate")
    threads = (copy.get_int_attr("ttg.total-num-warps") or options.num_warps) * target.warp_size
    shared, tensor_memory = (copy.get_int_attr(name) or 0 for name in ("ttg.shared", "ttg.tensor_memory_size"))
    return Needs(shared, tensor_memory, threads, accumulators(ttgir, threads * options.num_ctas))


def needs_of_binary(kernel: Any, *, with_accumulators: bool = True) -> Needs:
    metadata = kernel.metadata
    threads = metadata.num_warps * metadata.target.warp_size
    held = accumulators(kernel.asm.get("ttgir", ""), threads * metadata.num_ctas) if with_accumulators else 0
    return Needs(metadata.shared, getattr(metadata, "tmem_size", None) or 0, threads, held)


def accumulators(ttgir: str, threads: int) -> int:
    """The most registers of a thread that one loop carries in tensors of the type of a dot's result."""
    if "ttg.warp_specialize" in ttgir:  # Its partitions trade registers.
        return 0
    results = {tensor for tensor, _, _ in _DOT_RESULT.findall(ttgir)}

    def bits(carried: str) -> int:
        tensors = (found for found in re.finditer(_TENSOR, carried) if found[0] in results)
        return sum(_bits(*found.groups()) for found in tensors)

    return max(map(bits, _LOOP_RESULTS.findall(ttgir)), default=0) // (32 * threads)


def _bits(shape: str, width: str) -> int:
    return math.prod(map(int, shape[:-1].split("x"))) * max(int(width), 8)


def _add_nvidias_passes(manager: Any, target: Any, options: Any) -> None:
    from triton.backends.nvidia.compiler import get_ptx_version_from_options  # A ROCm build may lack it.

    nvidia, capability = libtriton.nvidia.passes, int(options.arch.removeprefix("sm"))
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager, *[False] * (VERSION >= (3, 8)))
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    nvidia.ttgpuir.add_allocate_shared_memory_nv(
        manager, capability, get_ptx_version_from_options(options, target.arch)
    )
    nvidia.ttnvgpuir.add_allocate_tensor_memory(manager)


def _add_amds_passes(manager: Any, target: Any, options: Any) -> None:
    amd = libtriton.amd.passes.ttgpuir
    amd.add_update_async_wait_count(manager, options.arch)
    if VERSION == (3, 6):
        amd.add_optimize_lds_usage(manager, options.arch, 0)
    else:
        amd.add_warp_pipeline_conversion(manager, options.arch)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    passes.convert.add_index_to_llvmir(manager)
    amd.add_allocate_shared_memory(manager, *[options.arch] * (VERSION >= (3, 8)))
