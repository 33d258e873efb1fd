"""The sizes that `shapes` sends when it is given none, and the room that they need."""

from collections.abc import Mapping, Sequence
from typing import Any

from crosspath.base.cases import Recipe
from crosspath.base.errors import NoCalls

# A first size, a second, one that is not round, the special case 1, and a large one.
_ONE_KEY = {"seq": (16, 32, 33, 1, 128), "batch": (2, 4, 5, 1, 8)}
# Requests join, all grow by a token, one long one is left, a burst comes, and a shape returns.
_BATCHES = (2, 4, 4, 1, 8, 4)
_LENGTHS = (48, 64, 65, 200, 128, 64)
_SERVING = {"batch": _BATCHES, "context": _LENGTHS, "seq": _LENGTHS}


def default_steps(recipe: Recipe, serving: bool) -> list[dict[str, int]]:
    sizes = recipe.sizes or {}
    if serving:
        keys = [key for key in _SERVING if key in sizes]
        keys = [key for key in keys if key not in recipe.params] or keys
        return [{key: _SERVING[key][step] for key in keys} for step in range(len(_BATCHES))]
    key = next((key for key in _ONE_KEY if key in sizes), None)
    if key is None:
        raise NoCalls(
            f"{recipe.name} has no calls to send.",
            "Pass --sweep KEY=A,B,C for an argument of its function, or define calls() beside it.",
        )
    return [{key: size} for size in _ONE_KEY[key]]


def room_for_largest(recipe: Recipe, steps: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """A block allocates for `max_KEY`. Unless that is set, it is the sweep's largest KEY."""
    return {
        f"max_{key}": max(step[key] for step in steps)
        for key in (steps[0] if steps else ())
        if f"max_{key}" in (recipe.sizes or ()) and f"max_{key}" not in recipe.params
    }
