"""Give out names that are not in use."""

from collections.abc import Container, Iterable


class Namer:
    """Remembers the names that are taken."""

    def __init__(self, taken: Iterable[str] = (), more: Container[str] = ()) -> None:
        self._taken, self._more = set(taken), more  # the latter may be large, and is not copied
        self._last: dict[str, int] = {}  # so that a name wanted n times does not cost n² tries

    def fresh(self, wanted: str) -> str:
        """Take `wanted` and return it; if it is taken already, with a number added."""
        name = wanted
        while name in self._taken or name in self._more:
            self._last[wanted] = number = self._last.get(wanted, 0) + 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name
