"""ATen's operators on emulated devices.

Each runs twice. First CUDA's own operator makes a dry run: it checks devices and dtypes, allocates what it would on
a GPU, and queues launches that are dropped. Then the CPU's operator computes the values, in the same memory.
"""

import contextlib
import functools
import itertools
import warnings

import numpy as np
import torch
from torch._C._dynamo import eval_frame

from tests.emulation import driver

# These launch no kernel, and their copies must really happen.
_LEFT_ALONE = {"empty", "empty_strided", "_local_scalar_dense", "_resize_output_", "record_stream", "is_set_to"}
# These have no CUDA kernel of their own, and reach the device without going through another operator that has.
_COMPOSITES = ["aten::copy_", "aten::convolution"]
_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_library = torch.library.Library("aten", "IMPL")
_captured_draws = itertools.count(1)


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of overriding a kernel.
        for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_COMPOSITES}:
            namespace, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            if namespace != "aten" or packet in _LEFT_ALONE:
                continue
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view and torch.Tag.inplace_view not in op.tags:
                kernel = functools.partial(_run, op, torch.library.get_kernel(op, "CUDA"))
                _library.m.impl(rest, "CUDA", _power_of_number if rest == "pow.Scalar" else kernel, False)
    torch._C._cuda_sleep = driver.dry_run()(torch._C._cuda_sleep)  # It computes nothing.
    # Dynamo would trace these frames, where on a GPU there is no Python to trace.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_run.__code__, eval_frame._FrameExecStrategy(skip, skip))


def _run(op, cuda_kernel, /, *args, **kwargs):
    cuda_args = _with_numbers_as_tensors(op, args)
    # Indexing with a mask calls nonzero, and must know its size to get as far as its own kernel.
    if driver.in_dry_run() and op is not torch.ops.aten.nonzero.default:
        return cuda_kernel.call_boxed(_CUDA, *cuda_args, **kwargs)
    result, launched, stopped = _dry_run(op, cuda_kernel, cuda_args, kwargs)
    if not launched and not stopped:
        return result

    device = next((tensor.device for tensor in _tensors([args, [*kwargs.values()], result]) if tensor.is_cuda), None)
    device = device or torch.device("cuda", torch.cuda.current_device())
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    if stopped == driver.STOPPED_AT_READ:
        torch.cuda.current_stream(device).synchronize()  # As the read would, which breaks a capture.
    written = _written(op, args, kwargs)
    seeded = _seeded(op, kwargs, device, stream)
    if stopped:
        result = _allocate_results(op, args, kwargs, written, device, seeded)

    host_args, host_kwargs = _map(_on_host, args), {name: _map(_on_host, value) for name, value in kwargs.items()}
    # CUDA leaves empty some results that only the CPU's backward needs.
    new = [(index, tensor) for index, tensor in enumerate(_tensors(result)) if tensor.numel()]
    outputs = {index: _on_host(tensor) for index, tensor in new if not _is_among(tensor, written)}

    def compute():
        with _host_modes(), seeded():
            values = _tensors(_call_on_host(op, host_args, host_kwargs))
            for index, output in outputs.items():
                output.copy_(values[index].reshape(output.shape))

    driver.enqueue(stream, compute)
    return result


def _power_of_number(base, exponent):
    """CUDA's operator makes the base a kind of device tensor that torch cannot hand to Python."""
    return exponent.new_full((), base, dtype=torch.result_type(base, exponent)).pow(exponent)


def _dry_run(op, cuda_kernel, args, kwargs):
    """CUDA's result, how many operations it queued, and why it stopped short, if it did."""
    with driver.dry_run(driver.DRY_COPY if op is torch.ops.aten.copy_.default else driver.DRY_RUN) as state:
        try:
            return cuda_kernel.call_boxed(_CUDA, *args, **kwargs), state.operations, 0
        except RuntimeError:
            if not state.stopped:
                raise
            return None, state.operations, state.stopped


def _with_numbers_as_tensors(op, args):
    """In `x + 1` the number reaches Python as a number. It goes back as a tensor that promotes in the same way."""
    args = list(args)
    for index, (parameter, value) in enumerate(zip(op._schema.arguments, args, strict=False)):
        if isinstance(value, int | float | complex) and isinstance(parameter.type, torch.TensorType):
            args[index] = torch.from_numpy(np.array(value)).to(torch.result_type(_tensors(args)[0], value))
    return args


def _allocate_results(op, args, kwargs, written, device, seeded):
    """The results of an operator whose dry run stopped short, in the shapes that the CPU's operator gives them."""

    def trial_argument(value):
        return _on_host(value).clone() if _is_among(value, written) else _on_host(value)

    with _host_modes(), seeded():
        trial_kwargs = {name: _map(trial_argument, value) for name, value in kwargs.items()}
        values = _call_on_host(op, _map(trial_argument, args), trial_kwargs)
    if not written:
        return _map(lambda value: torch.empty_like(value, device=device) if torch.is_tensor(value) else value, values)
    for tensor, value in zip(written, _tensors(values), strict=True):
        if tensor.shape != value.shape:
            tensor.resize_(value.shape)
    return written[0] if len(written) == 1 else tuple(written)


def _call_on_host(op, args, kwargs):
    if not torch._C._should_allow_numbers_as_tensors(op._opname):
        args = _with_numbers_as_tensors(op, args)
    try:
        return op(*args, **kwargs)
    except NotImplementedError as error:
        from torch._decomp import decomposition_table

        if op in decomposition_table:
            return decomposition_table[op](*args, **kwargs)
        raise NotImplementedError(f"not emulated: {op} has no CPU kernel for these arguments") from error


def _written(op, args, kwargs):
    given = [*zip(op._schema.arguments, args, strict=False)]
    given += [(parameter, kwargs[parameter.name]) for parameter in op._schema.arguments if parameter.name in kwargs]
    return _tensors([value for parameter, value in given if parameter.is_write])


def _seeded(op, kwargs, device, stream):
    """A context in which the CPU's random numbers follow from the device's generator, which the dry run advanced."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return contextlib.nullcontext
    generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
    draw = next(_captured_draws) if driver.capture_of(stream) else 0  # A replay advances it once for all its draws.

    @contextlib.contextmanager
    def seeded():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset(), draw)))
            yield

    return seeded


@contextlib.contextmanager
def _host_modes():
    with torch._C._DisableAutocast(), torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def _on_host(value):
    """The CPU's counterpart of an argument. A tensor's shares its memory, and does not keep that memory allocated."""
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    with torch.inference_mode(False):
        if not value.numel():
            return torch.empty(value.shape, dtype=value.dtype, device="cpu")
        storage = value.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), torch.device("cpu"), storage.nbytes()
        )
        alias = torch.empty(0, dtype=value.dtype, device="cpu")
        alias.set_(memory, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def _is_among(value, tensors):
    return any(value is tensor for tensor in tensors)


def _map(function, value):
    return type(value)(_map(function, item) for item in value) if type(value) in (list, tuple) else function(value)


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
