"""Splitting an array of masks into packed partitions, and mapping and summing over them in a fixed order."""

import math
import operator
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from distributed import Client
from distributed.system import MEMORY_LIMIT
from scipy.sparse import issparse

from dask_sbc.cluster.connect import current_client
from dask_sbc.cluster.jobs import result_of
from dask_sbc.cluster.task import Task
from dask_sbc.errors import SbcError
from dask_sbc.media.arrays import open_array, path_of
from dask_sbc.media.masks import binary
from dask_sbc.shapes.packed import pack
from dask_sbc.store.masks import Masks

_PARTITION_PIXELS, _PARTITION_MASKS, _FEWEST_MASKS = 2**26, 2**16, 1024
_READ_PIXELS = 2**22
_FAN_IN = 8
_MEMORY_SHARE = 0.3


def as_masks(given: Any) -> Any:
    """Check an array, a masks store or its path, and return a sliceable array (n, ...) without loading it."""
    if isinstance(given, str | os.PathLike):
        given = Masks(given)
    if isinstance(given, Masks):
        return given.array
    if issparse(given._meta if isinstance(given, da.Array) else given):
        raise SbcError("masks: sparse input is not taken; make it dense, as with toarray()")
    if isinstance(given, zarr.Group) and "masks" in given:
        given = given["masks"]
    if isinstance(given, da.Array):
        given = given.copy().compute_chunk_sizes() if np.isnan(given.shape).any() else given
    elif not isinstance(given, zarr.Array):
        try:
            given = np.asarray(given)
        except ValueError:
            raise SbcError("masks: have several sizes; bring them to one with `masks ingest --shape`") from None
    if given.ndim < 2 or 0 in given.shape:
        raise SbcError(f"masks: an array of shape {given.shape} holds no masks; give one of shape (n, ...)")
    return given


