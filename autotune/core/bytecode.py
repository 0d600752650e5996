"""Reads from a function's bytecode which outside names the function reads, changes and imports."""

import ast
import dis
import functools
import inspect
import io
import textwrap
import tokenize
import types
from collections.abc import Iterator, Sequence
from types import CodeType

_MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft"}
    | {"put", "remove", "setdefault", "update"}
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def nested(code: CodeType) -> Iterator[CodeType]:
    """A code object, and the code objects of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals that the code reads. `co_names` would include the names of attributes too."""
    steps = (step for inner in nested(code) for step in dis.get_instructions(inner))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")))


@functools.lru_cache(maxsize=1024)
def changed_names(code: CodeType) -> frozenset[str]:
    """The globals, closure variables and attributes (as ".name") that the code assigns, or changes in place."""
    changed: set[str | None] = set()
    for inner in nested(code):
        steps = _instructions(inner)
        for at, step in enumerate(steps):
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                changed.add(f".{step.argval}" if step.opname == "STORE_ATTR" else step.argval)
            elif step.opname == "STORE_DEREF":
                changed.add(step.argval if step.argval in code.co_freevars else None)
            elif step.opname in _ATTRIBUTE_LOADS and step.argval in _MUTATORS:
                changed.add(_name_of(steps, at - 1))
            elif step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "DUP_TOP_TWO") or _copies_two(steps, at):
                changed.add(_name_of(steps, _before_operand(steps, at - 1)))
    return frozenset(name for name in changed if name)


@functools.lru_cache(maxsize=1024)
def used_names(code: CodeType) -> frozenset[str]:
    """The globals and closure variables that the code loads, other than to append or assign an item to them."""
    used: set[str] = set()
    for inner in nested(code):
        steps = _instructions(inner)
        ends = [at - 1 for at, step in enumerate(steps) if step.opname in _ATTRIBUTE_LOADS and step.argval == "append"]
        ends += [_before_operand(steps, at - 1) for at, step in enumerate(steps) if step.opname == "STORE_SUBSCR"]
        targets = {_before_operand(steps, end) + 1 for end in ends}
        loads = (step for at, step in enumerate(steps) if at not in targets)
        used.update(step.argval for step in loads if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"))
    return frozenset(used)


def imports(code: CodeType) -> Iterator[str]:
    """The modules that the code may import as it runs. Relative names keep their dots."""
    for inner in nested(code):
        if dis.opmap["IMPORT_NAME"] in inner.co_code[::2]:
            steps = _instructions(inner)
            for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname == "IMPORT_NAME":
                    module = "." * level.argval + step.argval
                    yield module
                    yield from (f"{module}{'.' * bool(step.argval)}{member}" for member in members.argval or ())


def has_while_loop(code: CodeType) -> bool:
    """Whether the code jumps back other than for the next item of a `for`. Some handlers of exceptions do so too."""
    for steps in map(_instructions, nested(code)):
        jumps = (step for step in steps if step.opcode in (*dis.hasjrel, *dis.hasjabs) and step.argval <= step.offset)
        if any(next(step for step in steps if step.offset >= jump.argval).opname != "FOR_ITER" for jump in jumps):
            return True
    return False


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _copies_two(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Whether `table[key] += ...` begins its update here."""
    return [(step.opname, step.arg) for step in steps[at : at + 2]] == [("COPY", 2)] * 2


def _before_operand(steps: Sequence[dis.Instruction], at: int) -> int:
    """Step back over the expression that ends at `at`."""
    pushed = 0
    while at >= 0 and pushed < 1:
        pushed += dis.stack_effect(steps[at].opcode, steps[at].arg, jump=False)
        at -= 1
    return at


def _name_of(steps: Sequence[dis.Instruction], at: int) -> str | None:
    """The outside name that the expression ending at `at` loads, or takes an item of."""
    if at < 0:
        return None
    step = steps[at]
    if step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]"):
        return _name_of(steps, _before_operand(steps, at - 1))
    if step.opname in _ATTRIBUTE_LOADS:
        return f".{step.argval}"
    return str(step.argval) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None


def names_in_source(fn: types.FunctionType, source: str | None = None) -> set[str]:
    """The outside names in a function's source, which a JIT compiler reads. Bytecode lacks the names in annotations."""
    try:
        tree = ast.parse(textwrap.dedent(source or inspect.getsource(fn)))
    except (OSError, SyntaxError):
        return set()
    tree.body[0].decorator_list = []  # type: ignore[attr-defined]
    own = {name for code in nested(fn.__code__) for name in (*code.co_varnames, *code.co_cellvars)}
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - own


def without_docstring(code: CodeType) -> tuple[bytes, tuple[object, ...]]:
    """A function's instructions and constants, as they would be if it had been written with no docstring."""
    constants = code.co_consts
    is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.startswith("<")
    has_flag = code.co_flags & getattr(inspect, "CO_HAS_DOCSTRING", -1)
    if not (is_function and has_flag and constants and type(constants[0]) is str) or len(constants) > 256:
        return code.co_code, constants
    steps = bytearray(code.co_code)
    loads = [step.offset + 1 for step in dis.get_instructions(code) if step.opcode in dis.hasconst]
    if any(steps[at] == 0 for at in loads):  # The body uses the same text.
        return code.co_code, constants
    # Before Python 3.14, None takes the place of a missing docstring.
    first = [] if hasattr(inspect, "CO_HAS_DOCSTRING") else [None]
    kept = [place for place in range(1, len(constants)) if not (first and constants[place] is None)]
    for at in loads:
        steps[at] = len(first) + kept.index(steps[at]) if steps[at] in kept else 0
    return bytes(steps), (*first, *(constants[place] for place in kept))


@functools.lru_cache(maxsize=256)
def without_prose(source: str) -> str:
    """Source code with no docstrings, and no comments at the ends of lines."""
    try:
        # Each takes a millisecond or two of a process's first call, and most kernels have no use for one of them.
        tree = ast.parse(source if "'" in source or '"' in source else "")
        tokens = list(tokenize.generate_tokens(io.StringIO(source if "#" in source else "").readline))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return source
    lines = source.split("\n")
    for row, column in (token.start for token in tokens if token.type == tokenize.COMMENT):
        lines[row - 1] = lines[row - 1][:column]
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node) is not None:
            text = node.body[0]
            if not lines[text.lineno - 1][: text.col_offset].strip():  # It has its lines to itself.
                lines[text.lineno - 1 : text.end_lineno] = [""] * ((text.end_lineno or 0) - text.lineno + 1)
    return "\n".join(lines)
