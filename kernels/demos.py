"""The GEMMs that `autotune demo` tunes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from autotune import Report
from autotune.cli.demo import Demo


@contextlib.contextmanager
def on_cpu(size: int = 512) -> Iterator[Demo]:
    from .cpu_gemm import cpu_gemm, require_compiler

    require_compiler()
    a, b, c = (torch.randn(size, size) for _ in range(3))

    def run() -> Report:
        cpu_gemm(size, size, size)(a, b, c)
        return cpu_gemm.report  # type: ignore[no-any-return]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield Demo(
            title=f"No GPU here, so this is cpu_gemm: a float32 GEMM in C, {size}x{size}x{size}, on one thread.",
            device="cpu",
            flops=2 * size**3,
            run=run,
            pinned_to=lambda config: functools.partial(cpu_gemm.fn(size, size, size, **config), a, b, c),
            peer_name="torch.mm, 1 thread",
            peer=lambda: torch.mm(a, b, out=c),
        )
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def on_gpu(size: int = 4096, device: str = "cuda") -> Iterator[Demo]:
    from .gemm import gemm, gemm_kernel, launch_arguments

    a, b, c = (torch.randn(size, size, dtype=torch.float16, device=device) for _ in range(3))
    grid, arguments = launch_arguments(a, b, c)
    where = torch.cuda.get_device_name(a.device) if a.is_cuda else "the CPU"

    def run() -> Report:
        gemm(a, b, c)
        return gemm_kernel.report  # type: ignore[no-any-return]

    yield Demo(
        title=f"A float16 GEMM in Triton, {size}x{size}x{size}, on {where}.",
        device=device,
        flops=2 * size**3,
        run=run,
        pinned_to=lambda config: functools.partial(gemm_kernel.fn[grid], *arguments, **config),
        peer_name="torch.mm",
        peer=lambda: torch.mm(a, b, out=c),
    )
