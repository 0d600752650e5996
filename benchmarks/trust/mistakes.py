"""The mistakes that make a mutant. Each rewrites one expression or statement, and knows nothing of the kernel."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.trust import kinds

_Rewrites = Iterator[tuple[str, str]]  # The kind of bug, and the code that replaces a node.
_OFF_BY_ONE = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
_OPPOSITE = {ast.Lt: ">=", ast.LtE: ">", ast.Gt: "<=", ast.GtE: "<", ast.Eq: "!=", ast.NotEq: "=="}


class Edit(NamedTuple):
    kind: str
    line: int  # In the source as `ast.unparse` prints it, from 0.
    code: str  # The new line, without its indentation.


def edits(source: str, blocks: Mapping[str, Sequence[int]], lengths: Sequence[str]) -> Iterator[Edit]:
    """Every mistake in a function. `blocks` are the configs' integers, and `lengths` name the call's."""
    tree, lines = ast.parse(source), source.splitlines()
    loops = (node for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While)))
    in_loops = {node for loop in loops for node in ast.walk(loop)}
    for place, node in enumerate(ast.walk(tree)):
        carried = _carried_state(node) if node in in_loops else ()
        for kind, code in (*_bounds(node), *_masks(node), *_sizes(node, blocks, lengths), *_stores(node), *carried):
            after = _replaced(tree, place, code).splitlines()
            changed = [at for at, line in enumerate(after) if line != lines[at]]
            if len(changed) == 1:
                yield Edit(kind, changed[0], after[changed[0]].strip())


def _bounds(node: ast.AST) -> _Rewrites:
    match node:
        case ast.Call(args=[length, block]) if _calls(node, "cdiv"):
            yield kinds.DROPPED_TAIL, f"{_code(length)} // {_code(block)}"
        case ast.Call(args=[_, *_] as bounds) if _calls(node, "range", "static_range"):
            given = list(map(_code, bounds))
            start, stop, step = ["0", *given, "1"] if len(given) == 1 else [*given, "1"][:3]
            yield kinds.SHORT_BLOCK, f"range({start}, min({stop}, {start} + {step}), {step})"
            yield kinds.DROPPED_TAIL, f"range({start}, {stop} - {step} + 1, {step})"
            yield kinds.OFF_BY_ONE, f"range({start}, {stop} - 1, {step})"
        case ast.Call() if _calls(node, "split", "chunk"):
            yield kinds.SHORT_BLOCK, f"{_code(node)}[:1]"
        case ast.Compare(left, [operator], [right]) if type(operator) in _OFF_BY_ONE:
            yield kinds.OFF_BY_ONE, f"{_code(left)} {_OFF_BY_ONE[type(operator)]} {_code(right)}"
        case ast.BinOp(left, ast.Add() | ast.Sub(), ast.Constant(1)):
            yield kinds.OFF_BY_ONE, _code(left)


def _masks(node: ast.AST) -> _Rewrites:
    match node:
        case ast.Call(func, [pointers, *rest], keywords) if _calls(node, "load") and (rest or keywords):
            yield kinds.LOAD_MASK, f"{_code(func)}({_code(pointers)})"
            for mask in rest[:1] or [keyword.value for keyword in keywords if keyword.arg == "mask"]:
                yield kinds.LOAD_MASK, f"{_code(func)}({_code(pointers)}, {_code(mask)}, 0)"
        case ast.Call(func, [pointers, values, *_]) if _calls(node, "store"):
            yield kinds.STORE_MASK, f"{_code(func)}({_code(pointers)}, {_code(values)})"
        case ast.Call(args=[_, values, _]) if _calls(node, "where"):
            yield kinds.LOAD_MASK, _code(values)
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from ((kinds.LOAD_MASK, _code(half)) for half in (left, right))
        case ast.Compare(left, [operator], [right]) if type(operator) in _OPPOSITE and _code(left) != "(BUG)":
            yield kinds.INVERTED_MASK, f"{_code(left)} {_OPPOSITE[type(operator)]} {_code(right)}"


def _sizes(node: ast.AST, blocks: Mapping[str, Sequence[int]], lengths: Sequence[str]) -> _Rewrites:
    match node:
        case ast.Name(name, ast.Load()) if name in blocks:
            yield kinds.FIXED_SIZE, str(sorted(blocks[name])[len(blocks[name]) // 2])
            yield from ((kinds.STRIDE, other) for other in blocks if other != name)
        case ast.BinOp(left, ast.Div(), ast.Name(name)) if name in lengths:
            yield from ((kinds.DIVISOR, f"{_code(left)} / {block}") for block in blocks)
        case ast.BinOp(ast.Name() | ast.BinOp(op=ast.Mult()), ast.Add(), right) if _calls(right, "arange"):
            yield kinds.NO_OFFSET, _code(right)


def _stores(node: ast.AST) -> _Rewrites:
    match node:
        case ast.Call(args=arguments, keywords=keywords) if _calls(node, "atomic_add", "atomic_max", "atomic_min"):
            kept = [*arguments[:3], *(keyword for keyword in keywords if keyword.arg == "mask")]
            yield kinds.NO_ACCUMULATION, f"tl.store({', '.join(map(ast.unparse, kept))})"


def _carried_state(node: ast.AST) -> _Rewrites:
    """Mistakes in what one turn of a loop passes to the next."""
    match node:
        case ast.AugAssign(target, ast.Add(), value):
            yield kinds.NO_ACCUMULATION, f"{_code(target)} = {_code(value)}"
        case ast.Call(args=[first, second]) if _calls(node, "maximum", "minimum", "logaddexp"):
            yield from ((kinds.NO_ACCUMULATION, _code(each)) for each in (first, second))
        case ast.BinOp(ast.BinOp(ast.Name() as state, ast.Mult()), ast.Add(), added):
            yield kinds.NO_RESCALE, f"{_code(state)} + {_code(added)}"
        case ast.BinOp(ast.Name(), ast.Add(), ast.Call() as added):
            yield kinds.NO_ACCUMULATION, _code(added)


def _calls(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names


def _code(node: ast.AST) -> str:
    return f"({ast.unparse(node)})"


def _replaced(tree: ast.AST, place: int, code: str) -> str:
    """The source, with `code` for the node at this place in a walk of the tree."""
    tree = copy.deepcopy(tree)
    old, [new] = list(ast.walk(tree))[place], ast.parse(code).body

    class Replace(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return (new.value if isinstance(new, ast.Expr) else new) if node is old else self.generic_visit(node)

    return ast.unparse(Replace().visit(tree))
