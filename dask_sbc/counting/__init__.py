"""Counting figures in fixed-camera video: detection, tracking, zones and lines."""
