"""Storing what a fit has decoded, so that its later stages need not decode it again.

Footage that a reference keeps whole becomes `StoredFootage`. Of longer footage, `CachedChunk` stores what changes.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.still import Window
from dask_sbc.detection.observation import Observation, observed_size
from dask_sbc.detection.schedule import STRETCH_STEPS, SamplingSchedule
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.grid import CellGrid, Chunk, Encode, carried_windows, decoding
from dask_sbc.engine.loading import model_of
from dask_sbc.process_state import one_blas_thread
from dask_sbc.store import migrate
from dask_sbc.store.contents import Contents, PlacedSegment
from dask_sbc.store.manifest import key_of
from dask_sbc.store.reference_arrays import DECODED, ReferenceStore

_LARGEST_CACHED = 2**27  # bytes of a run, which its task holds twice in memory


class StoredFootage(NamedTuple):
    """An item of the working `size`, whose observation is stored. `cells(start, stop)` reads its descriptors."""

    shape: tuple[int, int, int]
    size: tuple[int, int]
    window_steps: int
    observation: Observation
    cells: Callable[[int, int], np.ndarray]

    @classmethod
    def of_format_2(cls, store: ReferenceStore, contents: Contents, number: int) -> "StoredFootage":
        """An item of a reference of that format, which holds its observation and all its cells."""
        member, settings = contents.member(number), contents.settings
        cells = partial(_indexed_cells, store, [one for one in contents.placed([number]) if one.segment.is_plain])
        observation = migrate.stored_observation(store.folder, member, settings)
        return cls(member.grid, settings.working_size(member.item.size), settings.block[0], observation, cells)

    @property
    def schedule(self) -> SamplingSchedule:
        return self.observation.schedule

    def chunk_to_fit(self, start: int, stop: int) -> "StoredChunk":
        return StoredChunk(self, start, stop)

    def snapshot_reader(self, numbers: Sequence[int]) -> Callable[[], list[np.ndarray]]:
        return partial(_snapshots, self.observation, numbers)


class StoredChunk(NamedTuple):
    """Time steps of stored footage. They give what a `Chunk` would, under the encoder that they were described with."""

    footage: StoredFootage
    start: int
    stop: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.stop - self.start, *self.footage.shape[1:]

    def cells(self, encoder: Encoder) -> np.ndarray:
        return self.footage.cells(self.start, self.stop)

    def observe(self, encode: Encode | None = None) -> tuple[list[Window], Observation]:
        footage, schedule = self.footage, replace(self.footage.schedule, origin=self.start)
        part = footage.observation._replace(schedule=schedule).part(*schedule.needs(self.start, self.stop))

        def described(steps: range, box: tuple[slice, ...]) -> np.ndarray:
            return footage.cells(steps.start, steps.stop)[:, *box]

        if encode is None:
            return [], part
        return carried_windows(described, lambda _: part, schedule, self.start, self.shape, footage.window_steps), part


class CachedChunk(NamedTuple):
    """A chunk that is stored under `key` when it is learned from, and read back when it is held out.

    The model is learned in between, so its features are stored, at half precision, and not its cells. One that is
    mostly at rest is not stored, since little of it is read again. It gives the same results either way.
    """

    chunk: Chunk
    store: ReferenceStore
    key: str

    @property
    def most_bytes(self) -> int:
        assert self.chunk.plan is not None
        steps, snapshots = self.chunk.plan.steps, self.chunk.plan.snapshots
        features = 2 * math.prod(self.chunk.shape) * self.chunk.settings.descriptor.dimensions
        return features + _observed_bytes(self.chunk.selection.size, len(steps), len(snapshots))

    def observe(self, encode: Encode | None = None) -> tuple[list[Window], Observation]:
        chunk, store = self.chunk, self.store
        assert chunk.plan is not None
        schedule, steps, snapshots, hours, _ = chunk.plan
        if store.has(f"{DECODED}/{self.key}"):
            features, velocities, pictures = store.load(DECODED, self.key, "features", "velocities", "snapshots")
            seen = Observation(schedule, steps.start, velocities, snapshots.start, pictures, {}, {}, hours)
        else:
            windows, seen = chunk.observe(partial(np.asarray, dtype=np.float16))
            features = np.concatenate([window.cells for window in windows])
            if 2 * sum(window.is_still for window in windows) <= len(windows):
                store.save_decoded(self.key, features=features, velocities=seen.velocities, snapshots=seen.snapshots)
        if encode is None:
            return [], seen

        def described(steps: range, box: tuple[slice, ...]) -> np.ndarray:
            return np.stack([encode(features[step - chunk.start][box].astype(np.float32)) for step in steps])

        depth = chunk.settings.block[0]
        return carried_windows(described, lambda _: seen, schedule, chunk.start, chunk.shape, depth), seen


def cached_chunks(
    store: ReferenceStore, key: str, grids: Mapping[int, CellGrid], runs: Mapping[int, Iterable[range]], room: float
) -> tuple[dict[int, dict[range, CachedChunk]], int]:
    """By item, the first runs of time steps that fit in so many bytes of `room`, and the most that those take."""
    cached, used = dict[int, dict[range, CachedChunk]](), 0
    for item, steps in ((item, steps) for item, own in runs.items() for steps in own):
        chunk = CachedChunk(grids[item].chunk_to_fit(steps.start, steps.stop), store, f"{key}-{item}-{steps.start}")
        if chunk.most_bytes > min(room - used, _LARGEST_CACHED):
            break
        cached.setdefault(item, {})[steps], used = chunk, used + chunk.most_bytes
    return cached, used


def _indexed_cells(store: ReferenceStore, placed: Sequence[PlacedSegment], start: int, stop: int) -> np.ndarray:
    overlaps = ((one, max(start, one.segment.start), min(stop, one.segment.stop)) for one in placed)
    return np.concatenate([store.read_cells(*one) for one in overlaps if one[1] < one[2]])


def _snapshots(observation: Observation, numbers: Sequence[int]) -> list[np.ndarray]:
    return [observation.snapshots[number : number + 1][0] for number in numbers]


@dataclass(frozen=True)
class _DecodedArray:
    """An item's array with a row every `spacing` time steps. It is stored in a group for each stretch."""

    store: ReferenceStore
    key: str
    name: str
    spacing: int = 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read(rows.start, rows.stop)

    def read(self, start: int, stop: int) -> np.ndarray:
        parts, first_step = [], start * self.spacing
        for step in range(first_step - first_step % STRETCH_STEPS, (stop - 1) * self.spacing + 1, STRETCH_STEPS):
            first = -(-step // self.spacing)
            rows = slice(max(0, start - first), stop - first)
            parts.append(self.store.read_decoded(f"{self.key}-{step}", self.name, rows))
        return np.concatenate(parts)


def decoded_bytes(grid: CellGrid) -> int:
    """The most that `decode_once` stores of an item."""
    observed = _observed_bytes(grid.size, grid.shape[0], grid.schedule.snapshots)
    return math.prod(grid.shape) * grid.descriptor.dimensions + observed


def _observed_bytes(size: tuple[int, int], steps: int, snapshots: int) -> int:
    """Velocities take a byte for each observed pixel, and snapshots three."""
    return math.prod(observed_size(size)) * (steps + 3 * snapshots)


def decode_once(
    executor: Executor, store: ReferenceStore, model: str, grids: Mapping[int, CellGrid]
) -> dict[int, StoredFootage]:
    """Store the numbered items under a model. The stretches that an interrupted fit has stored are kept."""
    keys = {number: key_of(model, grid.identity) for number, grid in grids.items()}

    def due() -> Iterator[tuple[str, Chunk]]:
        for number, grid in grids.items():
            for start in range(0, grid.shape[0], STRETCH_STEPS):
                key, stop = f"{keys[number]}-{start}", min(start + STRETCH_STEPS, grid.shape[0])
                if store.has(f"{DECODED}/{key}"):
                    executor.skip(stop - start)
                else:
                    yield key, grid.chunk_to_store(start, stop)

    batches = batched_by_weight(due(), lambda one: one[1].steps, STRETCH_STEPS)
    calls = (Call("observe", _decode, store, model, one, work=sum(chunk.steps for _, chunk in one)) for one in batches)
    deque(executor.run("Decoding", sum(grid.shape[0] for grid in grids.values()), calls), maxlen=0)
    return {number: _opened(store, keys[number], grid) for number, grid in grids.items()}


@one_blas_thread()  # sums must not depend on the number of threads
def _decode(store: ReferenceStore, model: str, batch: Sequence[tuple[str, Chunk]]) -> None:
    encoder = model_of(store, model).encoder
    for key, chunk in batch:
        with decoding():
            windows, observation = chunk.observe(encoder.encode, carry=False)
        cells = np.concatenate([window.cells for window in windows])
        store.save_decoded(key, cells=cells, velocities=observation.velocities, snapshots=observation.snapshots)


def _opened(store: ReferenceStore, key: str, grid: CellGrid) -> StoredFootage:
    schedule, array = grid.schedule, partial(_DecodedArray, store, key)
    snapshots, hours = array("snapshots", schedule.snapshot_steps), grid.hours(range(schedule.snapshots))
    observation = Observation(schedule, 0, array("velocities"), 0, snapshots, {}, {}, hours)
    return StoredFootage(grid.shape, grid.size, grid.settings.block[0], observation, array("cells").read)
