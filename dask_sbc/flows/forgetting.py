"""`forget`: remove items from results and free their space, without touching their sources."""

import logging
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial

import pandas as pd
from dask.utils import parse_timedelta

from dask_sbc.cluster.record import remove_records
from dask_sbc.errors import SbcError, attempt, blaming, counted
from dask_sbc.flows.cameras import for_each_camera
from dask_sbc.media.listing import revision_of
from dask_sbc.media.source import Location, filesystem
from dask_sbc.store.failures import has_gone
from dask_sbc.store.folder import Folder
from dask_sbc.store.hierarchy import METADATA
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.packs import ITEMS
from dask_sbc.store.reclaim import remove_unused, size_of
from dask_sbc.store.result import Scored
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results import Results, folder_of, results_in
from dask_sbc.store.results_manifest import Forgotten, ResultsManifest
from dask_sbc.store.writer import writing

logger = logging.getLogger(__name__)
_Row = tuple[str, str, int, int]


def forget(
    results: Results | Location,
    items: str | Iterable[str] = (),
    *,
    older_than: str | timedelta | None = None,
    missing: bool = False,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Remove the items that are named, old or missing from results, with their events, and free their space.

    No source is touched. `score` passes over a forgotten file until its content changes, or it is given `again`.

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

    def of_camera(camera: str) -> list[_Row]:
        folder = stores[camera]
        if dry_run:
            return _choose(folder, read_manifest(folder, ResultsManifest), camera, named[camera], before, missing, True)
        with writing(folder, ResultsManifest()) as writer:
            rows = _choose(folder, writer.manifest, camera, named[camera], before, missing, False)
            writer.commit()  # first, so that the manifest never names what has gone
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
    """A bare number is refused: taken for seconds where days were meant, it would remove everything."""
    with suppress(ValueError, LookupError, OverflowError):
        has_unit = isinstance(age, str) and age[:1].isdecimal() and age[-1].isalpha()
        is_clear = has_unit and not str(age).endswith("M")  # Dask would read months as minutes
        if (is_clear or isinstance(age, timedelta)) and (seconds := parse_timedelta(age)) >= 0:
            return datetime.now(UTC) - timedelta(seconds=seconds)
    raise SbcError(f"--older-than must be an age with a unit, such as 90m, 12h, 30d or 4w, not {age!r}")


def _by_camera(names: set[str], stores: dict[str, Folder]) -> dict[str, set[str]]:
    """Each store's share of the names. All are looked up before anything is removed."""
    shares: dict[str, set[str]] = {camera: set() for camera in stores}
    for name in sorted(names):
        camera, _, item = ("", "", name) if "" in stores else name.partition("/")
        if camera not in stores:
            raise SbcError(f"no camera has the item {name!r}; name it as CAMERA/ITEM")
        shares[camera].add(item)
    for camera, share in shares.items():
        if share:
            manifest = read_manifest(stores[camera], ResultsManifest)
            if unknown := [
                n for n in share if not (n in manifest.scored or n in manifest.failed or n in manifest.forgotten)
            ]:
                raise SbcError(f"{stores[camera]}: has no item {min(unknown)!r}; summary.csv lists the names")
    return shares


def _choose(
    folder: Folder,
    manifest: ResultsManifest,
    camera: str,
    named: set[str],
    before: datetime | None,
    missing: bool,
    dry_run: bool,
) -> list[_Row]:
    """Take the chosen items out of the manifest in memory, and say so."""
    _drop_marks_of_gone_files(manifest)
    rows, size_of_pack = [], cache(partial(size_of, folder / ITEMS))
    for name in manifest.names():
        scored = manifest.scored.get(name)
        url = scored.item.source.url if scored else manifest.url_of_failure(name)
        if name in named:
            reason = "named"
        elif missing and url and has_gone(url):
            reason = "missing"
        elif before is not None and (made := _made(folder, manifest, name)) is not None and made < before:
            reason = "old"
        else:
            continue
        events, size = (
            (len(manifest.events_of(name)), size_of_pack(scored.folder_key) // _sharers(scored)) if scored else (0, 0)
        )
        rows.append((shown := posixpath.join(camera, name), reason, events, size))
        logger.info(
            "%s %s: %s, %s", "Would forget" if dry_run else "Forgetting", shown, reason, counted(events, "event")
        )
        manifest.remove(name)
        if scored and scored.item.source.kind == "memory":
            continue  # an array is scored only when it is passed again
        if url and not has_gone(url):
            revision = scored.item.source.revision if scored else str(attempt(revision_of, url))
            manifest.forgotten[name] = Forgotten(url, revision, scored.item.digest if scored else None)
    return rows


def _sharers(scored: Scored) -> int:
    """How many items were packed together with this one, itself included."""
    return scored.packed.pack.shape[0] // scored.grid[0] if scored.packed else 1


def _drop_marks_of_gone_files(manifest: ResultsManifest) -> None:
    """If every file has gone, the disk is more likely unmounted, and they would all be announced on its return."""
    gone = [name for name, mark in manifest.forgotten.items() if has_gone(mark.url)]
    urls = (scored.item.source.url for scored in manifest.scored.values())
    if gone and (len(gone) < len(manifest.forgotten) or not all(map(has_gone, urls))):
        for name in gone:
            del manifest.forgotten[name]


def _made(folder: Folder, manifest: ResultsManifest, name: str) -> datetime | None:
    """The time from which an item's age counts, or None if it has none yet."""
    scored = manifest.scored.get(name)
    if scored is None:
        urls = [manifest.url_of_failure(name)]
    elif scored.flagged and scored.events is None:  # a run was killed before it could announce them
        return None
    elif scored.start_time is not None:
        return scored.start_time + timedelta(seconds=scored.item.seconds)
    else:
        source = scored.item.source
        written = f"{ITEMS}/{scored.folder_key}/pes/{METADATA}"
        urls = [(source.url, *source.parts)[-1], folder.child(written)]
    for url in filter(None, urls):
        fs, path = filesystem(url)
        with suppress(SbcError), blaming(url, "be read", OSError, NotImplementedError):
            return datetime.fromtimestamp(fs.modified(path).timestamp(), UTC)
    return None
