"""One call of a signature, with enough of its values to make it again."""

from typing import Any

from autotune.base.errors import first_line
from autotune.core.call import Call
from autotune.core.faults import describe
from autotune.core.fingerprint import Json
from autotune.recording.grids import tabulate
from autotune.recording.pickling import RecordingPickler
from autotune.recording.values import Values
from autotune.runners.addresses import arguments_with_addresses
from autotune.tuning.request import KernelSpec


def sample_of(call: Call, spec: KernelSpec) -> tuple[dict[str, Json], dict[str, bytes]]:
    """The sample, and the files that it names. A call that cannot be made again has only a "problem"."""
    if names := arguments_with_addresses(call.named):
        return {"problem": f"{names[0]} holds addresses, which mean nothing in another process", "values": []}, {}
    try:
        factory = call.factory and (call.factory.args, dict(call.factory.kwargs))
        return packed((call.args, dict(call.kwargs), factory), grid=_grid(call, spec))
    except Exception as error:
        return {"problem": f"its arguments could not be stored: {first_line(describe(error))}", "values": []}, {}


def packed(value: Any, **more: Json) -> tuple[dict[str, Json], dict[str, bytes]]:
    """A pickle of a value, as JSON that names files."""
    values = Values()
    name = values.keep((pickler := RecordingPickler(values)).pack(value)[0])
    more["has_code"] = pickler.has_code
    parts = {"pickle": name, "tensors": values.tensors, "storages": values.storages, "values": list(values.files)}
    return parts | more, values.files


def _grid(call: Call, spec: KernelSpec) -> Json:
    if not callable(call.grid):
        return call.grid and {"sizes": list(map(int, call.grid))}
    backend: Any = spec.backend
    parameters = backend.jit.arg_names

    def meta_for(config: dict[str, Any]) -> dict[str, Any]:
        values = {**call.named, **backend.complete(call.grid, call.args, {**call.kwargs, **config})}
        return {name: values[name] for name in parameters if name in values}

    computed = {name for name, _ in backend.heuristics}
    return {"rows": tabulate(call.grid, spec.config_set.allowed(call).axes(), meta_for, computed)}
