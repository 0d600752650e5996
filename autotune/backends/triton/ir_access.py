"""Which arguments a compiled kernel reads and writes, from a walk of its TTIR.

A pointer is read-only only if every use of it is a known load. Any operation not known here counts as both.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from triton._C.libtriton import ir

from autotune.core.fingerprint import digest

_LOADS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_STORES = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
_IGNORED = {"tt.print", "tt.assert"}
_BRANCHES = {"cf.br", "cf.cond_br", "tt.return"}
# Their results point into the same memory as their operands.
_DERIVING = {"arith.select", "tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.cat", "tt.expand_dims"}
_DERIVING |= {"tt.join", "tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.reshape", "tt.splat", "tt.split"}
_DERIVING |= {"tt.trans", "tt.unsplat"}
_CONTROL = {"scf.for", "scf.if", "scf.while", "scf.yield", "scf.condition"}
_FROM_MEMORY = ""  # The origin of a pointer that was made from an integer.

_thread = threading.local()
_known: dict[str, "Access"] = {}


@dataclass(frozen=True)
class Access:
    """The arguments that a kernel reads and writes; None means any. `indirect` means a write to a computed address."""

    reads: frozenset[str] | None = None
    writes: frozenset[str] | None = None
    indirect: bool = False
    indices: frozenset[str] = field(default=frozenset(), compare=False)  # Their values decide where it writes.


def access_of(kernel: Any) -> Access:
    path = next((path for name, path in kernel.metadata_group.items() if name.endswith(".ttir")), None)
    if path is None or getattr(kernel.metadata, "ir_override", None):  # Gluon has no TTIR.
        return Access()
    # Configs that differ only in warps or stages have the same TTIR.
    key = digest(f"{kernel.src.signature}{kernel.asm['ttir']}")
    if key not in _known:
        _known[key] = _trace(path, kernel.src.signature)
    return _known[key]


def _trace(path: object, signature: Mapping[str, Any]) -> Access:
    if not hasattr(_thread, "context"):
        _thread.context = ir.context()
        ir.load_dialects(_thread.context)
    module = ir.parse_mlir_module(str(path), _thread.context)
    function = module.get_function(module.get_entry_func_name())
    owners = [name for name, kind in signature.items() for _ in _lowered(kind)]
    if len(owners) != function.get_num_args():
        return Access()
    kinds = [part for kind in signature.values() for part in _lowered(kind)]
    flow = _Flow()
    module.walk(flow.visit)
    pointers = {function.args(i).id(): owner for i, owner in enumerate(owners) if kinds[i]}
    return flow.trace(pointers)


def _lowered(kind: Any) -> Iterator[bool]:
    """For each TTIR parameter that an argument of this type becomes, whether that parameter is a pointer."""
    if isinstance(kind, tuple):
        for item in kind:
            yield from _lowered(item)
    elif kind.startswith("tensordesc"):  # Followed by its shape and strides.
        rank = kind[: kind.index("]")].count(",") + 1
        yield from [True, *[False] * (2 * rank)]
    elif kind != "constexpr":
        yield kind.startswith("*")


class _Flow:
    """A data-flow graph of TTIR values. An operation is visited after the operations nested in it."""

    def __init__(self) -> None:
        self._into: defaultdict[int, list[int]] = defaultdict(list)
        self._read: set[int] = set()
        self._written: set[int] = set()
        self._computed_from: defaultdict[int, list[int]] = defaultdict(list)  # For values of any type.
        self._loaded_from: dict[int, int] = {}
        self._targets: list[int] = []
        self._made: list[int] = []
        self._passed: list[list[int]] = []
        self._blocks: list[list[int]] = []
        self._exits: dict[int, tuple[list[int], list[int]]] = {}  # By region: its parameters, and what it yields.

    def visit(self, op: Any) -> None:
        name = op.get_name()
        operands = [op.get_operand(i).id() for i in range(op.get_num_operands())]
        if name in _STORES or name.startswith("tt.atomic"):
            self._targets.append(operands[0])
        for result in _results(op) if name not in _LOADS else ():
            self._computed_from[result] += operands
        if name in _LOADS:
            self._read.add(operands[0])
            self._loaded_from |= dict.fromkeys(_results(op), operands[0])
        elif name in _STORES:
            self._written.add(operands[0])
        elif name in _DERIVING:
            for result in _results(op):
                self._link(operands, [result] * len(operands))
        elif name in _CONTROL:
            self._control(name, op, operands)
        elif name in _BRANCHES:
            self._passed.append(operands[name == "cf.cond_br" :])
            self._blocks.append(_parameters(op.get_block()))
        elif name == "tt.int_to_ptr":
            self._made += _results(op)
        elif name not in _IGNORED:
            self._read.update(operands)
            self._written.update(operands)

    def trace(self, pointers: dict[int, str]) -> Access:
        # A branch's targets cannot be asked for, so its first or last operands may go to any block that takes them.
        for passed, parameters in itertools.product(self._passed, self._blocks):
            if 0 < len(parameters) <= len(passed) and pointers.keys().isdisjoint(parameters):
                self._link(passed[: len(parameters)], parameters)
                self._link(passed[-len(parameters) :], parameters)
        reads, writes, indices = set(), set(), set()
        tables = {self._loaded_from.get(value) for value in _reachable(self._targets, self._computed_from)}
        for start, origin in [*pointers.items(), *((value, _FROM_MEMORY) for value in self._made)]:
            if (reached := _reachable([start], self._into)) & tables:
                indices.add(origin)
            if reached & self._read:
                reads.add(origin)
            if reached & self._written:
                writes.add(origin)
        # Such an address may be that of any argument.
        known_reads, known_writes = (None if _FROM_MEMORY in names else frozenset(names) for names in (reads, writes))
        return Access(known_reads, known_writes, _FROM_MEMORY in writes, frozenset(indices))

    def _control(self, name: str, op: Any, operands: list[int]) -> None:
        if name in ("scf.yield", "scf.condition"):
            block = op.get_block()
            self._exits[block.get_parent().id()] = _parameters(block), operands[name == "scf.condition" :]
            return
        results = _results(op)
        regions = [self._exits.get(op.get_region(i).id(), ([], [])) for i in range(op.get_num_regions())]
        if name == "scf.if":
            links = [(yielded, results) for _, yielded in regions if yielded]
        elif name == "scf.for":  # Past the bounds and step, and past the induction variable.
            ((parameters, yielded),) = regions
            links = [(source, target) for source in (operands[3:], yielded) for target in (parameters[1:], results)]
        else:
            (test_parameters, passed), (body_parameters, yielded) = regions
            links = [(operands, test_parameters), (yielded, test_parameters)]
            links += [(passed, body_parameters), (passed, results)]
        for sources, targets in links:
            self._link(sources, targets)

    def _link(self, sources: list[int], targets: list[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._into[source].append(target)
            self._computed_from[target].append(source)


def _reachable(starts: list[int], edges: defaultdict[int, list[int]]) -> set[int]:
    reached, frontier = set(starts), list(starts)
    while frontier:
        new = set(edges[frontier.pop()]) - reached
        reached |= new
        frontier += new
    return reached


def _parameters(block: Any) -> list[int]:
    return [block.get_argument(i).id() for i in range(block.get_num_arguments())]


def _results(op: Any) -> list[int]:
    return [op.get_result(i).id() for i in range(op.get_num_results())]
