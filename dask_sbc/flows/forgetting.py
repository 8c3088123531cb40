"""`forget`: remove items from results and free their space, without touching their sources."""

import logging
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial

import pandas as pd
from dask.utils import parse_timedelta

from dask_sbc.cluster.metrics import remove_records
from dask_sbc.errors import SbcError, attempt, blaming, counted
from dask_sbc.flows.cameras import for_each_camera
from dask_sbc.media.listing import revision_of
from dask_sbc.media.source import Location, filesystem
from dask_sbc.store.failures import has_gone
from dask_sbc.store.folder import METADATA, Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.packs import ITEMS
from dask_sbc.store.reclaim import remove_unused, size_of
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results import Results, folder_of, results_in
from dask_sbc.store.results_manifest import ResultsManifest, Tombstone
from dask_sbc.store.writer import writing

logger = logging.getLogger(__name__)
_Removal = tuple[str, str, int, int]


def forget(
    results: Results | Location,
    items: str | Iterable[str] = (),
    *,
    older_than: str | timedelta | None = None,
    missing: bool = False,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Remove the items that are named, old or missing from results, with their events, and free their space.

    No source is touched. `score` skips a forgotten file until its content changes, or it is given `again`.

    Parameters
    ----------
    results : Results, path or URL
        What `score` returned, or its `output`, also with `per_folder`. Items are then named CAMERA/ITEM.
    items
        Names, as in `summary.csv`.
    older_than
        An age with a unit, such as "30d" or "12h". It counts from the end of the recording if its start time is
        known, else from the file's last change, and for a file that has gone from when it was scored.
    missing
        Remove the items whose source has gone.
    dry_run
        Only say what would be removed.

    Returns
    -------
    DataFrame
        A row for each item that is removed: `item`, `reason` (named, old or missing), `events` and `bytes`. Pictures
        that share their files are each given an even share of the bytes.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> gravel = data.gravel()
    >>> results = sbc.score({"a": gravel[:64, :64], "b": gravel[64:128, :64]}, {"c": gravel[:64, 64:128]}, "kept")
    >>> sbc.forget(results, "a").item.tolist(), list(sbc.open_results("kept"))
    (['a'], ['b'])
    """
    names = {items} if isinstance(items, str) else set(items)
    if not names and older_than is None and not missing:
        raise SbcError("say what to forget: name items, or give --older-than or --missing")
    before = None if older_than is None else _ago(older_than)
    stores = results_in(folder_of(results))
    named = _by_camera(names, stores)

    def remove_items(camera: str, manifest: ResultsManifest) -> list[_Removal]:
        folder, rows = stores[camera], []
        pack_bytes = cache(partial(size_of, folder / ITEMS))
        _prune_tombstones(manifest)
        for name, reason in _select(folder, manifest, named[camera], before, missing):
            shown, events, size = posixpath.join(camera, name), 0, 0
            if row := manifest.scored.get(name):
                items_in_pack = row.packed.pack.shape[0] // row.grid[0]
                events, size = len(manifest.events_of(name)), pack_bytes(row.folder_key) // items_in_pack
            verb = "Would forget" if dry_run else "Forgetting"
            logger.info("%s %s: %s, %s", verb, shown, reason, counted(events, "event"))
            rows.append((shown, reason, events, size))
            _remove(manifest, name)
        return rows

    def of_camera(camera: str) -> list[_Removal]:
        folder = stores[camera]
        if dry_run:
            return remove_items(camera, read_manifest(folder, ResultsManifest))
        with writing(folder, ResultsManifest()) as writer:
            rows = remove_items(camera, writer.manifest)
            writer.commit()  # first, so that the manifest never refers to deleted data
            write_tables(folder, writer.manifest)
            remove_unused(folder, writer.manifest)
            if before is not None:
                remove_records(folder, before)
        if rows and folder.exists("report.html"):
            logger.info("%s: its report shows what was forgotten until it is written again", folder)
        return rows

    rows = [row for rows in for_each_camera(stores, of_camera).values() for row in rows]
    return pd.DataFrame(rows, columns=["item", "reason", "events", "bytes"]).astype({"events": int, "bytes": int})


def _ago(age: str | timedelta) -> datetime:
    """The time `age` ago. A bare number is refused: days that were read as seconds would remove everything."""
    with suppress(ValueError, LookupError, OverflowError):
        has_unit = isinstance(age, str) and age[:1].isdecimal() and age[-1].isalpha()
        is_clear = has_unit and not str(age).endswith("M")  # Dask would read months as minutes
        if (is_clear or isinstance(age, timedelta)) and (seconds := parse_timedelta(age)) >= 0:
            return datetime.now(UTC) - timedelta(seconds=seconds)
    raise SbcError(f"--older-than must be an age with a unit, such as 90m, 12h, 30d or 4w, not {age!r}")


def _by_camera(names: set[str], stores: dict[str, Folder]) -> dict[str, set[str]]:
    """Group the names by their store, and check that all exist before anything is removed."""
    grouped: dict[str, set[str]] = {camera: set() for camera in stores}
    manifest_of = cache(lambda camera: read_manifest(stores[camera], ResultsManifest))
    for name in sorted(names):
        camera, _, item = ("", "", name) if "" in stores else name.partition("/")
        if camera not in stores:
            raise SbcError(f"no camera has the item {name!r}; name it as CAMERA/ITEM")
        manifest = manifest_of(camera)
        if not (item in manifest.scored or item in manifest.failed or item in manifest.forgotten):
            raise SbcError(f"{stores[camera]}: has no item {item!r}; summary.csv lists the names")
        grouped[camera].add(item)
    return grouped


def _select(
    folder: Folder, manifest: ResultsManifest, named: set[str], before: datetime | None, missing: bool
) -> Iterator[tuple[str, str]]:
    """Yield the name of each item that is to be forgotten, and the reason."""
    for name in manifest.names():
        if name in named:
            yield name, "named"
        elif missing and (url := _source_url(manifest, name)) and has_gone(url):
            yield name, "missing"
        elif before is not None and (made := _item_time(folder, manifest, name)) is not None and made < before:
            yield name, "old"


def _remove(manifest: ResultsManifest, name: str) -> None:
    """Remove an item from the manifest in memory, and leave a tombstone if its file still exists."""
    row, url = manifest.scored.get(name), _source_url(manifest, name)
    manifest.remove(name)
    is_array = row and row.item.source.kind == "memory"  # it is scored only when it is passed again
    if url and not is_array and not has_gone(url):
        revision = row.item.source.revision if row else str(attempt(revision_of, url))
        manifest.forgotten[name] = Tombstone(url, revision, row.item.digest if row else None)


def _source_url(manifest: ResultsManifest, name: str) -> str | None:
    row = manifest.scored.get(name)
    return row.item.source.url if row else manifest.failed_urls.get(name)


def _prune_tombstones(manifest: ResultsManifest) -> None:
    """Drop the tombstones of deleted files, unless every known file has gone.

    The disk is then more likely unmounted, and the forgotten events would all be announced again on its return.
    """
    gone = [name for name, tombstone in manifest.forgotten.items() if has_gone(tombstone.url)]
    urls = (row.item.source.url for row in manifest.scored.values())
    if gone and (len(gone) < len(manifest.forgotten) or not all(map(has_gone, urls))):
        for name in gone:
            del manifest.forgotten[name]


def _item_time(folder: Folder, manifest: ResultsManifest, name: str) -> datetime | None:
    """The time from which an item's age counts, or None if it must not be forgotten for its age."""
    row = manifest.scored.get(name)
    if row is None:
        urls = [manifest.failed_urls.get(name)]
    elif row.tag.awaits_events:  # a run was killed before it could announce them
        return None
    elif row.start_time is not None:
        return row.start_time + timedelta(seconds=row.item.seconds)
    else:
        source = row.item.source
        urls = [(source.url, *source.parts)[-1], row.packed.pack.folder(folder).child(f"pes/{METADATA}")]
    for url in filter(None, urls):
        fs, path = filesystem(url)
        with suppress(SbcError), blaming(url, "be read", OSError, NotImplementedError):
            return datetime.fromtimestamp(fs.modified(path).timestamp(), UTC)
    return None
