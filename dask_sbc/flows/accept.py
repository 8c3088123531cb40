"""`accept`: make the footage of some events normal, or take that back."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.run import running
from dask_sbc.cluster.tasks import each
from dask_sbc.detection.events import MOVEMENT
from dask_sbc.engine.accepted import excerpt_of
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.loading import composer_of
from dask_sbc.engine.sources import check_readable, probe_item
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.scoring.update import score_after_undo
from dask_sbc.flows.worker_cache import WorkerStore
from dask_sbc.media.source import Location
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest
from dask_sbc.store.reference import AcceptedRecord, AlarmModel, FittedReference, Reference
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results import Results, folder_of
from dask_sbc.store.results_manifest import STRONGEST_PARTS, ResultsManifest
from dask_sbc.store.writer import writing


class _ListedEvent(NamedTuple):
    """An event or a later part of one, its item's row, the key of its excerpt, and the name of its record.

    The reference had `known_items` before it could learn the event.
    """

    scored: ResultRow
    event: Event
    key: str
    name: str
    known_items: int


def accept(
    results: Results | Location, events: str | Iterable[str], *, reference: Reference | Location, undo: bool = False
) -> Reference:
    """Make what these events show normal from now on, at their own places.

    The threshold stays as it is. The events stay listed, and are marked as accepted. If one is refused, all are.

    Parameters
    ----------
    results : Results, path or URL
        Where the events are listed.
    events : str or iterable of str
        Their ids.
    reference : reference, path or URL
        The one that raised them. It keeps an excerpt of each, so their sources are needed only now.
    undo : bool
        Take earlier acceptances back, which leaves the reference as it was without them. The items that were scored
        under them are scored again, so that their events are raised.

    Returns
    -------
    reference
        As it is now. Its `accepted` lists the ids.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> gravel = data.gravel()
    >>> stamped = gravel[:64, 64:128].copy()
    >>> stamped[24:40:2, 24:40] = 255
    >>> reference = sbc.fit({str(top): gravel[top : top + 64, :64] for top in range(0, 448, 64)}, "stones.zarr")
    >>> results = sbc.score({"stamped": stamped}, reference, "monday")
    >>> reference = sbc.accept(results, results["stamped"].events.id, reference=reference)
    >>> results["stamped"].flagged, sbc.score({"stamped": stamped}, reference, "tuesday")["stamped"].flagged
    (True, False)
    """
    ids = list(dict.fromkeys([events] if isinstance(events, str) else events))
    if not ids:
        raise SbcError("no event was named; events.csv lists the ids")
    marked = read_manifest(listed := folder_of(results), ResultsManifest)
    folder = Folder.at(reference.url if isinstance(reference, Reference) else reference)
    with (
        # The reference first, so that `watch` can go on scoring while this waits for it to finish learning.
        writing(folder, FittedReference.read(folder).manifest, is_brief=True, patience=math.inf) as writer,
        writing(listed, marked, is_brief=True) as marks,
        sharing_a_cluster(),
    ):
        fitted, held = FittedReference.read(folder), writer.manifest.accepted
        # An acceptance can be undone even if its event has been forgotten, and a later part is listed instead.
        if undo:
            ids += [name for name, record in held.items() if name not in ids and not set(record.parts).isdisjoint(ids)]
        else:  # a message has the id of a later part if the event's first file came late
            ids = list(dict.fromkeys(marks.manifest.find_event(one)[0].continues.get(one, one) for one in ids))
        known = {*held, *(part for record in held.values() for part in record.parts)}
        named = [_find(one, marks.manifest, listed, fitted) for one in ids if not (undo and one in known)]
        if undo:
            writer.manifest.accepted = {name: record for name, record in held.items() if name.split()[0] not in ids}
        elif new := [one for one in named if one.event.id not in held]:
            records = _store_excerpts([*new, *_later_parts(new, marks.manifest)], fitted)
            for name in (one.name for one in new):
                parts = tuple(part.id for _, part in marks.manifest.parts_after(name))
                records[name] = records[name]._replace(parts=parts)
            writer.manifest.accepted = held | records
        writer.commit()  # the reference first, so that a kill leaves no event marked that it has not accepted
        for one in ids:
            attempt(marks.manifest.set_accepted, one, not undo)
        for key, scoring in marks.manifest.scorings.items():
            # A scoring of format 2 does not list its acceptances, so it may depend on any of them.
            if undo and scoring.accepted is None and scoring.reference == folder.url:
                marks.manifest.scorings[key] = replace(scoring, accepted=sorted(held))
        marks.commit()
        write_tables(listed, marks.manifest)
        fitted = FittedReference.read(folder)
        if undo:
            score_after_undo(marks, fitted)
    return Reference(fitted)


def _find(event_id: str, manifest: ResultsManifest, results: Folder, reference: FittedReference) -> _ListedEvent:
    scored, event = manifest.find_event(event_id)
    raised_by, maker = ReferenceState(results, scored.state).read(), manifest.scorings[scored.scoring].reference
    if raised_by.model != reference.contents.model:
        by = "--self" if maker is None else "an earlier fit" if maker == reference.state.folder.url else maker
        raise SbcError(f"{reference.state.folder}: did not raise the event {event_id}, which came from {by}")
    if event.fault:
        raise SbcError(
            f"{event_id}: says that the camera is {event.fault}, and accepting that would blind it; "
            "if the view has changed for good, add new footage of it with fit --append"
        )
    if event.kind == MOVEMENT.name:
        raise SbcError(f"{event_id}: is raised by the rule {event.rule!r} on any movement; change that rule instead")
    key = key_of(event_id, scored.item.digest, reference.state.key, list(event[1:9]))
    known, _ = reference.contents.digests.get(scored.item.digest, (len(raised_by.items), 0))
    known = max(min(known, len(raised_by.items)), reference.manifest.learned_items)  # all of the first fit, at least
    return _ListedEvent(scored, event, key, event_id, known)


def _later_parts(heads: list[_ListedEvent], manifest: ResultsManifest) -> Iterator[_ListedEvent]:
    """A record's name is its event's id, a space and the part's own."""
    for head in heads:
        parts = (part for part in manifest.parts_after(head.event.id) if not attempt(check_readable, part[0].item))
        for row, event in islice(parts, STRONGEST_PARTS):
            yield _ListedEvent(row, event, key_of(head.key, event.id), f"{head.name} {event.id}", head.known_items)


