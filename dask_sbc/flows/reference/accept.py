"""`accept`: make the footage of some events normal, or take that back."""

from collections.abc import Iterable
from typing import NamedTuple

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import running
from dask_sbc.engine.excerpts import excerpt_of
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.sources import check_unchanged, probe
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.scoring.graph import Recipe
from dask_sbc.media.source import Location
from dask_sbc.store.accepted import save_excerpt
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest
from dask_sbc.store.reference import Reference, Snapshot
from dask_sbc.store.result import Scored
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results import Results, folder_of
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.state import State
from dask_sbc.store.writer import writing


class _Named(NamedTuple):
    """An event, its item's row, and the key of its excerpt."""

    scored: Scored
    event: Event
    key: str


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
        Take earlier acceptances back, which leaves the reference as it was without them.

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
    listed = folder_of(results)
    folder = Folder.at(reference.url if isinstance(reference, Reference) else reference)
    with (
        writing(listed, read_manifest(listed, ResultsManifest)) as marks,
        writing(folder, Snapshot.read(folder).manifest) as writer,
        sharing_a_cluster(),
    ):
        snapshot, held = Snapshot.read(folder), writer.manifest.accepted
        # An acceptance can be taken back when its event has long been forgotten.
        named = [_find(one, marks.manifest, listed, snapshot) for one in ids if not (undo and one in held)]
        if undo:
            writer.manifest.accepted = {one: key for one, key in held.items() if one not in ids}
        else:
            _store_excerpts([one for one in named if one.event.id not in held], snapshot)
            writer.manifest.accepted = {one.event.id: one.key for one in named} | held
        writer.commit()  # first, so that no event is marked whose like would still be raised
        for one in ids:
            attempt(marks.manifest.set_accepted, one, not undo)
        marks.commit()
        write_tables(listed, marks.manifest)
    return Reference(Snapshot.read(folder))


def _find(event_id: str, manifest: ResultsManifest, results: Folder, reference: Snapshot) -> _Named:
    scored, event = manifest.find_event(event_id)
    raised_by, maker = State(results, scored.state).read(), manifest.scorings[scored.scoring].reference
    if raised_by.model != reference.contents.model:
        by = "--self" if maker is None else "an earlier fit" if maker == reference.state.folder.url else maker
        raise SbcError(f"{reference.state.folder}: did not raise the event {event_id}, which came from {by}")
    if event.fault:
        raise SbcError(
            f"{event_id}: says that the camera is {event.fault}, and accepting that would blind it; "
            "if the view has changed for good, add footage of it with fit --append"
        )
    return _Named(scored, event, key_of(event_id, scored.item.digest, reference.state.key, list(event[1:9])))


def _store_excerpts(named: list[_Named], reference: Snapshot) -> None:
    for one in named:
        check_unchanged(one.scored.item)
    if named:
        state, settings = reference.state, reference.contents.settings
        recipe = Recipe(state, settings, outlines=False, alarms=reference.manifest.alarms._replace(accepted=()))
        sees = [state.folder.url, named[0].scored.item.source.url]
        with running("accept", output=state.folder, settings={"events": len(named)}, sees=sees) as run:
            run.begin("Cutting out", len(named))
            work = each("excerpt", _store_excerpt, recipe)
            for _ in map_items(run.client, work, named, blame=lambda one: one.scored.item.source.url):
                run.metrics.items_done += 1
                run.advance()


def _store_excerpt(named: _Named, recipe: Recipe) -> None:
    item, event = named.scored.item, named.event
    grid = CellGrid(probe(item.source)._replace(pauses=item.pauses), recipe.settings)
    threshold = min(named.scored.threshold or event.peak_score, event.peak_score)
    save_excerpt(recipe.state.folder, named.key, excerpt_of(event, threshold, grid, recipe.composer()))
