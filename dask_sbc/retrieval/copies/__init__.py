"""Copy detection: finding footage that repeats a source under one crop, one speed and one time offset."""
