"""Hides tuning from whatever is observing the caller's torch operations."""

import contextlib
from collections.abc import Iterator

import torch
from torch import overrides
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Suspend this thread's dispatch modes, function modes, saved-tensor hooks and `torch.jit.trace`.

    Activation checkpointing, for one, would save a trial's results and later hand them back as the model's.
    The default device is a function mode too, and stays.
    """
    autograd = torch._C._autograd
    with contextlib.ExitStack() as suspended:
        if torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
            suspended.enter_context(_disable_current_modes())  # Its imports are slow, so only when needed.
        while not isinstance(overrides._get_current_function_mode(), (DeviceContext, type(None))):
            suspended.enter_context(overrides._pop_mode_temporarily())
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            suspended.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        if trace := torch._C._get_tracing_state():
            torch._C._set_tracing_state(None)
            suspended.callback(torch._C._set_tracing_state, trace)
        yield
