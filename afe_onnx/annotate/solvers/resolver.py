"""Settle pins that meet at one place. This is the only code that weighs their ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.plan import Choice, Limit, Rank
from afe_onnx.ir.precision import Precision
from afe_onnx.targets.target import Target, nearest_step

K = TypeVar("K", bound=Hashable)


class PinResolver(Generic[K]):
    """Keeps the winning choice for each key, which is a site or a type variable."""

    def __init__(self, target: Target) -> None:
        self.winners: dict[K, Choice] = {}
        self._target = target
        self._height = {precision: step for step, precision in enumerate(target.ladder)}
        self._rules: dict[K, Choice] = {}
        self._requests: dict[K, Choice] = {}
        self._lines: dict[str, bool] = {}  # each line of the list, and whether it named a key
        self._rule_names: dict[str, bool] = {}  # likewise for each rule

    def copy(self) -> PinResolver[K]:
        """A resolver that goes on from here, and leaves this one as it is."""
        twin = PinResolver[K](self._target)
        twin.winners, twin._rules = dict(self.winners), dict(self._rules)
        twin._requests, twin._lines = dict(self._requests), dict(self._lines)
        twin._rule_names = dict(self._rule_names)
        return twin

    def add(self, keys: Iterable[K], choice: Choice) -> None:
        """Offer a choice for some keys. The higher rank wins.

        Between two lines of a list the later wins, and between other equal ranks the higher
        precision.
        """
        is_request, is_rule = choice.rank is Rank.USER, choice.rank is Rank.RULE
        origins = self._lines if is_request else self._rule_names if is_rule else {}
        origins.setdefault(choice.origin, False)
        for key in keys:
            origins[choice.origin] = True
            if is_request:
                self._requests[key] = choice
            elif is_rule:
                self._rules.setdefault(key, choice)
            old = self.winners.get(key)
            if (
                old is None
                or choice.rank > old.rank
                or (choice.rank == old.rank and (is_request or self._is_above(choice, old)))
            ):
                self.winners[key] = choice

    def restrict(self, key: K, limit: Limit) -> None:
        """Move a key's winner to the nearest precision that the limit allows."""
        winner, name = self.winners.get(key), self._target.name
        if winner is None:
            if len(limit.allowed) == 1:
                reason = f"{name} has {limit.what} in {limit.allowed[0]} only"
                self.winners[key] = Choice(limit.allowed[0], reason, "target", Rank.SCHEMA)
        elif winner.precision not in limit.allowed and winner.origin not in ("schema", "samples"):
            reason = f"{name} has no {limit.what} in {winner.precision}"
            fitting = nearest_step(winner.precision, limit.allowed)
            self.winners[key] = Choice(fitting, reason, "target", Rank.SCHEMA)

    def warnings(self) -> list[str]:
        """A warning for each request or rule that lost, or that named nothing with a precision."""
        found: Counter[str] = Counter()
        for key, request in self._requests.items():
            winner, rule = self.winners[key], self._rules.get(key)
            if winner.precision is not request.precision:
                found[f"{request.origin} cannot have {request.precision}: {winner.reason}"] += 1
            elif rule and self._is_above(rule, request):
                found[f"{request.origin} overrides a safety rule: {rule.reason}"] += 1
        for key, rule in self._rules.items():
            winner = self.winners[key]
            # What a converted model already has was decided, and reported, when it was converted.
            if winner.origin in ("holder", "target") and self._is_above(rule, winner):
                found[f"the rule {rule.origin} cannot have {rule.precision}: {winner.reason}"] += 1
        texts = [text if n == 1 else f"{text} ({n} places)" for text, n in found.items()]
        idle = [line for line, has_keys in self._lines.items() if not has_keys]
        idle += (
            f"the rule {name}"
            for name, has_keys in self._rule_names.items()
            if not has_keys and name not in self._target.rules  # built-in rules may pin nothing
        )
        return texts + [
            f"{origin} changes nothing: what it names has no precision to choose" for origin in idle
        ]

    def _is_above(self, one: Choice, other: Choice) -> bool:
        return self._height.get(one.precision, 99) > self._height.get(other.precision, 99)


# Choices that several solvers make, so that all give the same reason for them.

INHERITS = "its input has that precision"
INHERITED = {precision: Choice(precision, INHERITS, rank=Rank.INHERITED) for precision in Precision}


def lowest_by_default(target: Target) -> Choice:
    """The choice for a layer about which nothing asks."""
    reason = f"{target.lowest} is the default of the target {target.name}"
    return Choice(target.lowest, reason, "target")


def fixed_choices(graph: Graph, target: Target) -> dict[Node, Choice]:
    """What each activation's fixed scale asks for: the nearest precision that has its bits."""
    by_bits: dict[int, Choice] = {}
    found = {}
    for node, fixed in graph.fixed_activations.items():
        if fixed.bits not in by_bits:
            precision, reason = target.fit(fixed.precision), f"its holder has {fixed.bits} bits"
            by_bits[fixed.bits] = Choice(precision, reason, "holder", Rank.MODEL)
        found[node] = by_bits[fixed.bits]
    return found
