"""`count`: backgrounds, learning the usual figure, placing it, and following what was placed."""
