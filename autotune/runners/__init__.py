"""Where configs are compiled, checked and timed. Configs go in, and trials come out."""
