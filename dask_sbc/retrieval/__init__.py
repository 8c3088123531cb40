"""Similarity between items, shortlists, and copied spans."""
