"""From what a composition leaves unexplained to scores, thresholds and events."""
