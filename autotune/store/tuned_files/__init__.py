"""Tuned files: winners as rows of CSV, TSV or JSON, to read, to keep under version control and to deploy."""
