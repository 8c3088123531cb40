"""Counting figures in fixed-camera video: its background, its foreground, and the tracks of what is placed on that."""
