"""Removing the data that a store's manifest no longer refers to."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from dask_sbc.errors import SbcError, attempt, listed
from dask_sbc.media.source import Source, filesystem
from dask_sbc.store import migrate
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.corpus import CorpusManifest
from dask_sbc.store.counts import MOT, WORK, CountsManifest
from dask_sbc.store.folder import METADATA, PARTIAL, Folder
from dask_sbc.store.formatting import casefold_path
from dask_sbc.store.manifest import Manifest, kind_of, read_one_of
from dask_sbc.store.packs import ITEMS, Pack, erase_pictures
from dask_sbc.store.parts import PARTS
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.reference_arrays import DECODED
from dask_sbc.store.results_manifest import OWN_REFERENCES, ResultsManifest
from dask_sbc.store.rows import ROWS, tables_of
from dask_sbc.store.writer import writing

logger = logging.getLogger(__name__)
UsedKeys = dict[str, set[str]]
"""The paths that are in use in some of a store's folders. A folder that is not listed is left alone."""


def reclaim(folder: Folder) -> int:
    """Take the store's lease, remove superseded and unfinished data, and return the bytes freed."""
    manifest = read_one_of(folder, _USED_BY, "is no corpus, reference, results or counts")
    with writing(folder, manifest) as writer:
        freed = remove_unused(folder, writer.manifest)
    if manifest.KIND == "results" and kind_of(folder / "reference") == "reference":
        freed += reclaim(folder / "reference")
    return freed


def remove_unused(folder: Folder, manifest: Manifest) -> int:
    """Remove what the committed manifest does not refer to, and return the bytes freed. The caller holds the lease."""
    freed, unused = 0, [name for name in folder.names() if name.endswith(PARTIAL)]
    for group, paths in _USED_BY[type(manifest)](folder, manifest).items():
        unused += _all_but(folder, group, paths | {METADATA} if paths else paths)
    for key in unused:
        freed += size_of(folder, key)
        folder.remove(key)
    return freed + (_erase_unused_pictures(folder, manifest) if isinstance(manifest, ResultsManifest) else 0)


def _all_but(store: Folder, group: str, paths: set[str]) -> Iterator[str]:
    """The keys of all else in a group. Case and the encoding of accents do not count: a disk may not keep them."""
    below = defaultdict[str, set[str]](set)
    for first, _, rest in (casefold_path(path).partition("/") for path in paths):
        below[first].add(rest)
    for name in (store / group).names():
        if not (kept := below.get(casefold_path(name))):
            yield f"{group}/{name}"
        elif "" not in kept:
            yield from _all_but(store, f"{group}/{name}", kept)


def size_of(folder: Folder, key: str = "") -> int:
    fs, path = filesystem(folder.child(key))
    return int(fs.du(path)) if folder.exists(key) else 0


def _erase_unused_pictures(folder: Folder, manifest: ResultsManifest) -> int:
    used: dict[Pack, dict[int, str]] = defaultdict(dict)
    for name, row in manifest.scored.items():
        if row.grid[0] == 1:
            used[row.packed.pack][row.packed.first] = name
    freed = 0
    for pack, names in used.items():
        if len(names) < pack.shape[0]:
            freed += size_of(pack.folder(folder))
            if isinstance(error := attempt(erase_pictures, folder, pack, names), SbcError):
                logger.warning("%s; to free it, score with --again: %s", error, listed(list(names.values()), 20))
            freed -= size_of(pack.folder(folder))
    return freed


def _used_by_corpus(_: Folder, manifest: CorpusManifest) -> UsedKeys:
    return {"items": {volume.key for volume in manifest.volumes.values()}, "arrays": set(), ROWS: _segments(manifest)}


def _used_by_results(folder: Folder, manifest: ResultsManifest) -> UsedKeys:
    used: UsedKeys = {ITEMS: set(), "states": set(), "arrays": set(), OWN_REFERENCES: set(), PARTS: set()}
    references = set()
    for row in manifest.scored.values():
        if manifest.scorings[row.scoring].reference:  # a state of --self has one item, and so no segments
            references.add(ReferenceState(folder, row.state))
        used[ITEMS].add(row.folder_key)
        used["states"].add(f"{row.state}.json")
        used["arrays"] |= _staged_arrays([row.item.source])
    with suppress(SbcError):  # if a state cannot be read, any segment may be in use
        used[ROWS] = _segments(manifest, *(state.read() for state in references))
    return used


def _used_by_reference(folder: Folder, manifest: ReferenceManifest) -> UsedKeys:
    if manifest.state is None:
        return {ROWS: _segments(manifest), DECODED: set()}
    contents = ReferenceState(folder, manifest.state).read()
    keys = [manifest.state, *filter(None, [contents.pretrained])]
    states, network = [contents, *(ReferenceState(folder, key).read() for key in keys[1:])], contents.settings.network
    return migrate.used_by_reference(manifest.state, contents) | {
        "shards": {shard.key for state in states for shard in state.shards},
        "channels": {manifest.state, contents.channels or ""},
        "accepted": {one.key for one in manifest.accepted.values()},
        "networks": {network.key} if network else set(),
        "models": {state.model for state in states},
        "states": {f"{key}.json" for key in keys},
        "arrays": _staged_arrays(item.source for item in contents.items) if folder.exists("arrays") else set(),
        ROWS: _segments(manifest, *states),
        DECODED: set(),
    }


def _used_by_counts(_: Folder, manifest: CountsManifest) -> UsedKeys:
    rows = manifest.counted.values()
    return {
        WORK: {key for row in rows for key in (row.key, row.detected.key, row.detected.scene)},
        MOT: {row.mot for row in rows},
        "arrays": _staged_arrays(row.item.source for row in rows),
        ROWS: _segments(manifest),
    }


def _segments(*manifests: object) -> set[str]:
    return {key for manifest in manifests for table in tables_of(manifest) for key in table.segment_keys}


def _staged_arrays(sources: Iterable[Source]) -> set[str]:
    """The keys under which arrays that were passed from Python are copied into the store."""
    return {source.revision for source in sources if source.kind == "memory"}


_USED_BY: dict[type[Manifest], Callable[[Folder, Any], UsedKeys]] = {
    CorpusManifest: _used_by_corpus,
    ReferenceManifest: _used_by_reference,
    ResultsManifest: _used_by_results,
    CountsManifest: _used_by_counts,
}
