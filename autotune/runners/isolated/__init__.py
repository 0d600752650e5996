"""The runner that survives crashes and hangs, by trying configs in a worker process."""
