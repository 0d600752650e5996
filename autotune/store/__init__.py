"""What is kept on disk: the cache, its journals, and tuned files."""
