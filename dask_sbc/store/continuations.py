"""One happening is one event, also where it runs on from one of a camera's files into the next."""

from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from dask_sbc.store.extents import Event
from dask_sbc.store.results_manifest import ResultRow, ResultsManifest

_GAP_SECONDS, _GAP_FRAMES = 10.0, 16
_SHARED = 0.25  # of the smaller box


@dataclass
class _Chain:
    """An event, the row that it began in, and its latest part with that part's item and POSIX time of ending."""

    head: Event
    row: ResultRow
    latest: Event
    item: str
    end: float


def join_events(manifest: ResultsManifest) -> None:
    """Mark each event that goes on from one of another file, by their clock times and places.

    The marks are made afresh from all events, so they do not depend on the order in which files were scored.
    """
    if manifest.is_joined:
        return
    manifest.is_joined = True
    rows = [row for row in manifest.scored_with(lambda status: status.flagged) if row.grid[0] > 1]
    timed = [
        (row.start_time.timestamp() + event.start_seconds, event, row)
        for row in rows
        for event in row.events or ()
        if row.start_time
    ]
    continues, ends = defaultdict[str, dict[str, str]](dict), defaultdict[str, dict[str, float]](dict)
    chains: list[_Chain] = []
    for start, event, row in sorted(timed, key=lambda one: (one[0], one[1].id)):
        name, end = row.item.name, start + event.end_seconds - event.start_seconds
        gap = max(_GAP_SECONDS, _GAP_FRAMES * row.item.footage_seconds / row.item.frames)
        chains = [chain for chain in chains if start - chain.end <= gap]
        # Files that overlap in time are of different cameras, or have a wrong clock.
        follows = (one for one in chains if one.item != name and abs(start - event.start_seconds - one.end) <= gap)
        if chain := next((one for one in follows if _is_same_thing(one.latest, event)), None):
            chain.latest, chain.item, chain.end, began = event, name, end, chain.row.start_time
            assert began is not None
            continues[name][event.id] = chain.head.id
            ends[chain.row.item.name][chain.head.id] = round(end - began.timestamp(), 3)
        else:
            chains.append(_Chain(event, row, event, name, end))
    for row in rows:
        name = row.item.name
        if (row.continues, row.ends) != (continues[name], ends[name]):
            manifest.scored[name] = replace(row, continues=continues[name], ends=ends[name])
            # Once its beginning is forgotten, a later part is listed in its stead, and must not be posted as news.
            manifest.announced[name] = sorted({*manifest.announced.get(name, ()), *continues[name]})


def _is_same_thing(one: Event, other: Event) -> bool:
    width, height = min(one.x1, other.x1) - max(one.x0, other.x0), min(one.y1, other.y1) - max(one.y0, other.y0)
    smaller = min((event.x1 - event.x0) * (event.y1 - event.y0) for event in (one, other))
    return one.fault == other.fault and max(0, width) * max(0, height) >= _SHARED * smaller
