"""What the items of a batch are composed from: one reference, or each item itself."""

import hashlib
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from dask_sbc.cluster.run import Run
from dask_sbc.cluster.tasks import graph_of, map_items
from dask_sbc.composition.search import UNLIMITED, Exclusion
from dask_sbc.config import setting
from dask_sbc.detection import fusion
from dask_sbc.detection.calibration import own_neighbourhood
from dask_sbc.detection.channels import PICTURE_CHANNELS, VIDEO_CHANNELS
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.fit import fit_reference
from dask_sbc.engine.grid import CellGrid, Unreadable, grids_of
from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.sources import Fail, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.flows.scoring.graph import ComposerSpec
from dask_sbc.flows.worker_cache import WorkerStore
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.reference import FittedReference
from dask_sbc.store.result_rows import Scoring
from dask_sbc.store.results_manifest import OWN_REFERENCES, RememberedOptions


class StoredShapePrior(NamedTuple):
    """A stored shape model, read for pricing regions. `key` changes with its values."""

    url: str
    key: str
    prior: ShapePrior

    @classmethod
    def of(cls, options: RememberedOptions) -> "StoredShapePrior | None":
        if (url := options.shape_prior) is None:
            return None
        from dask_sbc.store.shapes import ShapeModel  # slow to import

        weights, means = ShapeModel.read(Folder(url))[1:3]
        if means.ndim not in (3, 4):
            raise SbcError(f"{url}: its masks have the shape {means.shape[1:]}; a prior needs 2-D or 3-D masks")
        key = key_of(means.shape, hashlib.sha256(weights.tobytes() + means.tobytes()).hexdigest())
        return cls(url, key, ShapePrior.of(weights, means))

    def for_settings(self, settings: Settings) -> ShapePrior:
        if not settings.temporal and not self.prior.by_slice:
            raise SbcError(f"{self.url}: is a model of 3-D masks, and images need 2-D ones; fit one with --shape HxW")
        return self.prior


class FromReference:
    """Every item is composed from one fitted reference."""

    def __init__(
        self, results: Folder, reference: FittedReference, options: RememberedOptions, prior: StoredShapePrior | None
    ) -> None:
        settings, alarms = reference.contents.settings, reference.manifest.alarms
        self._recipe = ComposerSpec(reference.state, settings, prior.for_settings(settings) if prior else None, alarms)
        self._results, self._contents = results, reference.contents
        self.threshold = options.threshold or reference.threshold(options.false_alarm_rate)
        versions = fusion.VERSION, [channel.version for channel in settings.channel_types]
        self.key = key_of(reference.state.key, prior and prior.key, alarms, versions)
        family = key_of(reference.state.key, prior and prior.key, alarms.fusion, versions)
        urls = reference.state.folder.url, prior.url if prior else None
        beside = posixpath.relpath(reference.state.folder.url, results.url)
        accepted, catches = sorted(reference.manifest.accepted), reference.catches(self.threshold)
        model = reference.contents.model
        self.scoring = Scoring(*urls, reference.rare_moments(), accepted, family, beside, catches, model)

    def prepare(self, run: Run, probed: Iterable[ProbedSource], fail: Fail) -> Iterator[tuple[CellGrid, ComposerSpec]]:
        """Copy the reference's state into the results, and prepare each item as it is asked for."""
        ReferenceState(self._results, self._recipe.state.key).write(self._contents)
        return ((grid, self._recipe_for(grid)) for grid in grids_of(probed, self._contents.settings, fail))

    def _recipe_for(self, grid: CellGrid) -> ComposerSpec:
        """What has been learned of a file is held out with its whole day, or it would explain itself."""
        if not grid.settings.is_observed:
            return self._recipe
        contents, item = self._contents, grid.probed.item(grid.settings.fps)
        held = (number for number in (contents.number_of(item), *contents.starts_of(item.source)) if number is not None)
        if not (learned := {number: day for number in held if (day := contents.member(number).day)}):
            return self._recipe
        days = tuple(sorted(set(learned.values())))
        exclusion = Exclusion(min(learned), (UNLIMITED, UNLIMITED, UNLIMITED), contents.indexed_on(days))
        return self._recipe._replace(exclusion=exclusion, days=days)

    def holds(self, item: Item) -> bool:
        return self._contents.number_of(item) is not None

    def release(self, state: ReferenceState) -> None:
        """Called when an item that was composed from this state is done."""


class FromItself:
    """Each item gets a reference of its own, which is removed when the item is done."""

    def __init__(
        self, results: Folder, options: FitOptions, threshold: float | None, prior: StoredShapePrior | None
    ) -> None:
        self._results, self._options, self._prior = results, replace(options, alarms=False), prior
        self.threshold = threshold
        versions = VIDEO_CHANNELS[0].version, PICTURE_CHANNELS[0].version
        self.key = key_of(options.caps, options.mirror, options.ignore, setting("block"), prior and prior.key, versions)
        self.scoring = Scoring(None, prior.url if prior else None, accepted=[], family=self.key)

    def prepare(self, run: Run, probed: Iterable[ProbedSource], fail: Fail) -> Iterator[tuple[CellGrid, ComposerSpec]]:
        for grid, fitted in map_items(
            run.client,
            graph_of(lambda grid: Call("fit", _fit_own, grid, setting("shard-bytes"), self._results)),
            (grid for one in probed for grid in grids_of([one], self._options.settings_for([one]), fail)),
            blame=lambda grid: grid.probed.source.url,
            on_error=lambda grid, error: fail(grid.probed.source, error),
        ):
            prior = self._prior.for_settings(grid.settings) if self._prior else None
            exclusion = Exclusion(0, own_neighbourhood(grid.shape, grid.settings.step_seconds))
            yield grid, ComposerSpec(fitted, grid.settings, prior, exclusion=exclusion)

    def holds(self, item: Item) -> bool:
        return False

    def release(self, state: ReferenceState) -> None:
        state.folder.remove()


ReferenceProvider = FromReference | FromItself
"""Each has a `threshold`, and a `scoring` whose `key` changes whenever an item's result would."""


def _fit_own(grid: CellGrid, shard_bytes: int, results: Folder) -> ReferenceState | SbcError:
    store = WorkerStore(results / OWN_REFERENCES / key_of(grid.identity))
    try:
        contents, _ = fit_reference([grid.probed], grid.settings, Executor(), store, shard_bytes=shard_bytes)
    except Unreadable as error:
        return SbcError(str(error))
    ReferenceState(results, key := contents.new_key()).write(contents)
    return ReferenceState(store.folder, key)
