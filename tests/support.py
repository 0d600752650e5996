"""Timers that make a test's winner certain. They still run the kernel."""

import functools

import triton

from autotune import autotune


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def statuses(report, name="BLOCK"):
    return {trial.config[name]: trial.status for trial in report.trials}


def tune_blocks(kernel, sizes, *arguments, **options):
    """The report on these values of `BLOCK`, which may repeat. The last is the fastest."""
    configs = [{"BLOCK": size, "num_warps": warps + 1} for warps, size in enumerate(sizes)]
    return autotune(configs, do_bench=InOrder(), **options)(kernel).tune(*arguments)


def unprobed(kernel):
    """A kernel that uses NumPy, given somewhere to keep what it sees. So it is never run on altered inputs."""
    results = []
    return functools.wraps(kernel)(lambda *args, **kwargs: results.append(kernel(*args, **kwargs)) or results.pop())


class Stopwatch:
    """A `do_bench` whose times are scripted: the kernel calls `note(ms)` to say how long it took."""

    def __init__(self):
        self.timed = []
        self.latest = None

    def note(self, ms):
        self.latest = ms

    def __call__(self, call, quantiles):
        call()
        self.timed.append(self.latest)
        return [self.latest] * len(quantiles)


class InOrder:
    """A `do_bench` under which each config is faster than the one before, or with step=1 slower."""

    def __init__(self, step=-1):
        self.step, self.calls = step, 0

    def __call__(self, call, quantiles):
        call()
        self.calls += 1
        return [1e6 + self.step * self.calls] * len(quantiles)


def peak_mib():
    """This process's peak resident size. Not `ru_maxrss`, which a child inherits from its parent."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
