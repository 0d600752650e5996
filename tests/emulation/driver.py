"""The Python side of native/: its functions, its callbacks, and the work that graphs have captured."""

import _thread
import collections
import contextlib
import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_int, c_long, c_size_t, c_uint64, c_void_p

ILLEGAL_ADDRESS = 700
DRY_RUN, DRY_COPY = 1, 2
STOPPED_AT_READ = 2

# PyDLL keeps the GIL, which is quicker for calls as short as these.
_library = ctypes.PyDLL(os.environ["EMULATED_CUDA_DRIVER"])
_callbacks = []
_graphs = collections.defaultdict(list)


class _DryRun(ctypes.Structure):
    _fields_ = [("kind", c_int), ("stopped", c_int), ("operations", c_long)]


def _function(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, _library))


operations = c_long.in_dll(_library, "emulation_operations")
hash_binary = _function("standin_hash", c_uint64, c_char_p)
can_access = _function("emulation_can_access", c_bool, c_int, c_void_p, c_size_t)
capture_of = _function("emulation_capture_of", c_uint64, c_void_p)
set_sticky_error = _function("emulation_set_sticky_error", None, c_int)
_this_threads_dry_run = _function("emulation_dry_run", POINTER(_DryRun))
_unsupported = _function("unsupported", c_int, c_char_p)


def in_dry_run():
    return bool(_this_threads_dry_run().contents.kind)


@contextlib.contextmanager
def dry_run(kind=DRY_RUN):
    """Drop this thread's launches and copies. Inside the block, the value says how many, and what stopped them."""
    state = _this_threads_dry_run().contents
    outer_kind, outer_operations = state.kind, state.operations
    state.kind, state.stopped, state.operations = kind, 0, 0
    try:
        yield state
    finally:
        state.kind, state.stopped, state.operations = outer_kind, 0, outer_operations + state.operations


def enqueue(stream, work):
    """Do the work now or, if the stream is being captured, at each replay."""
    if graph := capture_of(stream):
        _graphs[graph].append(work)
    else:
        work()


def set_callback(name, function, *parameters):
    """Have the driver call `function`. What it raises becomes the text of a CUDA error."""

    def guarded(*arguments):
        try:
            function(*arguments)
        except BaseException as error:
            status = _unsupported(f"{type(error).__name__}: {error}".encode())
            if isinstance(error, KeyboardInterrupt):
                _thread.interrupt_main()
            return status
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(c_int, *parameters)(guarded))
    c_void_p.in_dll(_library, name).value = ctypes.cast(_callbacks[-1], c_void_p).value


def _replay(graph):
    for work in _graphs[graph]:
        work()


set_callback("emulation_replay", _replay, c_uint64)
