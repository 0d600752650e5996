"""Tuned Triton kernels under `torch.compile`.

torch would take the configs out of an `Autotuner` and tune them again, unchecked. So it is given only the winner, if
that is the same for every call of the graph, and otherwise an operator that calls the tuned kernel when the graph runs.
Nothing is tuned during tracing, which has no real values.
"""
