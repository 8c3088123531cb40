"""Descriptors: from frames to the features of each cell. A reference stores the name of the one that made it."""

from dask_sbc.composition.features.descriptor import Descriptor
from dask_sbc.composition.features.image import ImageDescriptor
from dask_sbc.composition.features.video import VideoDescriptor

DESCRIPTORS: dict[str, Descriptor] = {"image": ImageDescriptor(), "video": VideoDescriptor()}
"""Stored cells are only of use with the code that made them, so a changed descriptor gets a new name."""
