"""Worker processes, and how work gets to them. `runners/isolated.py` is what uses them."""


class WorkerError(Exception):
    """Tuning cannot be done in a worker, through no fault of any config."""


class UnexplainedDeaths(WorkerError):
    """What kills the workers would kill the caller too."""
