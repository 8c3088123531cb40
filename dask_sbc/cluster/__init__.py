"""Starting or joining a cluster, checking its workers, and submitting work to it."""
