"""Speed targets, each as a ratio to a peer measured in the same run. Run with `python -m benchmarks`."""
