"""Retrieval: the similarity of items, shortlists, clusters and copy detection."""
