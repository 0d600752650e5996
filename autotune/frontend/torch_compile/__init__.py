"""Tuned Triton kernels under `torch.compile`.

torch takes any `Autotuner` apart and tunes its configs again, unchecked. So when it traces a launch of one of ours,
it gets something else: the winner alone, if that is known for every call of the graph, and otherwise an operator
that calls the tuned kernel when the graph runs. Nothing is tuned while tracing, when there are no real values.
"""
