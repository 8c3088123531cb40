"""Finding the copies in a section of a query.

Its keys propose candidates, which are verified in order of their support: a candidate's crop, speed and time offset are
fitted, and the copy is followed both ways in time.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.ndimage import convolve1d

from dask_sbc.imaging.filters import blur
from dask_sbc.retrieval.copies.evidence import agreeing_frames, best_prefix, best_run, picture_evidence, video_evidence
from dask_sbc.retrieval.copies.keys import CHANGE_SECONDS, SPEED_RANGE, Candidate, query_keys, rank_candidates
from dask_sbc.retrieval.copies.shards import ShardedKeys
from dask_sbc.retrieval.copies.spans import CopiedSpan, suppress_redundant, suppresses
from dask_sbc.retrieval.copies.thumbnails import GreyFrames, Thumbnails, UnitBox, content_box, to_thumbnails

MIN_EVIDENCE = 60.0
"""The bits that a span needs by default. docs/figures.md has what copies and look-alikes reach."""
_MAX_FAILURES, _FAILURE_SECONDS = 9, 0.8  # the budget of failed fits around a frame, whatever the archive's size
_MAX_PICTURE_FAILURES = 12  # a picture has only the one frame
_SAME_SECONDS, _SAME_OFFSET = 1.0, 0.1
_CROWDED = 3  # a frame with this many sources is looked up again

_COARSE_TO_FINE, _FINE = (2.0,) * 4 + (1.0,) * 3 + (0.0,) * 2, (0.0,) * 3  # the blur of each Gauss-Newton step
_MAX_MISFIT, _MIN_GAIN, _MIN_SIDE, _CONVERGED = 0.3, 0.1, 0.2, 0.05
_MARGIN = 1.5  # pixels at a picture's edge, where the blur mixes in what the other picture lacks
_SEED_SECONDS, _SEARCH_SECONDS = 0.6, 1.0
_TRIED_SPEEDS = np.geomspace(*SPEED_RANGE, 25)
_SPEED_BITS, _BOX_BITS, _PROMISING_BITS = 6.0, 16.0, 3.0
_JITTER_SECONDS, _ALIASED = 0.025, 1.5
_MIN_SECONDS = 0.4  # a shorter span is a single pose, which periodic motion repeats almost exactly
_ALTERED_SIGMA, _ALTERED_GREYS = 1.5, 8.0  # under this blur, scaling and compression change less than this
_REFITS, _FITTED_FRAMES = 2, 6


class CopyIndex(NamedTuple):
    """An archive of pictures, or of videos, as the search reads it.

    `timings` (sources, 2) holds the start and period of each source's thumbnails.
    """

    is_still: bool
    thumbnails: Sequence[Thumbnails]
    timings: np.ndarray
    keys: ShardedKeys


class CopyCriteria(NamedTuple):
    """Which copies to find. Unless the search is `exhaustive`, footage with very many sources gives only some."""

    mirror: bool
    min_evidence: float = MIN_EVIDENCE
    exhaustive: bool = True


class SectionCopies(NamedTuple):
    """The copies in a section of a query, and whether anything moves in that section."""

    spans: list[CopiedSpan]
    has_motion: bool


def find_copies(query: GreyFrames, index: CopyIndex, criteria: CopyCriteria, skipped: Collection[int]) -> SectionCopies:
    """Search all sources of an index except the `skipped` ones."""
    keys, spans = query_keys(query, index.is_still, criteria.mirror), list[CopiedSpan]()
    has_motion = bool(len(keys.times))
    while n := len(keys.times):
        found = index.keys.neighbours(keys.keys, [*skipped, *(span.source for span in spans)])
        spans += (new := _verify(query, index, criteria, rank_candidates(keys, found, index.timings)))
        # Where several sources have filled a frame's neighbours, they may hide more, so search again without them.
        sources = sum(((span.start <= keys.times) & (keys.times <= span.end) for span in new), np.zeros(n))
        keys = keys.where((sources >= _CROWDED) & criteria.exhaustive)
    return SectionCopies(spans, has_motion)


def _verify(
    query: GreyFrames, index: CopyIndex, criteria: CopyCriteria, candidates: Iterable[Candidate]
) -> list[CopiedSpan]:
    max_failures = _MAX_PICTURE_FAILURES if index.is_still else _MAX_FAILURES
    by_source: dict[int, list[CopiedSpan]] = {}
    failures: list[Candidate] = []
    for candidate in candidates:
        near = [failure for failure in failures if abs(failure.time - candidate.time) < _FAILURE_SECONDS]
        known = by_source.setdefault(candidate.source, [])
        if len(near) >= max_failures or _was_tried(candidate, near) or _is_explained(candidate, known):
            continue
        verifier = _Verifier(query, index.thumbnails[candidate.source], candidate)
        fit = verifier.initial_fit()
        span = fit and (verifier.match_picture(fit) if index.is_still else verifier.match_video(fit))
        if span and span.evidence >= criteria.min_evidence and not any(suppresses(other, span) for other in known):
            known.append(span)
        if not _is_explained(candidate, known):
            failures.append(candidate)
    spans = [span for known in by_source.values() for span in known]
    return spans if index.is_still else suppress_redundant(spans)


def _was_tried(candidate: Candidate, failures: Iterable[Candidate]) -> bool:
    """Whether this part of the source has failed twice, or once from the same start. A single fit can diverge."""
    same = [
        failure
        for failure in failures
        if (failure.source, failure.mirrored) == (candidate.source, candidate.mirrored)
        and abs(failure.time - candidate.time) < _SAME_SECONDS / 2
        and abs(failure.source_time - candidate.source_time) < _SAME_SECONDS
    ]
    return len(same) > 1 or any(
        failure.crop == candidate.crop and abs(failure.offset - candidate.offset) < _SAME_OFFSET for failure in same
    )


def _is_explained(candidate: Candidate, spans: Iterable[CopiedSpan]) -> bool:
    """Whether the candidate lies on one of the spans that were found in its source."""
    return any(
        span.start - 0.1 <= candidate.time <= span.end + 0.1
        and abs(span.source_time(candidate.time) - candidate.source_time) < _SAME_SECONDS
        for span in spans
    )


class Alignment(NamedTuple):
    """The map from a query to its source, in space, time and brightness.

    The query's frame lies in `box` of the source's, and the two `content` boxes lie inside each one's bars. At `time`
    the query shows the source's `source_time`, and plays `speed` times as fast. Its contrast is `gain` times as high.
    """

    box: UnitBox
    query_content: UnitBox
    source_content: UnitBox
    time: float
    source_time: float
    speed: float = 1.0
    gain: float | None = None

    @property
    def shared_box(self) -> UnitBox:
        """The part of the source's frame that both show."""
        return self.box.compose(self.query_content).intersection(self.source_content)

    @property
    def is_retimed(self) -> bool:
        return abs(math.log(self.speed)) > 0.02

    def window(self, size: tuple[int, int]) -> list[slice]:
        """The rows and columns of `shared_box` in a thumbnail of `size`, less a margin."""
        margin = min(_MARGIN, min(size) / 16)
        edges = np.multiply(self.shared_box, np.repeat(size, 2)).reshape(2, 2)
        return [slice(round(low + margin), max(round(high - margin), 0)) for low, high in edges]

    def source_times(self, times: np.ndarray) -> np.ndarray:
        return np.asarray(self.source_time + self.speed * (times - self.time))

    def retimed(self, offset: float, speed_change: float) -> "Alignment":
        speed = np.clip(self.speed + speed_change, 0.9 * SPEED_RANGE[0], 1.1 * SPEED_RANGE[1])
        return self._replace(source_time=self.source_time + float(offset), speed=float(speed))


