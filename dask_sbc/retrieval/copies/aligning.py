"""Fitting a candidate's box, speed and shift, and following the copy forwards and backwards in time."""

import math
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.ndimage import convolve1d

from dask_sbc.retrieval.copies.candidates import Candidate
from dask_sbc.retrieval.copies.evidence import change_bits
from dask_sbc.retrieval.copies.fingerprints import CROPS, WITH_BARS
from dask_sbc.retrieval.copies.registration import SPEEDS, Alignment, Framing, Line, register
from dask_sbc.retrieval.copies.spans import CopiedSpan, best_run, worth_taking
from dask_sbc.retrieval.copies.thumbnails import CHANGE_SECONDS, Box, Frames, Thumbnails, picture_box, shrunk

COARSE_TO_FINE, FINE = (2.0,) * 4 + (1.0,) * 3 + (0.0,) * 2, (0.0,) * 3
_SEED_SECONDS, _SEARCH_SECONDS = 0.6, 1.0
_TRIED_SPEEDS = np.geomspace(*SPEEDS, 25)
_SPEED_BITS, _BOX_BITS = 6.0, 16.0
_PROMISING_BITS = 3.0
_JITTER_SECONDS, _ALIASED = 0.025, 1.5
_SHORTEST_SECONDS = 0.4  # less is a single pose, which a repeated movement shows again almost exactly
_REFITS, _FITTED_FRAMES = 2, 6


class _Run(NamedTuple):
    """The times of the first and last frame of the query that seem copied, and the evidence."""

    first: float
    last: float
    bits: float