def _store_excerpts(named: list[_ListedEvent], reference: FittedReference) -> dict[str, AcceptedRecord]:
    """Store an excerpt of each event in the reference, and return the records by name."""
    for one in named:
        check_readable(one.scored.item)
    state, records = reference.state, {}
    sees = [state.folder.url, named[0].scored.item.source.url]
    with running("accept", output=state.folder, settings={"events": len(named)}, sees=sees) as run:
        work = each("excerpt", _store_excerpt, state, AlarmModel(reference.manifest.fusion), reference.threshold(None))
        for one, record in run.map("Cutting out", work, named, blame=lambda one: one.scored.item.source.url):
            records[one.name] = record
            run.metrics.items_done += 1
    return records


def _store_excerpt(
    named: _ListedEvent, state: ReferenceState, alarms: AlarmModel, usual: float | None
) -> AcceptedRecord:
    store = WorkerStore(state.folder)
    composer = composer_of(store, state.key, alarms)
    grid = CellGrid(probe_item(named.scored.item), composer.settings)
    threshold = min(filter(None, [named.scored.threshold, usual, named.event.peak_score]))
    excerpt, causes, traits = excerpt_of(named.event, threshold, grid, composer)
    store.save_excerpt(named.key, excerpt)
    return AcceptedRecord(named.key, causes, named.known_items, alarms.fusion, traits=traits)
