"""The kernels and their bugs. Each module has a list `CASES`.

A kernel's `BUG` argument names the mistake in its code, and is the same for all configs. The mistake gives a wrong
answer under only some of them, so nothing in a config says that it is the wrong one.

All cases are model-written, without sight of the checker's rules. The modules whose names start with `held_out`
were kept unseen until a first run. The rules have since been fitted to them, so a change to the rules
needs new ones.
"""
