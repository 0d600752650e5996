"""`inspect`, which returns a compiled kernel's IR and its use of registers and shared memory."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

_DOT = re.compile(r"\btt\.dot(_scaled)?\b")
_TENSOR_CORES = re.compile(r"\b(w?mma\.|wgmma\.|tcgen05\.mma|v_s?mfma|v_wmma)")


def inspect(
    kernel: Any, stage: str | None = None, *, print_ir: bool = False, validate: bool = False, config: Any = None
) -> dict[str, Any]:
    """Describe a compiled Triton or TileLang kernel, or the latest winner of a tuned one.

    The result has `name`, `ir` (each stage's text, or only that of `stage`), `registers` and `spills` (for each
    thread) and `shared_memory` (bytes); what is not known is None. `validate` adds a list of `problems`.
    With `config`, a tuned kernel compiles that config for its latest call, even if the result cannot fit the device.
    """
    compiled = _compiled(kernel if config is None else _built(kernel, config))
    facts = _from_triton(compiled) if hasattr(compiled, "asm") else _from_tilelang(compiled)
    stages = facts["ir"]
    if stage is not None and stage not in stages:
        raise ValueError(f"{facts['name']} has no stage {stage!r}; it has {', '.join(stages)}")
    if validate:
        facts["problems"] = list(_problems(facts))
    if stage is not None:
        facts["ir"] = {stage: stages[stage]}
    if print_ir:
        for name, text in facts["ir"].items():
            print(f"// ---- {facts['name']}: {name} ----\n{text}")
    return facts


def _built(kernel: Any, config: Any) -> Any:
    layer = kernel
    while layer is not None:
        # A kernel that was taken over as it ran keeps its tuner in an attribute.
        if build := getattr(getattr(layer, "_autotune", layer), "_build_for_latest_call", None):
            return build(config)
        layer = getattr(layer, "fn", None)
    raise ValueError(f"config is for a tuned kernel, and {kernel!r:.80} is not one")


def _compiled(kernel: Any) -> Any:
    """The compiled kernel inside wrappers. A tuned kernel keeps it in `kernel`, and heuristics wrap theirs in `fn`."""
    layer = kernel
    while layer is not None:
        if hasattr(layer, "asm") or hasattr(layer, "prim_func"):
            return layer
        if hasattr(layer, "device_caches") and not hasattr(kernel, "best_config"):
            binaries = [binary for cache, *_ in layer.device_caches.values() for binary in cache.values()]
            if len(binaries) == 1:
                return binaries[0]
        wrapped = None if hasattr(layer, "best_config") else getattr(layer, "fn", None)
        layer = getattr(layer, "kernel", None) or wrapped
    raise ValueError(
        f"{kernel!r:.80} has no one compiled kernel to inspect. Pass what a launch or warmup() returned, or a tuned "
        "kernel that has been called. Triton's interpreter compiles nothing."
    )


def _from_triton(kernel: Any) -> dict[str, Any]:
    from triton.runtime.errors import OutOfResources

    with contextlib.suppress(OutOfResources, RuntimeError):  # Too large for the device, or there is no device.
        kernel._init_handles()
    return {
        "name": kernel.name,
        "ir": {name: text for name, text in kernel.asm.items() if isinstance(text, str)},
        "registers": getattr(kernel, "n_regs", None),
        "spills": getattr(kernel, "n_spills", None),
        "shared_memory": kernel.metadata.shared,
    }


def _from_tilelang(kernel: Any) -> dict[str, Any]:
    name = str(kernel.prim_func.attrs["global_symbol"])
    stages = {"tir": kernel.prim_func.script(), "source": kernel.get_kernel_source()}
    return {"name": name, "ir": stages, "registers": None, "spills": None, "shared_memory": None}


def _problems(facts: Mapping[str, Any]) -> Iterator[str]:
    if facts["spills"]:
        yield f"spills {facts['spills']} registers a thread to local memory; try smaller blocks or more warps"
    if facts["shared_memory"] and (limit := _shared_memory_limit()) and facts["shared_memory"] > limit:
        yield f"needs {facts['shared_memory']} bytes of shared memory, and the device has {limit}"
    assembly = facts["ir"].get("ptx") or facts["ir"].get("amdgcn")
    if assembly and _DOT.search(facts["ir"].get("ttir", "")) and not _TENSOR_CORES.search(assembly):
        yield "tl.dot uses no tensor cores; check its dtypes, input_precision and block sizes"


def _shared_memory_limit() -> int | None:
    from triton.runtime import driver

    try:
        active = driver.active
    except RuntimeError:  # The kernel was compiled for a device that is not here.
        return None
    return int(active.utils.get_device_properties(active.get_current_device())["max_shared_mem"])
