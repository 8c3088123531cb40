"""The search for copies that `reuse` and `duplicates` share."""
