"""`cluster`: groups of items that compose each other."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Unpack

import numpy as np

from dask_sbc import __version__
from dask_sbc.cluster.runner import ItemPlan, Job, Subtask, read_checkpoint, run_job, write_checkpoint
from dask_sbc.cluster.tasks import each
from dask_sbc.errors import SbcError, counted
from dask_sbc.flows.archive.catalogue import catalogue_of, lone_reference, report_unread, state_record
from dask_sbc.flows.archive.output import ArchiveResult, Columns, make_table, scratch_folder
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources
from dask_sbc.flows.references import whole_or_fit
from dask_sbc.retrieval.clusters import ALONE, Link, find_clusters
from dask_sbc.retrieval.similarity import ItemPose, merge_chunks
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference

if TYPE_CHECKING:
    import pandas as pd

COLUMNS: Columns = {"item": str, "cluster": int, "typicality": float}
_SHORTLIST = 24
_SEGMENTS_PER_ITEM = 4


class _ItemLinks(NamedTuple):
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
        How many clusters to make. By default the number is estimated from the data, up to 50.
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
    return cluster_sources(sources, None, k, mirror, **reading).table


def cluster_sources(
    sources: Reference | Sources, file: Folder | None, k: int | None, mirror: bool, **reading: Unpack[ReadingOptions]
) -> ArchiveResult:
    """Run `cluster_items` for a command that will write its table to `file`."""
    if k is not None and (not isinstance(k, int | np.integer) or k < 1):
        raise SbcError(f"-k must be a whole number of at least 1, not {k}")
    with scratch_folder(file, COLUMNS) as scratch:
        fitted = whole_or_fit(lone_reference(sources), Reading(**reading), mirror, scratch / "reference", rooted=True)
        state, items = fitted.state, fitted.contents.items
        if k is not None and k > len(items):
            scratch.remove()
            raise SbcError(f"-k asks for {k} clusters of {counted(len(items), 'item')}; lower it, or leave it out")
        settings = {"k": k and int(k), **state_record(state)}
        # The job has no inputs, because it reads the stored cells and not the sources.
        with run_job("cluster", Inputs(), file, settings=settings, sees=[state.folder.url]) as job:
            failed = report_unread(job, fitted)
            links = _link_items(job, items, state, scratch / key_of(__version__, state.key))
            labels, typicality = find_clusters(len(items), links, k)
    order = np.lexsort((-typicality, labels, labels == ALONE))
    rows = [(items[i].name, labels[i], typicality[i]) for i in order if items[i].name not in job.failed]
    table = make_table(rows, COLUMNS, failed | job.failed)
    grouped = table.cluster[table.cluster != ALONE]
    summary = f"{counted(len(grouped), 'item')} in {counted(grouped.nunique(), 'cluster')}"
    summary += f", and {len(table) - len(grouped)} like no other" if len(grouped) < len(table) else ""
    return ArchiveResult(table, {item.name: item for item in items}, summary=summary)


def _link_items(job: Job, items: Sequence[Item], state: ReferenceState, checkpoints: Folder) -> list[Link]:
    files = [checkpoints / f"{number}.json" for number in range(len(items))]
    plans = [ItemPlan(items[n].source, n, [Subtask((n, file), checkpoint=file)]) for n, file in enumerate(files)]
    links, is_still, restore = [], {}, partial(read_checkpoint, _ItemLinks)
    for number, [found] in job.map("Comparing", each("link", _link_item, state), plans, restore=restore):
        links += found.links
        is_still[number] = found.is_still
        job.done(items[number].source)
    # A still clip matches the background of many clips with motion, and does not belong with them.
    return sorted(link for link in links if is_still[link.item] == is_still.get(link.other))


def _link_item(argument: tuple[int, Folder], state: ReferenceState) -> _ItemLinks:
    """Compare an item with its shortlist. A long item is represented by a few evenly spaced segments."""
    (item, checkpoint), catalogue, chunks = argument, catalogue_of(state), []
    segments = catalogue.by_pose[ItemPose(item, False)]
    count = min(len(segments), _SEGMENTS_PER_ITEM)
    for part in range(count):
        query = catalogue.prepare_query(catalogue.read(segments[(2 * part + 1) * len(segments) // (2 * count)]))
        chunks.append(catalogue.compare(query, catalogue.shortlist(query, _SHORTLIST, [item])))
    links = (Link(item, one.pose.item, one.mutual_similarity) for one in merge_chunks(chunks))
    is_still = all(chunk.is_still for chunk in chunks)
    return write_checkpoint(checkpoint, _ItemLinks(is_still, [link for link in links if link.similarity > 0]))
