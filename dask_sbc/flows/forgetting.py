"""`forget`: remove items from results or counts and free their space, without touching their sources."""

import logging
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any

import pandas as pd

from dask_sbc.cluster.metrics import remove_records
from dask_sbc.config import AGE
from dask_sbc.errors import SbcError, counted, listed
from dask_sbc.flows.cameras import for_each_camera
from dask_sbc.flows.count import publish_counts
from dask_sbc.media.source import (
    Location,
    Source,
    escape_name,
    filesystem,
    has_grown_from,
    info_revision,
    is_local,
    local_path,
    written_at,
)
from dask_sbc.store.continuations import join_events
from dask_sbc.store.counts import CountsManifest
from dask_sbc.store.failures import has_gone
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import escape_formula
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.packs import ITEMS
from dask_sbc.store.reclaim import remove_unused, size_of
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results import Results, folder_of, results_in
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import Writer, writing

logger = logging.getLogger(__name__)
_Removal = tuple[str, str, int, int]
_Manifest = ResultsManifest | CountsManifest


def forget(
    results: Results | Location,
    items: str | Iterable[str] = (),
    *,
    older_than: str | timedelta | None = None,
    by_recording: bool = False,
    missing: bool = False,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Remove the items that are named, old or missing from results, with their events, and free their space.

    No source is touched. `score` skips a forgotten file, also after a move, until its content changes or it is given
    `again`.

    Parameters
    ----------
    results : Results, path or URL
        What `score` returned, or the `output` of `count` or `score`. With `per_folder`, items are named CAMERA/ITEM.
    items
        Names, as in `summary.csv`. A name that ends in "/" stands for all items in that folder.
    older_than
        An age with a unit, such as "30d" or "12h". It counts from when an item was first scored.
    by_recording
        Count the age from the end of the recording if its start time is known, else from the file's last change. This
        trusts the camera's clock.
    missing
        Remove the items whose file was deleted from a folder that still holds another item's. A folder that has gone
        or is empty may have been renamed or unmounted, so its items stay.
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
    if by_recording and older_than is None:
        raise SbcError("--by-recording says how ages are counted, and needs --older-than")
    age = None if older_than is None else timedelta(seconds=AGE.apply("--older-than", older_than))
    before = None if age is None else datetime.now(UTC) - age
    top = folder_of(results)
    schema: type[_Manifest] = CountsManifest if kind_of(top) == CountsManifest.KIND else ResultsManifest
    stores = {"": top} if schema is CountsManifest else results_in(top)
    named = _by_camera(names, stores, schema)

    def select(folder: Folder, manifest: _Manifest, names: set[str]) -> Iterator[tuple[str, str]]:
        """Yield the name of each item that is to be forgotten, and the reason."""
        deleted = _deleted_items(folder, manifest) if missing else set()
        for name in manifest.names():
            if name in names:
                yield name, "named"
            elif name in deleted:
                yield name, "missing"
            elif before and (time := _item_time(folder, manifest, name, by_recording)) and time < before:
                yield name, "old"

    def remove_items(camera: str, manifest: _Manifest) -> list[_Removal]:
        folder, rows = stores[camera], []
        pack_bytes = cache(partial(size_of, folder / ITEMS))
        for name, reason in list(select(folder, manifest, named[camera])):
            shown, events, size = posixpath.join(camera, name), 0, 0
            if isinstance(manifest, ResultsManifest) and (row := manifest.scored.get(name)):
                items_in_pack = row.packed.pack.shape[0] // row.grid[0]
                own = manifest.events_of(name)
                events, size = len(own) - len(row.continues), pack_bytes(row.folder_key) // items_in_pack
                if accepted := [event.id for event in own if event.accepted]:
                    advice = "to remove those, `accept --undo` them and `reclaim` the reference"
                    logger.warning("%s: the reference keeps frames of %s; %s", shown, listed(accepted), advice)
            verb = "Would forget" if dry_run else "Forgetting"
            logger.info("%s %s: %s, %s", verb, shown, reason, counted(events, "event"))
            rows.append((shown, reason, events, size))
            manifest.forget(name)
        return rows

    def of_camera(camera: str) -> list[_Removal]:
        folder = stores[camera]
        if dry_run:
            return remove_items(camera, read_manifest(folder, schema))
        with writing(folder, schema(), is_brief=True) as writer:  # `watch` waits for it
            writer.manifest.expire_records()
            rows = remove_items(camera, writer.manifest)
            _publish(writer)
            if before is not None:
                remove_records(folder, before)
        if rows and folder.exists("report.html"):
            command = "count -o" if schema is CountsManifest else "report"
            logger.info("%s: its report shows what was forgotten until `%s` writes it again", folder, command)
        return rows

    rows = [row for rows in for_each_camera(stores, of_camera).values() for row in rows]
    return pd.DataFrame(rows, columns=["item", "reason", "events", "bytes"]).astype({"events": int, "bytes": int})


def _publish(writer: Writer[Any]) -> None:
    """Commit, write the tables and free the space. The commit is first, so that no row refers to deleted data."""
    if isinstance(writer.manifest, CountsManifest):
        return publish_counts(writer)
    join_events(writer.manifest)
    writer.commit()
    write_tables(writer.folder, writer.manifest)
    remove_unused(writer.folder, writer.manifest)


def _by_camera(names: set[str], stores: dict[str, Folder], schema: type[_Manifest]) -> dict[str, set[str]]:
    """Group the names by their store, and check that all exist before anything is removed."""
    grouped: dict[str, set[str]] = {camera: set() for camera in stores}

    @cache
    def spellings(camera: str) -> dict[str, str]:
        """Map each name and its spelling in a CSV file to the name. Forgotten ones count, for a rerun after a kill."""
        manifest = read_manifest(stores[camera], schema)
        known = [*manifest.forgotten_names(), *manifest.names()]
        escaped = {escape_name(str(escape_formula(name))): name for name in known}
        return escaped | {name: name for name in known}

    for name in sorted(names):
        camera, _, item = ("", "", name) if "" in stores else name.partition("/")
        if camera not in stores:
            raise SbcError(f"no camera has the item {name!r}; name it as CAMERA/ITEM")
        known = spellings(camera)
        found = [known[item]] if item in known else []
        if not found and name.endswith("/"):
            found = [stored for spelled, stored in known.items() if spelled.startswith(item)]
        if not found:
            raise SbcError(f"{stores[camera]}: has no item {item!r}; summary.csv lists the names")
        grouped[camera].update(found)
    return grouped


def _deleted_items(folder: Folder, manifest: _Manifest) -> set[str]:
    """The items whose files are known to be deleted. Warns of those that may only have moved or be unmounted."""
    deleted = {name for name, url in manifest.failed_urls.items() if name not in manifest.rows and has_gone(url)}
    by_parent, unsure = defaultdict(list), []
    latest = [one for one in manifest.files.among(manifest.newest).values() if has_gone(one.url)]
    for row in manifest.rows.values():
        by_parent[Folder(row.item.source.url).parent].append(row.item.source)
    for parent, sources in by_parent.items():
        if not (gone := [source for source in sources if has_gone(source.url)]):
            continue
        present = _revisions_in(parent)
        # A subfolder's revision is not in the listing, so its name must do.
        is_same_folder = any(present.get(posixpath.basename(one.url)) in (one.revision, "") for one in sources)
        revisions = set(present.values())  # a file that was renamed keeps its size and time
        known = {posixpath.basename(one.url) for one in sources}
        unknown = [Source(name, "video", (parent / name).url, present[name]) for name in present.keys() - known]
        grown = {one.url for one in latest if any(has_grown_from(new, one.revision, one.tail) for new in unknown)}
        lost = (source for source in gone if source.revision not in revisions and source.url not in grown)
        deleted |= {source.name for source in lost if is_same_folder}
        unsure += [source.name for source in gone if source.name not in deleted]
    if unsure:
        logger.warning(
            "%s: keeps %s whose files may have moved or be unmounted: %s; if they are deleted, name them",
            *(folder, counted(len(unsure), "item"), listed(unsure)),
        )
    return deleted


def _revisions_in(folder: Folder) -> dict[str, str]:
    """The revision of each file in a folder by its name, and "" for each subfolder. Empty if it cannot be listed."""
    fs, path = filesystem(folder.url)
    with suppress(OSError):
        return {
            escape_name(posixpath.basename(info["name"])): "" if info["type"] == "directory" else info_revision(info)
            for info in fs.ls(path, detail=True)
        }
    return {}


def _item_time(folder: Folder, manifest: _Manifest, name: str, by_recording: bool) -> datetime | None:
    """The time from which an item's age counts, or None if it must not be forgotten for its age."""
    if name not in manifest.rows:
        url = manifest.failed_urls.get(name)
        if url and is_local(url) and not by_recording and os.path.exists(path := local_path(url)):
            return datetime.fromtimestamp(os.stat(path).st_ctime, UTC)  # a camera's clock cannot set this one
        return written_at(url) if url else None
    row, since = manifest.rows[name], manifest.scored_since(name, folder)
    if not (since and by_recording):
        return since
    if isinstance(row, ResultRow) and row.start_time:
        return row.start_time + timedelta(seconds=row.item.seconds)
    return written_at((row.item.source.url, *row.item.source.parts)[-1]) or since
