"""Finding copied spans: runs of whole frames that match the reference under a shift in time alone.

Every take from one camera shares its background, and different people move alike. So only cells that change count, and
only for the bits that they save beyond a typical match with unrelated footage (a "look-alike").
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.search import Grown

MIN_STEPS = 6
"""A shorter span is a single pose, which a repeated movement shows again almost exactly."""
_ALIGNMENTS_PER_WINDOW = 4
_RIGID_BITS = 3.0  # a typical look-alike is matched cell by cell, which no rigid alignment of one can equal
_MAX_LOSS_BITS = 12.0  # of one cell, so that a logo or a caption cannot veto a copy
_SAME_ALIGNMENT_FRAMES, _BRIDGED_STEPS = 4, 16


class Alignment(NamedTuple):
    """Working frame f of the query shows frame f + `shift` of a reference item."""

    item: int
    mirrored: bool
    shift: int


class CopiedSpan(NamedTuple):
    """The query's time steps from `start` until `stop`, and the evidence in bits that they are a copy."""

    alignment: Alignment
    start: int
    stop: int
    evidence: float


def default_threshold(query_steps: int, reference_steps: int) -> float:
    """The evidence in bits that a span needs: log2 of the number of alignments, plus 20.

    A chance run saves k bits with a probability of at most 2^−k, which leaves one in a million for any false span.
    """
    return math.log2(query_steps * reference_steps) + 20


def propose_alignments(window: Iterable[Grown], frames_per_step: int, phase: int) -> list[Alignment]:
    """The shifts in time alone that save the most bits in one window, best first.

    The cells were described from frame `phase` on. Outlines are not charged, so a small figure can propose a shift.
    """
    totals: dict[Alignment, float] = {}
    for block in window:
        shifts, savings = block.savings()
        for (item, mirrored, dt, dy, dx), saved in zip(shifts.tolist(), savings.tolist(), strict=True):
            if dy == dx == 0:
                alignment = Alignment(item, bool(mirrored), dt * frames_per_step - phase)
                totals[alignment] = totals.get(alignment, 0.0) + saved
    return sorted(totals, key=lambda alignment: -totals[alignment])[:_ALIGNMENTS_PER_WINDOW]


def copy_evidence(query: np.ndarray, source: np.ndarray, index: ReferenceIndex) -> np.ndarray:
    """The evidence in bits (t,) that each time step of `query` copies `source`. Both are (t, y, x, dimensions)."""
    model, descriptor = index.model, index.descriptor
    changing = descriptor.changing(query, model.encoder) | descriptor.changing(source, model.encoder)
    query_cells, source_cells = query[changing], source[changing]
    shells = np.linalg.norm(query_cells.astype(np.float32) - source_cells, axis=1).astype(np.intp)
    null_bits, components = model.null.evaluate(query_cells)
    look_alike = np.minimum(model.typical_bits[components] + _RIGID_BITS, null_bits)
    saved = np.maximum(look_alike - model.match_bits[model.null.evaluate(source_cells)[1], shells], -_MAX_LOSS_BITS)
    return np.bincount(np.nonzero(changing)[0], saved, len(query)) / descriptor.overlap


def find_spans(evidence: Mapping[Alignment, Mapping[int, float]], threshold: float) -> list[CopiedSpan]:
    """Choose disjoint spans of at least `threshold` bits, strongest first, and return them in order of time.

    `evidence` maps each alignment to its bits at the time steps where it was tried.
    """
    evidence = {alignment: _with_jitter(alignment, evidence) for alignment in evidence}
    runs = [run for alignment, steps in evidence.items() for run in _best_runs(alignment, steps, threshold)]
    kept: list[CopiedSpan] = []
    while runs:
        best = max(runs, key=lambda span: (span.evidence, span))
        runs.remove(best)
        kept.append(best)
        for rival in [run for run in runs if run.start < best.stop and best.start < run.stop]:
            runs.remove(rival)
            steps = evidence[rival.alignment]
            rest = {step: steps[step] for step in range(rival.start, rival.stop) if not best.start <= step < best.stop}
            runs += _best_runs(rival.alignment, rest, threshold)
    return [span for span in _joined(sorted(kept, key=lambda span: span.start)) if span.stop - span.start >= MIN_STEPS]


def _with_jitter(alignment: Alignment, evidence: Mapping[Alignment, Mapping[int, float]]) -> dict[int, float]:
    """An alignment's bits by time step, where a step may use the shift one frame earlier or later for log2(3) bits.

    A change of frame rate displaces single frames in this way.
    """
    steps = dict(evidence[alignment])
    for shift in alignment.shift - 1, alignment.shift + 1:
        for step, bits in evidence.get(alignment._replace(shift=shift), {}).items():
            if step in steps:
                steps[step] = max(steps[step], bits - math.log2(3))
    return steps


def _best_runs(alignment: Alignment, steps: Mapping[int, float], threshold: float) -> Iterator[CopiedSpan]:
    """Runs of consecutive steps whose sum reaches the threshold.

    A run ends at the peak of its sum, which is final once the sum has fallen to half of it.
    """
    start, stop, total, peak = 0, 0, 0.0, 0.0
    for step in sorted(steps):
        if total <= 0:
            start, total = step, 0.0
        total += steps[step]
        if total > peak:
            stop, peak = step + 1, total
        if total <= peak / 2 or step + 1 not in steps:
            if peak >= threshold:
                yield CopiedSpan(alignment, start, stop, peak)
            total = peak = 0.0


def _joined(spans: Iterable[CopiedSpan]) -> Iterator[CopiedSpan]:
    """Merge nearby spans of nearly the same alignment, since rounding and clock drift split one copy into several."""
    open_span, shift = None, 0
    for span in spans:
        if (
            open_span is not None
            and span.alignment[:2] == open_span.alignment[:2]
            and abs(span.alignment.shift - shift) <= _SAME_ALIGNMENT_FRAMES
            and span.start - open_span.stop <= _BRIDGED_STEPS
        ):
            stronger = max(open_span, span, key=lambda one: one.evidence)
            open_span = CopiedSpan(stronger.alignment, open_span.start, span.stop, open_span.evidence + span.evidence)
        else:
            if open_span is not None:
                yield open_span
            open_span = span
        shift = span.alignment.shift
    if open_span is not None:
        yield open_span
