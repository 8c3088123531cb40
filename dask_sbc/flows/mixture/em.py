"""Distributed EM. The masks are split into packed partitions, whose statistics the workers compute and add up.

Only the statistics and the parameters travel.
"""

import logging
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from numbers import Integral, Real
from operator import add, itemgetter
from typing import Any, Protocol

import dask
import dask.array as da
import numpy as np
import zarr
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from distributed import Client
from distributed.system import MEMORY_LIMIT

from dask_sbc.batching import batched_by_weight
from dask_sbc.cluster.connect import current_client
from dask_sbc.cluster.tasks import VersionedTask, result_of
from dask_sbc.errors import SbcError
from dask_sbc.media.arrays import open_array, path_of
from dask_sbc.media.masks import binary
from dask_sbc.shapes.mixture import InitialStatistics, Mixture, expect, initialise, maximise
from dask_sbc.shapes.packed import FIXED_ONE, pack
from dask_sbc.store.shapes import shape_text

logger = logging.getLogger(__name__)
_MAX_COMPONENTS = 64
_CANDIDATE_COMPONENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, _MAX_COMPONENTS)
NOT_CONVERGED = "EM has not converged after {} iterations; allow more, or raise the tolerance"
_HELD_OUT = 0.2
_MIN_GAIN = 0.002  # of the code length
_PATIENCE = 2
_PARTITION_PIXELS, _PARTITION_MASKS, _MIN_MASKS = 2**26, 2**16, 1024
_READ_PIXELS = 2**22
_FAN_IN = 8
_MEMORY_SHARE = 0.3


