"""Joining the parts of an event that continues from one of a camera's files into the next."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from dask_sbc.detection.channels import causes_named
from dask_sbc.detection.events import MOVING, LinkingRule
from dask_sbc.store.extents import Event
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.rows import Rows

_GAP_SECONDS, _GAP_FRAMES = 10.0, 16
_UNRECORDED_SECONDS, _EDGE_SECONDS = 3600.0, 1.0
_SHARED = 0.25  # of a box


class _Part(NamedTuple):
    """An event of the item `name`, whose file began at the POSIX time `began` and lasts `seconds`."""

    name: str
    began: float
    seconds: float
    event: Event

    @property
    def start(self) -> float:
        return self.began + self.event.start_seconds

    @property
    def end(self) -> float:
        return self.began + self.event.end_seconds

    @property
    def linking(self) -> LinkingRule:
        return causes_named([self.event.fault or self.event.kind], temporal=True)[0].rule


def join_events(manifest: ResultsManifest) -> None:
    """Mark each event that continues one of an earlier file, going by their clock times and boxes.

    The marks are made afresh from all events, so they do not depend on the order in which files were scored.
    """
    if manifest.is_joined:
        return
    rows = manifest.with_events() | manifest.scored.among(manifest.brief)
    rows = {name: row for name, row in rows.items() if row.grid[0] > 1}
    continues, ends, peaks = (defaultdict[str, dict[str, Any]](dict) for _ in range(3))
    current = {name: [*(row.events or ()), *manifest.brief.get(name, ())] for name, row in rows.items()}
    past = {name: [one for one in manifest.events_of(name) if one not in current[name]] for name in rows}
    for head, *rest in _chains(rows, current, manifest.scored) + _chains(rows, past, manifest.scored):
        if rest and manifest.rules.is_long_enough(head.event.rule, rest[-1].end - head.start):
            ends[head.name][head.event.id] = round(rest[-1].end - head.began, 3)
            peaks[head.name][head.event.id] = max(part.event.peak_score for part in (head, *rest))
            for part in rest:
                continues[part.name][part.event.id] = head.event.id
            for part in head, *rest:
                if part.event in manifest.brief.get(part.name, ()):
                    manifest.confirm(part.name, part.event)
    for name, row in rows.items():
        if (row.continues, row.ends, row.peaks) != (links := (continues[name], ends[name], peaks[name])):
            manifest.link(name, *links)
    manifest.is_joined = True


def _chains(
    rows: Mapping[str, ResultRow], events: Mapping[str, list[Event]], scored: Rows[ResultRow]
) -> list[list[_Part]]:
    """Group the rows' events into chains, each of which is one event in consecutive files."""
    parts = [
        _Part(name, row.start_time.timestamp(), row.item.seconds, event)
        for name, row in rows.items()
        for event in events[name]
        if row.start_time
    ]
    chains, recent = list[list[_Part]](), list[list[_Part]]()
    for part in sorted(parts, key=lambda part: (part.start, part.event.id)):
        item = rows[part.name].item
        least_gap = _GAP_FRAMES * item.footage_seconds / item.frames
        gap = max(_GAP_SECONDS, least_gap)
        recent = [chain for chain in recent if part.start - chain[-1].end <= max(gap, _UNRECORDED_SECONDS)]
        # Files that overlap in time are of different cameras, or have a wrong clock.
        earlier = (
            one
            for one in recent
            if one[-1].name != part.name and part.began - one[-1].end >= -gap
            if part.start - one[-1].end <= gap or _outlasts_pause(one[-1], part, scored)
        )
        if matches := [chain for chain in earlier if _is_same_thing(chain[-1], part, least_gap)]:
            max(matches, key=lambda chain: chain[-1].linking == part.linking).append(part)
        else:
            chains.append([part])
            recent.append(chains[-1])
    return chains


def _outlasts_pause(first: _Part, second: _Part, scored: Rows[ResultRow]) -> bool:
    """Whether something that stays is seen until one file ends, and from the start of the next by name.

    A recorder that waits for movement would otherwise have a bag or a covered lens announced with each file.
    """
    is_at_edges = max(first.seconds - first.event.end_seconds, second.event.start_seconds) <= _EDGE_SECONDS
    is_staying = is_at_edges and first.linking == second.linking != MOVING
    return is_staying and list(islice(scored.names_between(first.name, second.name), 2)) == [first.name]


def _is_same_thing(first: _Part, second: _Part, least_gap: float) -> bool:
    """Whether two events are of one object. Their boxes must overlap, or only touch if no time lies between them.

    The footage between them must be about as short as within one file, though `least_gap` seconds always may be.
    What moves and what stays are one only if their boxes are alike, or a thing that lies there would hide a passer-by.
    """
    one, other, gap = first.event, second.event, second.start - first.end
    absence = min(gap, first.seconds - one.end_seconds + other.start_seconds)
    if absence > max(least_gap, min(first.linking.gap_between_files, second.linking.gap_between_files)):
        return False
    width, height = min(one.x1, other.x1) - max(one.x0, other.x0), min(one.y1, other.y1) - max(one.y0, other.y0)
    smaller, larger = sorted((event.x1 - event.x0) * (event.y1 - event.y0) for event in (one, other))
    area = larger if first.linking != second.linking else smaller * (gap > MOVING.gap)
    is_near = min(width, height) >= 0 and width * height >= _SHARED * area
    return is_near and (one.fault, one.rule, one.accepted) == (other.fault, other.rule, other.accepted)
