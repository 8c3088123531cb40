"""`reuse`: the spans of each query that were copied from the reference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_high
from typing import TYPE_CHECKING, Unpack

from dask_sbc.cluster.run import Run, running
from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.flows.archive.queries import Matches, SearchRequest
from dask_sbc.flows.archive.tally import Tally
from dask_sbc.flows.copies.entries import enter_reference, enter_sources, footage_of
from dask_sbc.flows.copies.footage import Footage
from dask_sbc.flows.copies.indexing import build_index
from dask_sbc.flows.copies.searching import search_each, span_columns, working_folder
from dask_sbc.flows.inputs.finding import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.reference.fit import fitted_reference
from dask_sbc.media.source import Location
from dask_sbc.retrieval.copies.search import MIN_EVIDENCE, Wanted
from dask_sbc.retrieval.copies.spans import CopiedSpan
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference
from dask_sbc.store.thumbnails import Entry

if TYPE_CHECKING:
    import pandas as pd

COLUMNS: dict[str, type] = {
    "query": str,
    "query_start": float,
    "query_end": float,
    "reference": str,
    "reference_start": float,
    "reference_end": float,
    "evidence": float,
    "mirrored": bool,
    "speed": float,
    **dict.fromkeys(("x0", "y0", "x1", "y1"), int),
}
_NO_VIDEO = "the reference is images, and reuse finds spans of video; look for images with rank or duplicates"


def reuse(
    sources: Sources,
    reference: Reference | Sources,
    *,
    min_evidence: float | None = None,
    mirror: bool = False,
    skip_self: bool = False,
    cache: Location | None = None,
    **reading: Unpack[ReadingOptions],
) -> "pd.DataFrame":
    """Find the spans of each query that were copied from the reference's videos.

    Parameters
    ----------
    sources : path, array, Corpus, or a list or mapping of them
        The queries: files, folders, globs, arrays or a corpus. A mapping gives them names.
    reference : Reference, path or sources
        The videos that may have been copied: sources, or a fitted reference or its path.
    min_evidence : float, optional
        The bits that a span needs. By default 60.
    mirror : bool
        Look for mirror images too. A reference that was fitted with `mirror` always does.
    skip_self : bool
        Leave out a query's match with its own file in the reference.
    cache : path, optional
        A folder in which to keep the reference's thumbnails, so that a later call need not make them again.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    pandas.DataFrame
        One row for each span and each of its sources: query, query_start, query_end, reference, reference_start,
        reference_end (seconds), evidence (bits), mirrored, speed, and the box x0, y0, x1, y1 that was copied, in the
        reference item's pixels. `attrs["failed"]` gives the cause for each query that could not be read.

    Examples
    --------
    >>> import numpy as np
    >>> import dask_sbc as sbc
    >>> coarse = np.random.default_rng(0).integers(0, 256, (60, 8, 12), np.uint8)
    >>> film = coarse.repeat(4, axis=1).repeat(4, axis=2)
    >>> spans = sbc.reuse({"montage": film[30:]}, {"film": film}, source_fps=15)
    >>> spans[["query", "reference", "reference_start", "reference_end"]].round()
         query reference  reference_start  reference_end
    0  montage      film              2.0            4.0
    """
    request = SearchRequest(sources, reference, mirror, Reading(**reading))
    return reused_spans(request, min_evidence, skip_self, cache).table


def reused_spans(
    request: SearchRequest, min_evidence: float | None, skip_self: bool, cache: Location | None
) -> Matches:
    if min_evidence is not None and not 0 < min_evidence < math.inf:
        raise SbcError(f"--min-evidence must be a number of bits above 0, not {min_evidence}")
    with working_folder(request.table) as work:
        queries, fitted = find_inputs(request.sources, request.reading, work), fitted_reference(request.reference)
        if fitted and not fitted.contents.settings.temporal:
            raise SbcError(_NO_VIDEO)
        # The root names the queries.
        held = Inputs() if fitted else find_inputs(request.reference, replace(request.reading, root=None), work)
        queries.stage()
        held.stage()
        kept, mirror = Folder.at(cache or work.url), request.mirror or (fitted and fitted.contents.settings.mirror)
        wanted = Wanted(bool(mirror), float(min_evidence or MIN_EVIDENCE))
        state = {"reference": fitted.state.folder.url, "state": fitted.state.key} if fitted else {}
        sees = [*queries.samples(), *([state["reference"]] if fitted else held.samples())]
        with running("reuse", table=request.table, settings={"min_evidence": min_evidence, **state}, sees=sees) as run:
            entries = enter_reference(run, fitted, kept) if fitted else _enter_videos(run, held, kept)
            index, tally = build_index(run, entries, work, kept), Tally(run, queries.sources, queries.unsettled)
            fps = fitted.contents.settings.fps if fitted else _usual_rate(entries)
            run.begin("Searching", len(queries.sources))
            found = search_each(tally, _clips(tally, fps, entries if skip_self else []), index, entries, wanted)
            rows = [_row(query, span, entries[span.source].item) for query, spans in found for span in spans]
            table = tally.table(rows, COLUMNS).sort_values(list(COLUMNS), ignore_index=True)
            return Matches(table, tally.queries, {entry.item.name: entry.item for entry in entries})


def _enter_videos(run: Run, held: Inputs, cache: Folder) -> list[Entry]:
    """The entries of a reference's sources. Those that cannot be used are named, and the rest are searched."""
    tally = Tally(run, held.sources, held.unsettled)
    entries = enter_sources(run, held.sources, float(setting("fps")), cache, tally.fail)
    tally.conclude()
    if not (videos := [entry for entry in entries if entry.item.frames > 1]):
        raise SbcError(_NO_VIDEO)
    return videos


def _usual_rate(entries: Sequence[Entry]) -> float:
    """The frames a second of a query that has no clock."""
    rates = (float(f"{entry.item.frames / entry.item.footage_seconds:.4g}") for entry in entries)
    return min(float(setting("fps")), median_high(rates))


def _clips(tally: Tally, fps: float, skipped: Sequence[Entry]) -> Iterator[tuple[Footage, list[int]]]:
    """Each query that is a clip, with the numbers that its own file has among the entries."""
    own: dict[str, list[int]] = {}
    for number, entry in enumerate(skipped):
        own.setdefault(entry.item.source.url, []).append(number)
    for footage in footage_of(tally.run, tally.sources, fps, tally.fail):
        source = footage.item.source
        if footage.probed.probe.is_clip:
            yield footage, own.get(source.url, [])
        else:
            label = source.name if source.kind == "memory" else source.url
            tally.fail(source, SbcError(f"{label}: is an image, and reuse finds spans of video; look for it with rank"))


def _row(query: Item, span: CopiedSpan, source: Item) -> list[object]:
    (start, end, first, last, speed), box = span_columns(span, query, source)
    return [query.name, start, end, source.name, first, last, round(span.evidence, 1), span.mirrored, speed, *box]
