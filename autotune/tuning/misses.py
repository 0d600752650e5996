"""Explains why a call has no stored winner."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from autotune.core.changes import changes
from autotune.core.entry import Key
from autotune.prediction.signatures import Signatures
from autotune.store.tuned_files.index import limit_for, working_rows
from autotune.store.tuned_files.rows import canonical
from autotune.tuning.request import Request


def why_missed(request: Request) -> str:
    """Why the nearest stored winner does not apply to this call."""
    key = request.key
    if request.accepts(request.cached) and limit_for(key):
        return "Its entry has no working config among those that a tuned file keeps (--max-configs)."
    if request.cached.entry is not None:
        return f"Its entry does not fit: {request.cached.why_not_verified}."

    def read() -> _Keys:
        entries = (entry.key for entry in request.store.entries_for_kernel(key) if entry.winner is not None)
        return _Keys(itertools.chain((placed.key for placed in working_rows(key.kernel)), entries))

    if (nearest := request.winners.derived(_Keys, read).nearest(key)) is None:
        return f"Nothing is stored for this kernel; looked for {request.store.describe(key)}."
    is_alike = request.is_built_alike(nearest)
    differences = [] if is_alike else _differences(key, nearest)
    if nearest.signature != key.signature:
        differences.append(f"another signature, {nearest.shown_signature}")
    if not differences:
        return "Its row in a tuned file cannot be used."
    cause = "" if is_alike or not (words := changes(nearest, key)) else f": {words}"
    return f"The nearest entry is for {', and '.join(differences)}{cause}."


class _Keys:
    """The keys of all that is stored under a kernel's name, whatever the code, device or compiler."""

    def __init__(self, keys: Iterable[Key]) -> None:
        self._by_signature, by_build = defaultdict[str, list[Key]](list), defaultdict[object, list[Key]](list)
        for key in keys:
            self._by_signature[canonical(key.signature)].append(key)
            by_build[key.build].append(key)
        self._builds = [(same, Signatures([key.signature for key in same])) for same in by_build.values()]

    def nearest(self, key: Key) -> Key | None:
        # An entry for this very signature shows best what changed between tuning and now.
        found = [(0.0, other) for other in self._by_signature.get(canonical(key.signature), ())]
        for keys, signatures in () if found else self._builds:
            distances = signatures.distances(signatures.point(key.signature))
            found.append((float(distances.min()), keys[int(distances.argmin())]))
        return min(found, key=lambda each: (len(_differences(key, each[1])), each[0]))[1] if found else None


def _differences(ours: Key, theirs: Key) -> list[str]:
    found = [f"another device ({theirs.device}, not {ours.device})"] * (ours.device != theirs.device)
    found += ["other code"] * ("the code of" in changes(theirs, ours))
    return found + ["another compiler"] * (ours.compiler != theirs.compiler)
