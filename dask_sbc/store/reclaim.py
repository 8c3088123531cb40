"""Removing the data that a store's manifest no longer names."""

from collections.abc import Iterable, Iterator

from dask_sbc.errors import SbcError
from dask_sbc.media.source import Source, filesystem
from dask_sbc.store.contents import State
from dask_sbc.store.corpus import CorpusManifest
from dask_sbc.store.folder import PARTIAL, Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.results import ResultsManifest
from dask_sbc.store.writer import writing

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
    freed = 0
    with writing(folder, read_manifest(folder, _MANIFESTS[kind])) as writer:
        for key in list(_unused(folder, writer.manifest)):
            fs, path = filesystem(folder.child(key))
            freed += fs.du(path)
            folder.remove(key)
    if kind == "results" and kind_of(folder / "reference") == "reference":
        freed += reclaim(folder / "reference")
    return freed


def _unused(folder: Folder, manifest: object) -> Iterator[str]:
    used: dict[str, set[str]] = {}
    if isinstance(manifest, CorpusManifest):
        used = {"items": {volume.key for volume in manifest.volumes.values()}, "arrays": set()}
    elif isinstance(manifest, ResultsManifest):
        scored = manifest.scored.values()
        used = {
            "items": {one.key for one in scored},
            "states": {f"{one.state}.json" for one in scored},
            "arrays": _staged(one.item.source for one in scored),
            "self": set(),
        }
    elif isinstance(manifest, ReferenceManifest) and manifest.state is not None:
        contents = State(folder, manifest.state).read()
        keys = [manifest.state, *filter(None, [contents.pretrained])]
        states, network = [State(folder, key).read() for key in keys], contents.settings.network
        used = {
            "shards": {shard.key for state in states for shard in state.shards},
            "observations": {record.key for record in contents.observations},
            "lessons": {manifest.state},
            "accepted": set(manifest.accepted.values()),
            "places": {manifest.state},
            "networks": {network.key} if network else set(),
            "models": {state.model for state in states},
            "states": {f"{key}.json" for key in keys},
            "arrays": _staged(item.source for item in contents.items),
        }
    for part, names in used.items():
        yield from (f"{part}/{name}" for name in (folder / part).names() if name not in names)
    yield from (name for name in folder.names() if name.endswith(PARTIAL))


def _staged(sources: Iterable[Source]) -> set[str]:
    return {source.revision for source in sources if source.kind == "memory"}
