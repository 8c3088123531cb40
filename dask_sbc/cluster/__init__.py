"""Starting or joining a cluster, feeding it, and showing how a run goes."""
