"""Hold the names in the decorator's options to those of the kernel, before its first call."""

from __future__ import annotations

from collections.abc import Collection

from autotune.call import Parameters
from autotune.candidates import Candidates
from autotune.names import require_known
from autotune.options import Options
from autotune.runners.timers import schedule_of
from profiler.closeness import validate_tolerance


def validate(
    parameters: Parameters,
    candidates: Candidates,
    options: Options,
    *,
    computed: Collection[str] = (),
    is_factory: bool = False,
) -> None:
    """`computed` are parameters that heuristics fill in below the decorator."""
    kernel = parameters.owner
    validate_tolerance(options.rtol, options.atol, options.max_mismatch)
    schedule_of(options)
    if not parameters.any_keyword:
        require_known(
            candidates.names, (*parameters.names, *sorted(parameters.options)), "a config", f"a parameter of {kernel}"
        )
    for name in options.buckets:
        if options.key is not None and name not in options.key and not is_factory and name in parameters.names:
            raise ValueError(f"buckets names {name!r}, which is not in key, so it would do nothing; add it to key")

    tuned = (*candidates.names, *computed)
    for name in options.reference.required if options.reference else ():
        if name in tuned:
            raise ValueError(f"reference names {name!r}, which the config decides; it runs once, for all configs")
    if is_factory or parameters.any_keyword:  # The other names are known only when it is called.
        return
    arguments = [name for name in parameters.names if name not in tuned]
    for option, names in options.argument_names.items():
        # Triton lets `key` name a tuned parameter, to no effect.
        require_known(names, parameters.names if option == "key" else arguments, option, f"an argument of {kernel}")
    for callback in (options.reference, options.manual_check, *candidates.filters):
        if callback is not None:
            known = arguments if callback is options.reference else [*arguments, *candidates.names]
            require_known(callback.required, known, callback.role, f"a config parameter or an argument of {kernel}")
