"""A float32 GEMM in C, built once for each config: real tuning on a machine with no GPU."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from autotune import Space, autotune
from autotune.batch import Column, Op

from .operands import require_matrices

SOURCE = Path(__file__).with_name("cpu_gemm.c").read_text()
_CC = shlex.split(os.environ.get("CC") or "cc")
# Resolved, so that the cache notices another compiler.
COMPILER = [os.path.realpath(shutil.which(_CC[0]) or _CC[0]), *_CC[1:]]
_NATIVE = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"

# The tile's sums, one row of B and one element of A have to fit in 32 vector registers.
SPACE = Space(MR=[4, 6, 8, 12], NV=[1, 2, 3, 4], KC=[256, 512], NC=[256]).where(lambda MR, NV: MR * NV + NV + 1 <= 32)


def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


@autotune(SPACE, factory=True, reference=reference)
def cpu_gemm(M: int, N: int, K: int, *, MR: int, NV: int, KC: int, NC: int) -> Callable[..., torch.Tensor]:
    """`cpu_gemm(M, N, K)(a, b, c)` puts `a @ b` in `c`, and returns it. All are contiguous float32 CPU tensors."""
    native = _build(MR=MR, NV=NV, KC=KC, NC=NC)

    def gemm(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None = None) -> torch.Tensor:
        c = require_matrices(a, b, c, [torch.float32])
        if (*a.shape, b.shape[1]) != (M, K, N):
            raise ValueError(f"this is cpu_gemm({M}, {N}, {K}); got shapes {tuple(a.shape)} and {tuple(b.shape)}")
        if not (a.is_cpu and a.is_contiguous() and b.is_contiguous() and c.is_contiguous()):
            raise ValueError("cpu_gemm takes contiguous CPU tensors")
        if native(a.data_ptr(), b.data_ptr(), c.data_ptr(), M, N, K):
            raise MemoryError("cpu_gemm could not allocate its panel")
        return c

    return gemm


def _full_signature(signature: Mapping[str, Any]) -> dict[str, Any]:
    """The signature of the call `(a, b, c)`, which the op tunes. Its winner serves a call with no `c`, or keywords."""
    M, N, K = (signature[name] for name in "MNK")
    full = {path: fact for path, fact in signature.items() if not path.endswith((".dtype", ".shape"))}
    for position, shape in enumerate([[M, K], [K, N], [M, N]]):
        full |= {f"arg{position}.dtype": "float32", f"arg{position}.shape": shape}
    return full


cpu_gemm.fn.__full_signature__ = _full_signature


def require_compiler() -> None:
    if not shutil.which(COMPILER[0]):
        raise FileNotFoundError(
            f"no C compiler was found ({_CC[0]}). Install one, as with `apt install build-essential` or "
            "`dnf install gcc`, or name it in CC."
        )


def _build(**config: int) -> Any:
    """The loader is the memo: unlike one in Python, it lasts in an isolated worker that is sent this code anew."""
    flags = ["-O2", _NATIVE, "-ffp-contract=fast", "-shared", "-fPIC", *(f"-D{k}={v}" for k, v in config.items())]
    name = f"cpu_gemm-{hashlib.sha256(repr((_CC, flags, SOURCE)).encode()).hexdigest()[:16]}.so"
    try:
        library = ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        library = _compile(name, flags)
    library.gemm.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 3
    return library.gemm


def _compile(name: str, flags: list[str]) -> ctypes.CDLL:
    require_compiler()
    with tempfile.TemporaryDirectory(prefix="cpu_gemm-") as folder:
        path = os.path.join(folder, name)
        command = [*_CC, *flags, f"-Wl,-soname,{name}", "-x", "c", "-", "-o", path]
        done = subprocess.run(command, input=SOURCE, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{_CC[0]} failed:\n{done.stderr}")
        return ctypes.CDLL(path)


class CpuGemm(Op):
    name = "cpu_gemm"
    columns = ("M", "N", "K", Column("dtype", default="float32", choices=("float32",)))
    order = ("N", "M", "K")
    kernels = (cpu_gemm,)
    devices = ("cpu",)

    def run(self, shape: Any, device: str) -> None:
        require_compiler()
        M, N, K = shape.M, shape.N, shape.K
        cpu_gemm(M, N, K)(torch.randn(M, K), torch.randn(K, N), torch.empty(M, N))

    def flops(self, shape: Any, launch: Any) -> Any:
        return 2 * shape.M * shape.N * shape.K

    def bytes(self, shape: Any, launch: Any) -> Any:
        return 4 * (shape.M * shape.K + shape.K * shape.N + shape.M * shape.N)