@dataclass(frozen=True)
class Partitions:
    """Masks of one `shape` in consecutive partitions: the task that packs each, and its number of masks."""

    tasks: list[Delayed]
    sizes: list[int]
    shape: tuple[int, ...]
    client: Client | None

    @classmethod
    def of(cls, masks: Any) -> "Partitions":
        """Partition what `as_masks` returns. Sizes follow the cluster's threads, since no result depends on them."""
        client, count, pixels = current_client(), masks.shape[0], math.prod(masks.shape[1:])
        threads = CPU_COUNT if client is None else max(1, sum(client.nthreads().values()))
        size = max(
            1, min(_PARTITION_PIXELS // pixels, _PARTITION_MASKS, max(_FEWEST_MASKS, -(-count // (2 * threads))))
        )
        partitions = _joined_blocks(masks, size) if isinstance(masks, da.Array) else _slices(masks, size, client)
        tasks, sizes = zip(*partitions, strict=True)
        return cls(list(tasks), list(sizes), tuple(masks.shape[1:]), client)

    @property
    def pixels(self) -> int:
        return math.prod(self.shape)

    def persisted(self) -> "Partitions":
        """Keep the partitions in memory if they fit with room to spare. If not, every pass reads them again."""
        memory = MEMORY_LIMIT
        if self.client is not None:
            workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
            memory = sum(worker["memory_limit"] or MEMORY_LIMIT for worker in workers) or memory
        if sum(self.sizes) * self.pixels / 8 > _MEMORY_SHARE * memory:
            return self
        tasks = dask.persist(*self.tasks) if self.client is None else self.client.persist(self.tasks)
        return replace(self, tasks=list(tasks))

    def split(self, share: float) -> tuple["Partitions", "Partitions"]:
        """Split into training and held-out masks. The held-out `share` is spread evenly."""
        runs = list(zip(self.tasks, np.cumsum([0, *self.sizes[:-1]]).tolist(), self.sizes, strict=True))
        rest, chosen = (
            replace(
                self,
                tasks=[_task("split", _side, task, start, share, side) for task, start, _ in runs],
                sizes=[int((_is_chosen(start, size, share) == side).sum()) for _, start, size in runs],
            )
            for side in (False, True)
        )
        return rest, chosen

    def map(self, name: str, function: Callable[..., Any], *arguments: Any) -> list[Delayed]:
        """Tasks of `function(words, *arguments)`, one for each partition. The arguments are sent only once."""
        shared = [_node("parameters", argument) for argument in arguments]
        return [_task(name, function, task, *shared) for task in self.tasks]

    def sum(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Compute the sum of `map`'s results, by a tree reduction."""
        level = self.map(name, function, *arguments)
        while len(level) > 1:
            level = [_task("reduce", _add, *level[i : i + _FAN_IN]) for i in range(0, len(level), _FAN_IN)]
        return self.compute(level)[0]

    def compute(self, tasks: Sequence[Delayed]) -> list[Any]:
        if self.client is None:
            return list(dask.compute(*tasks))
        return [result_of(future) for future in self.client.compute(list(tasks), retries=1)]


def _task(name: str, function: Callable[..., Any], *arguments: Any) -> Delayed:
    key = f"sbc-{name}-{uuid.uuid4().hex}"
    task: Delayed = dask.delayed(Task(function))(*arguments, dask_key_name=key)
    return task


def _node(name: str, value: Any) -> Delayed:
    node: Delayed = dask.delayed(value, name=f"sbc-{name}-{uuid.uuid4().hex}", traverse=False)
    return node


def _add(*terms: Any) -> Any:
    return reduce(operator.add, terms)


def _is_chosen(start: int, count: int, share: float) -> np.ndarray:
    # Steps of the golden ratio cannot alias with a period in the order of the masks.
    return (np.arange(start, start + count) + 1) * 0.6180339887498949 % 1 < share


def _side(words: np.ndarray, start: int, share: float, side: bool) -> np.ndarray:
    return words.compress(_is_chosen(start, words.shape[1], share) == side, axis=1)


def _chunk_rows(masks: Any) -> int:
    return 1 if isinstance(masks, np.ndarray) else int(masks.chunks[0])


def _read(masks: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Read and pack masks a few chunks at a time, so that a whole partition is never in memory unpacked.

    An array on disk is opened anew. If it were sent, a worker that could not see it would read it as empty.
    """
    masks = open_array(masks) if isinstance(masks, str) else masks
    stop, rows = masks.shape[0] if stop is None else stop, _chunk_rows(masks)
    step = rows * max(1, _READ_PIXELS // (rows * math.prod(masks.shape[1:])))
    pieces = (np.asarray(masks[first : min(first + step, stop)]) for first in range(start, stop, step))
    return _join(*(pack(binary(piece, "masks", remedy="threshold them, as in masks > 0.5")) for piece in pieces))


def _join(*pieces: np.ndarray) -> np.ndarray:
    return np.hstack(pieces)


def _slices(masks: Any, size: int, client: Client | None) -> Iterator[tuple[Delayed, int]]:
    size = _chunk_rows(masks) * max(1, size // _chunk_rows(masks))
    is_here = isinstance(masks, np.ndarray) or isinstance(getattr(masks, "store", None), zarr.storage.MemoryStore)
    source = _node("masks", path_of(masks) or masks)
    for start in range(0, masks.shape[0], size):
        stop = min(start + size, masks.shape[0])
        if is_here and client is not None:
            # Not scattered: what came in a graph can be restored when its worker dies.
            yield client.persist(_task("pack", _join, _node("words", _read(masks, start, stop)))), stop - start
        else:
            yield _task("pack", _read, source, start, stop), stop - start


def _joined_blocks(masks: da.Array, size: int) -> Iterator[tuple[Delayed, int]]:
    whole = masks.rechunk(dict.fromkeys(range(1, masks.ndim), -1))
    pieces: list[Delayed] = []
    count = 0
    for block, rows in zip(whole.to_delayed().ravel(), whole.chunks[0], strict=True):
        if pieces and count + rows > size:
            yield _task("join", _join, *pieces), count
            pieces, count = [], 0
        if rows:
            pieces.append(_task("pack", _read, block))
            count += rows
    if pieces:
        yield _task("join", _join, *pieces), count
