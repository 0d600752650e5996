"""The results of `fused_moe` in the layout of vLLM's config files: one file for each layer, keyed by batch size."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autotune.base import log
from autotune.base.errors import BadInput
from autotune.core.entry import Entry, Key, Record
from autotune.store.tuned_files import updating
from autotune.store.tuned_files.export import warn_unchecked
from autotune.store.tuned_files.rows import place_of

Configs = dict[str, dict[str, int]]
_Trials = dict[str, list[tuple[Key, Record]]]  # By batch size: the chosen config's trial in each GEMM.

# vLLM has one name for every H200, and names these AMD cards by a PCI id that several models may share.
_RENAMED = {
    r"\bH200\b": "NVIDIA_H200",
    r"\bMI300X VF$": "AMD_Instinct_MI300X",
    r"\bMI325X VF$": "AMD_Instinct_MI325X",
    r"\bRX 7900( XTX| XT| GRE|M)$": "AMD_Radeon_RX7900XTX",
    r"\bRX 9070( XT| GRE)?$": "AMD_Radeon_RX9070XT",
    r"\bAI PRO R9700$": "AMD_Radeon_R9700",
    r"\b890M\b": "AMD_Radeon_890M",
    r"\b8060S\b": "AMD_Radeon_8060S",
}


class _Layer(NamedTuple):
    file_name: str
    hidden: int
    top_k: int
    dtype: str


def is_gate(launch: Key) -> bool:
    """Whether a launch is the first of the two grouped GEMMs."""
    return "scale.dtype" not in launch.signature


def export(out: Path, entries: Iterable[Entry], append: bool) -> list[Path]:
    """Write vLLM's config files, and return their paths. `out` is a file or a folder. `entries` come oldest first."""
    if out.suffix.lower() in (".csv", ".tsv"):
        raise BadInput(f"vLLM's files are JSON; name a .json file or a folder, not {out}")
    files = _files(entries)
    if not files:
        raise BadInput("the cache has no results for fused_moe; tune some with `autotune run fused_moe`")
    if out.suffix.lower() != ".json":
        paths = {out / name: trials for name, trials in files.items()}
    elif out.name in files or (len(files) == 1 and not out.name.startswith("E=")):
        paths = {out: files.get(out.name) or next(iter(files.values()))}
    else:
        raise BadInput(f"vLLM takes a file for each layer. Name a folder, or one of these: {' '.join(files)}")
    for path, trials in paths.items():
        configs = {tokens: _config(both[0][1]) for tokens, both in trials.items()}
        updating.require_writable(path)
        with updating.locked(path):
            present = _read(path)  # This refuses a file that is not one of vLLM's.
            merged = present | configs if append else configs
            order = sorted(merged, key=lambda name: int(name) if name.isdecimal() else -1)
            updating.replace(path, json.dumps({name: merged[name] for name in order}, indent=4).encode() + b"\n")
    warn_unchecked(trial for trials in paths.values() for both in trials.values() for trial in both)
    return list(paths)


def _files(entries: Iterable[Entry]) -> dict[str, _Trials]:
    layers: dict[_Layer, _Trials] = {}
    for layer, tokens, gate, down in _pairs(entries):
        if both := _best_for_both(gate, down):
            layers[layer] = layers.pop(layer, {}) | {str(tokens): both}
        else:
            log.warn(f"{layer.file_name}: no config passed in both GEMMs at {tokens} tokens, which is left out")
    newest = {layer.file_name: layer for layer in layers}
    for layer in layers.keys() - newest.values():
        log.warn(f"{layer} is left out: vLLM has one name for it and for {newest[layer.file_name]}, which is newer")
    return {name: layers[layer] for name, layer in newest.items()}


def _pairs(entries: Iterable[Entry]) -> Iterator[tuple[_Layer, int, Entry, Entry]]:
    halves: dict[tuple[Any, ...], dict[bool, Entry]] = {}
    for entry in entries:
        key, sizes = entry.key, entry.key.signature
        if key.kernel != "grouped_gemm_kernel" or not {"tokens", "N", "K", "EXPERTS", "TOP_K"} <= sizes.keys():
            continue
        inner, hidden = (sizes["N"], sizes["K"]) if is_gate(key) else (sizes["K"], sizes["N"])
        device, dtype = _device_name(place_of(key)["device"]), sizes["x.dtype"]
        name = f"E={sizes['EXPERTS']},N={inner},device_name={device}{',dtype=float32' * (dtype == 'float32')}.json"
        layer = _Layer(name, hidden, sizes["TOP_K"], dtype)
        pair = halves.setdefault((layer, sizes["tokens"], key.code, key.device, key.compiler), {})
        pair[is_gate(key)] = entry
        if len(pair) == 2:
            yield layer, sizes["tokens"], pair[True], pair[False]


def _device_name(model: str) -> str:
    """The name that vLLM's files have for the GPU that torch calls `model`."""
    renamed = (name for pattern, name in _RENAMED.items() if re.search(pattern, model))
    return next(renamed, re.sub(r"[\s/]+", "_", model))


def _best_for_both(gate: Entry, down: Entry) -> list[tuple[Key, Record]]:
    """The trials of the config with the lowest total time in both GEMMs, since vLLM launches both with one config."""
    second = {record.id: record for record in down.records if record.status == "ok"}
    both = [record for record in gate.records if record.status == "ok" and record.id in second]
    if not both:
        return []
    best = min(both, key=lambda record: (record.us or 0) + (second[record.id].us or 0))
    return [(gate.key, best), (down.key, second[best.id])]


def _config(record: Record) -> dict[str, int]:
    best = record.config
    tile = {f"BLOCK_SIZE_{axis}": best[f"BLOCK_{axis}"] for axis in "MNK"}
    # Our kernel goes along each row of tiles, which is a group size of 1.
    return {**tile, "GROUP_SIZE_M": 1, "num_warps": best["num_warps"], "num_stages": best["num_stages"]}


def _read(path: Path) -> Configs:
    try:
        present = json.loads(updating.present_bytes(path) or b"{}")
    except (ValueError, RecursionError) as error:
        raise BadInput(f"cannot update {path}: it is not JSON ({error})") from None
    if not isinstance(present, dict) or not all(name.isdecimal() or name == "triton_version" for name in present):
        raise BadInput(f"cannot update {path}: it is not one of vLLM's config files")
    return present
