"""Makes `ast.parse`, with which Triton begins every compile, safe to call from several threads.

Python 3.11.0 to 3.11.7 count its depth in one variable for all threads (python/cpython#106905). A parse fails if a
garbage collection lets another one in. It is the parse that is tried again, and not the build: the calling thread can
be the one that fails, and a failure inside Triton's `cache_key` leaves the kernel with a placeholder for a hash.
"""

from __future__ import annotations

import ast
import functools
import sys
from typing import Any

_MOST_RETRIES = 20


@functools.cache
def make_thread_safe() -> None:
    if not (3, 11) <= sys.version_info < (3, 11, 8):
        return
    parse = ast.parse

    @functools.wraps(parse)
    def parse_until_undisturbed(*args: Any, **kwargs: Any) -> Any:
        for _ in range(_MOST_RETRIES):
            try:
                return parse(*args, **kwargs)
            except SystemError as error:
                if "recursion depth mismatch" not in str(error):
                    raise
        return parse(*args, **kwargs)

    ast.parse = parse_until_undisturbed
