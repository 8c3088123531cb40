"""Descriptors: from frames to the features of each cell. A reference stores the name of the one that made it."""

from dask_sbc.composition.features.descriptor import Descriptor
from dask_sbc.composition.features.image import ImageDescriptor
from dask_sbc.composition.features.video import VideoDescriptor

DESCRIPTORS: dict[str, Descriptor] = {"image": ImageDescriptor(), "video": VideoDescriptor()}
"""Stored cells can only be compared with cells from the same code, so a changed descriptor gets a new name."""
