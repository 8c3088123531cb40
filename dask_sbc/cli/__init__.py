"""The `dask-sbc` command. It imports the rest of the package only when a command runs, so `--help` is instant."""
