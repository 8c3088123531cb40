"""The arrays of a reference: its model, and its shards of descriptors with their indexes."""

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from dask_sbc.composition.index import KeyIndex, KeyModel
from dask_sbc.composition.model import Encoder, Model, NullModel
from dask_sbc.composition.reference_index import route_keys
from dask_sbc.composition.shard import SEGMENT, Shard
from dask_sbc.store.arrays import StoredArray, load_arrays, save_group
from dask_sbc.store.folder import Folder
from dask_sbc.store.layout import Placed

_DONE = "done"
_MODEL_AXES = {"weights": "kind", "means": "kind dimension", "variances": "kind dimension"}
_SHARD_AXES = {"cells": "cell dimension", "kinds": "cell", "keys": "entry key_dimension", "entries": "entry coordinate"}


def has_model(reference: Folder, key: str) -> bool:
    return (reference / "models" / key).exists(_DONE)


def save_model(reference: Folder, key: str, model: Model) -> None:
    folder = reference / "models" / key
    parts = {**model.encoder._asdict(), **model.null._asdict(), **model.keys._asdict()}
    save_group(folder, _MODEL_AXES, **parts, width_weights=model.width_weights, typical_bits=model.typical_bits)
    folder.write(_DONE, b"")


def load_model(reference: Folder, key: str) -> Model:
    folder = reference / "models" / key
    return Model(
        Encoder(*load_arrays(folder, *Encoder._fields)),
        NullModel(*load_arrays(folder, *NullModel._fields)),
        KeyModel(*load_arrays(folder, *KeyModel._fields)),
        *load_arrays(folder, "width_weights", "typical_bits"),
    )


def has_shard(reference: Folder, key: str) -> bool:
    return (reference / "shards" / key).exists(_DONE)


def save_shard(reference: Folder, key: str, shard: Shard, samples: np.ndarray) -> None:
    folder = reference / "shards" / key
    segments = structured_to_unstructured(shard.segments)
    parts = {"segments": segments, "cells": shard.cells, "kinds": shard.components, **shard.tree._asdict()}
    save_group(folder, _SHARD_AXES, **parts, routes=route_keys(shard), samples=samples)
    folder.write(_DONE, b"")


def load_shard(reference: Folder, key: str) -> Shard:
    folder = reference / "shards" / key
    segments, cells, components = load_arrays(folder, "segments", "cells", "kinds")
    return Shard(segments.view(SEGMENT).ravel(), cells, components, KeyIndex(*load_arrays(folder, *KeyIndex._fields)))


def read_cells(reference: Folder, placed: Placed, start: int, stop: int) -> np.ndarray:
    """The descriptors (t, y, x, dimensions) of an item's time steps within one segment."""
    rows = StoredArray.open(reference / "shards" / placed.shard / "cells")[placed.rows(start, stop)]
    return rows.reshape(stop - start, *placed.segment.shape[1:], -1)


def load_samples(reference: Folder, key: str) -> np.ndarray:
    return load_arrays(reference / "shards" / key, "samples")[0]


def load_routes(reference: Folder, key: str) -> np.ndarray:
    return load_arrays(reference / "shards" / key, "routes")[0]
