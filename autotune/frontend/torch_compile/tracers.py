"""One interface to torch's two ways of tracing a launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map
from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass(frozen=True)
class Tracer:
    """The tracer for `wrap_triton`, where the code really runs, on fake tensors and symbolic numbers."""

    hopifier: Any
    variable: Any  # torch's record of the kernel and its grid.
    tx: Any  # Dynamo's interpreter.

    def example(self, traced: Any) -> Any:
        """A traced value as a constant, a symbolic number, a fake tensor, or a descriptor of a fake tensor."""
        return traced

    def items(self, traced: Any) -> Sequence[Any]:
        return list(traced)

    def tensor_of(self, descriptor: Any) -> Any:
        return descriptor.base

    def emit(self, op: Callable[..., None], *args: Any) -> Any:
        return op(*args)

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        return self.hopifier.call_user_defined_fn(fn, list(args), {}, self.tx, self.variable)

    def pinned(self, traced: Any) -> Any:
        """A symbolic number as a constant, under a guard."""
        return self.variable.specialize_symbolic(traced)

    def refuse(self, reason: str) -> NoReturn:
        self.hopifier.raise_unsupported(reason)
        raise AssertionError


class DynamoTracer(Tracer):
    """The tracer for Dynamo, which interprets bytecode and holds each value in a `VariableTracker`."""

    def example(self, traced: Any) -> Any:
        if hasattr(traced := traced.realize(), "block_shape"):
            return _descriptor(self.example(traced.tensor), self.example(traced.block_shape))
        if traced.is_python_constant():
            return traced.as_python_constant()
        if not hasattr(traced, "proxy"):
            self.refuse(f"Unexpected argument type for a Triton kernel: {traced!r}.")
        return traced.as_proxy().node.meta["example_value"]

    def items(self, traced: Any) -> Sequence[Any]:
        return list(traced.unpack_var_sequence(self.tx))

    def tensor_of(self, descriptor: Any) -> Any:
        return descriptor.tensor

    def emit(self, op: Callable[..., None], *args: Any) -> Any:
        proxies = tree_map(lambda leaf: leaf if isinstance(leaf, str) else leaf.as_proxy(), args)
        self.tx.output.create_proxy("call_function", op, proxies, {})
        return torch._dynamo.variables.ConstantVariable.create(None)


def _descriptor(tensor: torch.Tensor, block_shape: list[int]) -> Any:
    """A tensor descriptor, made without the constructor's checks, which read the address."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(base=tensor, shape=tensor.shape, strides=tensor.stride(), block_shape=list(block_shape))
    return descriptor
