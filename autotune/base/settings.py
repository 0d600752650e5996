"""The settings that come from environment variables. Each is read when it is needed, not at import."""

import contextlib
import math
import os
from pathlib import Path

CACHE_DIR = "AUTOTUNE_CACHE_DIR"
CONFIGS = "AUTOTUNE_CONFIGS"
MODE = "AUTOTUNE_MODE"
ISOLATE = "AUTOTUNE_ISOLATE"
EXACT = "AUTOTUNE_EXACT"
BINARIES = "AUTOTUNE_BINARIES"
RECORD = "AUTOTUNE_RECORD"
RECORD_MIB = "AUTOTUNE_RECORD_MIB"

_YES, _NO = ("1", "true", "on", "yes", "y"), ("", "0", "false", "off", "no", "n")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def cache_dir() -> Path:
    if chosen := os.environ.get(CACHE_DIR):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    import platformdirs

    return platformdirs.user_cache_path("autotune")


def tuned_files() -> list[Path]:
    names = (name.strip() for name in os.environ.get(CONFIGS, "").split(os.pathsep))
    return [Path(os.path.abspath(os.path.expanduser(name))) for name in dict.fromkeys(names) if name]


def recording() -> Path | None:
    return _folder(RECORD)


def binaries() -> Path | None:
    return _folder(BINARIES)


def _folder(variable: str) -> Path | None:
    chosen = os.environ.get(variable, "").strip()
    return Path(os.path.abspath(os.path.expanduser(chosen))) if chosen else None


def recording_limit() -> int:
    """In bytes."""
    if not (mib := os.environ.get(RECORD_MIB, "").strip() or "2048").isdecimal():
        raise ValueError(f"{RECORD_MIB} is a whole number of MiB; got {mib!r}")
    return int(mib) << 20


def mode() -> str:
    return os.environ.get(MODE, "").strip().lower() or "tune"


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in (*_YES, *_NO):
        raise ValueError(f"{variable} is 1 or 0; got {value!r}")
    return value in _YES


def log_level() -> str | None:
    printing = os.environ.get("TRITON_PRINT_AUTOTUNING", "").lower() in _YES
    return os.environ.get("AUTOTUNE_LOG", "").strip().upper() or ("INFO" if printing else None)


def compile_threads() -> int:
    """The cores that this process may use, and no more than its share of the machine among local ranks."""
    machine = int(min(os.cpu_count() or 1, _container_cores()))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = next((int(value) for name in _LOCAL_RANKS if (value := os.environ.get(name, "")).isdecimal()), 1)
    return max(1, min(allowed, machine // max(ranks, 1)))


def share_before_this_rank() -> float:
    """The fraction of this machine's ranks that come before this one."""
    rank, ranks = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    return int(rank) / max(int(ranks), 1) if rank.isdecimal() and ranks.isdecimal() else 0.0


def _container_cores() -> float:
    with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return math.inf
