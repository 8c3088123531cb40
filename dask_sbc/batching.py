"""Grouping items into batches of a bounded weight."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def batched_by_weight(items: Iterable[T], weight: Callable[[T], float], limit: float) -> Iterator[list[T]]:
    """Group consecutive items into batches that weigh at most `limit`. A heavier item is a batch of its own."""
    batch: list[T] = []
    total = 0.0
    for item in items:
        if batch and total + weight(item) > limit:
            yield batch
            batch, total = [], 0.0
        batch.append(item)
        total += weight(item)
    if batch:
        yield batch


def up_to(limit: float, weight: Callable[[Any], float]) -> Callable[[Iterable[T]], Iterator[list[T]]]:
    """`batched_by_weight` as the `batches` of `map_items`."""
    return lambda items: batched_by_weight(items, weight, limit)
