"""Tuned kernels, each with its reference. Installed as `autotune_kernels`; import the module that you need."""