class _CopiedFrames(NamedTuple):
    """The times of the first and the last query frame that seem copied, and their evidence."""

    first: float
    last: float
    bits: float


class _Verifier:
    """Aligns a query with the source of one candidate, and measures the evidence of a copy."""

    def __init__(self, query: GreyFrames, source: Thumbnails, candidate: Candidate) -> None:
        self.query = query._replace(pictures=query.pictures[:, :, ::-1]) if candidate.mirrored else query
        self.source, self.grid, self.candidate = source, source.grid, candidate

    def initial_fit(self) -> Alignment | None:
        """Register the candidate's two frames, starting from its crop."""
        candidate, times = self.candidate, np.array([self.candidate.time])
        source_content = content_box(self.source.at(np.array([candidate.source_time]))[0][0])
        query_content = content_box(self.query.at(times, self.grid.blur)[0])
        box = candidate.frame_box(source_content)
        fit = Alignment(box, query_content, source_content, candidate.time, candidate.source_time)
        return self._register(fit, times, _COARSE_TO_FINE)

    def match_picture(self, fit: Alignment) -> CopiedSpan | None:
        """The copy, if the query and the source are pictures that agree."""
        if np.allclose(fit.box, UnitBox(), atol=0.01):  # with equal framing, what looks like bars is compared too
            fit = fit._replace(query_content=UnitBox(), source_content=UnitBox())
        window = fit.window(self.grid.size)
        query = to_thumbnails(self.query.pictures[0].astype(np.float32), fit.box, self.grid.size)[*window]
        found = picture_evidence(query, self.source.read(0, 1)[0].astype(np.float32)[*window])
        return found and self._span(fit, (0, 0, 0, 0), *found)

    def match_video(self, fit: Alignment) -> CopiedSpan | None:
        """The copied span around the candidate, if there is one. It is grown and refitted while its evidence holds."""
        seed = max(_SEED_SECONDS, 3 * max(self.query.period, self.grid.period))
        start, end = fit.time - seed, fit.time + seed
        # On a plain background one frame does not determine the box. What moves in the frames around it does.
        fit = self._refit(self._coarse_timing(fit, seed), start, end, _COARSE_TO_FINE[5:])
        fit, run = self._measure(fit, start, end)
        if run is None or run.bits < _PROMISING_BITS:
            return None
        for attempt in count():
            trial = self._refit(fit, run.first, run.last, _FINE) if attempt < _REFITS else fit
            reach = max(seed, run.last - run.first)
            trial, longer = self._measure(trial, run.first - reach, run.last + reach)
            if longer is None or longer.bits < 0.9 * run.bits:
                break
            has_grown = longer.last - longer.first > run.last - run.first + reach / 4
            fit, run = trial, longer
            if not has_grown:
                break
        if run.last - run.first < _MIN_SECONDS:
            return None
        # A fitted speed or crop is a free parameter, and costs bits.
        bits = run.bits - _SPEED_BITS * fit.is_retimed
        bits -= _BOX_BITS * (fit.shared_box.area < 0.95 * fit.source_content.area)
        start, end = run.first, run.last + self._stride(fit) * self.query.period
        source_start, source_end = fit.source_times(np.array([start, end])).tolist()
        return self._span(fit, (start, end, source_start, source_end), bits)

    def _span(
        self, fit: Alignment, times: tuple[float, float, float, float], bits: float, has_patch: bool = False
    ) -> CopiedSpan:
        samples = np.linspace(*times[:2], _FITTED_FRAMES + 2)[1:-1]
        difference = self._query_at(fit._replace(gain=1), samples) - self._source_at(fit, fit.source_times(samples))[0]
        is_edited = bool(np.abs(blur(difference.mean(axis=0), _ALTERED_SIGMA)).max() > _ALTERED_GREYS)
        source, mirrored = self.candidate.source, self.candidate.mirrored
        return CopiedSpan(
            *(source, mirrored, *times, fit.shared_box, fit.source_content, bits),
            query_box=fit.box.inverse().compose(fit.shared_box),
            query_content=fit.query_content,
            is_altered=is_edited or has_patch or mirrored or fit.is_retimed,
            has_patch=has_patch,
        )

    def _stride(self, fit: Alignment) -> int:
        """The number of query frames per thumbnail of the source."""
        return max(1, round(self.grid.period / fit.speed / self.query.period))

    def _frame_times(self, fit: Alignment, start: float, end: float) -> np.ndarray:
        """The query's times to compare in [start, end], as far as the source covers them."""
        times, slack = self.query.times[: -1 : self._stride(fit)], self.grid.period / 2
        source_times = fit.source_times(times)
        is_covered = (source_times >= self.grid.start - slack) & (source_times <= self.grid.end + slack)
        return np.asarray(times[is_covered & (times >= start) & (times <= end)])

    def _query_at(self, fit: Alignment, times: np.ndarray) -> np.ndarray:
        """The query's frames, warped to the shared window of the source's thumbnails."""
        pictures = to_thumbnails(self.query.at(times, self.grid.blur / fit.speed), fit.box, self.grid.size)
        return np.asarray(pictures[:, *fit.window(self.grid.size)] / np.float32(fit.gain))

    def _source_at(self, fit: Alignment, source_times: np.ndarray) -> list[np.ndarray]:
        """The shared window of the source's thumbnails, and of their time derivatives."""
        return [planes[:, *fit.window(self.grid.size)] for planes in self.source.at(source_times)]

    def _refit(self, fit: Alignment, start: float, end: float, blurs: tuple[float, ...]) -> Alignment:
        """Register a few frames in [start, end]. If that fails, the alignment stays as it is."""
        times = self._frame_times(fit, start, end)
        times = times[np.unique(np.linspace(0, len(times) - 1, min(len(times), _FITTED_FRAMES)).astype(int))]
        return (self._register(fit, times, blurs) or fit) if len(times) else fit

    def _register(self, fit: Alignment, times: np.ndarray, blurs: tuple[float, ...]) -> Alignment | None:
        """Fit the query's frames at `times` to the source by Gauss-Newton steps. Returns None if they do not fit.

        Each step is taken under the next of `blurs`, since more blur widens the basin of convergence. A single frame
        fits only the box. Several also fit the offset and speed, which on a plain background can mimic a moved box.
        """
        size, period, step = self.grid.size, self.grid.period, 0
        frames = self.query.at(times, self.grid.blur / fit.speed)
        y, x = ((np.arange(side, dtype=np.float32) + 0.5) / side for side in size)
        while step < len(blurs):
            rows, columns = fit.window(size)
            if min(rows.stop - rows.start, columns.stop - columns.start) < max(3, _MIN_SIDE * min(size)):
                return None
            planes = np.stack([to_thumbnails(frames, fit.box, size), *self.source.at(fit.source_times(times))])
            planes = blur(planes[..., rows, columns], blurs[step]) if blurs[step] else planes[..., rows, columns]
            query, source, rates = planes - planes.mean(axis=(2, 3), keepdims=True)
            dy, dx = np.gradient(source, axis=(1, 2))
            rates = rates * np.float32(period * (len(times) > 1))
            ramp = (times - fit.time).astype(np.float32)[:, None, None]
            edges = dy * (1 - y[rows, None]), dy * y[rows, None], dx * (1 - x[columns]), dx * x[columns]
            jacobian = np.stack([source, np.ones_like(query), *edges, rates, rates * ramp]).reshape(8, -1)
            solution, misfit = _robust_fit(jacobian, query.ravel(), (dy**2 + dx**2).ravel(), fit.gain)
            if not (gain := float(solution[0])) > _MIN_GAIN:
                return None
            moves = np.clip(solution[2:] / gain, -3, 3)  # of the four edges in pixels, and of the timing in steps
            box = UnitBox(*(np.array(UnitBox()) + moves[:4] / np.repeat(size, 2)).tolist()).compose(fit.box)
            fit = fit._replace(box=box, gain=gain).retimed(*moves[4:] * period)
            has_converged = np.abs(moves).max() < _CONVERGED * (1 + 2 * blurs[step])
            step += blurs[step:].count(blurs[step]) if has_converged else 1
        return fit if misfit < _MAX_MISFIT else None

    def _coarse_timing(self, fit: Alignment, reach: float) -> Alignment:
        """Search a grid of offsets and speeds for the one that best pairs the frames within `reach` seconds."""
        period = self.grid.period
        times = self.query.times[: -1 : self._stride(fit)]
        times = times[np.abs(times - fit.time) <= reach]
        search = max(_SEARCH_SECONDS, 2 * period)
        steps = math.ceil((search + SPEED_RANGE[1] * reach) / period)
        source_times = fit.source_time + np.arange(-steps, steps + 1) * period
        query = self._query_at(fit, times).reshape(len(times), -1)
        source = self._source_at(fit, source_times)[0].reshape(len(source_times), -1)
        # A constant difference, as from another exposure, must not favour any frame.
        query, source = (frames - frames.mean(axis=1, keepdims=True) for frames in (query, source))
        distances = (source**2).sum(axis=1) - 2 * query @ source.T
        distances -= distances.min(axis=1, keepdims=True)
        covered = (source_times > self.grid.start - period) & (source_times < self.grid.end + period)
        affinity = np.maximum(1 - distances / (distances[:, covered].mean(axis=1, keepdims=True) + 1), 0) ** 2 * covered
        offsets = np.arange(-search, search, period / 3)
        paths = steps + (offsets[:, None, None] + _TRIED_SPEEDS[:, None] * (times - fit.time)) / period
        rows, low = np.arange(len(times)), np.clip(paths.astype(int), 0, 2 * steps - 1)
        scores = (affinity[rows, low] * (low + 1 - paths) + affinity[rows, low + 1] * (paths - low)).sum(axis=2)
        offset, speed = np.unravel_index(scores.argmax(), scores.shape)
        return fit._replace(source_time=fit.source_time + float(offsets[offset]), speed=float(_TRIED_SPEEDS[speed]))

    def _measure(self, fit: Alignment, start: float, end: float) -> tuple[Alignment, _CopiedFrames | None]:
        """Refine the timing from the frame differences in [start, end], and find the frames with most evidence."""
        times = self._frame_times(fit, start, end)
        lag = max(1, round(CHANGE_SECONDS / (self._stride(fit) * self.query.period * fit.speed)))
        if len(times) <= lag + 1:
            return fit, None

        def differences(frames: np.ndarray) -> np.ndarray:
            return np.asarray(frames[lag:] - frames[:-lag]).reshape(len(times) - lag, -1)

        changes = differences(query := self._query_at(fit, times))
        terms = np.stack([np.ones(len(changes)), (times[lag:] + times[:-lag]) / 2 - fit.time])
        for _ in range(2):
            predicted, slopes = map(differences, self._source_at(fit, fit.source_times(times)))
            errors = changes - predicted
            energy = (changes**2).sum(axis=1) + (predicted**2).sum(axis=1) + 1
            weights = np.maximum(1 - (errors**2).sum(axis=1) / energy / 0.7, 0) ** 4 / energy
            curvature, gradient = weights * (slopes**2).sum(axis=1), weights * (slopes * errors).sum(axis=1)
            fit = fit.retimed(*np.linalg.solve((terms * curvature) @ terms.T + 1e-2 * np.eye(2), terms @ gradient))
        source, rates = self._source_at(fit, fit.source_times(times))
        # A conversion of the frame rate shows single frames a little early or late.
        errors = query - source
        errors -= np.median(errors, axis=0)
        jitter = (errors * rates).sum(axis=(1, 2)) / ((rates**2).sum(axis=(1, 2)) + 1)
        source = source + rates * np.clip(jitter, -_JITTER_SECONDS, _JITTER_SECONDS)[:, None, None]
        if self.query.period * fit.speed > _ALIASED * self.grid.blur:
            # Frames so far apart cannot be blurred as the source was, so fast motion is sharper in them.
            query, source = (convolve1d(frames, [0.25, 0.5, 0.25], axis=0) for frames in (query, source))
        bits, lenient = video_evidence(query, source, lag)
        first, stop, total = best_run(bits)
        if total > 0:  # a copy continues through frames that are too heavily compressed to prove it
            first, stop = first - best_prefix(lenient[:first][::-1]), stop + best_prefix(lenient[stop:])
        ends = first + np.array(agreeing_frames(query[first : stop + lag], source[first : stop + lag], lag))
        return fit, _CopiedFrames(float(times[ends[0]]), float(times[ends[1]]), total)


