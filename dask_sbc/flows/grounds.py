"""What the items of a batch are composed from: one reference, or each item itself."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from distributed import Future

from dask_sbc.cluster.jobs import run_jobs, submit
from dask_sbc.cluster.run import Run
from dask_sbc.composition.calibration import own_neighbourhood
from dask_sbc.composition.search import Exclusion
from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.flows.footage import Fail, Footage, blame
from dask_sbc.flows.layout import Layout, layouts_of
from dask_sbc.flows.shard_plans import identity, shard_capacity
from dask_sbc.flows.sharding import Unreadable, fit_alone
from dask_sbc.flows.spans import Composer
from dask_sbc.flows.wishes import Wishes
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.contents import State
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import Snapshot
from dask_sbc.store.results import Scoring

OWN_REFERENCES = "self"


class Prior(NamedTuple):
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

    layout: Layout
    composer: Composer
    exclusion: Exclusion | None = None


class Grounds(Protocol):
    key: str
    """Changes whenever an item's result would."""
    scoring: Scoring
    threshold: float | None

    def prepare(self, run: Run, footage: Iterable[Footage], fail: Fail) -> Iterator[Ready]:
        """Get items ready as they are asked for, and copy the description of their reference into the results."""

    def release(self, state: State) -> None:
        """An item that was composed from this state is done."""


class FromReference:
    def __init__(self, results: Folder, reference: Snapshot, rate: float | None, prior: Prior | None) -> None:
        settings = reference.contents.settings
        self._composer = Composer(reference.state, settings, prior.for_settings(settings) if prior else None)
        self._results, self._contents = results, reference.contents
        self.key = key_of(reference.state.key, prior and prior.key)
        self.scoring = Scoring(reference.state.folder.url, prior.url if prior else None)
        self.threshold = reference.threshold(rate)
        reference.warn_if_too_small(rate)

    def prepare(self, run: Run, footage: Iterable[Footage], fail: Fail) -> Iterator[Ready]:
        State(self._results, self._contents.key).write(self._contents)
        return (Ready(layout, self._composer) for layout in layouts_of(footage, self._contents.settings, fail))

    def release(self, state: State) -> None:
        pass


class FromItself:
    """Each item gets a reference of its own, which is removed when the item is done."""

    threshold: float | None = None

    def __init__(self, results: Folder, wishes: Wishes, prior: Prior | None) -> None:
        self._results, self._wishes, self._prior = results, wishes, prior
        self.key = key_of(wishes.caps, wishes.mirror, wishes.ignore, setting("block"), prior and prior.key)
        self.scoring = Scoring(None, prior.url if prior else None)

    def prepare(self, run: Run, footage: Iterable[Footage], fail: Fail) -> Iterator[Ready]:
        def layouts() -> Iterator[Layout]:
            for one in footage:
                yield from layouts_of([one], self._wishes.settings_for([one]), fail)

        def start(layout: Layout) -> Future:
            return submit(run.client, "fit", _fit_own, layout, shard_capacity(layout), self._results)

        for layout, fitted in run_jobs(run.client, layouts(), start):
            settings, source = layout.settings, layout.footage.source
            if isinstance(fitted, SbcError):
                fail(source, blame(source, fitted))
                continue
            composer = Composer(fitted, settings, self._prior.for_settings(settings) if self._prior else None)
            yield Ready(layout, composer, Exclusion(0, own_neighbourhood(layout.grid, settings.step_seconds)))

    def release(self, state: State) -> None:
        state.folder.remove()


def _fit_own(layout: Layout, capacity: int, results: Folder) -> State | SbcError:
    folder = results / OWN_REFERENCES / key_of(identity(layout))
    try:
        contents = fit_alone(layout, folder, capacity)
    except Unreadable as error:
        return SbcError(str(error))
    State(results, contents.key).write(contents)
    return State(folder, contents.key)
