"""Grouping things into batches of a bounded weight."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched_by_weight(things: Iterable[T], weight: Callable[[T], float], limit: float) -> Iterator[list[T]]:
    """Consecutive runs of things that weigh at most `limit` together, or of one thing that weighs more."""
    batch: list[T] = []
    load = 0.0
    for thing in things:
        if batch and load + weight(thing) > limit:
            yield batch
            batch, load = [], 0.0
        batch.append(thing)
        load += weight(thing)
    if batch:
        yield batch


def up_to(limit: float, weight: Callable[[T], float]) -> Callable[[Iterable[T]], Iterator[list[T]]]:
    """`batched_by_weight` as the `batches` of `map_items`."""
    return lambda things: batched_by_weight(things, weight, limit)