@dataclass(frozen=True)
class Partitions:
    """Masks of one `shape` in consecutive partitions: the task that packs each, and its number of masks."""

    tasks: list[Delayed]
    sizes: list[int]
    shape: tuple[int, ...]
    client: Client | None

    @classmethod
    def of(cls, masks: Any) -> "Partitions":
        """Partition a NumPy, Dask or zarr array. Sizes follow the number of threads, and change no result."""
        client, count, pixels = current_client(), masks.shape[0], math.prod(masks.shape[1:])
        threads = CPU_COUNT if client is None else max(1, sum(client.nthreads().values()))
        size = max(_MIN_MASKS, math.ceil(count / (2 * threads)))
        size = max(1, min(size, _PARTITION_MASKS, _PARTITION_PIXELS // pixels))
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

    def subset(self, held_out: bool) -> "Partitions":
        """The masks that are held out for choosing K, or the others."""
        tasks, sizes, start = [], [], 0
        for task, size in zip(self.tasks, self.sizes, strict=True):
            tasks.append(_task("split", _select, task, start, held_out))
            sizes.append(int(np.sum(_is_held_out(start, size) == held_out)))
            start += size
        return replace(self, tasks=tasks, sizes=sizes)

    def map(self, name: str, function: Callable[..., Any], *arguments: Any) -> list[Delayed]:
        """Tasks of `function(words, *arguments)`, one for each partition. The arguments are sent only once."""
        shared = [_node("parameters", argument) for argument in arguments]
        return [_task(name, function, task, *shared) for task in self.tasks]

    def sum(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Compute the sum of `map`'s results, by a tree reduction."""
        level = self.map(name, function, *arguments)
        while len(level) > 1:
            level = [_task("reduce", reduce, add, level[i : i + _FAN_IN]) for i in range(0, len(level), _FAN_IN)]
        return self.compute(level)[0]

    def compute(self, tasks: Sequence[Delayed]) -> list[Any]:
        if self.client is None:
            return list(dask.compute(*tasks))
        return [result_of(future) for future in self.client.compute(list(tasks), retries=1)]


def _task(name: str, function: Callable[..., Any], *arguments: Any) -> Delayed:
    return dask.delayed(VersionedTask(function))(*arguments, dask_key_name=f"sbc-{name}-{uuid.uuid4().hex}")


def _node(name: str, value: Any) -> Delayed:
    return dask.delayed(value, name=f"sbc-{name}-{uuid.uuid4().hex}", traverse=False)


def _is_held_out(start: int, count: int) -> np.ndarray:
    # Steps of the golden ratio cannot alias with a period in the order of the masks.
    return (np.arange(start, start + count) + 1) * 0.6180339887498949 % 1 < _HELD_OUT


def _select(words: np.ndarray, start: int, held_out: bool) -> np.ndarray:
    return words.compress(_is_held_out(start, words.shape[1]) == held_out, axis=1)


def _whole_chunks(masks: Any, rows: int) -> int:
    """Round a number of rows down to whole chunks of the array, but to at least one."""
    chunk = 1 if isinstance(masks, np.ndarray) else int(masks.chunks[0])
    return chunk * max(1, rows // chunk)


def _read(masks: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Read and pack masks a few chunks at a time, so that a whole partition is never in memory unpacked.

    An array on disk is opened anew. If it were sent, a worker that could not see it would read it as empty.
    """
    masks = open_array(masks) if isinstance(masks, str) else masks
    stop = masks.shape[0] if stop is None else stop
    step = _whole_chunks(masks, _READ_PIXELS // math.prod(masks.shape[1:]))
    pieces = (np.asarray(masks[first : min(first + step, stop)]) for first in range(start, stop, step))
    return np.hstack([pack(binary(piece, "masks", remedy="threshold them, as in masks > 0.5")) for piece in pieces])


def _slices(masks: Any, size: int, client: Client | None) -> Iterator[tuple[Delayed, int]]:
    """Partition a NumPy or zarr array into runs of whole chunks, of about `size` masks."""
    size = _whole_chunks(masks, size)
    in_memory = isinstance(masks, np.ndarray) or isinstance(getattr(masks, "store", None), zarr.storage.MemoryStore)
    source = _node("masks", path_of(masks) or masks)
    for start in range(0, masks.shape[0], size):
        stop = min(start + size, masks.shape[0])
        if in_memory and client is not None:
            # Not scattered: what came in a graph can be restored when its worker dies.
            yield client.persist(_task("pack", np.asarray, _node("words", _read(masks, start, stop)))), stop - start
        else:
            yield _task("pack", _read, source, start, stop), stop - start


def _joined_blocks(masks: da.Array, size: int) -> Iterator[tuple[Delayed, int]]:
    """Partition a Dask array by joining its packed blocks, up to `size` masks."""
    whole = masks.rechunk(dict.fromkeys(range(1, masks.ndim), -1))
    blocks = (block for block in zip(whole.to_delayed().ravel(), whole.chunks[0], strict=True) if block[1])
    for batch in batched_by_weight(blocks, itemgetter(1), size):
        pieces, rows = zip(*batch, strict=True)
        yield _task("join", np.hstack, [_task("pack", _read, piece) for piece in pieces]), sum(rows)


@dataclass(frozen=True)
class EMOptions:
    """The checked settings of one fit, as `WeightedBernoulliMixture` describes them."""

    components: int
    pixel_weights: Any
    n_init: int
    max_iter: int
    tol: float
    seed: int

    def __post_init__(self) -> None:
        for name, value in ("n_components", self.components), ("n_init", self.n_init), ("max_iter", self.max_iter):
            if not isinstance(value, Integral) or value < 1:
                raise SbcError(f"{name} must be a whole number of at least 1, not {value!r}")
        if not isinstance(self.tol, Real) or not self.tol >= 0:
            raise SbcError(f"tol must be 0 or more, not {self.tol!r}")
        if isinstance(self.pixel_weights, str) and self.pixel_weights not in ("variance", "uniform"):
            raise SbcError(f"pixel_weights must be 'variance', 'uniform' or an array, not {self.pixel_weights!r}")


@dataclass(frozen=True)
class EMState:
    """Parameters and log-likelihood history of one EM initialisation.

    `history` has each iteration's smoothed log-likelihood, in nats a mask.
    """

    mixture: Mixture
    history: tuple[float, ...] = ()
    converged: bool = False


class EMCheckpoints(Protocol):
    """Stores the state of each named initialisation, from which an interrupted fit resumes."""

    def resume(self, name: str) -> EMState | None: ...

    def record(self, name: str, state: EMState) -> None: ...


def fit_mixture(
    partitions: Partitions,
    options: EMOptions,
    checkpoints: EMCheckpoints | None = None,
    label: str = "masks",
    warn_redundant: bool = True,
) -> EMState:
    """Run EM from each initialisation and return the most likely result, its components by falling weight.

    With `warn_redundant`, log the components that are empty or duplicates.
    """
    initial = partitions.sum("survey", InitialStatistics.of, partitions.pixels, options.components)
    if options.components > len(initial.keys):
        raise SbcError(
            f"{label}: {options.components} components need as many distinct masks, and there are {len(initial.keys)}; "
            "ask for fewer components, or add masks"
        )
    best = _best_start(partitions, initial, options, checkpoints, "fit")
    order = np.argsort(-best.mixture.weights, kind="stable")
    mixture = replace(best.mixture, weights=best.mixture.weights[order], means=best.mixture.means[order])
    if warn_redundant and len(redundant := np.flatnonzero(mixture.redundant(initial.masks))):
        logger.warning("components %s are empty or repeat another; fewer would do", ", ".join(map(str, redundant)))
    return replace(best, mixture=mixture)


def choose_components(
    partitions: Partitions, options: EMOptions, checkpoints: EMCheckpoints
) -> tuple[int, dict[int, float]]:
    """Choose K by held-out code length. Returns K, and the mean bits of a held-out mask for each K tried."""
    training, held_out = partitions.subset(held_out=False), partitions.subset(held_out=True)
    chosen, bits = 1, dict[int, float]()
    if not sum(held_out.sizes):
        return chosen, bits
    initial = training.sum("survey", InitialStatistics.of, training.pixels, _MAX_COMPONENTS)
    for components in _CANDIDATE_COMPONENTS:
        if components > len(initial.keys) or sum(tried > chosen for tried in bits) == _PATIENCE:
            break
        state = _best_start(training, initial, replace(options, components=components), checkpoints, "trial")
        nats = held_out.sum("code", expect, state.mixture.plain().log_joint()).likelihood / FIXED_ONE
        bits[components] = -nats / math.log(2) / sum(held_out.sizes)
        logger.info("K = %d: %.1f bits a held-out mask", components, bits[components])
        if bits[components] < (1 - _MIN_GAIN) * bits[chosen]:
            chosen = components
    if chosen == _MAX_COMPONENTS:
        logger.warning("held-out masks were still getting shorter at K = %d; ask for more with -k", chosen)
    return chosen, bits


def _best_start(
    partitions: Partitions,
    initial: InitialStatistics,
    options: EMOptions,
    checkpoints: EMCheckpoints | None,
    stage: str,
) -> EMState:
    pixel_weights, states = _pixel_weights(options.pixel_weights, initial, partitions.shape), []
    for attempt in range(options.n_init):
        name, rng = f"{stage}-k{options.components}-start{attempt + 1}", np.random.default_rng([options.seed, attempt])
        stored = checkpoints.resume(name) if checkpoints else None
        state = stored or EMState(initialise(initial, options.components, pixel_weights, rng))
        while not state.converged and len(state.history) < options.max_iter:
            state = _iterate(partitions, state, options.tol)
            if checkpoints:
                checkpoints.record(name, state)
        states.append(state)
    return max(states, key=lambda state: state.history[-1])


def _iterate(partitions: Partitions, state: EMState, tol: float) -> EMState:
    statistics = partitions.sum("em", expect, state.mixture.log_joint())
    likelihood = (statistics.likelihood / FIXED_ONE + state.mixture.smoothing_term()) / sum(partitions.sizes)
    converged = bool(state.history) and abs(likelihood - state.history[-1]) < tol
    return EMState(maximise(statistics, state.mixture.pixel_weights), (*state.history, likelihood), converged)


def _pixel_weights(choice: Any, initial: InitialStatistics, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(choice, str):
        return initial.variances if choice == "variance" else np.ones(len(initial.on))
    weights = np.array(choice, np.float64)
    if weights.shape not in (shape, initial.on.shape):
        raise SbcError(
            f"pixel_weights: has shape {weights.shape}, and the masks are {shape_text(shape)}; give one for each pixel"
        )
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise SbcError(
            f"pixel_weights: runs from {weights.min():g} to {weights.max():g}; "
            "give finite weights, none negative and not all 0"
        )
    return weights.ravel()
