"""Learning a camera's usual figure from the footage alone: its perspective from blobs, and its shapes by EM."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run
from dask_sbc.counting.background import is_other_view
from dask_sbc.counting.foreground import foreground
from dask_sbc.counting.sightings import Sighting, sightings
from dask_sbc.engine.sources import FrameSelection
from dask_sbc.errors import SbcError, attempt, counted
from dask_sbc.flows.counting.periods import Footage, Period, read, selections, spread_over
from dask_sbc.flows.mixture.em import Plan, fit_mixture
from dask_sbc.flows.mixture.partitions import Partitions
from dask_sbc.shapes.figures import BODY, MARGIN, WIDEST, Figures, narrowed, single_figures
from dask_sbc.shapes.perspective import Blob, fit_perspective
from dask_sbc.store.counting_model import CountingModel, CountingModelManifest
from dask_sbc.store.manifest import key_of

COMPONENTS, PIXEL_WEIGHTS = 6, "variance"
_GLANCE_FRAMES, _GLANCE_PERIODS, _JOB_FRAMES = 160, 24, 80
_MOST_IN_A_JOB, _MOST = 400, 20_000
_ENOUGH, _FEWEST, _FOR_EACH_COMPONENT = 200, 30, 25  # lone figures
_STRAYS = 8  # whole blobs, which any empty scene may show


class _Survey(NamedTuple):
    """The blobs (n, 5) that lie wholly in the frame, and their masks packed along x."""

    blobs: np.ndarray
    masks: np.ndarray

    @classmethod
    def joining(cls, parts: Sequence["_Survey"], most: int) -> "_Survey":
        blobs, masks = (np.concatenate(arrays) for arrays in zip(_NOTHING, *parts, strict=True))
        kept = spread_over(range(len(blobs)), most)
        return cls(blobs[kept], masks[kept])

    def lone(self) -> int:
        return int(fit_perspective(self.blobs)[1].sum()) if len(self.blobs) else 0


_NOTHING = _Survey(np.zeros((0, len(Blob._fields))), np.zeros((0, BODY + 2 * MARGIN, WIDEST // 8), np.uint8))


def learn(run: Run, batches: Iterable[Sequence[Footage]], label: str) -> CountingModel | None:
    """The model of the commonest view in the first batch, or None if nothing moves in any.

    A glance at a few frames usually shows enough. If not, every frame is looked at, batch after batch.
    """
    found: list[_Survey] = []
    view = None
    for batch in batches:
        periods = [(footage, period) for footage in batch for period in footage.periods]
        some = [periods[place] for place in spread_over(range(len(periods)), _GLANCE_PERIODS)]
        view = _commonest_view(period for _, period in some) if view is None else view
        if view is None:
            continue
        glance = _survey(run, some, view, _GLANCE_FRAMES)
        if _Survey.joining([*found, *glance], _MOST).lone() < _ENOUGH:
            glance = _survey(run, periods, view, None)
        found = [_Survey.joining([*found, *glance], _MOST)]
        if found[0].lone() >= _ENOUGH:
            break
    if view is None or len(found[0].blobs) <= _STRAYS:
        return None
    return _fit(run, found[0], view, label)


def _commonest_view(periods: Iterable[Period]) -> np.ndarray | None:
    views = [background.picture for period in periods if (background := period.background())]
    return min(views, key=lambda view: sum(is_other_view(view, other) for other in views[::3]), default=None)


def _survey(run: Run, periods: Sequence[tuple[Footage, Period]], view: np.ndarray, most: int | None) -> list[_Survey]:
    """What is seen in so many frames of each period, or in all. A file that cannot be read fails later, when placed."""
    planned = []
    for footage, period in periods:
        frames = period.frames[:: footage.stride]
        chosen = spread_over(frames, most or len(frames))
        planned += [(footage, period, chosen[at : at + _JOB_FRAMES]) for at in range(0, len(chosen), _JOB_FRAMES)]
    jobs = ((number, period, selections(footage, frames)) for number, (footage, period, frames) in enumerate(planned))
    run.begin("Looking for lone figures", len(planned))
    found = {}
    for (number, *_), survey in map_items(run.client, each("sight", _sight, view), jobs, on_error=lambda *_: None):
        if len(survey.blobs):
            found[number] = survey
        run.advance()
    return [found[number] for number in sorted(found)]


def _sight(job: tuple[int, Period, list[FrameSelection]], view: np.ndarray) -> _Survey | SbcError:
    _, period, chosen = job
    background = period.background()
    if background is None or is_other_view(background.picture, view):
        return _NOTHING

    def whole() -> Iterator[Sighting]:
        for frame in read(chosen):
            yield from (one for one in sightings(foreground(frame, background)) if one.mask is not None)

    seen = attempt(list[Sighting], whole())
    if isinstance(seen, SbcError):
        return seen
    if not seen:
        return _NOTHING
    blobs, masks = map(np.array, zip(*seen, strict=True))
    return _Survey.joining([_Survey(blobs, np.packbits(masks, axis=-1))], _MOST_IN_A_JOB)


def _fit(run: Run, survey: _Survey, view: np.ndarray, label: str) -> CountingModel:
    perspective, is_lone = fit_perspective(survey.blobs)
    if (lone := int(is_lone.sum())) < _FEWEST:
        raise SbcError(
            f"{label}: shows a figure on its own only {counted(lone, 'time')}, and {_FEWEST} are needed to learn from; "
            "add footage of this camera, or pass the --model of an earlier run"
        )
    run.begin("Learning shapes", 1)
    masks = narrowed(np.unpackbits(survey.masks[is_lone], axis=-1).view(bool))
    components = min(COMPONENTS, max(1, len(np.unique(survey.masks[is_lone], axis=0)) // _FOR_EACH_COMPONENT))
    plan = Plan(components, PIXEL_WEIGHTS, n_init=1, max_iter=30, tol=1e-2, seed=0)
    mixture = fit_mixture(Partitions.of(masks).persisted(), plan, advise=False).mixture
    run.advance()
    means = mixture.means.reshape(-1, *masks.shape[1:])
    single = single_figures(mixture.weights, means)
    weights, size = mixture.weights[single] / mixture.weights[single].sum(), (view.shape[0], view.shape[1])
    key = key_of(size, perspective, hashlib.sha256(weights.tobytes() + means[single].tobytes()).hexdigest())
    manifest = CountingModelManifest(key, size, perspective, lone)
    return CountingModel(manifest, Figures(size, perspective, weights, means[single]), view)
