"""The ways in which a config or a worker can fail, and how to describe a failure."""

import re
import traceback

from autotune.base.errors import first_line
from autotune.core.config import Config

LONGEST_MESSAGE = 2000
CRASH_LIMIT = 2  # A config is faulty once it was running in this many crashes. The first may be a kill from outside.

# The errors after which cuda.h and hip_runtime_api.h say that the process must be restarted, by their texts and
# their names. Spaces, case and punctuation are left out, so that all spellings match.
_CORRUPTING = re.compile(
    "illegal(memoryaccess|address|instruction)|misalignedaddress|launchfail(ure|ed)|launchtime(d?out)"
    "|devicesideasserttriggered|errorassert|hardwarestackerror|notsupportedonglobalshared|invalidaddressspace"
    "|invalidprogramcounter|errorinvalidpc|tensormemory(leak|notcompletelyfreed)|uncorrectableecc"
    "|ecc(uncorrectable|notcorrectable)|contextisdestroyed|invalidaccessofpeer|errorcontained|mpsclientterminated"
)
_FROM_A_DRIVER = re.compile(r"CUDA|\bHIP\b|cudaError|hipError")


class _ConfigError(Exception):
    def __init__(self, config: Config, message: str) -> None:
        super().__init__(message)
        self.config = config


class ConfigFailed(_ConfigError):
    """An error that costs one config, as opposed to an error in the user's check or in the device."""


class Skipped(Exception):
    """A backend has not built a config, since it is certain to be slow."""


class ContextCorrupted(_ConfigError):
    """A config has damaged the device's context or its memory, so no later result can be trusted."""


def corrupts_context(error: BaseException) -> bool:
    # First lines only: torch follows every CUDA error with advice that speaks of device-side assertions.
    lines = filter(_FROM_A_DRIVER.search, map(first_line, _chain(error)))
    return any(_CORRUPTING.search(re.sub("[^a-z]", "", line.lower())) for line in lines)


def describe(error: BaseException) -> str:
    """An error's message, root cause first. Triton wraps the cause in an excerpt for each function on the way."""
    chain = _chain(error)
    root = chain[-1]
    reason = getattr(root, "error_message", None) or str(root)
    lines = [f"{type(root).__name__}: {reason}".rstrip(": ")]
    if excerpt := next((str(link) for link in reversed(chain) if hasattr(link, "src")), None):
        lines.append(excerpt.removesuffix(str(reason)).rstrip())
    elif frames := traceback.extract_tb(root.__traceback__):
        lines.append(f"in {frames[-1].name}: {frames[-1].line}")
    return "\n".join(lines)[:LONGEST_MESSAGE]


def release_frames(error: BaseException) -> None:
    """Free a handled error's frames and their tensors. From Python 3.12, context managers leave them in a cycle."""
    error.__traceback__ = error.__context__ = None


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__ is not None and len(chain) < 10:
        chain.append(chain[-1].__cause__)
    return chain


class WorkerError(Exception):
    """Tuning in a worker is impossible, and no config is to blame."""


class UnexplainedCrashes(WorkerError):
    """Workers keep dying with no config running. The same cause would kill the caller too."""
