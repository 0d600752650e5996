"""Says in words how the code and the compiler of a stored key differ from the present ones."""

from collections.abc import Iterator

from autotune.core.entry import Key

_NAMED = 3


def changes(then: Key, now: Key) -> str:
    return "; ".join([*_of_compiler(then, now), *_of_code(then, now)])


def _of_compiler(then: Key, now: Key) -> Iterator[str]:
    before, after = (key.compiler.partition("+")[0] for key in (then, now))
    variables = [name for name in _changed(then, now) if name.startswith("$")]
    if before != after:
        yield f"it was tuned with {before.replace('triton', 'Triton')}, and this is {after.replace('triton', 'Triton')}"
    for name in variables:
        yield f"{name[1:]} was {then.parts.get(name, 'not set')}, and is now {now.parts.get(name, 'not set')}"
    if then.compiler != now.compiler and before == after and not variables:
        yield f"it was tuned with another build of {after}, or with other variables"


def _of_code(then: Key, now: Key) -> Iterator[str]:
    names = [name for name in _changed(then, now) if not name.startswith("$")]
    if then.code != now.code and names:
        more = f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
        yield f"the code of {now.kernel} has changed, in {', '.join(names[:_NAMED])}{more}"
    elif then.code != now.code and then.compiler.partition("+")[0] == now.compiler.partition("+")[0]:
        yield f"the code of {now.kernel} has changed"  # Under another release, the same code may get another hash.


def _changed(then: Key, now: Key) -> list[str]:
    """Nothing is known of a key that was stored with no parts."""
    return [name for name in {**now.parts, **then.parts} if then.parts and then.parts.get(name) != now.parts.get(name)]
