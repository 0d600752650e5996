"""Recordings of a program's kernel calls: writing one as the program runs, and reading it back."""
