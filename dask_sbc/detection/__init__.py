"""From channels' scores to alarms: the channels, their tails and fusion, thresholds, events and accuracy."""
