"""Comparing results with labels and masks."""
