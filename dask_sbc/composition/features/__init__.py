"""Descriptors: from frames to the features of each cell."""
