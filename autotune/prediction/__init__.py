"""From the trials of a kernel's other signatures to a ranking of its configs for a new signature."""
