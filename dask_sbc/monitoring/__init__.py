"""A run's metrics, its record, and the dashboard page."""
