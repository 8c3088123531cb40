"""`cluster`: groups of items that compose each other."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Unpack

import msgspec
import numpy as np

from dask_sbc import __version__
from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run, running
from dask_sbc.engine.options import FitOptions
from dask_sbc.errors import SbcError, counted
from dask_sbc.flows.archive import pairs
from dask_sbc.flows.archive.catalogue import Pose, catalogue_of
from dask_sbc.flows.archive.queries import scratch_folder
from dask_sbc.flows.inputs.finding import Reading, ReadingOptions, Sources
from dask_sbc.flows.reference.fit import open_or_fit
from dask_sbc.retrieval.clusters import Link, find_clusters
from dask_sbc.retrieval.similarity import mutual_similarity
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference, Snapshot
from dask_sbc.store.state import State

if TYPE_CHECKING:
    import pandas as pd

COLUMNS: dict[str, type] = {"item": str, "cluster": int, "typicality": float}
_SHORTLIST = 24
_SEGMENTS_PER_ITEM = 4
_ITEMS_PER_CHECKPOINT = 16


class Clustering(NamedTuple):
    """The table of `cluster_items`, with the items that it names."""

    table: "pd.DataFrame"
    items: dict[str, Item]


class _Linked(NamedTuple):
    """An item's links, and whether it is a video in which nothing moves."""

    is_still: bool
    links: list[Link]


def cluster_items(
    sources: Reference | Sources, *, k: int | None = None, mirror: bool = False, **reading: Unpack[ReadingOptions]
) -> "pd.DataFrame":
    """Group videos, or images, so that the items of a cluster compose each other.

    Parameters
    ----------
    sources : Reference, path, array, Corpus, or a list or mapping of them
        The items. A fitted reference is used as it is. Anything else is fitted first, into a temporary store.
    k : int, optional
        How many clusters to make. By default as many as stand apart, up to 50.
    mirror : bool
        Let an item match another's mirror image. A fitted reference keeps its own setting.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    pandas.DataFrame
        One row for each item: item, cluster and typicality. Clusters are numbered from 0, the largest first, and an
        item that is like no other has -1. The most typical member of each comes first, and has the typicality 1.
        `attrs["failed"]` gives the cause for each item that could not be read.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> textures = {"brick": data.brick(), "gravel": data.gravel()}
    >>> items = {f"{name} {x}": whole[:96, x : x + 96] for name, whole in textures.items() for x in (0, 16, 32)}
    >>> sbc.cluster_items(items).sort_values("item").cluster.tolist()
    [0, 0, 0, 1, 1, 1]
    """
    return clustering(sources, k, mirror, Reading(**reading), None).table


def clustering(
    sources: Reference | Sources, k: int | None, mirror: bool, reading: Reading, file: Folder | None
) -> Clustering:
    """`file` is the CSV file that a command will write. If that is killed, the next run for it takes up its work."""
    import pandas as pd

    if k is not None and (not isinstance(k, int | np.integer) or k < 1):
        raise SbcError(f"-k must be a whole number of at least 1, not {k}")
    scratch = scratch_folder(file, key_of("cluster", file.url) if file else None)
    fitted = open_or_fit(sources, reading, FitOptions(mirror=mirror, alarms=False), scratch / "reference", rooted=True)
    try:
        with sharing_a_cluster():
            reference = fitted()
            items, url = reference.contents.items, reference.state.folder.url
            if k is not None and k > len(items):
                scratch.remove()
                raise SbcError(f"-k asks for {k} clusters of {counted(len(items), 'item')}; lower it, or leave it out")
            settings = {"k": k and int(k), "reference": url, "state": reference.state.key}
            with running("cluster", table=file, settings=settings, sees=[url]) as run:
                failed = _left_out(reference)
                for cause in failed.values():
                    run.fail(cause)
                links = _link_items(run, reference, scratch / key_of(__version__, reference.state.key))
                labels, typicality = find_clusters(len(items), links, k)
    except BaseException:
        if file is None or not _holds_work(scratch):
            scratch.remove()
        raise
    scratch.remove()
    table = pd.DataFrame(dict(zip(COLUMNS, ([item.name for item in items], labels, typicality), strict=True)))
    table = table.iloc[np.lexsort((-typicality, labels, labels < 0))].astype(COLUMNS).reset_index(drop=True)
    table.attrs["failed"] = failed
    return Clustering(table, {item.name: item for item in items})


def _holds_work(scratch: Folder) -> bool:
    return bool(set(scratch.names()) - {"reference"}) or scratch.exists("reference/models")


def _left_out(reference: Snapshot) -> dict[str, str]:
    """The cause for each source that is not among the reference's items."""
    return reference.manifest.failed | dict.fromkeys(reference.manifest.unsettled, "is still being written")


def _link_items(run: Run, reference: Snapshot, checkpoints: Folder) -> list[Link]:
    """The links between the items. Those that are in `checkpoints` are not sought again, and the others are added."""
    items, done, unsaved = reference.contents.items, _read_checkpoints(checkpoints), {}
    due = [item for item in range(len(items)) if item not in done]
    run.metrics.items_skipped = len(done)
    run.begin("Comparing", len(due))
    work = each("link", _links_of, reference.state)
    for item, linked in map_items(run.client, work, due, blame=lambda item: items[item].source.url):
        done[item] = unsaved[item] = linked
        if len(unsaved) == _ITEMS_PER_CHECKPOINT:
            checkpoints.write(f"{item}.json", msgspec.json.encode(unsaved))
            unsaved.clear()
        run.metrics.items_done += 1
        run.advance()
    # A clip in which nothing moves finds its background in many, but none of them is made of it.
    return sorted(link for one in done.values() for link in one.links if one.is_still == done[link.other].is_still)


def _read_checkpoints(checkpoints: Folder) -> dict[int, _Linked]:
    done: dict[int, _Linked] = {}
    for name in checkpoints.names():
        with suppress(msgspec.DecodeError):  # the items of a file that was cut short are done again
            done |= msgspec.json.decode(checkpoints.read(name), type=dict[int, _Linked])
    return done


def _links_of(item: int, state: State) -> _Linked:
    """The item is taken from its stored cells, and its source is not read again."""
    catalogue, findings = catalogue_of(state), []
    for number in _spread(catalogue.by_pose[Pose(item, False)]):
        query = pairs.Query.of(catalogue.read([number])[0], state)
        others = pairs.shortlist(query, state, _SHORTLIST, [item])
        findings.append(query.findings(pairs.compare(query, others, slice(None), state)))
    found = pairs.over_chunks(findings)
    links = [Link(item, one.pose.item, mutual_similarity(one.forward, one.backward)) for one in found]
    return _Linked(all(one.is_still for one in findings), [link for link in links if link.similarity > 0])


def _spread(segments: Sequence[int]) -> list[int]:
    """The segments that stand for an item: all of a short one, and a few of a long one, evenly spaced."""
    count = min(len(segments), _SEGMENTS_PER_ITEM)
    return [segments[(2 * part + 1) * len(segments) // (2 * count)] for part in range(count)]
