"""Removing the data that a store's manifest no longer names."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dask_sbc.errors import SbcError, attempt, listed
from dask_sbc.media.source import Source, filesystem
from dask_sbc.store.contents import Contents
from dask_sbc.store.corpus import CorpusManifest
from dask_sbc.store.folder import PARTIAL, Folder
from dask_sbc.store.hierarchy import METADATA
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.packs import ITEMS, Pack, erase_pictures
from dask_sbc.store.parts import PARTS
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.results_manifest import OWN_REFERENCES, ResultsManifest
from dask_sbc.store.rows import tables_of
from dask_sbc.store.segments import ROWS
from dask_sbc.store.state import State
from dask_sbc.store.writer import writing

logger = logging.getLogger(__name__)
_MANIFESTS: dict[str | None, type[CorpusManifest | ReferenceManifest | ResultsManifest]] = {
    "corpus": CorpusManifest,
    "reference": ReferenceManifest,
    "results": ResultsManifest,
}


def reclaim(folder: Folder) -> int:
    """Take the store's lease, remove superseded and unfinished data, and return the bytes freed."""
    kind = kind_of(folder)
    if kind not in _MANIFESTS:
        raise SbcError(f"{folder}: {'is no corpus, reference or results' if folder.exists() else 'no such folder'}")
    with writing(folder, read_manifest(folder, _MANIFESTS[kind])) as writer:
        freed = remove_unused(folder, writer.manifest)
    if kind == "results" and kind_of(folder / "reference") == "reference":
        freed += reclaim(folder / "reference")
    return freed


def remove_unused(folder: Folder, manifest: object) -> int:
    """Remove what the committed manifest does not name, and return the bytes freed. The caller holds the lease."""
    freed = 0
    for key in list(_unused(folder, manifest)):
        freed += size_of(folder, key)
        folder.remove(key)
    return freed + (_erase_unused_pictures(folder, manifest) if isinstance(manifest, ResultsManifest) else 0)


def _erase_unused_pictures(folder: Folder, manifest: ResultsManifest) -> int:
    held: dict[Pack, dict[int, str]] = defaultdict(dict)
    for name, scored in manifest.scored.items():
        if scored.packed is not None and scored.grid[0] == 1:
            held[scored.packed.pack][scored.packed.first] = name
    freed = 0
    for pack, names in held.items():
        if len(names) < pack.shape[0]:
            freed += size_of(pack.folder(folder), "")
            if isinstance(error := attempt(erase_pictures, folder, pack, names), SbcError):
                logger.warning("%s; to free it, score with --again: %s", error, listed(list(names.values()), 20))
            freed -= size_of(pack.folder(folder), "")
    return freed


def size_of(folder: Folder, key: str) -> int:
    fs, path = filesystem(folder.child(key))
    return int(fs.du(path)) if folder.exists(key) else 0


def _unused(folder: Folder, manifest: object) -> Iterator[str]:
    used: dict[str, set[str]] = {}
    states: list[Contents | SbcError] = []
    if isinstance(manifest, CorpusManifest):
        used = {"items": {volume.key for volume in manifest.volumes.values()}, "arrays": set()}
    elif isinstance(manifest, ResultsManifest):
        used = {ITEMS: set(), "states": set(), "arrays": set(), OWN_REFERENCES: set(), PARTS: set()}
        references = set()
        for one in manifest.scored.values():
            if manifest.scorings[one.scoring].reference:  # the state of one item has no segments
                references.add(State(folder, one.state))
            used[ITEMS].add(one.folder_key)
            used["states"].add(f"{one.state}.json")
            used["arrays"] |= _staged([one.item.source])
        states = [attempt(state.read) for state in references]
    elif isinstance(manifest, ReferenceManifest) and manifest.state is not None:
        contents = State(folder, manifest.state).read()
        keys = [manifest.state, *filter(None, [contents.pretrained])]
        whole, network = [contents, *(State(folder, key).read() for key in keys[1:])], contents.settings.network
        states += whole
        used = {
            "shards": {shard.key for state in whole for shard in state.shards},
            "observations": {one.observation.key for one in contents.members.values() if one.observation},
            "lessons": {manifest.state},
            "accepted": set(manifest.accepted.values()),
            "places": {manifest.state},
            "networks": {network.key} if network else set(),
            "models": {state.model for state in whole},
            "states": {f"{key}.json" for key in keys},
            "arrays": _staged(item.source for item in contents.items),
        }
    if not any(isinstance(state, SbcError) for state in states):  # or there is no telling which rows are unused
        used[ROWS] = {key for one in (manifest, *states) for table in tables_of(one) for key in table.segment_keys}
    for part, names in used.items():
        stays = names | {METADATA} if names else names
        yield from (f"{part}/{name}" for name in (folder / part).names() if name not in stays)
    yield from (name for name in folder.names() if name.endswith(PARTIAL))


def _staged(sources: Iterable[Source]) -> set[str]:
    return {source.revision for source in sources if source.kind == "memory"}
