"""One source, found and decoded as the flows do it, without a cluster."""

import numpy as np
import pandas as pd

from dask_sbc.engine.sources import FrameSelection, probe
from dask_sbc.flows.inputs import Reading, find_inputs
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import FittedReference, Reference


def footage_at(path, **reading):
    (source,) = find_inputs(path, Reading(**reading), Folder.at("unused")).sources
    return probe(source)


def read(path, **reading):
    """Every frame at its own size, from 0 to 1."""
    footage = footage_at(path, **reading)
    frames = list(FrameSelection.of(footage, np.arange(footage.probe.frames), footage.probe.size).read())
    (dtype,) = {frame.dtype for frame in frames}
    return np.stack(frames) / np.iinfo(dtype).max


def open_reference(path):
    return Reference(FittedReference.read(Folder.at(path)))


def origins_of(masks):
    starts = range(0, len(masks), masks.array.rows_per_chunk)
    return pd.concat([pd.DataFrame(masks.chunk_origins(start)) for start in starts], ignore_index=True)
