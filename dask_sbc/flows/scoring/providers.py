"""What the items of a batch are composed from: one reference, or each item itself."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

from distributed import Future

from dask_sbc.cluster.jobs import graph_of, map_items, submit
from dask_sbc.cluster.run import Run
from dask_sbc.composition.search import Exclusion
from dask_sbc.config import setting
from dask_sbc.detection.calibration import own_neighbourhood
from dask_sbc.engine.grid import CellGrid, grids_of
from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.shard_plans import identity, shard_capacity
from dask_sbc.engine.sources import Fail, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.flows.reference.shards import Unreadable, fit_alone
from dask_sbc.flows.scoring.graph import Recipe
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import Snapshot
from dask_sbc.store.results_manifest import OWN_REFERENCES, Scoring
from dask_sbc.store.state import State


class Prior(NamedTuple):
    """A stored shape model, read for pricing regions. `key` changes with its values."""

    url: str
    key: str
    prior: ShapePrior

    @classmethod
    def read(cls, folder: Folder) -> "Prior":
        from dask_sbc.store.shape_model import read_prototypes

        weights, means = read_prototypes(folder)
        if means.ndim not in (3, 4):
            raise SbcError(f"{folder}: its masks have the shape {means.shape[1:]}; a prior needs 2-D or 3-D masks")
        key = key_of(means.shape, hashlib.sha256(weights.tobytes() + means.tobytes()).hexdigest())
        return cls(folder.url, key, ShapePrior.of(weights, means))

    def for_settings(self, settings: Settings) -> ShapePrior:
        if not settings.temporal and not self.prior.by_slice:
            raise SbcError(f"{self.url}: is a model of 3-D masks, and images need 2-D ones; fit one with --shape HxW")
        return self.prior


class Ready(NamedTuple):
    """An item with what it is composed from."""

    grid: CellGrid
    recipe: Recipe
    exclusion: Exclusion | None = None


class ReferenceProvider(Protocol):
    key: str
    """Changes whenever an item's result would."""
    scoring: Scoring
    threshold: float | None

    def prepare(self, run: Run, probed: Iterable[ProbedSource], fail: Fail) -> Iterator[Ready]:
        """Get items ready as they are asked for, and copy the description of their reference into the results."""

    def release(self, state: State) -> None:
        """An item that was composed from this state is done."""


class FromReference:
    """Every item is composed from one fitted reference."""

    def __init__(self, results: Folder, reference: Snapshot, threshold: float | None, prior: Prior | None) -> None:
        settings, alarms = reference.contents.settings, reference.manifest.alarms
        self._recipe = Recipe(reference.state, settings, prior.for_settings(settings) if prior else None, alarms=alarms)
        self._results, self._contents, self.threshold = results, reference.contents, threshold
        self.key = key_of(reference.state.key, prior and prior.key, *filter(None, alarms))
        self.scoring = Scoring(reference.state.folder.url, prior.url if prior else None, reference.outliers())

    def prepare(self, run: Run, probed: Iterable[ProbedSource], fail: Fail) -> Iterator[Ready]:
        State(self._results, self._recipe.state.key).write(self._contents)
        return (Ready(grid, self._recipe) for grid in grids_of(probed, self._contents.settings, fail))

    def release(self, state: State) -> None:
        pass


class FromItself:
    """Each item gets a reference of its own, which is removed when the item is done."""

    def __init__(self, results: Folder, options: FitOptions, threshold: float | None, prior: Prior | None) -> None:
        self._results, self._options, self._prior = results, replace(options, alarms=False), prior
        self.threshold = threshold
        self.key = key_of(options.caps, options.mirror, options.ignore, setting("block"), prior and prior.key)
        self.scoring = Scoring(None, prior.url if prior else None)

    def prepare(self, run: Run, probed: Iterable[ProbedSource], fail: Fail) -> Iterator[Ready]:
        def grids() -> Iterator[CellGrid]:
            for one in probed:
                yield from grids_of([one], self._options.settings_for([one]), fail)

        def start(grid: CellGrid) -> Future:
            return submit(run.client, "fit", _fit_own, grid, shard_capacity(grid), self._results)

        for grid, fitted in map_items(
            run.client,
            graph_of(start),
            grids(),
            blame=lambda grid: grid.probed.source.url,
            on_error=lambda grid, error: fail(grid.probed.source, error),
        ):
            settings = grid.settings
            recipe = Recipe(fitted, settings, self._prior.for_settings(settings) if self._prior else None)
            yield Ready(grid, recipe, Exclusion(0, own_neighbourhood(grid.shape, settings.step_seconds)))

    def release(self, state: State) -> None:
        state.folder.remove()


def _fit_own(grid: CellGrid, capacity: int, results: Folder) -> State | SbcError:
    folder = results / OWN_REFERENCES / key_of(identity(grid))
    try:
        state, contents = fit_alone(grid, folder, capacity)
    except Unreadable as error:
        return SbcError(str(error))
    State(results, state.key).write(contents)
    return state
