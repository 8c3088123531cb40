"""Similarity by composition on Dask: which pieces of a reference compose a video or image, and what is left over."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
