"""`reuse`: the spans of each query that were copied from the reference."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Unpack

from dask_sbc.cluster.jobs import submit
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.engine.grid import Chunk
from dask_sbc.errors import SbcError
from dask_sbc.flows.archive.aligning import align
from dask_sbc.flows.archive.queries import Matches, SearchRequest, searching
from dask_sbc.flows.inputs.finding import Reading, ReadingOptions, Sources
from dask_sbc.media.timeline import source_seconds
from dask_sbc.retrieval.copies import Alignment, default_threshold, find_spans
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference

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
}
_CHUNK_STEPS = 112
_END_SECONDS = 0.3
_OVERLAP_STEPS = 16  # so that a copy's first or last steps are never all that a chunk sees of it


def reuse(
    sources: Sources,
    reference: Reference | Sources,
    *,
    min_evidence: float | None = None,
    mirror: bool = False,
    **reading: Unpack[ReadingOptions],
) -> "pd.DataFrame":
    """Find the spans of each query that were copied from the reference's videos.

    Parameters
    ----------
    sources : path, array, Corpus, or a list or mapping of them
        The queries: files, folders, globs, arrays or a corpus. A mapping gives them names.
    reference : Reference, path or sources
        A fitted reference of videos, or its path. Anything else is fitted first, into a temporary store.
    min_evidence : float, optional
        The bits that a span needs. By default 20 more than log2 of the number of alignments of query and reference.
    mirror : bool
        As in `fit`, if the reference has to be fitted.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    pandas.DataFrame
        One row for each span: query, query_start, query_end, reference, reference_start, reference_end (seconds),
        evidence (bits) and mirrored. `attrs["failed"]` gives the cause for each query that could not be read.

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
    return reused_spans(SearchRequest(sources, reference, mirror, Reading(**reading)), min_evidence).table


def reused_spans(request: SearchRequest, min_evidence: float | None) -> Matches:
    if min_evidence is not None and not 0 < min_evidence < math.inf:
        raise SbcError(f"--min-evidence must be a number of bits above 0, not {min_evidence}")
    with searching("reuse", request, {"min_evidence": min_evidence}) as search:
        client, state, contents = search.run.client, search.reference.state, search.reference.contents
        if not contents.settings.temporal:
            raise SbcError("the reference is images, and reuse finds spans of video; look for images with rank")
        steps: dict[str, int] = {}

        def chunks() -> Iterator[Chunk]:
            for grid in search.grids():
                steps[grid.probed.source.name] = grid.shape[0]
                for start, stop in pairwise(window_edges(grid.shape[0], _CHUNK_STEPS)):
                    yield grid.chunk(max(0, start - _OVERLAP_STEPS), stop)

        def start(chunk: Chunk) -> Any:
            size = search.queries[chunk.selection.source.name].size
            return submit(client, "align", align, chunk, size, state)

        search.run.begin("Aligning", len(search.sources))
        evidence: dict[str, dict[Alignment, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for chunk, tried in search.over(chunks(), start):
            name = chunk.selection.source.name
            for alignment, first, bits in tried:
                known = evidence[name][alignment]
                known.update({t: max(b, known.get(t, b)) for t, b in enumerate(bits.tolist(), first)})
            search.advance(name, (chunk.steps - min(chunk.start, _OVERLAP_STEPS)) / steps[name])

        rows, step = [], contents.settings.step_seconds
        reference_steps = int(contents.volume_shapes()[:, 0].sum())
        for name in sorted(evidence):
            query = search.queries[name]
            for span in find_spans(evidence[name], min_evidence or default_threshold(steps[name], reference_steps)):
                source, offset = contents.items[span.alignment.item], span.alignment.shift / contents.settings.fps
                first = max(span.start * step, -offset)
                last = min(span.stop * step, query.footage_seconds, source.footage_seconds - offset)
                ours, theirs = _in_source(query, first, last), _in_source(source, first + offset, last + offset)
                rows.append([name, *ours, source.name, *theirs, span.evidence, span.alignment.mirrored])
        return search.finish(rows, COLUMNS)


def _in_source(item: Item, start: float, end: float) -> list[float]:
    """A span of an item's footage on its own clock. Its ends are not exact, so a pause close to one is left out."""
    for pause in item.pauses:
        if start < pause.at < end and min(pause.at - start, end - pause.at) < _END_SECONDS:
            start, end = (pause.at, end) if pause.at - start < end - pause.at else (start, pause.at)
    seconds = source_seconds(start, item.pauses), source_seconds(end, item.pauses, is_end=True)
    return [round(float(one), 3) for one in seconds]
