"""The searches, which choose the configs to try next. A search does no I/O, and knows no backend."""
