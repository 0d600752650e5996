"""Lets a recursive walk of lists and dicts end, even if they contain themselves."""


class Visits:
    """The containers that one walk has entered.

    A container that is merely shared is entered each time it is met, so sharing changes no result. Once a container is
    met inside itself, none is entered twice, since the paths through linked containers can be too many to follow.
    """

    def __init__(self) -> None:
        self._entered: dict[int, tuple[int, object]] = {}  # The container is kept, so that its id is not reused.
        self._open: set[int] = set()
        self._has_cycle = False

    def enter(self, container: object) -> str | None:
        """None if the caller is to walk the container and then `leave` it. Otherwise a name to use in its place."""
        self._has_cycle |= id(container) in self._open
        if self._has_cycle and id(container) in self._entered:
            return f"@{self._entered[id(container)][0]}"
        self._entered.setdefault(id(container), (len(self._entered), container))
        self._open.add(id(container))
        return None

    def leave(self, container: object) -> None:
        self._open.remove(id(container))