def _robust_fit(
    terms: np.ndarray, values: np.ndarray, gradient_energy: np.ndarray, gain: float | None
) -> tuple[np.ndarray, float]:
    """Iteratively reweighted least squares, which ignores residuals that no small move explains, such as a logo's.

    The coefficient of `terms[0]` is the gain, and `gain` its initial value if one is known. Returns the coefficients,
    and the fraction of the values' energy that is left unexplained.
    """
    if gain is None:
        spreads = [np.subtract(*np.quantile(signal, [0.8, 0.2])) + 1 for signal in (values, terms[0])]
        gain = float(spreads[0] / spreads[1])
    errors = values - gain * terms[0]
    errors = (errors - np.median(errors[::5])) ** 2
    for _ in range(2):
        weights = 1 / (1 + errors / (6 * float(np.median(errors[::5])) + 1 + gain**2 * gradient_energy)) ** 2
        weighted = terms * weights
        moments = (weighted @ terms.T).astype(np.float64)
        damping = 1e-6 + 1e-3 * np.r_[0, 0, [moments.diagonal()[2:].mean()] * (len(terms) - 2)]
        solution = np.linalg.solve(moments + np.diag(damping), weighted @ values)
        errors = (values - solution.astype(np.float32) @ terms) ** 2
    return solution, float((weights @ errors) / (weights @ values**2 + 1e-6))
