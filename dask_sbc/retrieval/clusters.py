"""Spectral clustering of the items' nearest-neighbour graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh

ALONE = -1
"""The cluster label of an item that resembles no other."""
_NEIGHBOURS = 10
_MAX_CLUSTERS = 50
_DENSE_ITEMS = 1000


class Link(NamedTuple):
    """An edge of the graph: the positive similarity of two items, measured with `item` as the query."""

    item: int
    other: int
    similarity: float


def find_clusters(count: int, links: Sequence[Link], k: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Group `count` items into `k` clusters, or by default into as many as the eigengap suggests.

    Returns
    -------
    labels : (count,) ndarray of int
        From 0, the largest cluster first. An item without links is ALONE, unless it is needed to make up `k`.
    typicality : (count,) ndarray
        The weight of an item's links within its cluster, relative to the highest in that cluster. It is 0 for ALONE.

    Examples
    --------
    >>> find_clusters(6, [Link(0, 1, 5.0), Link(2, 3, 4.0), Link(3, 4, 4.0), Link(2, 4, 3.0)])[0].tolist()
    [1, 1, 0, 0, 0, -1]
    """
    graph = _affinities(count, links)
    is_linked = np.diff(graph.indptr) > 0
    linked, labels = np.flatnonzero(is_linked), np.full(count, ALONE)
    if len(linked):
        labels[linked] = _spectral(graph[linked][:, linked], k and min(k, len(linked)))
    n_clusters = labels.max() + 1
    spare = np.flatnonzero(~is_linked)[: max(0, (k or int(count == 1)) - n_clusters)]
    labels[spare] = n_clusters + np.arange(len(spare))
    labels = _by_size(labels)
    return labels, _typicality(graph, labels)


def _affinities(count: int, links: Sequence[Link]) -> sparse.csr_array:
    """The symmetric affinity matrix of each item's nearest neighbours. The r-th neighbour weighs at most 1 / r.

    Some items are easy to compose and match everything well, so a similarity is divided by a local scale of its
    two items. That scale is a median, which keeps a copy of an item from making its other matches look poor.
    """
    table = np.array(links, np.float64).reshape(-1, 3)
    found = sparse.csr_array((table[:, 2], table[:, :2].T.astype(np.int32)), shape=(count, count))
    graph = found.maximum(found.T).tocsr()
    rows = [slice(*graph.indptr[item : item + 2]) for item in range(count)]
    scales = np.array(
        [np.median(np.sort(graph.data[row])[-_NEIGHBOURS:]) if row.stop > row.start else 1 for row in rows]
    )
    for item, row in enumerate(rows):
        scaled = graph.data[row] / np.sqrt(scales[item] * scales[graph.indices[row]])
        ranks = 1 + np.argsort(np.argsort(-scaled, kind="stable"))
        graph.data[row] = np.minimum(scaled, 1) / ranks * (ranks <= _NEIGHBOURS)
    graph.eliminate_zeros()
    return sparse.csr_array(graph + graph.T)


def _spectral(graph: sparse.csr_array, k: int | None) -> np.ndarray:
    """Ng, Jordan and Weiss's clustering. By default `k` lies at the widest gap between the eigenvalues."""
    from sklearn.cluster import KMeans

    count = graph.shape[0]
    if k == count:
        return np.arange(count)
    n_components, components = connected_components(graph, directed=False)
    components, max_k = _by_size(components), k or min(_MAX_CLUSTERS, count // 2)
    if n_components >= max_k:  # nothing has to be cut; surplus components share the last cluster
        return np.minimum(components, k - 1) if k else components
    # Each component has the eigenvalue 1, and an iterative solver on the whole graph would miss some of those.
    values, vectors = [], []
    for component in range(n_components):
        members = np.flatnonzero(components == component)
        part_values, part_vectors = _eigenpairs(graph[members][:, members], max_k + 2 - n_components)
        values += part_values.tolist()
        vectors += [(members, vector) for vector in part_vectors.T]
    order = np.argsort(np.negative(values), kind="stable")[: max_k + 1]
    k = k or n_components + int(np.diff(np.take(values, order))[n_components - 1 :].argmin())
    points = np.zeros((count, k))
    for column, number in enumerate(order[:k]):
        members, vector = vectors[number]
        points[members, column] = vector
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    return np.asarray(KMeans(k, n_init=10, random_state=0).fit_predict(points))


def _eigenpairs(graph: sparse.csr_array, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest eigenvalues of a connected graph's normalised weights, and their vectors as columns."""
    count, scale = graph.shape[0], sparse.diags_array(graph.sum(axis=1) ** -0.5)
    normalised = scale @ graph @ scale
    if count <= max(_DENSE_ITEMS, 2 * wanted):
        values, vectors = linalg.eigh(normalised.toarray())
    else:
        values, vectors = eigsh(normalised, wanted, which="LA", v0=np.random.default_rng(0).random(count))
    return values[-wanted:], vectors[:, -wanted:]


def _by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber clusters by descending size. Ties go by their first item."""
    grouped, renumbered = labels != ALONE, labels.copy()
    _, first, numbers, sizes = np.unique(labels[grouped], return_index=True, return_inverse=True, return_counts=True)
    renumbered[grouped] = np.argsort(np.lexsort((first, -sizes)))[numbers]
    return renumbered


def _typicality(graph: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
    edges = graph.tocoo()
    within = np.bincount(edges.row, edges.data * (labels[edges.row] == labels[edges.col]), len(labels))
    highest = np.zeros(len(labels))
    np.maximum.at(highest, labels, within)
    return np.asarray(np.divide(within, highest[labels], out=1.0 * (labels != ALONE), where=highest[labels] > 0))
