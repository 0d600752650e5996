"""Whether a config's output is right. The profiler does the comparing; these modules apply the decorator's options."""
