"""Static HTML pages of the commands' outputs."""
