"""Reading the sources' headers on the cluster."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from dask_sbc.cluster.runner import probe_all  # noqa  # FORWARD
from dask_sbc.engine.sources import Fail
from dask_sbc.errors import SbcError
from dask_sbc.media.digests import content_digest
from dask_sbc.media.source import Source, is_named_by_path, names_by_path
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item


class HasItem(Protocol):
    """A store's row."""

    @property
    def item(self) -> Item: ...


def noting_in(causes: dict[str, str]) -> Fail:
    return lambda source, error: causes.update({source.name: str(error)})


def check_names(sources: Iterable[Source], known: Mapping[str, HasItem], output: Folder) -> None:
    """Refuse a source whose name another has taken. A file that has only moved keeps its name."""
    for source in sources:
        item = row.item if (row := known.get(source.name)) else None
        if item is None or item.source.url == source.url or item.source.kind == source.kind == "memory":
            continue
        if item.source.kind == source.kind == "volume" and Folder(item.source.url).parent == Folder(source.url).parent:
            continue  # the same corpus, after the item was ingested anew
        if item.digest != content_digest(source):
            raise SbcError(
                f"{source.url}: its name {source.name} is taken in {output} by {item.source.url}; "
                "tell them apart with --root, or use another output"
            )


def renamed(sources: Iterable[Source], known: Mapping[str, HasItem]) -> dict[str, str]:
    """The present name for each earlier one of files that are `known` under both, as after a change of --root."""
    present = {s.url: s.name for s in sources if is_named_by_path(s.name, s.url)}
    return {
        old: name
        for url, name in present.items()
        for old in names_by_path(url)
        if old != name
        and old in known
        and name in known
        and known[old].item.source.url == known[name].item.source.url == url
    }
