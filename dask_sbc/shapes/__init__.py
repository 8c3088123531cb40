"""The weighted Bernoulli mixture over binary masks. Nothing here knows of Dask or of files."""
