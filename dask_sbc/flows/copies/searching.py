"""Searching an indexed archive for the copies in each query, a stretch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.archive.queries import scratch_folder
from dask_sbc.flows.archive.tally import Tally
from dask_sbc.flows.copies.entries import in_batches
from dask_sbc.flows.copies.footage import Excerpt, Footage
from dask_sbc.flows.copies.indexing import Index, open_archive
from dask_sbc.media.timeline import source_seconds
from dask_sbc.retrieval.copies.search import Findings, Wanted, find_copies
from dask_sbc.retrieval.copies.spans import CopiedSpan, Stretch, join_spans, without_rivals
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item
from dask_sbc.store.thumbnails import Entry

_END_SECONDS = 0.3


class _Chunk(NamedTuple):
    """One of a query's so many `stretches`, the sources to do `without`, and the key of its findings."""

    excerpt: Excerpt
    stretches: int
    without: Sequence[int]
    key: str


@contextmanager
def working_folder(table: Folder | None) -> Iterator[Folder]:
    """Where a search keeps its work. A command that is stopped leaves it, and resumes from it when it is run again."""
    folder = scratch_folder(table, key_of(table.url) if table else None)
    try:
        yield folder
    except BaseException:
        if table is None:
            folder.remove()
        raise
    folder.remove()


def search_each(
    tally: Tally,
    queries: Iterable[tuple[Footage, Sequence[int]]],
    index: Index,
    entries: Sequence[Entry],
    wanted: Wanted,
) -> Iterator[tuple[Item, list[CopiedSpan]]]:
    """Each query with its copied spans, in no fixed order. A query comes with the sources to do without."""

    def chunks() -> Iterator[_Chunk]:
        for footage, without in queries:
            item, excerpts = footage.item, list(footage.chunks())
            tally.queries[item.name] = item
            for excerpt in excerpts:
                key = key_of(item.digest, item.source.hints, excerpt.seconds, without, wanted)
                yield _Chunk(excerpt, len(excerpts), without, key)

    found: dict[str, list[tuple[Stretch, Findings]]] = {}
    for chunk, findings in map_items(
        tally.run.client,
        each("find-copies", _search, index, wanted),
        chunks(),
        batches=in_batches(lambda chunk: chunk.excerpt.frames),
        blame=lambda chunk: chunk.excerpt.selection.source.url,
        on_error=lambda chunk, error: tally.fail(chunk.excerpt.selection.source, error),
    ):
        item = tally.queries[chunk.excerpt.selection.source.name]
        found.setdefault(item.name, []).append((chunk.excerpt.seconds, findings))
        tally.advance(item.name, 1 / chunk.stretches)
        if len(found[item.name]) == chunk.stretches:
            yield item, _whole_spans(item, found.pop(item.name), entries)


def _search(chunk: _Chunk, index: Index, wanted: Wanted) -> Findings | SbcError:
    name = f"findings/{chunk.key[:2]}/{chunk.key}.json"
    if not index.folder.exists(name):
        if isinstance(frames := attempt(chunk.excerpt.read), SbcError):
            return frames
        index.folder.write(name, msgspec.json.encode(find_copies(frames, open_archive(index), wanted, chunk.without)))
    return msgspec.json.decode(index.folder.read(name), type=Findings)


def _whole_spans(query: Item, parts: list[tuple[Stretch, Findings]], entries: Sequence[Entry]) -> list[CopiedSpan]:
    spans = [span for _, findings in parts for span in findings.spans]
    if query.frames == 1:
        return spans
    joined = join_spans(spans, [seconds for seconds, findings in parts if not findings.moves])
    return without_rivals(
        span.at_plain_speed().within(query.footage_seconds, entries[span.source].item.footage_seconds)
        for span in joined
    )


def span_columns(span: CopiedSpan, query: Item, source: Item) -> tuple[list[float], list[int]]:
    """A span's start and end on each item's own clock, with its speed; and x0, y0, x1, y1 in the source's pixels."""
    times = *_on_clock(query, span.start, span.end), *_on_clock(source, span.source_start, span.source_end)
    # The edges are known to about a hundredth, and an uncropped copy should say so.
    top, bottom, left, right = (round(edge) if abs(edge - round(edge)) < 0.02 else edge for edge in span.box)
    box = [round(edge * side) for edge, side in zip((left, top, right, bottom), source.size[::-1] * 2, strict=True)]
    return [*times, round(span.speed, 3)], box


def _on_clock(item: Item, start: float, end: float) -> list[float]:
    """A span of an item's footage on its own clock. Its ends are not exact, so a pause close to one is left out."""
    for pause in item.pauses:
        if start < pause.at < end and min(pause.at - start, end - pause.at) < _END_SECONDS:
            start, end = (pause.at, end) if pause.at - start < end - pause.at else (start, pause.at)
    seconds = source_seconds(start, item.pauses), source_seconds(end, item.pauses, is_end=True)
    return [round(float(one), 3) + 0.0 for one in seconds]