class _Pair(NamedTuple):
    """A query and a source, and how the one lies in the other."""

    query: Frames
    source: Thumbnails
    fit: Alignment

    def every(self, line: Line) -> int:
        """How many of the query's frames make about one step of the source."""
        return max(1, round(self.source.period / line.speed / self.query.period))

    def moments(self, line: Line, start: float, end: float) -> tuple[np.ndarray, int]:
        """The times to compare in this stretch, as far as the source reaches, and how many of them a change spans."""
        every, slack = self.every(line), self.source.period / 2
        times = self.query.times[:-1:every]
        theirs = line.source_times(times)
        is_held = (theirs >= self.source.start - slack) & (theirs <= self.source.end + slack)
        lag = max(1, round(CHANGE_SECONDS / (every * self.query.period * line.speed)))
        return times[is_held & (times >= start) & (times <= end)], lag

    def ours(self, times: np.ndarray, speed: float) -> np.ndarray:
        """The query's pictures as the source's thumbnails would show them."""
        size = self.source.size
        pictures = shrunk(self.query.at(times, self.source.blur / speed), self.fit.framing.box, size)
        return np.asarray(pictures[:, *self.fit.framing.window(size)] / np.float32(self.fit.gain))

    def theirs(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        window = self.fit.framing.window(self.source.size)
        pictures, changes = self.source.at(times)
        return pictures[:, *window], changes[:, *window]


def first_fit(query: Frames, source: Thumbnails, candidate: Candidate) -> Alignment | None:
    """Register the candidate's two pictures, starting from its crop."""
    theirs = source.at(np.array([candidate.source_time]))[0]
    ours = query.at(np.array([candidate.time]), source.blur)
    bars = picture_box(theirs[0])
    box = (Box() if candidate.crop == WITH_BARS else bars.part(CROPS[candidate.crop])).part(candidate.box.inverse())
    framing, line = Framing(box, picture_box(ours[0]), bars), Line(candidate.time, candidate.source_time)
    return register(query, source, np.array([candidate.time]), Alignment(framing, line), COARSE_TO_FINE)


def follow(query: Frames, source: Thumbnails, candidate: Candidate) -> CopiedSpan | None:
    """The copy that a candidate belongs to, if it seems to be one. A mirrored candidate needs the query flipped."""
    if (fit := first_fit(query, source, candidate)) is None:
        return None
    pair, seed = _Pair(query, source, fit), max(_SEED_SECONDS, 3 * max(query.period, source.period))
    # On a plain background one picture leaves the box loose. What moves in the next few pins it down.
    start, end = candidate.time - seed, candidate.time + seed
    pair, line = _refitted(pair, _rough_line(pair, candidate, seed), start, end, COARSE_TO_FINE[5:])
    line, run = _measure(pair, line, start, end)
    if run is None or run.bits < _PROMISING_BITS:
        return None
    for attempt in count():
        trial, start_line = _refitted(pair, line, run.first, run.last, FINE) if attempt < _REFITS else (pair, line)
        reach = max(seed, run.last - run.first)
        refined, longer = _measure(trial, start_line, run.first - reach, run.last + reach)
        if longer is None or longer.bits < 0.9 * run.bits:
            break
        has_grown = longer.last - longer.first > run.last - run.first + reach / 4
        pair, line, run = trial, refined, longer
        if not has_grown:
            break
    return _span(pair, line, run, candidate) if run.last - run.first >= _SHORTEST_SECONDS else None


def _refitted(pair: _Pair, line: Line, start: float, end: float, blurs: tuple[float, ...]) -> tuple[_Pair, Line]:
    """The box and the line, fitted together to a few frames of this stretch."""
    times = pair.moments(line, start, end)[0]
    times = times[np.unique(np.linspace(0, len(times) - 1, min(len(times), _FITTED_FRAMES)).astype(int))]
    fit = register(pair.query, pair.source, times, pair.fit._replace(line=line), blurs) if len(times) else None
    return (pair._replace(fit=fit), fit.line) if fit else (pair, line)


def _span(pair: _Pair, line: Line, run: _Run, candidate: Candidate) -> CopiedSpan:
    """A run as a span. A speed or a crop that was fitted is paid for."""
    shown, picture = pair.fit.framing.shared, pair.fit.framing.source
    bits = run.bits - _SPEED_BITS * (abs(math.log(line.speed)) > 0.02) - _BOX_BITS * (shown.area < 0.95 * picture.area)
    start, end = run.first, run.last + pair.every(line) * pair.query.period
    first, last = line.source_times(np.array([start, end])).tolist()
    return CopiedSpan(candidate.source, candidate.mirrored, start, end, first, last, shown, picture, bits)


def _rough_line(pair: _Pair, candidate: Candidate, reach: float) -> Line:
    """Of many speeds and shifts, the one under which the most moments meet their closest picture of the source."""
    period = pair.source.period
    times = pair.query.times[: -1 : max(1, round(period / pair.query.period))]
    times = times[np.abs(times - candidate.time) <= reach]
    search = max(_SEARCH_SECONDS, 2 * period)
    steps = math.ceil((search + SPEEDS[1] * reach) / period)
    source_times = candidate.source_time + np.arange(-steps, steps + 1) * period
    ours, theirs = (one.reshape(len(one), -1) for one in (pair.ours(times, 1.0), pair.theirs(source_times)[0]))
    # What differs all the time is a logo or another exposure, and would favour whatever passes beneath it.
    ours -= ours.mean(axis=1, keepdims=True)
    theirs = theirs - theirs.mean(axis=1, keepdims=True)
    distances = (theirs**2).sum(axis=1) - 2 * ours @ theirs.T
    distances -= distances.min(axis=1, keepdims=True)
    is_held = (source_times > pair.source.start - period) & (source_times < pair.source.end + period)
    closeness = np.maximum(1 - distances / (distances[:, is_held].mean(axis=1, keepdims=True) + 1), 0) ** 2 * is_held
    shifts = np.arange(-search, search, period / 3)
    places = steps + (shifts[:, None, None] + _TRIED_SPEEDS[:, None] * (times - candidate.time)) / period
    low = np.clip(places.astype(int), 0, 2 * steps - 1)
    rows = np.arange(len(times))
    scores = (closeness[rows, low] * (low + 1 - places) + closeness[rows, low + 1] * (places - low)).sum(axis=2)
    shift, speed = np.unravel_index(scores.argmax(), scores.shape)
    return Line(candidate.time, candidate.source_time + float(shifts[shift]), float(_TRIED_SPEEDS[speed]))


def _measure(pair: _Pair, line: Line, start: float, end: float) -> tuple[Line, _Run | None]:
    """Refine a line within a stretch of the query, and give its best run there."""
    times, lag = pair.moments(line, start, end)
    if len(times) <= lag + 1:
        return line, None
    ours = pair.ours(times, line.speed)
    changes = (ours[lag:] - ours[:-lag]).reshape(len(times) - lag, -1)
    middles = (times[lag:] + times[:-lag]) / 2 - line.time
    for _ in range(2):
        theirs, rates = pair.theirs(line.source_times(times))
        moved, turning = ((one[lag:] - one[:-lag]).reshape(changes.shape) for one in (theirs, rates))
        errors = changes - moved
        left, energy = (errors**2).sum(axis=1), (changes**2).sum(axis=1) + (moved**2).sum(axis=1) + 1
        weights = np.maximum(1 - left / energy / 0.7, 0) ** 4 / energy
        firmness, pull = weights * (turning**2).sum(axis=1), weights * (turning * errors).sum(axis=1)
        terms = np.stack([np.ones_like(middles), middles])
        shift, faster = np.linalg.solve((terms * firmness) @ terms.T + 1e-2 * np.eye(2), terms @ pull)
        line = line.moved(shift, faster)
    theirs, rates = pair.theirs(line.source_times(times))
    # A change of frame rate shows single frames a little early or late.
    errors = ours - theirs
    errors -= np.median(errors, axis=0)
    late = (errors * rates).sum(axis=(1, 2)) / ((rates**2).sum(axis=(1, 2)) + 1)
    theirs = theirs + rates * np.clip(late, -_JITTER_SECONDS, _JITTER_SECONDS)[:, None, None]
    if pair.query.period * line.speed > _ALIASED * pair.source.blur:
        # Frames so far apart cannot be blurred as the source was, so a fast limb is sharper in them.
        ours, theirs = (convolve1d(one, [0.25, 0.5, 0.25], axis=0) for one in (ours, theirs))
    bits, lenient = change_bits(ours, theirs, lag)
    first, stop, total = best_run(bits)
    if total > 0:  # a copy goes on through moments that are too badly coded to prove it
        first, stop = first - worth_taking(lenient[:first][::-1]), stop + worth_taking(lenient[stop:])
    return line, _Run(float(times[first]), float(times[stop - 1 + lag]), total)
