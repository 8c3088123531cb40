"""A *take* is the time steps of an item from one long pause of its recorder to the next."""

from bisect import bisect_right
from collections.abc import Sequence


def take_around(step: int, cuts: Sequence[int], item_steps: int) -> range:
    """The take that holds a time step. `cuts` are the first steps of all takes but the first, ascending."""
    before = bisect_right(cuts, step)
    return range(cuts[before - 1] if before else 0, cuts[before] if before < len(cuts) else item_steps)
