"""The objects that `@autotune` returns, and the warm path."""
