"""Which configs to try next. A search does no I/O, and knows no backend."""
