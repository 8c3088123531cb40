"""`reuse`: the spans of each query that were copied from the reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_high
from typing import TYPE_CHECKING, Unpack

from dask_sbc.cluster.runner import Job, run_job
from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.flows.archive.catalogue import report_unread, state_record
from dask_sbc.flows.archive.copies import search_copies, span_columns
from dask_sbc.flows.archive.output import BOX_COLUMNS, ArchiveResult, Columns, make_table, scratch_folder
from dask_sbc.flows.archive.thumbnails import ThumbnailEntry, reference_thumbnails, source_thumbnails
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.references import fitted_reference
from dask_sbc.media.source import Location
from dask_sbc.retrieval.copies.search import MIN_EVIDENCE, CopyCriteria
from dask_sbc.retrieval.copies.spans import CopiedSpan
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference

if TYPE_CHECKING:
    import pandas as pd

COLUMNS: Columns = {
    "query": str,
    **dict.fromkeys(("query_start", "query_end"), float),
    "reference": str,
    **dict.fromkeys(("reference_start", "reference_end", "evidence"), float),
    "mirrored": bool,
    "speed": float,
    **BOX_COLUMNS,
}
IN_REFERENCE = " (reference)"
"""Follows the name of a reference's item among the failures, where it could be taken for a query's."""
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
        reference item's pixels. `attrs["failed"]` gives the cause for each query that could not be read, and under
        "NAME (reference)" for each such item of the reference. Unless it is empty, no query is known to be clean.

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
    return find_reuse(sources, reference, None, min_evidence, mirror, skip_self, cache, **reading).table


def find_reuse(
    sources: Sources,
    reference: Reference | Sources,
    file: Folder | None,
    min_evidence: float | None,
    mirror: bool,
    skip_self: bool,
    cache: Location | None,
    **options: Unpack[ReadingOptions],
) -> ArchiveResult:
    """Run `reuse` for a command that will write its table to `file`."""
    if min_evidence is not None and not 0 < min_evidence < math.inf:
        raise SbcError(f"--min-evidence must be a number of bits above 0, not {min_evidence}")
    with scratch_folder(file, COLUMNS) as scratch:
        reading, cached = Reading(**options), Folder.at(cache or scratch.url)
        queries, fitted = find_inputs(sources, reading, scratch), fitted_reference(reference)
        if fitted and not fitted.contents.settings.temporal:
            raise SbcError(_NO_VIDEO)
        # The root names only the queries.
        archive = Inputs() if fitted else find_inputs(reference, replace(reading, root=None), scratch)
        archive.stage()
        mirror = bool(mirror or (fitted and fitted.contents.settings.mirror))
        criteria = CopyCriteria(mirror, float(min_evidence or MIN_EVIDENCE))
        settings = {"min_evidence": min_evidence, **(state_record(fitted.state) if fitted else {})}
        sees = [fitted.state.folder.url] if fitted else archive.samples()
        with run_job("reuse", queries, file, settings=settings, sees=sees) as job:
            if fitted:
                entries, unread = reference_thumbnails(job, fitted, cached), report_unread(job, fitted)
                fps = fitted.contents.settings.fps
            else:
                entries, unread = _videos(job, archive, cached)
                fps = _median_rate(entries)
            found = list(
                search_copies(job, job.sources, entries, criteria, cached, scratch, fps=fps, skip_self=skip_self)
            )
    rows = sorted(_row(query, span, entries[span.source].item) for query, spans in found for span in spans)
    searched, references = {query.name: query for query, _ in found}, {one.item.name: one.item for one in entries}
    failed = job.failed | {name + IN_REFERENCE: cause for name, cause in unread.items()}
    return ArchiveResult(make_table(rows, COLUMNS, failed), searched, references)


def _videos(job: Job, archive: Inputs, cache: Folder) -> tuple[list[ThumbnailEntry], dict[str, str]]:
    """The thumbnails of an archive that is not fitted, and the cause for each of its items that failed."""
    with run_job("reuse", archive, None, within=job.run) as job:
        entries = source_thumbnails(job, float(setting("fps")), cache)
    if not (videos := [entry for entry in entries if not entry.is_still]):
        raise SbcError(_NO_VIDEO)
    return videos, job.failed


def _median_rate(entries: Sequence[ThumbnailEntry]) -> float:
    """The archive's median frame rate, which is assumed for queries without timestamps."""
    rates = (float(f"{entry.item.frames / entry.item.footage_seconds:.4g}") for entry in entries)
    return min(float(setting("fps")), median_high(rates))


def _row(query: Item, span: CopiedSpan, source: Item) -> list[object]:
    (start, end, first, last, speed), box = span_columns(span, query, source)
    return [query.name, start, end, source.name, first, last, round(span.evidence, 1), span.mirrored, speed, *box]
