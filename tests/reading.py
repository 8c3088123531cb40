"""One source, found and decoded as the flows do it, without a cluster."""

import numpy as np

from dask_sbc.flows.footage import Excerpt, probe
from dask_sbc.flows.inputs import Reading, find_inputs
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import Reference, Snapshot


def footage_at(path, **reading):
    (source,) = find_inputs(path, Reading(**reading), Folder.at("unused")).sources
    return probe(source)


def read(path, **reading):
    """Every frame at its own size, from 0 to 1."""
    footage = footage_at(path, **reading)
    frames = list(Excerpt.of(footage, np.arange(footage.probe.frames), footage.probe.size).read())
    (dtype,) = {frame.dtype for frame in frames}
    return np.stack(frames) / np.iinfo(dtype).max


def open_reference(path):
    return Reference(Snapshot.read(Folder.at(path)))
