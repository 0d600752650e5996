"""A CUDA build of torch on two emulated H100s, whose memory is the host's. docs/testing.md has its limits.

`python -m tests.emulation ARGS` runs `python ARGS` on it, with all the processes that it starts. Each process reads:

    CUDA_VISIBLE_DEVICES      as CUDA does
    EMULATED_CUDA_MEMORY_MIB  each device's memory, for this process alone; 8192 by default
    EMULATED_CUDA_EXCLUSIVE   a folder. Of the processes that name it, only one may have a context on a device
"""

import os

ACTIVE = "EMULATED_CUDA_DRIVER" in os.environ


def operations():
    """How many kernel launches, copies and fills this process has queued on its devices."""
    from tests.emulation import driver

    return driver.operations.value
