"""Spectral clustering of a sparse graph, in which each item is linked to those that are most like it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh

ALONE = -1
"""The cluster of an item that is like no other."""
_NEIGHBOURS = 10
_MOST_CLUSTERS = 50
_DENSE_ITEMS = 1000


class Link(NamedTuple):
    """How alike two items are, as found with `item` as the query. The similarity is positive."""

    item: int
    other: int
    similarity: float


def find_clusters(count: int, links: Sequence[Link], k: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Group `count` items into `k` clusters, or into as many as stand apart.

    Returns
    -------
    labels : (count,) ndarray of int
        From 0, the largest cluster first. An item without links is ALONE, unless it is needed to make up `k`.
    typicality : (count,) ndarray
        The weight of an item's links within its cluster, as a share of the highest there. It is 0 for ALONE.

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
    made = labels.max() + 1
    spare = np.flatnonzero(~is_linked)[: max(0, (k or int(count == 1)) - made)]
    labels[spare] = made + np.arange(len(spare))
    labels = _by_size(labels)
    return labels, _typicality(graph, labels)


def _affinities(count: int, links: Sequence[Link]) -> sparse.csr_array:
    """The symmetric graph of each item's best matches, of which the r-th weighs at most 1 / r.

    Some items are easy to compose and match everything well, so a similarity is judged against those that are usual
    for its two items. Medians keep one copy of an item from making all its other matches look poor.
    """
    table = np.array(links, np.float64).reshape(-1, 3)
    found = sparse.csr_array((table[:, 2], table[:, :2].T.astype(np.int32)), shape=(count, count))
    graph = found.maximum(found.T).tocsr()
    rows = [slice(*graph.indptr[item : item + 2]) for item in range(count)]
    usual = np.array(
        [np.median(np.sort(graph.data[row])[-_NEIGHBOURS:]) if row.stop > row.start else 1 for row in rows]
    )
    for item, row in enumerate(rows):
        scaled = graph.data[row] / np.sqrt(usual[item] * usual[graph.indices[row]])
        ranks = 1 + np.argsort(np.argsort(-scaled, kind="stable"))
        graph.data[row] = np.minimum(scaled, 1) / ranks * (ranks <= _NEIGHBOURS)
    graph.eliminate_zeros()
    return sparse.csr_array(graph + graph.T)


def _spectral(graph: sparse.csr_array, k: int | None) -> np.ndarray:
    """Ng, Jordan and Weiss's clustering. Without `k`, it is where the eigenvalues have their widest gap."""
    from sklearn.cluster import KMeans

    count = graph.shape[0]
    if k == count:
        return np.arange(count)
    part_count, parts = connected_components(graph, directed=False)
    parts, most = _by_size(parts), k or min(_MOST_CLUSTERS, count // 2)
    if part_count >= most:  # no part has to be cut. If there are too many, the smallest share a cluster
        return np.minimum(parts, k - 1) if k else parts
    # Each part has the eigenvalue 1, and an iterative solver would miss some of those if it were given them all.
    values, vectors = [], []
    for part in range(part_count):
        members = np.flatnonzero(parts == part)
        its_values, its_vectors = _eigenpairs(graph[members][:, members], most + 2 - part_count)
        values += its_values.tolist()
        vectors += [(members, vector) for vector in its_vectors.T]
    order = np.argsort(np.negative(values), kind="stable")[: most + 1]
    k = k or part_count + int(np.diff(np.take(values, order))[part_count - 1 :].argmin())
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
    """The clusters numbered anew: the largest first, and of equal ones that with the first item."""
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
