"""The checks of a config's output. The profiler does the comparing; these modules apply the decorator's options."""
